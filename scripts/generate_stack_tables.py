#!/usr/bin/env python3
"""Make launcher/grpo_launch/upstream/tables/ from the released wheels. Nothing that is downloaded is run."""

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from email import message_from_bytes
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from grpo_launch.upstream.argument_classes import read_classes
from grpo_launch.upstream.compatibility import PACKAGES, known_releases
from grpo_launch.upstream.declarations import literal
from grpo_launch.upstream.key import Key
from grpo_launch.upstream.tables import FOLDER
from grpo_launch.upstream.trl.exports import exports_of_wheel

OLDEST = {
    "trl": "0.14",
    "vllm": "0.7",
    "transformers": "4.46",
    "accelerate": "0.34",
    "deepspeed": "0.14.4",
    "torch": "2.4",
}
# Each of TRL's optional packages is bounded by the extra that installs it, and by no other.
EXTRAS = {"deepspeed": "deepspeed", "liger-kernel": "liger", "peft": "peft", "vllm": "vllm"}
PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
GENERATING_MODELS = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
GENERATING_MODEL_TYPES = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
WHEELS_ONLY = ("--quiet", "--no-deps", "--ignore-requires-python", "--only-binary=:all:")

RELEASES_PAGE = Path(__file__).parents[1] / "docs" / "releases.md"

Entries = dict[str, Any]


def pip(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def published(package: str) -> list[Version]:
    listing = pip("index", "versions", "--ignore-requires-python", package)  # older pips have no --json
    versions = {Version(Version(text).public) for text in listing.split("versions:")[1].splitlines()[0].split(",")}
    return sorted(version for version in versions if version >= Version(OLDEST[package]))


def wheel(package: str, version: Version, cache: Path) -> zipfile.ZipFile:
    pattern = f"{package}-{version}-*.whl"
    if not any(cache.glob(pattern)):
        pip("download", *WHEELS_ONLY, "--dest", cache, f"{package}=={version}")
    return zipfile.ZipFile(next(cache.glob(pattern)))


def keys_of(package: str, version: Version, cache: Path) -> Entries:
    with wheel(package, version, cache) as archive:
        names = set(archive.namelist())
        classes = read_classes(package, lambda path: archive.read(path).decode() if path in names else None)
    return {f"{key.owner}.{key.name}": entry_of(key) for keys in classes.values() for key in keys.values()}


def trl_exports(version: Version, cache: Path) -> Entries:
    with wheel("trl", version, cache) as archive:
        return exports_of_wheel(archive.namelist(), lambda path: archive.read(path).decode())


def entry_of(key: Key) -> Entries:
    unstated = asdict(Key(key.name, key.owner, types=()))
    return {name: value for name, value in asdict(key).items() if value != unstated[name]}


def trl_requirements(version: Version, cache: Path) -> Entries:
    with wheel("trl", version, cache) as archive:
        metadata = archive.read(f"trl-{version}.dist-info/METADATA")
    return bounds_in(message_from_bytes(metadata).get_all("Requires-Dist", []), EXTRAS)


def vllm_requirements(version: Version, cache: Path) -> Entries:
    """Asks for the metadata alone, since each wheel has some 400 MB."""
    report = cache / f"vllm-{version}.json"
    if not report.exists():
        lazily = ("--dry-run", "--ignore-installed", "--use-feature=fast-deps")
        pip("install", *WHEELS_ONLY, *lazily, "--report", report, f"vllm=={version}")
    metadata = json.loads(report.read_text(encoding="utf-8"))["install"][0]["metadata"]
    return bounds_in(metadata["requires_dist"], {})


def vllm_architectures(version: Version, cache: Path) -> Entries:
    """Each architecture that generates text, and whether vLLM's own code or transformers builds it."""
    registry = cache / f"vllm-{version}-registry.py"
    if not registry.exists():
        with tempfile.TemporaryDirectory() as folder, wheel("vllm", version, Path(folder)) as archive:
            registry.write_bytes(archive.read("vllm/model_executor/models/registry.py"))
    found = {}
    for node in ast.parse(registry.read_bytes()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Dict() as models) if name in GENERATING_MODELS:
                for architecture, place in zip(models.keys, models.values, strict=True):
                    found[literal(architecture)] = "transformers" if literal(place)[0] == "transformers" else "vllm"
    return found


def transformers_models(version: Version, cache: Path) -> Entries:
    """Each model_type that has a causal language model, or one that also reads images."""
    with wheel("transformers", version, cache) as archive:
        module = ast.parse(archive.read("transformers/models/auto/modeling_auto.py"))
    found: Entries = {}
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=[ast.List() as pairs])):
                if name in GENERATING_MODEL_TYPES:
                    found |= {literal(pair.elts[0]): True for pair in pairs.elts if isinstance(pair, ast.Tuple)}
    return found


def bounds_in(lines: Iterable[str], extras: Mapping[str, str]) -> Entries:
    bounds: dict[str, SpecifierSet] = {}
    for requirement in map(Requirement, lines):
        name = canonicalize_name(requirement.name)
        environment = {**PLATFORM, "extra": extras.get(name, "")}
        if name in PACKAGES and (requirement.marker is None or requirement.marker.evaluate(environment)):
            bounds[name] = bounds.get(name, SpecifierSet()) & requirement.specifier
    return {name: str(allowed) for name, allowed in bounds.items() if allowed}


def table_text(entries_by_release: Mapping[Version, Entries]) -> str:
    """What changed in each release, one entry to a line so that a new release makes a readable diff."""
    blocks, before = [], Entries()
    for release, entries in entries_by_release.items():
        changed = sorted(name for name in before | entries if before.get(name) != entries.get(name))
        lines = ",".join(f'\n  "{name}": {json.dumps(entries.get(name))}' for name in changed)
        blocks.append(f'"{release}": {{{lines}}}')
        before = entries
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def make_tables(cache: Path) -> dict[str, dict[Version, Entries]]:
    releases = {package: published(package) for package in OLDEST}

    def every(package: str) -> dict[Version, Version]:
        return {version: version for version in releases[package]}

    def minors(package: str) -> dict[Version, Version]:
        """The last patch release stands for its minor release."""
        return {Version(f"{version.major}.{version.minor}"): version for version in releases[package]}

    def table(rows: Mapping[Version, Version], read: Callable[[Version, Path], Entries]) -> dict[Version, Entries]:
        with ThreadPoolExecutor(4) as pool:
            return dict(zip(rows, pool.map(read, rows.values(), repeat(cache)), strict=True))

    return {
        # Of most packages, only which releases there are.
        **{f"{package}-requires": {version: {} for version in versions} for package, versions in releases.items()},
        "trl-requires": table(every("trl"), trl_requirements),
        "vllm-requires": table(every("vllm"), vllm_requirements),
        "trl-keys": table(every("trl"), partial(keys_of, "trl")),
        "trl-exports": table(every("trl"), trl_exports),
        "transformers-keys": table(minors("transformers"), partial(keys_of, "transformers")),
        "transformers-models": table(minors("transformers"), transformers_models),
        "vllm-architectures": table(minors("vllm"), vllm_architectures),
    }


def with_known_releases(page: str) -> str:
    """With the newest release of the tables in each `TRL 0.14.0 to 1.21.0`."""
    for name in ("TRL", "transformers", "vLLM"):
        page = re.sub(rf"({name} [\d.]+ to )[\d.]*\d", rf"\g<1>{known_releases(name.lower())[-1]}", page, count=1)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cache", type=Path, help="keep what was downloaded here, so that the next run fetches only new releases"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = options.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        for name, table in make_tables(cache).items():
            (FOLDER / f"{name}.json").write_text(table_text(table), encoding="utf-8")
            print(f"{name}: {len(table)} releases, to {max(table)}")
    RELEASES_PAGE.write_text(with_known_releases(RELEASES_PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
