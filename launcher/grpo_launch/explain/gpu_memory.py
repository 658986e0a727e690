"""A GPU that ran out of memory: the figures, the phase, and what fixes it in that phase."""

import re
from dataclasses import dataclass

from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.explain.lines import lines_of
from grpo_launch.explain.signature import Clue, Clues, LogMatch, figure
from grpo_launch.findings import Finding
from grpo_launch.units import GIB, MIB

_SIZE = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) (bytes|KiB|MiB|GiB)"
_UNIT_BYTES = {"bytes": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB}
_EXCERPT_LINES = 100
_SHARE = "vllm_gpu_memory_utilization"
_TENSOR_PARALLEL = "vllm_tensor_parallel_size"
_BATCH = "per_device_train_batch_size"
_SPLIT = f"Halve {_BATCH} and double gradient_accumulation_steps, which keeps the batch"


@dataclass(frozen=True)
class GpuOverflow:
    """`None` is what the log does not say."""

    gpu: int | None  # as that process numbers them, among its visible devices
    tried_bytes: int | None
    in_use_bytes: int | None  # by that process
    free_bytes: int | None
    capacity_bytes: int | None
    unused_bytes: int | None  # reserved by torch, in pieces that are too small
    phase: Phase | None

    @property
    def needed_bytes(self) -> int | None:
        """A lower bound on what that process needed."""
        return None if self.in_use_bytes is None else self.in_use_bytes + (self.tried_bytes or 0)


@dataclass(frozen=True)
class _Stage:
    functions: str  # a pattern for the frames that show it
    when: str
    help: str
    keys: tuple[str, ...]


# A traceback holds the outer frames of several, so the more particular come first.
_STAGES = {
    Phase.ENGINE_START: _Stage(
        r"_allocate_kv_cache\w*|initialize_(?:kv_)?cache|_init_cache_engine|_init_vllm|from_engine_args|capture_model",
        "as vLLM started",
        f"Lower {_SHARE}: it is a share of the whole GPU, whatever the trainer holds there",
        (_SHARE,),
    ),
    Phase.WEIGHT_SYNC: _Stage(
        r"_move_model_to_vllm|sync_weights|wake_up",
        "as vLLM woke or took the new weights",
        f"Lower {_SHARE}, which must fit beside the optimizer's state and the weights that ZeRO-3 gathers",
        (_SHARE,),
    ),
    Phase.SAVE: _Stage(
        r"save_model|_save_checkpoint|save_pretrained",
        "while saving",
        f"Lower {_SHARE}, to leave room for the weights that are gathered",
        (_SHARE,),
    ),
    Phase.OPTIMIZER_STEP: _Stage(
        r"_init_group|\w*tensor_adamw?|_optimizer_step|_take_model_step|initialize_optimizer_states"
        r"|_setup_for_real_optimizer|_configure_optimizer",
        "for the optimizer's state",
        f"Shard it (launch.strategy: zero3), offload it (launch.offload: optimizer) or lower {_SHARE}; "
        "a smaller batch will not help",
        ("launch.strategy", _SHARE),
    ),
    Phase.BACKWARD: _Stage(
        r"backward|_?compute_loss",
        "in a training pass",
        f"{_SPLIT}; turn gradient_checkpointing on; or lower {_SHARE}",
        (_BATCH, _SHARE),
    ),
    Phase.SCORE: _Stage(
        r"_get_per_token_logps\w*|selective_log_softmax|_calculate_rewards",
        "while scoring the completions",
        f"{_SPLIT}, or lower {_SHARE}",
        (_BATCH, _SHARE),
    ),
    Phase.GENERATE: _Stage(
        r"generate|execute_model",
        "while generating",
        f"Lower {_SHARE}; without vLLM, generate fewer completions at once (steps_per_generation)",
        (_SHARE,),
    ),
    Phase.LOAD: _Stage(
        r"from_pretrained|_move_model_to_device|prepare_model|prepare_deepspeed",
        "while loading a model",
        "Load it in bfloat16, or shard it with launch.strategy: zero3",
        ("launch.strategy",),
    ),
}
_ANY_STAGE = _Stage("", "", f"{_SPLIT}; lower {_SHARE}; or shard with launch.strategy: zero3", (_BATCH, _SHARE))
_ENGINE_WEIGHTS = _Stage(
    "load_model",
    "as vLLM loaded its weights",
    f"Spread them over more GPUs with {_TENSOR_PARALLEL}, since vLLM's share does not bound them",
    (_TENSOR_PARALLEL,),
)
_IN_THE_ENGINE = _Stage(
    "",
    "in vLLM's own process",
    f"Lower {_SHARE}, to leave room for what vLLM does not profile, such as the weights that it is sent",
    (_SHARE,),
)


def overflow_in(log_match: LogMatch) -> GpuOverflow:
    def size(*patterns: str) -> int | None:
        matches = (re.search(pattern.format(_SIZE), log_match.text) for pattern in patterns)
        return next((int(float(match[1]) * _UNIT_BYTES[match[2]]) for match in matches if match), None)

    gpu = re.search(r"GPU ([0-9]{1,4})\b", log_match.text)
    return GpuOverflow(
        gpu=int(gpu[1]) if gpu else None,
        tried_bytes=size("Tried to allocate {}"),
        in_use_bytes=size("this process has {} memory", "{} reserved in total"),
        free_bytes=size("of which {} is free", "{} free"),
        capacity_bytes=size("total capaci?ty of {}", "{} total capacity"),
        unused_bytes=size("{} is reserved by PyTorch but unallocated"),
        phase=_phase(log_match),
    )


def describe_overflow(log_match: LogMatch, clues: Clues) -> Finding:
    overflow = overflow_in(log_match)
    stage = _stage(log_match, overflow.phase, clues)
    message = f"{'a GPU' if overflow.gpu is None else f'GPU {overflow.gpu}'} ran out of memory {stage.when}".strip()
    if overflow.tried_bytes is not None:
        message += f": {_size(overflow.tried_bytes)} more was needed"
    if overflow.free_bytes is not None and overflow.capacity_bytes is not None:
        message += f", with {_size(overflow.free_bytes)} of {_size(overflow.capacity_bytes)} free"
    if overflow.in_use_bytes is not None:
        message += f" and {_size(overflow.in_use_bytes)} in use by this process"
    if overflow.phase in (Phase.ENGINE_START, None) and figure(
        clues, Clue.ENGINE_PROFILE, r"weights take (0\.00) ?GiB"
    ):
        return _profiled_another_gpu(message, clues)
    help = f"{stage.help}. `grpo-launch RECIPE --dry-run` shows what fits."
    return OUT_OF_MEMORY.found(message, help=help, keys=stage.keys, notes=_notes(overflow))


def _stage(log_match: LogMatch, phase: Phase | None, clues: Clues) -> _Stage:
    is_the_engines = log_match.is_a_servers(clues) or "EngineCore" in log_match.line.writer
    if (is_the_engines or phase is Phase.ENGINE_START) and _ENGINE_WEIGHTS.functions in _functions(log_match):
        return _ENGINE_WEIGHTS
    return _IN_THE_ENGINE if is_the_engines else _STAGES[phase] if phase else _ANY_STAGE


def _profiled_another_gpu(message: str, clues: Clues) -> Finding:
    share = figure(clues, Clue.ENGINE_SHARE, r"gpu_memory_utilization \(([0-9.]{1,8})\)")
    pool = figure(clues, Clue.ENGINE_PROFILE, r"KV Cache is ([0-9.]{1,12}) ?GiB")
    return OUT_OF_MEMORY.found(
        f"{message}. vLLM profiled the wrong GPU and saw 0.00 GiB of weights, so its KV cache took the whole share"
        f"{f' ({pool} GiB)' if pool else ''} on top of the real weights",
        help=f"Lower {_SHARE}{f' from {share}' if share else ''} by the part of the GPU that the weights and "
        "activations take, or upgrade to vllm 0.7.3 or later, which profiles the GPU that it is given.",
        keys=[_SHARE],
    )


def _notes(overflow: GpuOverflow) -> list[str]:
    notes = []
    if overflow.capacity_bytes and overflow.in_use_bytes and overflow.free_bytes is not None:
        others_bytes = overflow.capacity_bytes - overflow.in_use_bytes - overflow.free_bytes
        if others_bytes > 2 * GIB:  # more than a CUDA context, which an older torch does not count as its own
            notes.append(f"other processes held {_size(others_bytes)} of this GPU; see `nvidia-smi`")
    if overflow.unused_bytes and overflow.tried_bytes and overflow.unused_bytes > max(overflow.tried_bytes, GIB):
        notes.append(
            f"torch held {_size(overflow.unused_bytes)} in unusable pieces: PYTORCH_CUDA_ALLOC_CONF="
            "expandable_segments:True helps, but older vLLM refuses it in sleep mode"
        )
    return notes


def _functions(log_match: LogMatch) -> list[str]:
    if log_match.chain and log_match.chain[0].frames:
        return [frame.function for frame in log_match.chain[0].frames]
    excerpt = lines_of(log_match.before, log_match.line.writer)[-_EXCERPT_LINES:]  # it starts within the traceback
    return re.findall(r", line [0-9]{1,9}, in (\w{1,80})", "\n".join(excerpt))


def _phase(log_match: LogMatch) -> Phase | None:
    functions = _functions(log_match)
    shown = (phase for phase, stage in _STAGES.items() if any(re.fullmatch(stage.functions, f) for f in functions))
    return next(shown, None)


def _size(size_bytes: int) -> str:
    """As torch writes it, so that the figures can be found in the log."""
    return f"{size_bytes / GIB:.2f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.2f} MiB"
