"""Acting on a module once the script imports it, without importing it ourselves or ever failing the script."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

Callback = Callable[[ModuleType], object]


def warn(message: str) -> None:
    # Not `warnings` or `logging`: the script owns those, and may have silenced them or made them fatal.
    print(f"grpo-launch: warning: {message}", file=sys.stderr, flush=True)


def is_rl_trainer(trainer: Any) -> bool:
    """A script may first warm up with another, to which the run's checkpoints and metrics do not belong."""
    return hasattr(trainer.args, "num_generations")


@contextmanager
def harmless(what: str) -> Iterator[None]:
    """A block of ours inside a rank. If it fails, that is said and the run goes on; exits and interrupts pass."""
    try:
        yield
    except Exception as error:
        warn(f"{what} failed, and the run goes on without it ({type(error).__name__}: {error})")


def exit_at_once(status: int) -> NoReturn:
    """Not by an exception: a script's `finally` might save or upload a model."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def after_import(module: str, callback: Callback) -> None:
    """Call `callback(module)` once: now if the module is loaded, else before its importer gets to see it."""
    if sys.modules.get(module) is not None:
        _notify(module, callback)
        return
    _FINDER.waiting.setdefault(module, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _notify(module: str, callback: Callback) -> None:
    with harmless(f"attaching to {module}"):
        callback(sys.modules[module])  # looked up anew: lazy packages such as trl replace themselves as they load


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}
        self._searching: set[str] = set()  # other import hooks ask every finder in turn, as this one does

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]  # a proxy, not a subclass
        return spec


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace on it."""

    def __init__(self, spec: ModuleSpec) -> None:
        assert spec.loader is not None
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _FINDER.waiting.pop(self._spec.name, []):
            _notify(self._spec.name, callback)


_FINDER = _Finder()
