"""Tensors with a shape and no data that a whole training run can go through, and a count of their bytes.

torch's FakeTensorMode stops at the first value that Python reads, and GRPOTrainer reads hundreds. Here only large
tensors are hollow: their shapes come from torch's meta kernels, and their memory is reserved but never touched. Token
ids, masks and losses are computed, so the trainer takes the branches that it takes on a GPU.
"""

import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_map

from grpo_launch.worker.wrapping import around

aten = torch.ops.aten
DTENSOR_PLANNING = torch._C._TorchDispatchModeKey.FAKE

LARGEST_REAL_FLOATS = 2**15
LARGEST_REAL_INTEGERS = 2**20
SMALLEST_MAPPED_BYTES = 2**16  # glibc maps larger blocks afresh, as zeros, once it is told to
M_MMAP_THRESHOLD = -3  # malloc.h
RAM_BYTES = psutil.virtual_memory().total
MAP_NORESERVE = 0x4000  # mman.h; without it, Linux refuses any one block that is larger than RAM
# Autograd does these in place, except under a dispatch mode such as this one.
IN_PLACE_IN_BACKWARD = {aten.add.Tensor, aten.scatter_add.default, aten.index_put.default, aten.index_add.default}
# They make no new values, or their results steer the code.
ALWAYS_REAL = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.set_, aten.resize_}
ALWAYS_REAL |= {aten._unsafe_view, aten._local_scalar_dense, aten.nonzero, aten.record_stream}
FILLED = {aten.zeros, aten.ones, aten.full, aten.new_zeros, aten.new_ones, aten.new_full, aten.rand, aten.randn}


class HollowTensors(TorchDispatchMode):  # type: ignore[misc]
    """Unless it `hollows_everything`, it acts only on what comes from its own tensors, and leaves the user's real."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.hollows_everything = True
        self._sizes: dict[int, int] = {}
        self._layouts: dict[Any, Any] = {}

    def start(self, *, hollows_everything: bool = True) -> None:
        """For the rest of this thread's life."""
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, SMALLEST_MAPPED_BYTES)

        @around(torch.UntypedStorage, "resize_")  # FSDP frees and restores tensors this way, past the dispatcher
        def _(resize: Any, storage: Any, size: int) -> Any:
            resized = resize(storage, size)
            if self.hollows_everything:
                self.count(storage)
            return resized

        self.hollows_everything = hollows_everything
        self.__enter__()

    @contextmanager
    def hollowing(self, everything: bool) -> Iterator[None]:
        before, self.hollows_everything = self.hollows_everything, everything
        try:
            yield
        finally:
            self.hollows_everything = before

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, DTensor) or (not tensor.is_sparse and id(tensor.untyped_storage()) in self._sizes)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it unwraps itself, and comes back
        if not self.hollows_everything and not any(map(self.holds, _tensors((*args, *kwargs.values())))):
            return operation(*args, **kwargs)
        if torch.is_inference_mode_enabled() and operation._can_decompose():  # autograd has not taken it apart
            with self:
                return operation.decompose(*args, **kwargs)
        if operation.is_view or torch._C._get_dispatch_mode(DTENSOR_PLANNING):
            return operation(*args, **kwargs)
        self.note_peak()
        result = self._run_hollow(operation, args, kwargs)
        for tensor in _tensors(result):
            self.count(tensor.untyped_storage())
        in_backward = torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
        if not (in_backward and operation in IN_PLACE_IN_BACKWARD and args[0]._base is None):
            self.note_peak()
        if operation is aten._softmax_backward_data.default:  # CUDA's first multiplies its operands, into a copy
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + result.nbytes)
        return result

    def note_peak(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def count(self, storage: Any) -> None:
        if storage.device.type == "meta":
            return
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def _run_hollow(self, operation: Any, args: Any, kwargs: Any) -> Any:
        packet, inputs = operation.overloadpacket, _tensors((*args, *kwargs.values()))
        if packet is aten.empty and not _is_meta(kwargs) and _exceeds_ram(args[0], kwargs.get("dtype")):
            return _allocate(torch.empty(args[0], dtype=kwargs.get("dtype"), device="meta"))
        if packet in ALWAYS_REAL or any(tensor.is_meta for tensor in inputs) or _is_meta(kwargs):
            return operation(*args, **kwargs)
        if operation.namespace == "c10d":
            return _collective(operation, args, kwargs)
        if not any(map(_is_large, inputs)) and packet not in FILLED:
            layouts = self._layouts_of(operation, args, kwargs) if _may_grow(packet) else None
            if layouts is None or not any(_is_large(layout) for layout in _tensors(layouts)):
                return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return kwargs.get("out", args[0]) if operation._schema.returns else None
        if packet is aten.index:
            args = (args[0], [part for index in args[1] for part in _positions(index)])
        layouts = self._layouts_of(operation, args, kwargs)
        if packet in FILLED and not _is_large(layouts):
            return operation(*args, **kwargs)
        return _allocate(layouts) if isinstance(layouts, torch.Tensor) else tree_map(_allocate, layouts)

    def _layouts_of(self, operation: Any, args: Any, kwargs: Any) -> Any:
        key = (operation, _signature(args), _signature(tuple(kwargs.items())))
        if key not in self._layouts:
            args, kwargs = tree_map(_on_meta, (args, kwargs))
            if operation.overloadpacket in FILLED:
                kwargs["device"] = torch.device("meta")
            self._layouts[key] = _meta_result(operation, args, kwargs)
        return self._layouts[key]


def is_hollow(tensor: Any) -> bool:
    mode = _get_current_dispatch_mode()
    return isinstance(mode, HollowTensors) and (mode.hollows_everything or mode.holds(tensor))


def _meta_result(operation: Any, args: Any, kwargs: Any) -> Any:
    if operation.name() == "aten::_grouped_mm":  # its meta kernel takes only bfloat16, unlike the real ones
        left, right, *others = args
        return operation(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return operation(*args, **kwargs)


def _collective(operation: Any, args: Any, kwargs: Any) -> Any:
    """The other ranks are imagined, so a large message is swapped for a token one."""
    if not any(map(_is_large, _tensors(args))):
        return operation(*args, **kwargs)
    ranks = torch.distributed.get_world_size()
    smallest = min(tensor.numel() for tensor in _tensors(args))

    def shrink(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.new_zeros(1 if value.numel() < 2 * smallest else ranks) if is_tensor else value

    result = operation(*tree_map(shrink, args), **kwargs)
    return (args[0], *result[1:]) if isinstance(result, tuple) else result


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value if isinstance(item, torch.Tensor | list | tuple) for tensor in _tensors(item)]
    return []


def _is_large(tensor: Any) -> bool:
    return bool(tensor.numel() > (LARGEST_REAL_FLOATS if tensor.is_floating_point() else LARGEST_REAL_INTEGERS))


def _exceeds_ram(shape: Any, dtype: Any) -> bool:
    return bool(math.prod(shape) * (dtype or torch.get_default_dtype()).itemsize >= RAM_BYTES)


def _is_meta(kwargs: Any) -> bool:
    return kwargs.get("device") is not None and kwargs["device"].type == "meta"


def _may_grow(packet: Any) -> bool:
    """Whether small operands can have a large result."""
    return packet in (aten.mm, aten.bmm, aten.addmm, aten.embedding_dense_backward, aten.slice_backward)


def _positions(index: Any) -> Any:
    """A meta kernel cannot count a mask."""
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _allocate(layout: Any) -> Any:
    if not isinstance(layout, torch.Tensor):
        return layout
    if _exceeds_ram(layout.shape, layout.dtype):  # as a flat copy of a whole model may, under ZeRO or DDP
        block = mmap.mmap(-1, layout.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.stride())
    tensor = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype)
    is_index = tensor.dtype in (torch.int32, torch.int64)  # it has to be valid, whatever the allocator hands out
    return tensor.zero_() if is_index or tensor.nbytes <= SMALLEST_MAPPED_BYTES else tensor
