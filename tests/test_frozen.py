"""`@frozen` against the standard library's own frozen dataclass."""

import copy
import dataclasses
import pickle
from dataclasses import FrozenInstanceError, field, replace
from functools import cached_property

import pytest

from grpo_launch.frozen import frozen


@frozen
class Point:
    x: int
    y: int = 0


def declared_with(decorator):
    @decorator
    class Value:
        name: str
        sizes: tuple = ()
        token: str = field(default="", repr=False)
        remark: list = field(default_factory=list, compare=False)

        @cached_property
        def total(self):
            return sum(self.sizes)

    return Value


@pytest.fixture(params=[frozen, dataclasses.dataclass(frozen=True)], ids=["ours", "standard"])
def decorator(request):
    return request.param


@pytest.fixture
def value(decorator):
    return declared_with(decorator)("a", (1, 2), token="secret")


@pytest.mark.parametrize("name", ["name", "remark", "total", "unknown"])
def test_nothing_can_be_set_or_deleted(value, name):
    with pytest.raises(FrozenInstanceError):
        setattr(value, name, 1)
    with pytest.raises(FrozenInstanceError):
        delattr(value, name)


def test_equality_and_hash_follow_the_compared_fields(value, decorator):
    assert value.total == 3  # what is cached does not count
    assert len({value, replace(value, remark=["another"])}) == 1
    assert value != replace(value, token="")
    assert value != declared_with(decorator)("a", (1, 2), token="secret")
    assert value != ("a", (1, 2), "secret")


def test_a_hidden_field_is_not_shown(value):
    assert repr(value) == "declared_with.<locals>.Value(name='a', sizes=(1, 2), remark=[])"


def test_a_subclass_counts_its_own_fields_and_keeps_a_written_method():
    @frozen
    class Named(Point):
        def __repr__(self):
            return "mine"

    @frozen
    class Raised(Named):
        z: int = 0

    assert repr(Raised(1, 2, 3)) == "mine"
    assert Raised(1, 2, 3) != Raised(1, 2, 4)


def test_it_can_be_copied_and_pickled():
    assert pickle.loads(pickle.dumps(Point(1))) == copy.deepcopy(Point(1)) == Point(1, 0)
