"""The plan's KV cache against vLLM's own configuration and planning code, which run without a GPU.

vLLM's side runs in a process of its own, since importing it changes torch and the environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from grpo_launch.config.engine import Engine, EngineArguments, EngineMode
from grpo_launch.estimate.memory.engine import engine_memory
from grpo_launch.units import GIB
from tests.builders import make_machine, make_stack
from tests.model_configs import make_model, write_model

POOL_BYTES = 60 * GIB + 12345


@dataclass(frozen=True)
class Case:
    model: str
    arguments: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)

    @property
    def name(self):
        return " ".join([self.model, *(f"{key}={value}" for key, value in self.arguments.items()), *self.changes])

    @property
    def all_arguments(self):
        return {"max_num_batched_tokens": 4096, "max_num_seqs": 16, "block_size": 16, **self.arguments}


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
CASES = [
    Case("qwen3-8b"),
    Case("qwen3-8b", {"max_model_len": 4096}),
    Case("qwen3-8b", {"max_model_len": 1000, "block_size": 64, "kv_cache_dtype": "fp8"}),
    Case("qwen3-8b", {"dtype": "float32", "tensor_parallel_size": 4}),
    Case("qwen3-8b", changes=YARN),
    Case("qwen3-0.6b", changes={"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    Case("qwen2.5-1.5b", {"tensor_parallel_size": 4}),  # more GPUs than KV heads
    Case("llama-3.1-8b"),
    Case("llama-3.2-1b", changes={"max_position_embeddings": 8192, "model_max_length": 131072}),
    Case("mistral-7b"),
    Case("mistral-7b", {"max_model_len": 2048}),
    Case("gemma-2-2b", changes={"torch_dtype": "float32"}),
    Case("gemma-3-1b"),
    Case("gemma-3-1b", {"max_model_len": 4000}, {"num_hidden_layers": 34, "sliding_window": 1024}),
    Case("gpt-oss-20b", changes={"quantization_config": None}),
    Case("deepseek-v2-lite", {"tensor_parallel_size": 2}),
    Case("llama-4-scout-text", {"tensor_parallel_size": 4, "max_model_len": 65536}),
    Case("qwen3-next-80b", {"tensor_parallel_size": 2}),
]


def planned(case):
    def with_pool(pool_bytes):
        arguments = EngineArguments(**case.all_arguments, kv_cache_memory_bytes=pool_bytes)
        engine = Engine(EngineMode.SERVER, arguments, "share", None, None)
        return engine_memory(engine, make_model(case.model, **case.changes), make_machine().gpus[0], make_stack(), 0)

    memory = with_pool(POOL_BYTES)
    return {
        "max_model_len": memory.max_model_len,
        "KV bytes per token": memory.kv_bytes_per_token,
        "blocks": memory.kv_blocks,
        "smallest pool": _smallest(lambda pool_bytes: with_pool(pool_bytes).holds_one_request()),
    }


def references():
    """vLLM's figures for each of CASES."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "VLLM_CACHE_ROOT": folder, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "tests.oracles.kv_cache", folder]
        result = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
        return json.loads(Path(folder, "figures.json").read_text())


def rows():
    """(name, planned, reference)."""
    return [
        (f"{case.name}: {figure}", value, reference[figure])
        for case, reference in zip(CASES, references(), strict=True)
        for figure, value in planned(case).items()
    ]


def _smallest(is_enough):
    too_small, enough = 0, 1024 * GIB
    while enough - too_small > 1:
        middle = (too_small + enough) // 2
        too_small, enough = (too_small, middle) if is_enough(middle) else (middle, enough)
    return enough


def _vllm_config(case, folder):
    from vllm import config

    arguments = case.all_arguments
    model = config.ModelConfig(
        str(write_model(folder, case.model, **case.changes)),
        skip_tokenizer_init=True,
        dtype=arguments.get("dtype", "auto"),
        max_model_len=arguments.get("max_model_len"),
        enforce_eager=True,
    )
    scheduler = config.SchedulerConfig(
        max_model_len=model.max_model_len,
        is_encoder_decoder=False,
        max_num_batched_tokens=arguments["max_num_batched_tokens"],
        max_num_seqs=arguments["max_num_seqs"],
    )
    return config.VllmConfig(
        model_config=model,
        scheduler_config=scheduler,
        cache_config=config.CacheConfig(
            block_size=arguments["block_size"], cache_dtype=arguments.get("kv_cache_dtype", "auto")
        ),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=arguments.get("tensor_parallel_size", 1), distributed_executor_backend="mp"
        ),
    )


def _layer_configs(config):
    """What each layer's get_kv_cache_config returns, which cannot be called without building the model."""
    from vllm.model_executor.models import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

    model, cache = config.model_config, config.cache_config
    if model.is_hybrid:
        current_platform._align_hybrid_block_size(config, TritonAttentionBackend)
    spec = (MLAAttentionSpec if model.use_mla else AttentionSpec)(
        block_size=cache.block_size,
        num_kv_heads=model.get_num_kv_heads(config.parallel_config),
        head_size=model.get_head_size(),
        dtype=kv_cache_dtype_str_to_dtype(cache.cache_dtype, model),
    )

    def layer_config(kind):
        if kind == "sliding_attention":
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=model.get_sliding_window())
        if kind == "chunked_attention":
            return managers.ChunkedLocalAttentionManager.layer_config(
                spec, attention_chunk_size=model.attention_chunk_size
            )
        if kind == "linear_attention":
            model_class, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
            state = MambaSpec(
                shapes=model_class.get_mamba_state_shape_from_config(config),
                dtypes=model_class.get_mamba_state_dtype_from_config(config),
                block_size=cache.mamba_block_size,
                page_size_padded=cache.mamba_page_size_padded,
            )
            return managers.MambaManager.layer_config(state, enable_prefix_caching=cache.enable_prefix_caching)
        return managers.FullAttentionManager.layer_config(spec)

    text = model.hf_text_config
    uniform = "sliding_attention" if model.get_sliding_window() else "full_attention"
    kinds = getattr(text, "layer_types", None) or [uniform] * text.num_hidden_layers
    attending = sum(kind != "linear_attention" for kind in kinds)
    layers = {f"model.layers.{index}.attn": layer_config(kind) for index, kind in enumerate(kinds)}
    return layers, attending * spec.page_size_bytes // spec.block_size


def _reference(case, folder):
    from vllm.v1.attention.backends.utils import record_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs

    config = _vllm_config(case, folder)
    layers, bytes_per_token = _layer_configs(config)
    record_kv_cache_layout(config.cache_config, "LBNHC")
    groups = get_global_kv_cache_groups(config, [layers])

    def blocks(pool_bytes):
        try:
            return get_kv_cache_configs(config, [layers], [pool_bytes], groups)[0].num_blocks
        except ValueError:
            return 0

    smallest_pool = _smallest(blocks)
    return {
        "max_model_len": config.model_config.max_model_len,
        "KV bytes per token": bytes_per_token,
        "blocks": blocks(POOL_BYTES),
        "smallest pool": smallest_pool,
    }


def _main(folder):
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    current_platform.device_type = "cpu"
    current_platform.support_hybrid_kv_cache = lambda: True  # as CUDA answers
    registry._run_in_subprocess = lambda inspect: inspect()  # else one interpreter for each architecture
    figures = [_reference(case, folder / str(index)) for index, case in enumerate(CASES)]
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
