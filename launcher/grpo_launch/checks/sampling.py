"""What is sampled, against what the trainer takes to have been sampled."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.safety import has_sampling_seed
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.server import names_a_server
from grpo_launch.estimate.memory.lengths import sampling_limit
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import trl
from grpo_launch.upstream.constraints import corrects_sampling, mapping_of
from grpo_launch.upstream.key import show

IMPORTANCE_RATIO_BIAS = Rule(
    "importance-ratio-bias",
    Severity.WARNING,
    cause="vLLM reports log-probabilities of the distribution that it sampled from, and the trainer of the full one. "
    "Their ratio is then biased at every token, and scales down or masks whole completions.",
    fix="Sample from the full distribution, upgrade TRL and vLLM, or turn vllm_importance_sampling_correction off.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
COMPLETION_LIMIT_OVERRULED = Rule(
    "completion-limit-overruled",
    Severity.WARNING,
    cause="A limit in generation_kwargs wins over max_completion_length. TRL still normalises some losses by "
    "max_completion_length, and sizes older engines by it.",
    fix="Write the limit in max_completion_length alone.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
IDENTICAL_COMPLETIONS = Rule(
    "identical-completions",
    Severity.ERROR,
    cause="A colocated engine is sent each completion as a request of its own. With one seed for all, a group's "
    "completions are identical, every advantage is zero, and nothing is learned.",
    fix="Remove generation_kwargs.seed: TRL seeds a colocated engine itself.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)

# The values at which each leaves the distribution as it is.
_CUTS: dict[str, tuple[object, ...]] = {"top_p": (None, 1), "top_k": (None, 0, -1), "min_p": (None, 0)}
_PENALTIES = {"repetition_penalty": (None, 1), "presence_penalty": (None, 0), "frequency_penalty": (None, 0)}
_GRAMMARS = ("vllm_structured_outputs_regex", "vllm_guided_decoding_regex")
_NESTED = "generation_kwargs"


@check
def importance_ratio(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.script.rollouts.is_custom:  # it chooses how to sample
        return
    if not corrects_sampling(job.value) or not (keys := list(_biasing_keys(job))):
        return
    only_lacks_the_flag = _could_return_candidates(job) and not _returns_candidates(job)
    yield IMPORTANCE_RATIO_BIAS.found(
        f"with {' and '.join(keys)}, vLLM's log-probabilities are not comparable with the trainer's on "
        f"{job.stack.label('trl')} and {job.stack.label('vllm')}",
        help="Set launch.server.return_sampling_mask: true, or vllm_importance_sampling_correction: false."
        if only_lacks_the_flag
        else None,
        keys=[*keys, "vllm_importance_sampling_correction"],
        severity=Severity.ERROR if _is_rejected(job, keys) else None,
    )


@check
def completion_limit(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    name, limit = sampling_limit(job)
    planned = job.settings.max_completion_length
    if limit is not None and limit != planned and not job.script.rollouts.is_custom:
        yield COMPLETION_LIMIT_OVERRULED.found(
            f"{_NESTED}.{name} is {limit:,}, and wins over max_completion_length ({show(planned)})",
            keys=[f"{_NESTED}.{name}", "max_completion_length"],
        )


@check
def sampling_seed(context: CheckContext) -> Iterator[Finding]:
    job, key = context.job, f"{_NESTED}.seed"
    if (
        job.engine
        and job.engine.mode is EngineMode.COLOCATE
        and has_sampling_seed(job)
        and not job.script.rollouts.is_custom
    ):
        others = {name: value for name, value in mapping_of(job.value, _NESTED).items() if name != "seed"}
        yield IDENTICAL_COMPLETIONS.found(
            f"with {key}, a colocated engine gives every completion of a group the same text",
            keys=[key, "vllm_mode"],
            suggestion=Change("a group's completions differ", {_NESTED: others}),
        )


def _biasing_keys(job: Job) -> Iterator[str]:
    nested = mapping_of(job.value, _NESTED)
    if job.stack.has(trl.ENGINE_RETURNS_RAW_LOGPROBS):
        yield from ["temperature"] * (job.value("temperature") != 1)
        return
    if nested.get("temperature", job.value("temperature")) != job.value("temperature"):  # the trainer divides by this
        yield f"{_NESTED}.temperature"
    # The trainer asks for the candidates only on the strength of its own keys.
    has_candidates = _returns_candidates(job) and any(job.value(name) not in neutral for name, neutral in _CUTS.items())
    for name, neutral in {**({} if has_candidates else _CUTS), **_PENALTIES}.items():
        own = job.value(name) if name in job.keys else None  # some only vLLM knows
        if nested.get(name, own) not in neutral:
            yield f"{_NESTED}.{name}" if name in nested else name
    if not has_candidates:
        yield from (name for name in _GRAMMARS if job.value(name))


def _could_return_candidates(job: Job) -> bool:
    is_colocated = job.engine_mode is EngineMode.COLOCATE
    return job.stack.has(*trl.SAMPLING_MASK) and (is_colocated or job.stack.has(trl.SERVER_SAMPLING_MASK))


def _returns_candidates(job: Job) -> bool:
    """Whether vLLM says what each token was sampled from. A server that the user runs is taken to."""
    is_our_server = job.engine_mode is EngineMode.SERVER and not names_a_server(job)
    is_asked = not is_our_server or job.written("launch.server.return_sampling_mask") is True
    return _could_return_candidates(job) and is_asked


def _is_rejected(job: Job, keys: list[str]) -> bool:
    return job.stack.has(trl.GRAMMAR_NEEDS_SAMPLING_MASK) and any(key in _GRAMMARS for key in keys)
