"""What is installed. Nothing is imported."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name


def installed_packages() -> dict[str, str]:
    """Versions by normalised name. Of two copies, the one that Python would import counts."""
    packages: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if metadata and "Name" in metadata and "Version" in metadata:  # pip leaves empty folders when it is killed
            packages.setdefault(canonicalize_name(metadata["Name"]), metadata["Version"])
    return packages


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """Of these alone, which is much quicker than reading every package's metadata."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {name: distribution.version for name, distribution in found.items() if distribution and distribution.version}


def package_folder(module: str) -> Path | None:
    """Where a top-level package would be imported from, editable installs included."""
    origin = module_file(module)
    return origin.parent if origin else None


def module_file(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None
