"""The model's files against each other, and against what transformers can load."""

from collections.abc import Iterator

from grpo_launch.checks.registry import Situation, check
from grpo_launch.findings import Finding, Kind, Premise, Severity
from grpo_launch.stack.faults import first_transformers_with
from grpo_launch.stack.releases import Span

EMBEDDING_MISMATCH = Kind(
    "embedding-mismatch",
    Severity.ERROR,
    cause="The model and its checkpoint disagree on the vocabulary: config.json is stale, or the script resized the "
    "embedding. vLLM loads the checkpoint, so loading or the first weight sync fails.",
    fix="Save the resized model with save_pretrained(), and train from that folder.",
    premises=(Premise.MODEL,),
)
ADAPTER_AS_MODEL = Kind(
    "adapter-as-model",
    Severity.ERROR,
    cause="The folder holds only a LoRA adapter. TRL reads the model's config from it, and vLLM needs all the weights.",
    fix="Merge the adapter into its base model, and train from that.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.ENGINE),
)
MODEL_TOO_NEW = Kind(
    "model-too-new",
    Severity.ERROR,
    cause="The model's type came to transformers after the release at hand, which cannot load it.",
    fix="Upgrade transformers, with a vLLM and a TRL that allow it.",
    premises=(Premise.MODEL,),
)


@check
def transformers_knows_the_model(situation: Situation) -> Iterator[Finding]:
    model, job = situation.facts.model, situation.job
    if model is None or job.value("trust_remote_code") or "auto_map" in model.config:  # it brings code of its own
        return
    since, version = first_transformers_with(model.model_type), job.stack.versions["transformers"]
    # A build from source may have the model already.
    if since and not version.is_prerelease and job.stack.has(Span("transformers", before=since)):
        yield MODEL_TOO_NEW.found(
            f"{job.stack.label('transformers')} has no code for a model of type {model.model_type}",
            help=f"pip install 'transformers>={since}'",
            keys=["model_name_or_path"],
            severity=None if "transformers" in job.stack.stated else Severity.WARNING,
        )


@check
def model_files(situation: Situation) -> Iterator[Finding]:
    model, job = situation.facts.model, situation.job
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
