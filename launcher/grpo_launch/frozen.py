"""`@frozen`: a frozen dataclass that is quick to define.

`@dataclass(frozen=True)` writes and compiles six methods for each class, at every start. For this package's values
that was a quarter of a whole plan's time. Here only `__init__` is compiled, and all classes share the rest.
"""

from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: _Class) -> _Class:
    """As with any dataclass, `field`, `replace` and `cached_property` work. Its own or inherited methods are kept."""
    for name, method in _SHARED_METHODS.items():
        if getattr(cls, name) is getattr(object, name):
            setattr(cls, name, method)
    dataclass(eq=False, repr=False)(cls)
    return cls


def _set_once(self: Any, name: str, value: Any) -> None:
    if name in self.__dict__ or name not in self.__dataclass_fields__:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    self.__dict__[name] = value


def _never_delete(self: Any, name: str) -> None:
    raise FrozenInstanceError(f"cannot delete field {name!r}")


def _equals(self: Any, other: Any) -> Any:
    if type(other) is not type(self):
        return NotImplemented
    compared = _compared(self.__class__)
    return compared(self) == compared(other)


def _hash(self: Any) -> int:
    return hash(_compared(self.__class__)(self))


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


@cache
def _compared(cls: type) -> Callable[[Any], Any]:
    return attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))


_SHARED_METHODS = {
    "__setattr__": _set_once,
    "__delattr__": _never_delete,
    "__eq__": _equals,
    "__hash__": _hash,
    "__repr__": _repr,
}
