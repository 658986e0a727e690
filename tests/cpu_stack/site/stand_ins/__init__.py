"""Stand-ins for GPUs, NCCL and vLLM's compiled kernels.

Everything above them is the real thing: vLLM's configuration checks, scheduler, KV manager, model and weight loader,
DeepSpeed's and FSDP's sharding, and TRL. They replace private names, so they hold only for the releases pinned in
tests/requirements. CUDA memory profiling, CUDA graphs, sleep mode and NCCL itself are not exercised.
"""

import importlib
import os
import sys

from grpo_launch.worker.hooks import after_import


def install():
    for package in filter(None, os.environ.get("CPU_STACK_HIDE", "").split(",")):
        sys.modules[package] = None  # as if it were not installed
    for module, patch in PATCHES.items():
        after_import(module, patch)


def _hide_real_gpus(torch):
    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 0


def _treat_ranks_as_gpus(state):
    """accelerate turns FSDP on for GPU ranks only, and gives CPU ranks no backend unless `use_cpu` is set."""
    prepare_backend = state.PartialState._prepare_backend

    def prepare_gloo(self, cpu=False, *args, **kwargs):
        if cpu or "LOCAL_RANK" not in os.environ:
            return prepare_backend(self, cpu, *args, **kwargs)
        self.device = state.torch.device("cpu")
        return "gloo", state.DistributedType.MULTI_GPU

    state.PartialState._prepare_backend = prepare_gloo


def _allow_bf16(training_args):
    training_args.is_torch_bf16_gpu_available = lambda: True


def _reduce_over_gloo(comm):
    """DeepSpeed's own fallback, in place of a shared-memory op that takes 40 seconds to compile."""
    comm.build_shm_op = lambda: None


def _use_the_runner_without_triton(platform):
    import torch

    platform.CpuPlatform.get_cpu_architecture = classmethod(lambda cls: platform.CpuArchEnum.OTHER)
    platform.CpuPlatform.import_kernels = classmethod(lambda cls: None)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def _leave_the_page_cache_out(resources):
    """A container's usage counts cached files, so after enough other tests vLLM would find no room for its pool."""
    resources.get_cgroup_memory_usage = lambda: None


def _process_images_with_pillow(_vllm):
    """vLLM imports Gemma's processor for torchvision, which does not load beside this torch."""

    def offer_the_other(package):
        pillow = importlib.import_module(f"{package.__name__}.image_processing_pil_gemma3")
        pillow.Gemma3ImageProcessor = pillow.Gemma3ImageProcessorPil
        sys.modules[f"{package.__name__}.image_processing_gemma3"] = pillow

    after_import("transformers.models.gemma3", offer_the_other)


def _supply_kernels(ops):
    from stand_ins.kernels import KERNELS

    for kernel in KERNELS:
        assert hasattr(ops, kernel.__name__), kernel.__name__
        setattr(ops, kernel.__name__, kernel)


def _use_native_rotary_embedding(rotary):
    rotary.RotaryEmbedding.forward_cpu = rotary.RotaryEmbedding.forward_native


def _skip_kernel_warmup(warmup):
    warmup.warmup_kernels = lambda *args: None  # there is nothing to compile


def _join_without_nccl(nccl):
    import torch

    from stand_ins.weight_sync import Communicator

    nccl.stateless_init_process_group = Communicator
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *args: None


def _transfer_without_nccl(packed):
    from stand_ins.weight_sync import receive_weights, send_weights

    packed.packed_nccl_broadcast_producer = send_weights
    packed.packed_nccl_broadcast_consumer = receive_weights


def _let_the_client_sync_from_a_cpu(client):
    init_communicator = client.VLLMClient.init_communicator
    client.VLLMClient.init_communicator = lambda self, device=0: init_communicator(self, "cuda")


PATCHES = {
    "torch": _hide_real_gpus,
    "accelerate.state": _treat_ranks_as_gpus,
    "transformers.training_args": _allow_bf16,
    "deepspeed.comm.torch": _reduce_over_gloo,
    "vllm": _process_images_with_pillow,
    "vllm.platforms.cpu": _use_the_runner_without_triton,
    "vllm.utils.cpu_resource_utils": _leave_the_page_cache_out,
    "vllm._cpu_ops": _supply_kernels,
    "vllm.model_executor.layers.rotary_embedding.base": _use_native_rotary_embedding,
    "vllm.v1.worker.cpu.warmup": _skip_kernel_warmup,
    "vllm.distributed.weight_transfer.nccl_common": _join_without_nccl,
    "vllm.distributed.weight_transfer.packed_tensor": _transfer_without_nccl,
    "trl.generation.vllm_client": _let_the_client_sync_from_a_cpu,
}
