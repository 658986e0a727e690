"""The plan against vLLM start-ups on real GPUs, as other people logged them.

The figures are from github.com/llm-d-incubation/llm-d-planner (accuracy/results): vllm serve on an H100 of 79.19 GiB,
with gpu_memory_utilization 0.95 and max_model_len 8192. The formulas were developed with these logs in view.
"""

from grpo_launch.config.engine import Engine, EngineArguments, EngineMode
from grpo_launch.estimate.memory.constants import CUDA_CONTEXT_BYTES
from grpo_launch.estimate.memory.engine import engine_memory
from grpo_launch.units import GIB
from tests.builders import make_machine, make_stack
from tests.model_configs import make_model

# model, vLLM, tensor parallel size, dtype, weights in GiB, pool in GiB
LOGS = [
    ("llama-3.1-8b", "0.19.0", 1, "auto", 14.99, 58.11),
    ("llama-3.1-8b", "0.19.0", 1, "float32", 29.98, 42.80),
    ("llama-3.1-8b", "0.19.0", 4, "auto", 3.77, 67.44),
    ("qwen2.5-7b", "0.19.0", 2, "auto", 7.12, 63.84),
    ("qwen3-14b", "0.16.0", 1, "auto", 27.52, 41.94),
    ("qwen3-14b", "0.17.0", 1, "auto", 27.52, 45.34),
    ("qwen3-30b-a3b", "0.19.0", 1, "auto", 56.88, 15.41),
    ("mixtral-8x7b", "0.19.0", 2, "auto", 43.51, 28.44),
    ("deepseek-v2-lite", "0.19.0", 1, "auto", 29.43, 43.61),
    ("gemma-2-2b", "0.19.0", 1, "auto", 4.90, 66.47),
    ("gemma-3-4b", "0.19.0", 1, "auto", 8.58, 62.51),
    ("gpt-oss-20b", "0.19.0", 1, "auto", 13.64, 58.47),
    ("llama-4-scout", "0.19.0", 4, "auto", 53.12, 16.75),
]


def planned(model, release, tensor_parallel_size, dtype):
    arguments = EngineArguments(
        gpu_memory_utilization=0.95, max_model_len=8192, tensor_parallel_size=tensor_parallel_size, dtype=dtype
    )
    engine = Engine(EngineMode.SERVER, arguments, "share", None, None)
    gpu = make_machine(gib=79.19).gpus[0]
    return engine_memory(engine, make_model(model), gpu, make_stack(vllm=release), CUDA_CONTEXT_BYTES)


def rows():
    """(name, planned, reference), in bytes."""
    found = []
    for model, release, size, dtype, weights_gib, pool_gib in LOGS:
        memory, name = planned(model, release, size, dtype), f"{model} vllm {release} tp {size} {dtype}"
        found.append((f"{name}: weights", memory.weights_bytes, int(weights_gib * GIB)))
        found.append((f"{name}: pool", memory.kv_cache_bytes, int(pool_gib * GIB)))
    return found
