"""One generation in vLLM. An iteration reads the weights once, and the cache of every sequence that is running."""

from grpo_launch.config.engine import Engine, EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.engine import EngineMemory
from grpo_launch.estimate.memory.training.loading import HALF
from grpo_launch.estimate.time import constants
from grpo_launch.estimate.time.hardware import Hardware
from grpo_launch.estimate.time.lengths import Distribution
from grpo_launch.estimate.time.work import work_of
from grpo_launch.facts.model import Model
from grpo_launch.units import ceil_div


def generation_seconds(
    job: Job,
    model: Model,
    memory: EngineMemory,
    hardware: Hardware,
    prompt_tokens: float,
    completions: Distribution,
    *,
    is_v0: bool,
) -> float:
    assert job.engine is not None
    arguments, batch, work = job.engine.arguments, job.batch, work_of(model)
    shards, layers = arguments.tensor_parallel_size, len(model.layers)
    sequences = ceil_div(batch.completions_per_generation, _engine_count(job, job.engine))
    mean_tokens = completions.mean
    decoded_tokens = sequences * mean_tokens
    # A group's prompt is computed once, and then found in the cache.
    prefilled_tokens = ceil_div(sequences, batch.num_generations) * prompt_tokens

    # All engines wait for the longest completion of any. Sequences that find no room run in further waves.
    held = max(1, min(sequences, memory.max_num_seqs, memory.concurrent_requests(round(prompt_tokens + mean_tokens))))
    iterations = completions.longest_of(batch.completions_per_generation) + (sequences / held - 1) * mean_tokens

    weight_bytes = memory.weights_bytes * arguments.pipeline_parallel_size
    weight_bytes_read = iterations * weight_bytes * work.read_fraction(decoded_tokens / iterations)
    decode_flops = decoded_tokens * (work.layer_flops + work.head_flops)
    prefill_flops = prefilled_tokens * (work.layer_flops + work.attention_flops(prompt_tokens / 2))
    cached_tokens = work.attended_tokens(prompt_tokens + completions.mean_position) / max(1, work.attended_tokens(1))
    cache_bytes_read = decoded_tokens * cached_tokens * memory.kv_bytes_per_token * arguments.pipeline_parallel_size
    seconds = (
        max(weight_bytes_read / hardware.memory_bytes, hardware.matmul_seconds(decode_flops / shards, HALF))
        + cache_bytes_read / hardware.memory_bytes
        + hardware.matmul_seconds(prefill_flops / shards, HALF)
    )
    if shards > 1:  # two all-reduces in every layer
        reduced_bytes = (decoded_tokens + prefilled_tokens) * model.hidden_size * HALF
        seconds += (
            2 * layers * (iterations * hardware.latency_seconds + 2 * hardware.gather_seconds(reduced_bytes, shards))
        )

    layer_seconds = constants.V0_LAYER_SECONDS if is_v0 else constants.V1_LAYER_SECONDS
    token_seconds = constants.V0_TOKEN_SECONDS if is_v0 else constants.V1_TOKEN_SECONDS
    seconds += iterations * layers * layer_seconds + decoded_tokens * token_seconds
    # Without CUDA graphs the host launches every kernel, which are fused and so about half as many as transformers'.
    return max(seconds, iterations * layers * constants.LAYER_LAUNCH_SECONDS / 2 * arguments.enforce_eager)


def _engine_count(job: Job, engine: Engine) -> int:
    if engine.mode is EngineMode.COLOCATE:
        return max(1, job.ranks // engine.arguments.tensor_parallel_size)
    return engine.arguments.data_parallel_size
