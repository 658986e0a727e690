"""The jobs from which `init` searches: the user's keys, laid over TRL's documented practice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from grpo_launch.checks.devices import tensor_parallel_obstacle
from grpo_launch.checks.hardware import oldest
from grpo_launch.checks.ignored_keys import script_ignores
from grpo_launch.config.job import Job
from grpo_launch.config.server import names_a_server
from grpo_launch.estimate.memory.lengths import context_tokens, rounded_length
from grpo_launch.facts import Facts
from grpo_launch.planner.devices import default_ranks, named_gpus
from grpo_launch.planner.dimensions import LARGEST_TENSOR_PARALLEL_SIZE
from grpo_launch.units import ceil_div
from grpo_launch.upstream import hardware, trl
from grpo_launch.upstream.trl.settings import CHECKPOINTING_KEYS

Keys = Mapping[str, Any]

MATH_REWARD = "accuracy_reward"  # that of TRL's quick start

_FULL = {"learning_rate": 1e-6}  # GRPOConfig's default
_LORA = {"use_peft": True, "lora_target_modules": "all-linear", "learning_rate": 1e-5}  # TRL's PEFT guide
_GROUP_SIZE = 8  # GRPOConfig's default
_FEWEST_GROUPS_PER_STEP = 8  # and one for each GPU, as TRL's default batch gives
_LARGEST_MICRO_BATCH = 16
_COMPLETION_TOKENS = 1024
_REASONING_TOKENS = 4096
_DTYPE_KEYS = ("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")


@dataclass(frozen=True)
class StartingPoint:
    job: Job
    keeps_strategy: bool = True  # another starting point covers the other strategies
    is_fallback: bool = False  # for when the others do not fit, or draw a warning


def starting_points(written: Job, facts: Facts, *, lora: bool, vllm: bool) -> Iterator[StartingPoint]:
    job = with_defaults(written, {**(_LORA if lora else _FULL), **_experiment(written, facts)})
    for engine in _engines(job, facts) if vllm else [{"use_vllm": False}]:
        placed = with_defaults(job, engine)
        placed = with_defaults(placed, {"launch.num_processes": placed.stated_ranks or default_ranks(placed, facts)})
        batched = with_defaults(placed, _batch(placed, gpu_count=default_ranks(written, facts)))
        yield from _in_each_precision(batched, facts)


def with_defaults(job: Job, defaults: Keys) -> Job:
    """Of these keys, those that the release has and that are not yet set."""
    known = (key for key in defaults if key in job.keys or key.startswith("launch."))
    return job.with_values({key: defaults[key] for key in known if job.written(key) is None})


def states_dtype(job: Job) -> bool:
    return any(job.written(key) is not None for key in _DTYPE_KEYS)


def _experiment(job: Job, facts: Facts) -> Keys:
    model, tokenizer = facts.model, facts.text.tokenizer
    assert model is not None
    tokens = _REASONING_TOKENS if tokenizer and tokenizer.thinks else _COMPLETION_TOKENS
    if context := context_tokens(job, model):
        tokens = min(tokens, max(1, context - (_prompt_tokens(job, facts) or context // 2)))
    keys = {
        "num_generations": _GROUP_SIZE,
        "max_completion_length": tokens,
        "save_steps": 100,
        "save_total_limit": 2,
        "logging_steps": 1,
        "report_to": "none",
    }
    if job.written("max_steps") is None:  # the default, written out because the whole cost follows it
        keys["num_train_epochs"] = round(job.value("num_train_epochs"))
    if job.value("max_prompt_length") and (prompt_tokens := _prompt_tokens(job, facts)):  # its default cuts prompts
        keys["max_prompt_length"] = prompt_tokens
    if not any(key in job.recipe for key in CHECKPOINTING_KEYS):
        newest = [key for key in CHECKPOINTING_KEYS if key in job.keys][-1:]
        keys |= dict.fromkeys(newest, False)  # until the search needs it
    return {**keys, "reward_funcs": [MATH_REWARD]} if _suits_the_math_reward(job, facts) else keys


def _suits_the_math_reward(job: Job, facts: Facts) -> bool:
    """TRL's other rewards judge only form or length, so on their own they would teach nothing of the task."""
    reward, split = trl.BUILT_IN_REWARDS[MATH_REWARD], facts.text.data and facts.text.data.train
    if job.written("reward_model_name_or_path") or not (job.script.is_trls_own and job.stack.has(reward.versions)):
        return False
    return bool(split and split.chat_prompts and set(reward.required) <= set(split.columns))


def _prompt_tokens(job: Job, facts: Facts) -> int | None:
    return facts.text.longest_prompt_tokens or job.launch.max_prompt_tokens


def _engines(job: Job, facts: Facts) -> Iterator[Keys]:
    """vLLM on the trainer's GPUs, and on up to half of a machine's as a server."""
    assert facts.model is not None
    prompt_tokens, length = _prompt_tokens(job, facts), None
    if prompt_tokens and job.settings.max_completion_length:
        length = rounded_length(prompt_tokens + job.settings.max_completion_length, job, facts.model)
    mode = job.written("vllm_mode")
    on_a_server = {"use_vllm": True, "vllm_mode": "server"}
    if names_a_server(with_defaults(job, on_a_server)):
        yield on_a_server
        return
    if mode != "server" and job.launch.server is None:
        yield {"use_vllm": True, "vllm_mode": "colocate"} | ({"vllm_max_model_length": length} if length else {})
    half = min(len(named_gpus(job, facts)) // 2, LARGEST_TENSOR_PARALLEL_SIZE) if job.num_machines == 1 else 0
    sizes = (size for size in range(half, 0, -1) if not tensor_parallel_obstacle(job, facts.model, size))
    size = next(sizes, None)
    if mode == "server" or job.launch.server is not None or (size and mode is None):
        server = {"launch.server.tensor_parallel_size": size or 1, "launch.server.max_model_len": length}
        yield on_a_server | {key: value for key, value in server.items() if value}


def _batch(job: Job, gpu_count: int) -> Keys:
    """Whole groups, in the largest micro-batch if the search may split it, and otherwise in the smallest."""
    settings, ranks, group = job.settings, job.ranks, job.batch.num_generations
    groups = 1 if settings.use_cpu else max(_FEWEST_GROUPS_PER_STEP, gpu_count)  # a CPU takes minutes for eight
    completions = settings.generation_batch_size or group * groups
    least_rows = ceil_div(completions, ranks)

    def whole_groups(step: int, least: int = 1) -> int:
        return next(each for each in count(least) if each * step * ranks % group == 0)

    if job.written("per_device_train_batch_size") is not None:
        size = job.batch.micro_sequences
    elif not job.stack.has(trl.GENERATION_SPANS_ACCUMULATION):
        size = whole_groups(1)
    elif job.written("gradient_accumulation_steps") is not None or settings.steps_per_generation:
        size = whole_groups(job.batch.steps_per_generation)
    else:
        rows = whole_groups(1, least_rows)
        size = max(each for each in range(1, _LARGEST_MICRO_BATCH + 1) if rows % each == 0)
    steps = settings.steps_per_generation or whole_groups(size, ceil_div(least_rows, size))
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}


def _in_each_precision(job: Job, facts: Facts) -> Iterator[StartingPoint]:
    """16-bit weights would round small updates away, so they start under a strategy that keeps a float32 copy."""
    gpu = oldest(named_gpus(job, facts))
    has_bf16 = not (job.settings.fp16 or job.written("bf16") is False) and (gpu is None or gpu[1] >= hardware.AMPERE)
    half, mixed = ("bfloat16", {"bf16": True}) if has_bf16 else ("float16", {"bf16": False, "fp16": True})
    would_overflow = not has_bf16 and facts.model is not None and facts.model.family.overflows_in_float16
    if job.settings.use_cpu or (would_overflow and not job.written("bf16")):
        half, mixed = "float32", {"bf16": False}
    elif job.written("bf16"):
        half, mixed = "bfloat16", {}

    key = "dtype" if "dtype" in job.keys else "torch_dtype"
    cannot_be_set = script_ignores(job, key) and not job.stack.has(trl.SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS)

    def loading(dtype: str) -> Job:
        return with_defaults(job, mixed if states_dtype(job) or cannot_be_set else {key: dtype, **mixed})

    if job.settings.use_peft or job.settings.use_cpu:  # adapters are float32 beside any model
        yield StartingPoint(loading(half), keeps_strategy=False)
        return
    yield StartingPoint(loading("float32"))
    if job.launch.strategy or job.launcher_config.sharding:
        yield StartingPoint(loading(half))
        return
    has_deepspeed = "deepspeed" in facts.machine.packages or not facts.machine.packages_are_complete
    if has_deepspeed:
        yield StartingPoint(with_defaults(loading(half), {"launch.strategy": "zero2"}), keeps_strategy=False)
    yield StartingPoint(with_defaults(loading(half), {"launch.strategy": "fsdp2"}), is_fallback=has_deepspeed)
