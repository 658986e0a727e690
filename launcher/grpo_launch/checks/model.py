"""The model's files against each other, and against what transformers, vLLM and TRL can do with it."""

from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.hardware import requested_attention
from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.estimate.memory.training.loading import default_attention
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.upstream import transformers, trl, vllm
from grpo_launch.upstream.compatibility import is_newer_than_tables

EMBEDDING_MISMATCH = Rule(
    "embedding-mismatch",
    Severity.ERROR,
    cause="The model and its checkpoint disagree on the vocabulary: config.json is stale, or the script resized the "
    "embedding. vLLM loads the checkpoint, so loading or the first weight sync fails.",
    fix="Save the resized model with save_pretrained(), and train from that folder.",
    depends_on=(Dependency.MODEL,),
)
ADAPTER_AS_MODEL = Rule(
    "adapter-as-model",
    Severity.ERROR,
    cause="The folder holds only a LoRA adapter. TRL reads the model's config from it, and vLLM needs all the weights.",
    fix="Merge the adapter into its base model, and train from that.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.ENGINE),
)
MODEL_TOO_NEW = Rule(
    "model-too-new",
    Severity.ERROR,
    cause="The model's type came to transformers after the release at hand, which cannot load it.",
    fix="Upgrade transformers, with a vLLM and a TRL that allow it.",
    depends_on=(Dependency.MODEL,),
)
ARCHITECTURE_UNSUPPORTED = Rule(
    "architecture-unsupported",
    Severity.ERROR,
    cause="vLLM's registry has no model code for the architecture in config.json.",
    fix="Upgrade vLLM, or have it run transformers' code with vllm_model_impl: transformers.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.ENGINE),
)


@check
def transformers_knows_the_model(context: CheckContext) -> Iterator[Finding]:
    model, job = context.facts.model, context.job
    if model is None or job.value("trust_remote_code") or "auto_map" in model.config:  # it brings code of its own
        return
    too_old, version = transformers.releases_without(model.model_type), job.stack.versions["transformers"]
    # A build from source may have the model already.
    if too_old and not version.is_prerelease and job.stack.has(too_old):
        yield MODEL_TOO_NEW.found(
            f"{job.stack.label('transformers')} has no code for a model of type {model.model_type}",
            help=f"pip install 'transformers>={too_old.before}'",
            keys=["model_name_or_path"],
            severity=None if "transformers" in job.stack.stated else Severity.WARNING,
        )


@check
def model_files(context: CheckContext) -> Iterator[Finding]:
    model, job = context.facts.model, context.job
    if model is None:
        return
    if model.embedding_rows not in (None, model.vocab_size):
        yield EMBEDDING_MISMATCH.found(
            f"the model's vocab_size is {model.vocab_size:,}, but the checkpoint's embedding has "
            f"{model.embedding_rows:,} rows",
            keys=["model_name_or_path"],
        )
    if model.adapter_of and job.script.is_trls_own:
        yield ADAPTER_AS_MODEL.found(
            f"{model.name} is only an adapter for {model.adapter_of}", keys=["model_name_or_path"]
        )


@check
def architecture(context: CheckContext) -> Iterator[Outcome]:
    job, model = context.job, context.facts.model
    if not (job.engine and model and model.architecture) or vllm.builder_of(model.architecture, job.stack):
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


@check
def settings_suit_the_model(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if model is None or model.estimate_reason:
        return
    release = job.stack.label("trl")
    if job.value("router_aux_loss_coef") and not model.experts and job.stack.has(trl.ROUTER_LOSS_NEEDS_EXPERTS):
        yield REJECTED_SETTINGS.found(
            f"{release} rejects router_aux_loss_coef for a model without experts",
            help="Remove it.",
            keys=["router_aux_loss_coef"],
            correction=Change("there is no router to balance", removes=("router_aux_loss_coef",)),
        )
    key, attention = requested_attention(job)
    if "sdpa" in attention and job.script.is_trls_own and (default := default_attention(job, model)) != "sdpa":
        yield REJECTED_SETTINGS.found(
            f"{job.stack.label('transformers')} rejects sdpa for {model.model_type}, whose attention it cannot compute",
            help=f"Set {key}: {default}.",
            keys=[key],
            severity=None if model.has_attention_sinks or "transformers" in job.stack.stated else Severity.WARNING,
            suggestion=Change("sdpa is rejected for this model", {key: default}),
        )
    if not (model.has_vision and job.script.is_trls_own):  # a script may give the trainer a plain tokenizer
        return
    is_bidirectional = model.family.images_attend_both_ways
    if "flash" in attention and is_bidirectional and job.stack.has(trl.TRAINER_REJECTS_CAUSAL_IMAGES):
        yield REJECTED_SETTINGS.found(
            f"{release} rejects FlashAttention for {model.architecture}, whose image tokens attend in both directions",
            help=f"Set {key}: sdpa.",
            keys=[key],
            suggestion=Change("FlashAttention is rejected for this model", {key: "sdpa"}),
        )
    if job.value(key := "use_transformers_continuous_batching"):
        yield REJECTED_SETTINGS.found(f"{key} does not support a model that takes images", help="Use vLLM.", keys=[key])
