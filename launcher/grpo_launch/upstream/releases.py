"""The releases that a job runs on, and ranges of releases that behave alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from packaging.version import Version

from grpo_launch.upstream.trainers import GRPO, TRAINERS, Trainer

Releases = tuple[tuple[str, Version], ...]  # by package, and hashable
_parsed = cache(Version)


class VersionRange(NamedTuple):
    """Releases of `package` from `since` up to, but not including, `before`."""

    package: str
    since: str | None = None
    before: str | None = None
    exceptions: tuple[tuple[str, str | None, str | None], ...] = ()  # a trainer's name, and its own bounds

    def but(self, trainer: Trainer, since: str | None = None, before: str | None = None) -> "VersionRange":
        """With another bound for one trainer."""
        own_bounds = (trainer.name, since or self.since, before or self.before)
        return self._replace(exceptions=(*self.exceptions, own_bounds))

    def only(self, trainer: Trainer) -> "VersionRange":
        return self._replace(exceptions=tuple((other.name, "0", "0") for other in TRAINERS if other != trainer))

    def of(self, trainer: Trainer) -> "VersionRange":
        own = (VersionRange(self.package, *each[1:]) for each in self.exceptions if each[0] == trainer.name)
        return next(own, self)

    def covers(self, release: Version | str) -> bool:
        version = _parsed(release) if isinstance(release, str) else release
        # A development build sorts below its release, and so behaves as the one before: 0.16.0.dev0 as 0.15.
        started = self.since is None or version >= _parsed(self.since)
        return started and (self.before is None or version < _parsed(self.before))


@dataclass(frozen=True)
class Stack:
    """One release each of trl, vllm, transformers, accelerate, deepspeed and torch, and of others where stated."""

    versions: Mapping[str, Version]
    stated: frozenset[str] = frozenset()  # named or installed; the others are assumed, and never cause a refusal
    trainer: Trainer = GRPO

    def has(self, *ranges: VersionRange) -> bool:
        """Whether every one of the ranges covers this stack's release of its package."""
        if (answer := self._answers.get(ranges)) is None:
            answer = self._answers[ranges] = all(map(self._is_in, ranges))
        return answer

    def has_trainer(self, trainer: Trainer) -> bool:
        return not self.has(VersionRange("trl", before=trainer.since))

    def training_with(self, trainer: Trainer) -> "Stack":
        return self if trainer is self.trainer else replace(self, trainer=trainer)

    def label(self, package: str) -> str:
        return f"{package} {self.versions[package]}"

    def _is_in(self, versions: VersionRange) -> bool:
        return versions.package in self.versions and versions.of(self.trainer).covers(self.versions[versions.package])

    @cached_property
    def _answers(self) -> dict[tuple[VersionRange, ...], bool]:
        """A search asks the same few questions tens of thousands of times."""
        return {}
