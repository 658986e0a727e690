"""A policy whose weights are packed, against what can train it and what vLLM can be sent."""

from collections.abc import Iterator

from grpo_launch.checks.ignored_keys import script_ignores
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.server import starts_a_server
from grpo_launch.config.engine import EngineMode
from grpo_launch.estimate.memory.training.loading import uses_peft
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import trl

QUANTIZED_POLICY = Rule(
    "quantized-policy",
    Severity.ERROR,
    cause="A policy loaded in 4 or 8 bits trains only through adapters, and most releases cannot send it to vLLM.",
    fix="Use PEFT with load_in_4bit on the newest TRL, or load the policy in 16 bits.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA, Dependency.ENGINE),
)


@check
def quantized_policy(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    key = next((name for name in ("load_in_4bit", "load_in_8bit") if job.value(name)), None)
    if key is None or script_ignores(job, key):
        return
    if not job.settings.use_peft:
        lora = Change("only adapters can be trained on a quantized model", {"use_peft": True})
        message = f"{key} leaves no weight that can be trained"
        yield QUANTIZED_POLICY.found(message, help="Set use_peft: true.", keys=[key, "use_peft"], suggestion=lora)
    if job.engine is None or (key == "load_in_4bit" and not job.stack.has(trl.SYNC_SENDS_PACKED_WEIGHTS)):
        return
    release = job.stack.label("trl")
    advice = f"Use load_in_4bit with trl {trl.SYNC_SENDS_PACKED_WEIGHTS.before} or later, or load in 16 bits."
    model = context.facts.model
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
def quantized_checkpoint(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (model and model.quantization) or "quantization_config" in (job.settings.model_init_kwargs or {}):
        return
    is_unpacked = trl.dequantizes(job.stack, model.quantization)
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
    elif is_unpacked and job.engine and not job.stack.has(trl.SYNC_REJECTS_A_QUANTIZED_ENGINE):
        yield QUANTIZED_POLICY.found(
            f"{stored}: vLLM keeps it packed, but each sync sends it 16-bit weights without their scales",
            help=advice,
            keys=["model_name_or_path", "use_vllm"],
            severity=Severity.WARNING,
        )


@check
def quantized_engine(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (job.engine and job.stack.has(trl.SYNC_REJECTS_A_QUANTIZED_ENGINE)):
        return
    asked_for = job.engine.arguments.quantization
    method = asked_for or (model and model.quantization)
    is_served = job.engine.mode is EngineMode.SERVER
    if not method or (is_served and uses_peft(job) and (job.launch.server or {}).get("enable_lora")):
        return
    yield QUANTIZED_POLICY.found(
        f"vLLM's model would be quantized with {method}, and {job.stack.label('trl')} refuses to send it weights",
        help="Drop launch.server.quantization." if asked_for else "Train from the model's 16-bit checkpoint.",
        keys=["launch.server.quantization" if asked_for else "model_name_or_path", "use_vllm"],
        severity=Severity.WARNING if is_served and not starts_a_server(context) else None,  # it may serve another
    )
