"""What is installed, from the names of its metadata folders. Nothing is imported."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name


def installed_packages() -> dict[str, str]:
    """Versions by normalised name. Of two copies, the one that Python would import counts.

    `importlib.metadata` parses every package's description, which takes 0.3 s in a training environment.
    """
    packages: dict[str, str] = {}
    for folder, entry in _search_path_entries():
        stem, _, suffix = entry.rpartition(".")
        if suffix not in ("dist-info", "egg-info") or stem.startswith("~"):  # pip leaves ~orch behind when it is killed
            continue
        name, _, version = stem.partition("-")
        if suffix == "egg-info" or not version or "_" in version:  # here the folder's name may not hold the version
            version = _declared_version(Path(folder, entry))
        if version:
            packages.setdefault(canonicalize_name(name), version)
    return packages


def package_folder(module: str) -> Path | None:
    """Where a top-level package would be imported from, editable installs included."""
    origin = module_file(module)
    return origin.parent if origin else None


def module_file(module: str) -> Path | None:
    import importlib.util

    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _search_path_entries() -> Iterator[tuple[str, str]]:
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")  # noqa: PTH208 - a Path for each of a thousand entries is slow
        except OSError:
            continue
        yield from ((folder, entry) for entry in sorted(entries))


def _declared_version(metadata: Path) -> str:
    for path in (metadata / "METADATA", metadata / "PKG-INFO", metadata):
        try:
            with path.open(encoding="utf-8", errors="replace") as lines:
                return next((line.partition(":")[2].strip() for line in lines if line.startswith("Version:")), "")
        except OSError:
            continue
    return ""
