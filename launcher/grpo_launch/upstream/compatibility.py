"""Which releases go together, by their wheels' metadata."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from grpo_launch.errors import InputError
from grpo_launch.spelling import did_you_mean
from grpo_launch.upstream.faults import BREAKS
from grpo_launch.upstream.releases import Releases, Stack, VersionRange
from grpo_launch.upstream.tables import entries_at, releases_in
from grpo_launch.upstream.trainers import Trainer
from grpo_launch.upstream.trl import OLDEST_VLLM_IS_BINDING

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

    def is_fatal(self, stack: Stack) -> bool:
        version, own = stack.versions[self.dependency], stack.versions[self.package]
        if version.is_prerelease or own.is_prerelease:
            return False  # built from source, so the metadata of a release says little
        match self.package, self.dependency:
            case "trl", "vllm":
                floors = [Version(bound.version) for bound in self.allowed if bound.operator in (">=", "==")]
                return any(version < floor for floor in floors) and stack.has(OLDEST_VLLM_IS_BINDING)
            case "vllm", "torch":  # its kernels are compiled against one minor release
                return not any(bound.version.startswith(f"{version.major}.{version.minor}.") for bound in self.allowed)
        return self.dependency in ("transformers", "accelerate", "torch")

    def is_waived(self, stack: Stack) -> bool:
        """vLLM pins torch for the sake of its GPU kernels, which a CPU build of torch never loads."""
        return (self.package, self.dependency) == ("vllm", "torch") and stack.versions["torch"].local == "cpu"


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
        # An old TRL sets no upper bound, and so would seem to suit a vLLM that is too new for every later one.
        breaks = (one for one in BREAKS if package == "trl" and Stack({**others, "trl": release}).has(*one.ranges))
        broken = {one.packages[1] for one in breaks if "trl" in one.packages}
        return [name in broken or not _agree(package, release, name, version) for name, version in others.items()]

    releases = known_releases(package)[::-1]
    return next((one for one in releases if not any(disagreements(one))), None) or min(releases, key=disagreements)


def conflicts_in(versions: Mapping[str, Version]) -> Iterator[Conflict]:
    for package, version in versions.items():
        if is_newer_than_tables(package, version):
            continue  # its bounds will have moved
        for dependency, allowed in requirements_of(package, version).items():
            if dependency in versions and not _allows(allowed, versions[dependency]):
                yield Conflict(package, dependency, allowed)


def nearest_working_set(versions: Mapping[str, Version]) -> dict[str, Version]:
    """The nearest set with no conflict and no known break. TRL is kept, and then as much else as can be."""
    chosen: dict[str, Version] = {}
    for package in CORE_PACKAGES:
        if package in versions:
            candidates = [versions[package], *known_releases(package)[::-1]]
            chosen[package] = next((one for one in candidates if _fits(package, one, chosen)), versions[package])
    return chosen


def pins_for(stack: Stack, conflicts: list[Conflict]) -> list[str]:
    """What to install for the nearest set that works."""
    versions = {name: version for name, version in stack.versions.items() if (name, version.local) != ("torch", "cpu")}
    # An old vLLM sets no upper bound on transformers, so pip must be told.
    newest = known_releases("transformers")[-1]
    proposed = nearest_working_set({"transformers": newest, **versions})
    changed = {name: version for name, version in proposed.items() if version != versions.get(name)}
    if "transformers" not in versions and ("vllm" not in changed or proposed["transformers"] == newest):
        changed.pop("transformers", None)
    pins = [f"{name}=={version}" for name, version in changed.items()]
    return pins + [f"{one.dependency}{one.allowed}" for one in conflicts if one.dependency not in CORE_PACKAGES]


@lru_cache(maxsize=64)
def nearest_trl_without(
    bugs: tuple[tuple[VersionRange, ...], ...], stated: Releases, trainer: Trainer
) -> tuple[str, ...]:
    """The nearest later TRL that has none of the bugs, with what must move too. One that moves nothing comes first."""
    versions = dict(stated)
    misfits_already = _moved(versions).keys()
    nearest: tuple[str, ...] = ()
    for release in known_releases("trl"):
        candidate = {**versions, "trl": release}
        if release <= versions["trl"] or any(Stack(candidate, trainer=trainer).has(*bug) for bug in bugs):
            continue
        moved = _moved(candidate)
        if moved.keys() <= misfits_already:
            return (f"trl=={release}",)
        nearest = nearest or (f"trl=={release}", *(f"{name}=={version}" for name, version in moved.items()))
    return nearest


def _moved(versions: dict[str, Version]) -> dict[str, Version]:
    return {name: version for name, version in nearest_working_set(versions).items() if version != versions[name]}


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
