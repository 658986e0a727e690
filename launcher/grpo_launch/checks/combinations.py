"""Features that each work alone, but not together on this release."""

from collections.abc import Iterator

from grpo_launch.checks.ignored_keys import script_ignores
from grpo_launch.checks.registry import Outcome, Situation, check
from grpo_launch.findings import Change, Finding, Kind, Premise, Severity, Skipped
from grpo_launch.memory.training.loading import loading_of, uses_peft
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.sharding import Strategy
from grpo_launch.stack import faults, launching, trl, trl_memory
from grpo_launch.stack.compatibility import is_newer_than_tables
from grpo_launch.stack.rules import corrects_sampling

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
SHARDED_REWARD_MODEL = Kind(
    "sharded-reward-model",
    Severity.ERROR,
    cause="ZeRO-3 shards a reward model as it loads, and this release of TRL gives it no engine to gather it.",
    fix="Use ZeRO-2, or a later TRL.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
IMPORTANCE_RATIO_BIAS = Kind(
    "importance-ratio-bias",
    Severity.WARNING,
    cause="vLLM reports log-probabilities of the distribution that it sampled from, and the trainer of the full one. "
    "Their ratio is then biased at every token, and scales down or masks whole completions.",
    fix="Sample from the full distribution, upgrade TRL and vLLM, or turn vllm_importance_sampling_correction off.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
FLOAT16_GRADIENTS = Kind(
    "float16-gradients",
    Severity.ERROR,
    cause="fp16 scales the loss, and torch refuses to unscale gradients that are float16 themselves. The run ends at "
    "its first optimizer step.",
    fix="ZeRO-2 is used, which keeps float32 master weights. Loading in float32 works too.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.LORA),
)
SERVER_REPLICAS_UNSUPPORTED = Kind(
    "server-replicas-unsupported",
    Severity.ERROR,
    cause="TRL's own server starts its replicas in a way that vLLM allows only for mixtures of experts.",
    fix="Use tensor parallelism instead, or trl 1.11 or later, where the server is vLLM's own.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.ENGINE),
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
def quantized_checkpoint(situation: Situation) -> Iterator[Finding]:
    job, model = situation.job, situation.facts.model
    if not (model and model.quantization) or "quantization_config" in (job.settings.model_init_kwargs or {}):
        return
    is_unpacked = model.quantization in trl_memory.DEQUANTIZED_METHODS
    is_unpacked = is_unpacked and job.stack.has(trl_memory.DEQUANTIZES_CHECKPOINTS)
    stored = f"the checkpoint is quantized with {model.quantization}"
    advice = "Train from the model's 16-bit checkpoint."
    if not (is_unpacked or uses_peft(job)):
        # transformers unpacks mxfp4 by itself where its kernels are missing, and a script may ask it to.
        is_certain = job.script.is_trls_own and model.quantization != "mxfp4"
        yield QUANTIZED_POLICY.found(
            f"{stored}, which leaves no weight that can be trained",
            help=advice,
            keys=["model_name_or_path", "use_peft"],
            severity=None if is_certain else Severity.WARNING,
        )
    elif is_unpacked and job.engine:
        yield QUANTIZED_POLICY.found(
            f"{stored}: vLLM keeps it packed, but each sync sends it 16-bit weights without their scales",
            help=advice,
            keys=["model_name_or_path", "use_vllm"],
            severity=Severity.WARNING,
        )


@check
def float16_gradients(situation: Situation) -> Iterator[Finding]:
    job, model = situation.job, situation.facts.model
    has_master_weights = job.sharding.deepspeed or job.sharding.strategy.is_fsdp or uses_peft(job)
    if not (model and job.settings.fp16) or has_master_weights or job.settings.use_cpu:
        return
    if loading_of(job, model).dtype == "float16":
        to_zero2 = Change("it keeps float32 master weights", {"launch.strategy": "zero2"})
        yield FLOAT16_GRADIENTS.found(
            "fp16 needs float32 weights to train, but the model loads in float16",
            help="Load the model in float32, or use launch.strategy: zero2.",
            keys=["fp16", "dtype"],
            correction=None if job.inherited.launcher_is_fixed else to_zero2,
        )


@check
def server_replicas(situation: Situation) -> Iterator[Finding]:
    job, model = situation.job, situation.facts.model
    if not (job.engine and model) or model.experts or job.engine.arguments.data_parallel_size == 1:
        return
    if job.stack.has(faults.REPLICAS_NEED_EXPERTS) and not job.stack.has(launching.SERVER_IS_VLLMS_OWN):
        yield SERVER_REPLICAS_UNSUPPORTED.found(
            f"under the server of {job.stack.label('trl')}, {job.stack.label('vllm')} rejects a data_parallel_size "
            "above 1 for a dense model",
            keys=["launch.server.data_parallel_size"],
            severity=None if "vllm" in job.stack.stated else Severity.WARNING,
            suggestion=Change("one replica", removes=("launch.server.data_parallel_size",)),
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
