"""Makes this process the first of a group whose other ranks are imagined. Each of them seems to send what it sends."""

import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from grpo_launch.protocol.rehearsal import Request
from grpo_launch.worker.wrapping import around, do_nothing


def environment(request: Request) -> dict[str, str]:
    """What `accelerate launch` gives the first rank."""
    if request.ranks == 1 and not request.is_sharded:
        return dict(request.env)
    variables = {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(request.ranks))
    variables["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # else DDP is given a GPU's index
    return {**variables, **request.env}


def _use_a_fake_process_group(distributed: Any) -> None:
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    @around(distributed, "init_process_group")
    def _(join: Any, *_args: Any, **_kwargs: Any) -> None:
        if not distributed.is_initialized():
            join("fake", store=FakeStore(), rank=0, world_size=int(os.environ.get("WORLD_SIZE", "1")))

    @around(distributed, "new_group")
    def _(new_group: Any, ranks: Any = None, *_args: Any, **_kwargs: Any) -> Any:
        return new_group(ranks)

    @around(distributed, "all_gather_object")  # a message with images is large enough to be hollow, and unreadable
    def _(_gather: Any, received: list[Any], value: Any, *_args: Any, **_kwargs: Any) -> None:
        message = pickle.dumps(value)
        torch.empty(len(message) * (len(received) + 1), dtype=torch.uint8)  # what is sent, and what comes back
        received[:] = [pickle.loads(message)] * len(received)

    # DeepSpeed calls two deprecated collectives, and would be told so for every tensor.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    distributed.barrier = distributed.monitored_barrier = do_nothing


def _leave_out_ddp_messages(parallel: Any) -> None:
    """The imagined ranks send no answer. DDP's buckets are filled all the same."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    @around(parallel.DistributedDataParallel, "__init__")
    def _(construct: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        construct(model, *args, **kwargs)
        model.register_comm_hook(None, noop_hook)


def _treat_ranks_as_gpus(state: Any) -> None:
    """accelerate turns FSDP on for GPU ranks only, and gives CPU ranks no backend unless `use_cpu` is set."""

    @around(state.PartialState, "_prepare_backend")
    def _(prepare: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        if cpu or "LOCAL_RANK" not in os.environ:
            return prepare(self, cpu, *args, **kwargs)
        self.device = state.torch.device("cpu")
        return "gloo", state.DistributedType.MULTI_GPU


def _gather_in_place(collectives: Any) -> None:
    """FSDP2's operator returns views of its buffer without declaring it, so they would be counted as new tensors."""
    collectives.torch.ops.fsdp.all_gather_copy_in = collectives.all_gather_copy_in_cuda


def _compile_no_collectives(comm: Any) -> None:
    comm.build_shm_op = do_nothing


PATCHES: Mapping[str, Callable[[Any], None]] = {
    "torch.distributed": _use_a_fake_process_group,
    "torch.nn.parallel": _leave_out_ddp_messages,
    "torch.distributed.fsdp._fully_shard._fsdp_collectives": _gather_in_place,
    "accelerate.state": _treat_ranks_as_gpus,
    "deepspeed.comm.torch": _compile_no_collectives,
}
