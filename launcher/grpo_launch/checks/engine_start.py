"""Known faults of vLLM's start inside a rank, each with its workaround or correction."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.engine.choice import USE_V1_VARIABLE, start_would_hang
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Workaround
from grpo_launch.upstream import vllm
from grpo_launch.upstream.vllm import HAS_V0_ENGINE, REJECTS_ASKING_FOR_V0

ENGINE_START_HANG = Rule(
    "engine-start-hang",
    Severity.WARNING,
    cause="Built inside a rank, vLLM's V1 engine starts a process that waits for ever on torchrun's store.",
    fix="A variable is set that keeps the engine inside the rank.",
    depends_on=(Dependency.SETTINGS,),
)
NO_V0_ENGINE = Rule(
    "no-v0-engine",
    Severity.ERROR,
    cause="VLLM_USE_V1=0 asks for an engine that vLLM has removed. The first release without it raises an error; for "
    "later ones, which ignore the variable, this is a note.",
    fix="VLLM_USE_V1 is set to 1. Remove it from the recipe or the shell.",
    depends_on=(Dependency.SETTINGS,),
)
ZERO3_ENGINE_INIT = Rule(
    "zero3-engine-init",
    Severity.WARNING,
    cause="vLLM builds some models through transformers, which applies the trainer's ZeRO-3 config to vLLM's copy too. "
    'The run stops with "Cannot copy out of meta tensor".',
    fix="The ZeRO-3 config is hidden from transformers while vLLM builds its model.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL),
)


@check
def engine_start_hang(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not start_would_hang(job, context.env):
        return
    # Only the V0 engine can be placed on another GPU than the rank's, as these trainers place it.
    variable = USE_V1_VARIABLE if job.stack.has(HAS_V0_ENGINE) else "VLLM_ENABLE_V1_MULTIPROCESSING"
    yield ENGINE_START_HANG.found(
        f"{job.stack.label('vllm')} would hang while it starts inside a rank, unless {variable}=0",
        help=f"Set {variable}=0.",
        keys=["use_vllm"],
        workaround=Workaround(f"{variable}=0 keeps the engine inside the rank", env={variable: "0"}),
    )


@check
def no_v0_engine(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not job.engine or job.stack.has(HAS_V0_ENGINE) or context.env.get(USE_V1_VARIABLE) != "0":
        return
    key, release = f"env.{USE_V1_VARIABLE}", job.stack.label("vllm")
    is_started_here = job.engine.mode is not EngineMode.SERVER or context.placement.engine_gpus
    if is_started_here and job.stack.has(REJECTS_ASKING_FOR_V0):
        correction = Change("the only engine that this release has", {key: "1"})
        yield NO_V0_ENGINE.found(
            f"{release} does not start with {USE_V1_VARIABLE}=0", keys=[key], correction=correction
        )
    else:
        message = f"{USE_V1_VARIABLE}=0 has no effect, since {release} has only the V1 engine"
        yield NO_V0_ENGINE.found(message, help="Remove it.", keys=[key], severity=Severity.NOTE)


@check
def zero3_engine_init(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (job.engine and job.engine.mode is EngineMode.COLOCATE and job.sharding.strategy is Strategy.ZERO3):
        return
    chosen = job.value("vllm_model_impl") == "transformers"
    if chosen or (model and vllm.builder_of(model.architecture, job.stack) == "transformers"):
        yield ZERO3_ENGINE_INIT.found(
            f"{job.stack.label('vllm')} builds {model.architecture if model else 'the model'} through transformers, "
            "so ZeRO-3 would shard vLLM's copy and crash it",
            keys=["launch.strategy", "vllm_mode"],
            workaround=Workaround(
                "ZeRO-3 is hidden from transformers while vLLM builds its model", patch="zero3-engine-init"
            ),
        )
