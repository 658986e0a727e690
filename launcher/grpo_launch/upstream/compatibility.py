"""Which releases go together, by their wheels' metadata."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from grpo_launch.errors import InputError
from grpo_launch.spelling import did_you_mean
from grpo_launch.upstream.faults import BREAKS
from grpo_launch.upstream.releases import Stack
from grpo_launch.upstream.tables import entries_at, releases_in

# Every stack has one release of each. A package that is left out yields to those before it.
CORE_PACKAGES = ("trl", "vllm", "transformers", "accelerate", "deepspeed", "torch")
# A stack has these only where they are stated.
OPTIONAL_PACKAGES = ("bitsandbytes", "datasets", "flash-attn", "liger-kernel", "peft", "tokenizers")
PACKAGES = CORE_PACKAGES + OPTIONAL_PACKAGES


@dataclass(frozen=True)
class Conflict:
    """`package` asks for releases of `dependency` that do not include the one at hand."""

    package: str
    dependency: str
    allowed: SpecifierSet

    def is_too_old(self, version: Version) -> bool:
        floors = [Version(bound.version) for bound in self.allowed if bound.operator in (">=", "==")]
        return any(Version(version.base_version) < floor for floor in floors)


def resolve_stack(named: Mapping[str, str]) -> Stack:
    """The named releases, and for each package left out the newest release that their metadata allows."""
    versions = dict(_release(name, text) for name, text in named.items())
    return Stack(_completed(versions), frozenset(versions))


def _completed(versions: Mapping[str, Version]) -> dict[str, Version]:
    chosen = dict(versions)
    for package in CORE_PACKAGES:
        if package not in chosen:
            chosen[package] = _best_release(package, chosen)
    return {package: chosen[package] for package in PACKAGES if package in chosen}


def _best_release(package: str, others: Mapping[str, Version]) -> Version:
    """The newest release that agrees with the others; failing that, with the foremost of them."""
    others = {name: min(others[name], newest_known(name, others[name])) for name in PACKAGES if name in others}

    def disagreements(release: Version) -> list[bool]:
        return [not _agree(package, release, name, version) for name, version in others.items()]

    releases = known_releases(package)[::-1]
    return next((one for one in releases if not any(disagreements(one))), None) or min(releases, key=disagreements)


def conflicts_in(versions: Mapping[str, Version]) -> Iterator[Conflict]:
    for package, version in versions.items():
        if is_newer_than_tables(package, version):
            continue  # its bounds will have moved
        for dependency, allowed in requirements_of(package, version).items():
            if dependency in versions and not _allows(allowed, versions[dependency]):
                yield Conflict(package, dependency, allowed)


def mended(versions: Mapping[str, Version]) -> dict[str, Version]:
    """The nearest set with no conflict and no known break. TRL is kept, and then as much else as can be."""
    chosen: dict[str, Version] = {}
    for package in CORE_PACKAGES:
        if package in versions:
            candidates = [versions[package], *known_releases(package)[::-1]]
            chosen[package] = next((one for one in candidates if _fits(package, one, chosen)), versions[package])
    return chosen


def _fits(package: str, release: Version, others: Mapping[str, Version]) -> bool:
    versions = {**others, package: release}
    conflicts = (one for one in conflicts_in(versions) if package in (one.package, one.dependency))
    breaks = (one for one in BREAKS if package in one.packages and Stack(versions).has(*one.ranges))
    return not any(conflicts) and not any(breaks)


def known_releases(package: str) -> tuple[Version, ...]:
    return releases_in(f"{package}-requires") if package in CORE_PACKAGES else ()


def newest_known(package: str, default: Version) -> Version:
    return (known_releases(package) or (default,))[-1]


def is_newer_than_tables(package: str, version: Version) -> bool:
    """Whether it is of a later minor release than any that is known. A new patch release changes no behaviour."""
    return version.release[:2] > newest_known(package, version).release[:2]


@cache
def requirements_of(package: str, version: Version) -> Mapping[str, SpecifierSet]:
    """What a release asks of the other packages, through its extras too."""
    if package not in CORE_PACKAGES:
        return {}
    return {name: SpecifierSet(text) for name, text in entries_at(f"{package}-requires", version).items()}


def _agree(package: str, release: Version, other: str, other_release: Version) -> bool:
    asked = requirements_of(package, release).get(other)
    asked_back = requirements_of(other, other_release).get(package)
    return (asked is None or _allows(asked, other_release)) and (asked_back is None or _allows(asked_back, release))


def _allows(allowed: SpecifierSet, version: Version) -> bool:
    # A build from source names the release that it leads to, and usually has what a lower bound asks for.
    return any(allowed.contains(one, prereleases=True) for one in {version, Version(version.base_version)})


def _release(name: str, text: str) -> tuple[str, Version]:
    package = canonicalize_name(name)
    if package not in PACKAGES:
        raise InputError(
            f"{name!r} is not a package of the training stack",
            help=did_you_mean(package, PACKAGES, f"Name any of {', '.join(PACKAGES)}.", likeness=0.6),
        )
    try:
        return package, Version(str(text))
    except InvalidVersion:
        example = newest_known(package, Version("1.0.0"))
        raise InputError(
            f"{text!r} is not a version of {package}", help=f"Name one release, such as {package}={example}."
        ) from None
