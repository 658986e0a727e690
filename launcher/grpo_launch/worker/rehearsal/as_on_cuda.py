"""Makes the places where a CPU allocates differently from a GPU allocate as the GPU does."""

import contextlib
import importlib
import importlib.util
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from grpo_launch.upstream.torch import EFFICIENT_ATTENTION_SHARES_NO_KEYS
from grpo_launch.worker.rehearsal.hollow_tensors import is_hollow
from grpo_launch.worker.wrapping import around, do_nothing


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Keeps what CUDA's flash and memory-efficient kernels keep. Tensors are (..., tokens, heads, head size)."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, bias: Any) -> Any:
        output = query.new_zeros((*query.shape[:-1], value.shape[-1]))
        logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, bias, output, logsumexp)
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        query, key, value, *_ = context.saved_tensors
        accumulator = query.new_empty(query.shape, dtype=torch.float32)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in (query, key, value)]
        del accumulator
        return *gradients, None


def _autocast(*tensors: Any) -> list[Any]:
    return [each.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else each for each in tensors]


def _falls_back_to_math(query: Any, key: Any) -> bool:
    has_flash = query.dtype != torch.float32 and torch.backends.cuda.flash_sdp_enabled()
    shares_keys = key.shape[-3] < query.shape[-3]
    return bool(shares_keys and not has_flash and EFFICIENT_ATTENTION_SHARES_NO_KEYS.covers(str(torch.__version__)))


def _use_cudas_operations(functional: Any) -> None:
    @around(functional, "scaled_dot_product_attention")
    def _(attend: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_hollow(query):
            return attend(query, key, value, attn_mask, *args, **kwargs)
        query, key, value = _autocast(query, key, value)
        if _falls_back_to_math(query, key):
            with torch.autocast("cpu", enabled=False):
                return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]
        if attn_mask is not None:  # convert_boolean_attn_mask in ATen's attention.cpp
            attn_mask = attn_mask.to(query.dtype)
        return _FusedAttention.apply(*(each.transpose(1, 2) for each in (query, key, value)), attn_mask).transpose(1, 2)

    @around(functional, "dropout")  # CUDA keeps a mask of bytes, and the CPU one of floats
    def _(_dropout: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(input, p, True)[0] if training and p else input

    @around(functional, "layer_norm")  # CUDA's autocast widens it, and the CPU's does not
    def _(
        normalize: Any, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        if torch.is_autocast_enabled("cpu"):
            input, weight, bias = (each if each is None else each.float() for each in (input, weight, bias))
        return normalize(input, normalized_shape, weight, bias, eps)

    @around(torch, "pow")
    def _(power: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        is_widened = torch.is_autocast_enabled("cpu") and torch.is_tensor(input)
        return power(input.float() if is_widened else input, *args, **kwargs)


def _step_all_parameters_at_once(optimizer: Any) -> None:
    optimizer._get_foreach_kernels_supported_devices = lambda: ["cpu"]


def _train_as_on_a_device(trainer: Any) -> None:
    _leave_the_loss_out_of_autocast(trainer)

    @around(trainer.Trainer, "_prepare_input")  # moving a processor's pixels to the GPU copies them
    def _(prepare: Any, self: Any, data: Any) -> Any:
        moved = prepare(self, data)
        return moved.clone() if moved is data and torch.is_tensor(data) else moved


def _leave_the_loss_out_of_autocast(trainer: Any) -> None:
    """On a CPU, transformers 4 puts the whole loss under autocast. On a GPU only the model's forward pass is."""
    trainer.Trainer.autocast_smart_context_manager = lambda *_, **__: contextlib.nullcontext()


def _autocast_to_float16(accelerate: Any) -> None:
    """On a CPU, accelerate passes over fp16. The scaler stays off, as hollow gradients cannot tell an overflow."""

    @around(accelerate.Accelerator, "__init__")
    def _(construct: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        construct(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16" and accelerator.distributed_type != "DEEPSPEED":
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", enabled=False)


def _let_deepspeed_use_float16(accelerators: Any) -> None:
    accelerators.CPU_Accelerator.is_fp16_supported = lambda _: True


def _supply_flash_attention(modeling: Any) -> None:
    def kernel(query: Any, key: Any, value: Any, *_: Any, softcap: float = 0, s_aux: Any = None, **__: Any) -> Any:
        """transformers refuses soft caps and sinks unless the signature names them."""
        return _FusedAttention.apply(*_autocast(query, key, value), None)

    flash: Any = importlib.import_module("transformers.modeling_flash_attention_utils")
    if hasattr(flash, "_lazy_imports"):
        takes_a_cache = hasattr(flash, "_flash_with_kvcache_fn")
        flash._lazy_imports = lambda *_, **__: (*[kernel] * (2 + takes_a_cache), flash._pad_input, flash._unpad_input)
    else:  # it took these from flash_attn as it was imported
        flash.flash_attn_func = flash.flash_attn_varlen_func = kernel
        flash._flash_supports_window_size = True
        flash._upad_input = lambda query, key, value, *_: (query, key, value, None, (None, None), (None, None))
        flash.pad_input = lambda output, *_: output

        def enable(_cls: type, config: Any, *_args: Any, **_kwargs: Any) -> Any:
            config._attn_implementation = "flash_attention_2"
            return config

        modeling.PreTrainedModel._check_and_enable_flash_attn_2 = classmethod(enable)
    for name in ("_flash_attn_can_dispatch", "_flash_attn_2_can_dispatch", "_flash_attn_3_can_dispatch"):
        setattr(modeling.PreTrainedModel, name, lambda *_, **__: True)
    modeling.is_flash_attn_2_available = lambda: True
    modeling.is_kernels_available = lambda *_, **__: False


def _take_the_triton_branch(utils: Any) -> None:
    """Its kernels work in place, so leaving them out changes no allocation."""

    class Kernel:
        def __getitem__(self, grid: object) -> Callable[..., None]:
            return do_nothing

    if not importlib.util.find_spec("trl.kernels"):
        return
    utils._use_triton = utils._supports_trl_loss_kernel = lambda *_: True
    name = next(filter(importlib.util.find_spec, ["trl.kernels.chunked_logprob", "trl.kernels.logprob_entropy"]))
    head: Any = importlib.import_module(name)
    head._use_triton = utils._use_triton
    head._forward_kernel = head._backward_kernel = Kernel()
    head.triton = types.SimpleNamespace(cdiv=lambda size, block: -(-size // block))
    head._addmm_fp32 = do_nothing  # CUDA multiplies 16-bit operands straight into float32


def _never_overflow(optimizers: Any) -> None:
    """Hollow gradients hold whatever was in memory. After a NaN, DeepSpeed would skip the step and make no states."""
    optimizers.DeepSpeedOptimizer.overflow = property(lambda _: False, do_nothing)


PATCHES: Mapping[str, Callable[[Any], None]] = {
    "accelerate.accelerator": _autocast_to_float16,
    "deepspeed.accelerator.cpu_accelerator": _let_deepspeed_use_float16,
    "deepspeed.runtime.base_optimizer": _never_overflow,
    "torch.nn.functional": _use_cudas_operations,
    "torch.optim.optimizer": _step_all_parameters_at_once,
    "transformers.modeling_utils": _supply_flash_attention,
    "transformers.trainer": _train_as_on_a_device,
    "trl.trainer.utils": _take_the_triton_branch,
}
