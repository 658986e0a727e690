"""The modules that LoRA is to train, against those that the model has and vLLM can be sent."""

import re
from collections.abc import Iterator
from functools import lru_cache

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import uses_peft
from grpo_launch.estimate.memory.training.lora import lora_of
from grpo_launch.facts.model import Model
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import peft, transformers, trl

_TARGETS = "lora_target_modules"
_PLAIN_NAMES = re.compile(r"\w[\w, ]*")  # neither a pattern, a path nor all-linear

ADAPTER_TARGETS = Rule(
    "adapter-targets",
    Severity.ERROR,
    cause="PEFT stops when it finds no module to adapt, and passes over a name that the model lacks without a word. "
    "It has default targets for only some architectures.",
    fix="List this model's own projections in lora_target_modules, or write all-linear.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA),
)
ADAPTER_ON_HEAD = Rule(
    "adapter-on-head",
    Severity.ERROR,
    cause="A fused loss reads the head's weight directly, so an adapter on lm_head would never train. TRL rejects it.",
    fix="Take lm_head out of lora_target_modules. Unless the model ties it, lora_modules_to_save can train it.",
    depends_on=(Dependency.SETTINGS, Dependency.LORA),
)
ADAPTER_ON_EXPERTS = Rule(
    "adapter-on-experts",
    Severity.ERROR,
    cause="PEFT adapts stacked experts as parameters, and rejects dropout and DoRA on those.",
    fix="Set lora_dropout to 0 and leave use_dora off, or target only the attention.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA),
)
ADAPTER_UNTIES_EMBEDDINGS = Rule(
    "adapter-unties-embeddings",
    Severity.ERROR,
    cause="lora_modules_to_save trains the embedding and the head as separate copies. The model ties them, so vLLM "
    "holds one tensor for both, and samples from another model than the one that is trained.",
    fix="Take them out of lora_modules_to_save, or set ensure_weight_tying in a LoraConfig of your own.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA, Dependency.ENGINE),
)


@check
def default_targets_exist(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    if not (model and uses_peft(job)) or job.value(_TARGETS) or job.value("lora_target_parameters"):
        return
    if peft.has_default_targets(job.stack, model.family.lora_targets_since):
        return
    is_certain = "peft" in job.stack.stated and job.script.is_trls_own and not model.estimate_reason
    yield ADAPTER_TARGETS.found(
        f"{_TARGETS} is unset, and PEFT has no default for a model of type {model.model_type}",
        help=_targets_help(model),
        keys=[_TARGETS, "use_peft"],
        severity=None if is_certain else Severity.WARNING,
        suggestion=Change("PEFT has no default for this model", {_TARGETS: "all-linear"}),
    )


@check
def targets_exist(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    written = job.value(_TARGETS) if uses_peft(job) else None
    if not (written and model) or model.estimate_reason:
        return
    targets = [str(name) for name in written] if isinstance(written, list) else [str(written)]
    missing = [name for name in targets if _PLAIN_NAMES.fullmatch(name) and name not in _module_names(model)]
    if missing:
        none_is_left = len(missing) == len(targets) and not job.value("lora_target_parameters")
        yield ADAPTER_TARGETS.found(
            f"the model has no module named {' or '.join(map(repr, missing[:8]))}, so "
            + ("PEFT has nothing to adapt" if none_is_left else "only the other targets get adapters"),
            help=_targets_help(model),
            keys=[_TARGETS],
            severity=None if none_is_left else Severity.WARNING,
        )
    elif len(targets) == 1 and _is_taken_for_a_pattern(job, targets[0]):
        pattern = rf".*\.{targets[0]}"
        yield ADAPTER_TARGETS.found(
            f"{job.stack.label('trl')} hands PEFT the lone target {targets[0]} as a pattern, which matches no module",
            help=f"Write {_TARGETS}: '{pattern}'.",
            keys=[_TARGETS],
            correction=Change("the same modules, as a pattern", {_TARGETS: pattern}),
        )


@check
def adapter_on_head(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    targets = job.value(_TARGETS) if uses_peft(job) else None
    with_liger = job.value("use_liger_kernel") and job.stack.has(trl.LIGER_SKIPS_A_HEAD_ADAPTER)
    is_fused = with_liger or job.stack.has(trl.HEAD_TAKES_NO_ADAPTER)
    if is_fused and "lm_head" in (targets if isinstance(targets, list) else [targets]):
        yield ADAPTER_ON_HEAD.found(f"{job.stack.label('trl')} rejects an adapter on lm_head", keys=[_TARGETS])


@check
def adapter_on_experts(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    lora = lora_of(job, model) if model and job.stack.has(transformers.EXPERTS_ARE_GROUPED) else None
    if not (model and lora and any(lora.adapter_elements(each) for each in model.tensors if each.is_expert_matrix)):
        return
    is_stated = "peft" in job.stack.stated
    if is_stated and not (lora.target_parameters or job.stack.has(peft.CONVERTS_EXPERT_TARGETS)):
        return
    for key, off in (("lora_dropout", 0.0), ("use_dora", False)):
        if value := job.value(key):
            yield ADAPTER_ON_EXPERTS.found(
                f"the adapters reach the experts, on which PEFT rejects {key}: {str(value).lower()}",
                keys=[key, _TARGETS],
                severity=None if is_stated or lora.target_parameters else Severity.WARNING,
                suggestion=Change("PEFT cannot apply it to experts", {key: off}),
            )


@check
def embeddings_stay_tied(context: CheckContext) -> Iterator[Finding]:
    job, model, key = context.job, context.facts.model, "lora_modules_to_save"
    # TRL's script has no way to set ensure_weight_tying.
    if not (model and model.tied_embeddings and job.engine and uses_peft(job) and job.script.is_trls_own):
        return
    if copies := [name for name in job.value(key) or () if name.rpartition(".")[2] in ("embed_tokens", "lm_head")]:
        yield ADAPTER_UNTIES_EMBEDDINGS.found(
            f"the model ties its embedding and its head, but a separate copy of {' and of '.join(copies)} is trained",
            keys=[key, "use_vllm"],
            severity=None if job.stack.has(trl.SYNC_REJECTS_UNTIED_COPIES) else Severity.WARNING,
        )


def _is_taken_for_a_pattern(job: Job, name: str) -> bool:
    is_nested = name != "lm_head" and bool(_PLAIN_NAMES.fullmatch(name))
    return is_nested and job.script.is_trls_own and job.stack.has(trl.LONE_TARGET_BECOMES_A_PATTERN)


@lru_cache(maxsize=4)
def _module_names(model: Model) -> frozenset[str]:
    names = {part for tensor in model.tensors for part in tensor.name.split(".")}
    return frozenset({"lm_head", *names, *(model.family.expert_modules if model.experts else ())})


def _targets_help(model: Model) -> str:
    names = dict.fromkeys(tensor.name.split(".")[-2] for tensor in model.tensors if tensor.is_linear)
    return f"Set {_TARGETS} to all-linear, or to a list from {', '.join(names)}."
