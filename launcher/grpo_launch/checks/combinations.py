"""Features that each work alone, but not together on this release."""

from collections.abc import Iterator

from grpo_launch.checks.ignored_keys import script_ignores
from grpo_launch.checks.registry import Outcome, Situation, check
from grpo_launch.findings import Change, Finding, Kind, Premise, Severity, Skipped
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.sharding import Strategy
from grpo_launch.stack import faults, trl
from grpo_launch.stack.compatibility import is_newer_than_tables
from grpo_launch.stack.rules import corrects_sampling, mapping_of

FSDP_UNSUPPORTED = Kind(
    "fsdp-unsupported",
    Severity.ERROR,
    cause="This release of TRL cannot gather weights that FSDP has sharded, so it cannot send them to vLLM.",
    fix="ZeRO-3, which shards the same states, is used instead.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
QUANTIZED_POLICY = Kind(
    "quantized-policy",
    Severity.ERROR,
    cause="A policy loaded in 4 or 8 bits trains only through adapters, and most releases cannot send it to vLLM.",
    fix="Use PEFT with load_in_4bit on the newest TRL, or load the policy in 16 bits.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.LORA, Premise.ENGINE),
)
ADAPTER_CHECKPOINTING = Kind(
    "adapter-checkpointing",
    Severity.ERROR,
    cause="With adapters, ZeRO-3 needs reentrant gradient checkpointing, and old releases of TRL need the other kind. "
    "The wrong one fails in the first backward pass.",
    fix="use_reentrant is set to the kind that works. Both compute the same gradients.",
    premises=(Premise.SETTINGS, Premise.LORA, Premise.ENGINE),
)
ADAPTER_ON_HEAD = Kind(
    "adapter-on-head",
    Severity.ERROR,
    cause="A fused loss reads the head's weight directly, so an adapter on lm_head would never train. TRL rejects it.",
    fix="Move lm_head from lora_target_modules to lora_modules_to_save.",
    premises=(Premise.SETTINGS, Premise.LORA),
)
SHARDED_REWARD_MODEL = Kind(
    "sharded-reward-model",
    Severity.ERROR,
    cause="ZeRO-3 shards a reward model as it loads, and this release of TRL gives it no engine to gather it.",
    fix="Use ZeRO-2, or a later TRL.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
ADAPTER_DEADLOCK = Kind(
    "adapter-deadlock",
    Severity.WARNING,
    cause="With adapters, a colocated engine's tensor-parallel collectives can race with the gradient all-reduce and "
    "hang, above all without NVLink.",
    fix="Upgrade TRL, or set vllm_tensor_parallel_size to 1.",
    premises=(Premise.SETTINGS, Premise.LORA, Premise.ENGINE),
)
IMPORTANCE_RATIO_BIAS = Kind(
    "importance-ratio-bias",
    Severity.WARNING,
    cause="vLLM reports log-probabilities of the distribution that it sampled from, and the trainer of the full one. "
    "Their ratio is then biased at every token, and scales down or masks whole completions.",
    fix="Sample from the full distribution, upgrade TRL and vLLM, or turn vllm_importance_sampling_correction off.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
ARCHITECTURE_UNSUPPORTED = Kind(
    "architecture-unsupported",
    Severity.ERROR,
    cause="vLLM's registry has no model code for the architecture in config.json.",
    fix="Upgrade vLLM, or have it run transformers' code with vllm_model_impl: transformers.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.ENGINE),
)


@check
def fsdp_with_vllm(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    strategy = job.sharding.strategy
    span = faults.VLLM_SYNC_LACKS_FSDP2 if strategy is Strategy.FSDP2 else faults.VLLM_SYNC_LACKS_FSDP
    if job.engine and strategy.is_fsdp and job.stack.has(span):
        to_zero3 = Change("it shards the same states, and this release can gather them", {"launch.strategy": "zero3"})
        yield FSDP_UNSUPPORTED.found(
            f"{job.stack.label('trl')} cannot send vLLM the weights of a model under {strategy.value.upper()}",
            help=f"Use launch.strategy: zero3, or trl {span.before} or later.",
            keys=["launch.strategy", "use_vllm"],
            correction=None if job.inherited.launcher_is_fixed else to_zero3,
        )


@check
def quantized_policy(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    key = next((name for name in ("load_in_4bit", "load_in_8bit") if job.value(name)), None)
    if key is None or script_ignores(job, key):
        return
    if not job.settings.use_peft:
        lora = Change("only adapters can be trained on a quantized model", {"use_peft": True})
        message = f"{key} leaves no weight that can be trained"
        yield QUANTIZED_POLICY.found(message, help="Set use_peft: true.", keys=[key, "use_peft"], suggestion=lora)
    if job.engine is None or (key == "load_in_4bit" and not job.stack.has(faults.SYNC_SENDS_PACKED_WEIGHTS)):
        return
    release = job.stack.label("trl")
    advice = f"Use load_in_4bit with trl {faults.SYNC_SENDS_PACKED_WEIGHTS.before} or later, or load in 16 bits."
    model = situation.facts.model
    is_colocated = job.engine.mode is EngineMode.COLOCATE and job.stack.has(trl.ENGINE_QUANTIZES_A_4BIT_POLICY)
    if key == "load_in_4bit" and (is_colocated or (model and model.quantization == "bitsandbytes")):
        message = f"{release} merges the adapters into 4-bit weights for each sync, which rounds small updates away"
        yield QUANTIZED_POLICY.found(message, help=advice, keys=[key, "use_vllm"], severity=Severity.WARNING)
    else:
        yield QUANTIZED_POLICY.found(
            f"with {key}, {release} would send vLLM packed weights that it cannot load",
            help=advice,
            keys=[key, "use_vllm"],
            suggestion=Change("vLLM takes 16-bit weights", removes=(key,)),
        )


@check
def adapter_checkpointing(situation: Situation) -> Iterator[Finding]:
    job, stack = situation.job, situation.job.stack
    if not (_has_adapters(job) and job.settings.gradient_checkpointing):
        return
    key = (
        "activation_checkpointing_kwargs"
        if job.value("activation_checkpointing_kwargs")
        else "gradient_checkpointing_kwargs"
    )
    arguments = mapping_of(job.value, key)
    by_default = not any(
        stack.has(span) and not faults.is_a_bad_guess(stack, span.package)
        for span in faults.CHECKPOINTING_IS_NOT_REENTRANT
    )
    is_reentrant = arguments.get("use_reentrant", by_default)
    lacks_input_gradients = stack.has(faults.ADAPTERS_GET_NO_INPUT_GRADIENTS)
    is_zero3 = job.sharding.strategy is Strategy.ZERO3
    severity = Severity.ERROR
    if is_reentrant and lacks_input_gradients:
        message = f"on {stack.label('trl')}, reentrant checkpointing gives the adapters no gradient"
        severity = Severity.ERROR if job.script.is_trls_own else Severity.WARNING  # a script can mend this in a line
    elif is_zero3 and not is_reentrant and not stack.has(faults.TRAINER_FORCES_REENTRANT):
        if "deepspeed" not in stack.stated:
            severity = Severity.WARNING
        elif not stack.has(faults.ZERO3_ADAPTERS_NEED_REENTRANT):
            return
        fixed_in = faults.ZERO3_ADAPTERS_NEED_REENTRANT.before
        message = f"before deepspeed {fixed_in}, ZeRO-3 releases frozen weights that non-reentrant checkpointing needs"
    else:
        return
    neither_works = is_zero3 and lacks_input_gradients
    flip = Change("the kind of checkpointing that works here", {key: {**arguments, "use_reentrant": not is_reentrant}})
    yield ADAPTER_CHECKPOINTING.found(
        message,
        help="Use ZeRO-2, or a later TRL."
        if neither_works
        else f"Set {key}.use_reentrant: {str(not is_reentrant).lower()}.",
        keys=[key, "gradient_checkpointing", "use_peft"],
        severity=severity if job.script.is_trls_own or not neither_works else Severity.WARNING,
        correction=None if neither_works else flip,
    )


@check
def adapter_on_head(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    targets = job.value("lora_target_modules") if _has_adapters(job) else None
    with_liger = job.value("use_liger_kernel") and job.stack.has(faults.LIGER_SKIPS_A_HEAD_ADAPTER)
    is_fused = with_liger or job.stack.has(faults.HEAD_TAKES_NO_ADAPTER)
    if is_fused and "lm_head" in (targets if isinstance(targets, list) else [targets]):
        yield ADAPTER_ON_HEAD.found(
            f"{job.stack.label('trl')} rejects an adapter on lm_head", keys=["lora_target_modules"]
        )


@check
def sharded_reward_model(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    is_zero3 = job.sharding.strategy is Strategy.ZERO3
    if is_zero3 and job.value("reward_model_name_or_path") and job.stack.has(faults.REWARD_MODEL_IS_LEFT_SHARDED):
        yield SHARDED_REWARD_MODEL.found(
            f"under ZeRO-3, {job.stack.label('trl')} would call the reward model with its weights still sharded",
            help=f"Use launch.strategy: zero2, or trl {faults.REWARD_MODEL_IS_LEFT_SHARDED.before} or later.",
            keys=["reward_model_name_or_path", "launch.strategy"],
            correction=None
            if job.inherited.launcher_is_fixed
            else Change("it leaves the reward model whole", {"launch.strategy": "zero2"}),
        )


@check
def adapter_deadlock(situation: Situation) -> Iterator[Finding]:
    job, span = situation.job, faults.ADAPTERS_RACE_WITH_TENSOR_PARALLEL
    is_split = job.engine and job.engine.mode is EngineMode.COLOCATE and job.engine.arguments.tensor_parallel_size > 1
    if is_split and _has_adapters(job) and job.stack.has(span):
        yield ADAPTER_DEADLOCK.found(
            f"with adapters and a tensor-parallel colocated engine, {job.stack.label('trl')} can hang in generation",
            help=f"Use trl {span.before} or later, or vllm_tensor_parallel_size: 1.",
            keys=["vllm_tensor_parallel_size", "use_peft"],
        )


@check
def importance_ratio(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    if not corrects_sampling(job.value) or job.stack.has(*faults.SAMPLING_MASK):
        return
    if job.stack.has(faults.ENGINE_RETURNS_RAW_LOGPROBS):
        neutral: dict[str, tuple[object, ...]] = {"temperature": (1,)}
    else:
        neutral = {"top_p": (1,), "top_k": (None, 0, -1), "min_p": (None, 0), "repetition_penalty": (1,)}
    if keys := [name for name, values in neutral.items() if job.value(name) not in values]:
        yield IMPORTANCE_RATIO_BIAS.found(
            f"with {' and '.join(keys)}, vLLM's log-probabilities are not comparable with the trainer's on "
            f"{job.stack.label('trl')} and {job.stack.label('vllm')}",
            keys=[*keys, "vllm_importance_sampling_correction"],
        )


@check
def architecture(situation: Situation) -> Iterator[Outcome]:
    job, model = situation.job, situation.facts.model
    if not (job.engine and model and model.architecture) or faults.builder_of(model.architecture, job.stack):
        return
    implementation = (job.launch.server or {}).get("model_impl") or job.value("vllm_model_impl")
    if implementation == "transformers" or is_newer_than_tables("vllm", job.stack.versions["vllm"]):
        yield Skipped(ARCHITECTURE_UNSUPPORTED.code, f"only a start shows whether vLLM can run {model.architecture}")
        return
    may_fall_back = implementation != "vllm" or job.engine.mode is not EngineMode.COLOCATE
    yield ARCHITECTURE_UNSUPPORTED.found(
        f"{job.stack.label('vllm')} has no model code for {model.architecture}",
        keys=["model_name_or_path", "vllm_model_impl"],
        notes=["vLLM may fall back on transformers' code, which is slower"] if may_fall_back else [],
        severity=Severity.WARNING if may_fall_back or "vllm" not in job.stack.stated else None,
        suggestion=None
        if may_fall_back
        else Change("vLLM runs transformers' code", {"vllm_model_impl": "transformers"}),
    )


def _has_adapters(job: Job) -> bool:
    return job.settings.use_peft and not script_ignores(job, "use_peft")
