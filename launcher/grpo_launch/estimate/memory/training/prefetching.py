"""What ZeRO-3 has gathered in each pass. Source: DeepSpeed's zero/partitioned_param_coordinator.py.

DeepSpeed records the order in which one pass calls the modules. While later passes follow that order, it gathers
weights ahead and keeps those that it expects to use again. A pass that departs from it discards it, and the next is
recorded. What a pass holds thus depends on those before it, so they are played through.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from grpo_launch.estimate.memory.training.module_calls import Call, Modules, Parameter, Pass
from grpo_launch.estimate.memory.training.points import Gathered, Point

_IN_A_LAYER = (Point.LAYERS, Point.LAYERS_BACKWARD, Point.FIRST_LAYER_BACKWARD)
_Use = tuple[int, Parameter]  # at a step of the order


class Limits(NamedTuple):
    """In elements."""

    prefetch_bucket: float
    max_live: float
    max_reuse_distance: float


class _Buffer(NamedTuple):
    size_bytes: float
    last: Parameter  # it is freed when this one is used


@dataclass(frozen=True, eq=False)
class _PlayedPass:
    most_bytes: dict[tuple[Point, int], float]  # by point and layer
    has_departed: bool
    left: frozenset[Parameter]  # gathered, for a backward pass that never came
    kept_after: set[_Use]


@lru_cache(maxsize=64)  # a search asks for the same few under every batch
def gathered_in(passes: tuple[tuple[Pass, float], ...], modules: Modules, limits: Limits) -> tuple[Gathered, Gathered]:
    """The most in the training passes, and in the others. Each comes with the bytes of states that it finds absent."""
    training: set[tuple[_PlayedPass, float]] = set()
    scoring: set[tuple[_PlayedPass, float]] = set()
    recorded, left = None, frozenset[Parameter]()
    for kind, absent_bytes in passes:
        played = _play(modules, limits, kind, recorded, left)
        (training if kind is Pass.TRAINING else scoring).add((played, absent_bytes))
        recorded, left = None if played.has_departed else recorded or kind, played.left
    return _most_of(training, modules.layers), _most_of(scoring, modules.layers)


def _most_of(passes: Iterable[tuple[_PlayedPass, float]], layers: int) -> Gathered:
    most: dict[Point, float] = {}
    by_layer = {point: [0.0] * layers for point in (Point.LAYERS, Point.BETWEEN_LAYERS, Point.LAYERS_BACKWARD)}
    for played, absent_bytes in passes:
        for (point, layer), size in played.most_bytes.items():
            most[point] = max(most.get(point, 0), size - absent_bytes)
            if point in by_layer:
                by_layer[point][layer] = max(by_layer[point][layer], size - absent_bytes)
    return Gathered(most, by_layer)


_calls = lru_cache(maxsize=16)(Modules.calls)


@lru_cache(maxsize=64)
def _play(
    modules: Modules, limits: Limits, kind: Pass, recorded: Pass | None, left: frozenset[Parameter]
) -> _PlayedPass:
    order = _calls(modules, recorded) if recorded else []
    # DeepSpeed decides what to keep in the first pass that follows an order, and remembers it for the later ones.
    decided = _play(modules, limits, kind, recorded, frozenset()).kept_after if left else None
    coordinator = _Coordinator(limits, order, left, decided)
    most_bytes: dict[tuple[Point, int], float] = defaultdict(float)
    for step, call in enumerate(_calls(modules, kind)):
        if coordinator.follows and not (step < len(order) and call.uses == order[step].uses):
            coordinator.drop_the_order()
        starting, running = coordinator.run(step, call)
        start = Point.BETWEEN_LAYERS if call.point in _IN_A_LAYER else call.point  # before its working memory exists
        most_bytes[start, call.layer] = max(most_bytes[start, call.layer], starting)
        most_bytes[call.point, call.layer] = max(most_bytes[call.point, call.layer], running)
    has_departed = bool(order) and not coordinator.follows
    coordinator.drop_the_order()
    left = frozenset(() if kind is Pass.TRAINING else coordinator.gathered)
    return _PlayedPass(most_bytes, has_departed, left, coordinator.kept_after)


class _Coordinator:
    """For one pass."""

    def __init__(
        self, limits: Limits, order: Sequence[Call], left: frozenset[Parameter], decided: set[_Use] | None
    ) -> None:
        self.follows = bool(order)
        self.gathered = set(left)
        self._gathered_bytes = sum(parameter.size_bytes for parameter in left)
        self._room_elements = limits.max_live  # DeepSpeed's own count starts at zero, whatever was left
        self._bucket_elements = limits.prefetch_bucket
        self._queue = deque((step, parameter) for step, call in enumerate(order) for parameter in call.uses)
        self._decides = decided is None
        self.kept_after = _reused_within(limits.max_reuse_distance, self._queue) if decided is None else decided
        self._foreseen: dict[Parameter, int] = {}  # the last step for which the prefetcher has passed it
        self._in_flight: dict[Parameter, _Buffer] = {}

    def run(self, step: int, call: Call) -> tuple[float, float]:
        """The bytes that are held as the module's weights are copied out of their buffer, and then while it runs."""
        starting = running = 0.0
        if call.uses:
            self._gather([parameter for parameter in call.uses if parameter not in self.gathered])
        for parameter in call.uses:
            if buffer := self._in_flight.pop(parameter, None):
                starting, running = max(starting, buffer.size_bytes), buffer.size_bytes * (buffer.last != parameter)
        starting += self._gathered_bytes
        if self._queue:
            self._prefetch(step)
        running += self._gathered_bytes
        for parameter in call.releases:
            if self._decides and self._foreseen.get(parameter, step) > step:  # it would not be prefetched again
                self.kept_after.add((step, parameter))
            if not (self.follows and (step, parameter) in self.kept_after):
                self._release(parameter)
        for parameter in self.gathered.intersection(call.frees):
            self._release(parameter)
        return starting, running

    def drop_the_order(self) -> None:
        self.follows = False
        self._queue.clear()
        while self._in_flight:
            self._release(next(iter(self._in_flight)))

    def _prefetch(self, step: int) -> None:
        """It stops only past its limit, by a whole tensor."""
        wanted_elements = min(self._bucket_elements, self._room_elements)
        bucket: list[Parameter] = []
        while self._queue and (wanted_elements > 0 or self._queue[0][0] <= step):
            used_at, parameter = self._queue.popleft()
            self._foreseen[parameter] = used_at
            if used_at > step and parameter not in self.gathered and parameter not in bucket:
                bucket.append(parameter)
                wanted_elements -= parameter.elements
        self._gather(bucket)

    def _gather(self, bucket: Sequence[Parameter]) -> None:
        """A lone parameter stays in the buffer that it comes in."""
        buffer_bytes = sum(parameter.size_bytes for parameter in bucket) if len(bucket) > 1 else 0
        for parameter in bucket:
            self.gathered.add(parameter)
            self._in_flight[parameter] = _Buffer(buffer_bytes, bucket[-1])
            self._gathered_bytes += parameter.size_bytes
            self._room_elements -= parameter.elements

    def _release(self, parameter: Parameter) -> None:
        self.gathered.remove(parameter)
        self._in_flight.pop(parameter, None)
        self._gathered_bytes -= parameter.size_bytes
        self._room_elements += parameter.elements


def _reused_within(distance_elements: float, uses: Iterable[_Use]) -> set[_Use]:
    """The uses after which fewer than so many elements pass before the next one."""
    reused, passed = set(), 0
    last: dict[Parameter, tuple[int, int]] = {}  # its step, and the elements that had passed by then
    for step, parameter in uses:
        if parameter in last and passed - last[parameter][1] < distance_elements:
            reused.add((last[parameter][0], parameter))
        passed += parameter.elements
        last[parameter] = step, passed
    return reused
