"""The keys of an installed TRL or transformers that is newer than the tables, read without importing it."""

from functools import partial
from pathlib import Path

from grpo_launch.system.packages import package_folder
from grpo_launch.upstream.argument_classes import Classes, read_classes
from grpo_launch.upstream.compatibility import is_newer_than_tables
from grpo_launch.upstream.keys import KEYED_PACKAGES, classes_for
from grpo_launch.upstream.releases import Stack


def packages_to_read(stack: Stack) -> list[str]:
    """Those whose keys the tables may have wrong: a later release, or a build from between two releases."""
    versions = {package: stack.versions[package] for package in KEYED_PACKAGES if package in stack.stated}
    return [name for name, version in versions.items() if version.is_prerelease or is_newer_than_tables(name, version)]


def installed_classes(stack: Stack) -> Classes | None:
    """The tables, with the installed source in their place where they may be wrong. None if it cannot be read."""
    classes = dict(classes_for(stack))
    for package in packages_to_read(stack):
        folder = package_folder(package)
        try:
            found = read_classes(package, partial(_text, folder.parent)) if folder else {}
        except (SyntaxError, ValueError):
            return None
        if not (found.get(stack.trainer.config_name) or found.get("TrainingArguments")):  # it has moved
            return None
        classes |= found
    return classes


def _text(root: Path, path: str) -> str | None:
    try:
        return (root / path).read_text(encoding="utf-8")
    except OSError:
        return None
