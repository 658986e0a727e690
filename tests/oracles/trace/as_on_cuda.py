"""Makes the places where a CPU allocates differently from a GPU allocate as the GPU does."""

import contextlib
import importlib
import importlib.util
import types

import psutil
import torch
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers import modeling_flash_attention_utils as flash


def install():
    functional.scaled_dot_product_attention = _scaled_dot_product_attention
    functional.dropout = _dropout
    torch.pow = _in_float32_under_autocast(torch.pow)
    torch.Tensor.cuda = lambda tensor: tensor
    optimizer = importlib.import_module("torch.optim.optimizer")
    optimizer._get_foreach_kernels_supported_devices = lambda: ["cpu"]
    # On a CPU, transformers 4 puts the whole loss under autocast. On a GPU only the model's forward pass is.
    transformers.Trainer.autocast_smart_context_manager = lambda *_, **__: contextlib.nullcontext()
    host = psutil.virtual_memory()._replace(available=2**50)  # else `device_map="auto"` puts large models on disk
    psutil.virtual_memory = lambda: host
    _supply_flash_attention()
    _leave_out_ddp_messages()
    if importlib.util.find_spec("trl.kernels"):
        _take_the_triton_branch()


class _FusedAttention(torch.autograd.Function):
    """Keeps what CUDA's flash and memory-efficient kernels keep. Tensors are (..., tokens, heads, head size)."""

    @staticmethod
    def forward(context, query, key, value, bias):
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
        logsumexp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, bias, output, logsumexp)
        return output

    @staticmethod
    def backward(context, gradient):
        query, key, value, *_ = context.saved_tensors
        accumulator = query.new_empty(query.shape, dtype=torch.float32)
        gradients = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        del accumulator
        return *gradients, None


def _autocast(*tensors):
    return [each.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else each for each in tensors]


def _scaled_dot_product_attention(query, key, value, attn_mask=None, **options):
    query, key, value = _autocast(query, key, value)
    if attn_mask is not None:  # convert_boolean_attn_mask in ATen's attention.cpp
        attn_mask = attn_mask.to(query.dtype)
    return _FusedAttention.apply(*(tensor.transpose(1, 2) for tensor in (query, key, value)), attn_mask).transpose(1, 2)


def _dropout(tensor, p=0.5, training=True, inplace=False):
    """CUDA keeps a mask of bytes, and the CPU one of floats."""
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


def _in_float32_under_autocast(function):
    return lambda tensor, *args: function(tensor.float() if torch.is_autocast_enabled("cpu") else tensor, *args)


def _supply_flash_attention():
    def kernel(query, key, value, **options):
        return _FusedAttention.apply(*_autocast(query, key, value), None)

    takes_a_cache = hasattr(flash, "_flash_with_kvcache_fn")
    flash._lazy_imports = lambda *_, **__: (*[kernel] * (2 + takes_a_cache), flash._pad_input, flash._unpad_input)
    for name in ("_flash_attn_can_dispatch", "_flash_attn_2_can_dispatch"):
        setattr(transformers.PreTrainedModel, name, lambda *_, **__: True)
    transformers.modeling_utils.is_flash_attn_2_available = lambda: True
    transformers.modeling_utils.is_kernels_available = lambda: False


def _leave_out_ddp_messages():
    """The imagined ranks send no answer. DDP's buckets are filled all the same."""
    construct = DistributedDataParallel.__init__

    def construct_without_messages(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = construct_without_messages


def _take_the_triton_branch():
    """Its kernels work in place, so leaving them out changes no allocation."""

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: None

    utils = importlib.import_module("trl.trainer.utils")
    utils._use_triton = utils._supports_trl_loss_kernel = lambda *_: True
    name = next(filter(importlib.util.find_spec, ["trl.kernels.chunked_logprob", "trl.kernels.logprob_entropy"]))
    head = importlib.import_module(name)
    head._use_triton = utils._use_triton
    head._forward_kernel = head._backward_kernel = Kernel()
    head.triton = types.SimpleNamespace(cdiv=lambda size, block: -(-size // block))
    head._addmm_fp32 = lambda *_: None  # CUDA multiplies 16-bit operands straight into float32
