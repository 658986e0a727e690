"""The facts that a script's own model, tokenizer, data and rewards give."""

from dataclasses import replace
from typing import Any

from grpo_launch.config.job import Job
from grpo_launch.data.live import live_text
from grpo_launch.data.prompts import convention_of
from grpo_launch.errors import InputError
from grpo_launch.facts import Facts
from grpo_launch.facts.model import Model
from grpo_launch.facts.text import Text
from grpo_launch.findings import Skipped
from grpo_launch.models import model_from_config, probe_model
from grpo_launch.worker.trainer_check.arguments import TrainerArguments
from grpo_launch.worker.trainer_check.tools import LiveTools


def with_live_objects(
    facts: Facts, job: Job, given: TrainerArguments, processing_class: Any, live_tools: LiveTools
) -> Facts:
    """`processing_class` is the script's, or the one that TRL is going to load."""
    skipped = []
    model = _model(given.model, given.loading_arguments.get("revision"))
    if job.engine and not isinstance(given.model, str):
        try:  # vLLM loads its copy from the files, so it never sees an embedding that the script resized
            model = replace(model, embedding_rows=probe_model(given.model_name).vocab_size)
        except InputError as error:
            skipped.append(Skipped("the files that vLLM loads", error.finding.message))

    generation_config = getattr(given.model, "generation_config", None)
    convention = convention_of(job)
    with_tools = {**convention.template_kwargs, **live_tools.template_arguments(processing_class)}
    convention = replace(convention, template_kwargs=with_tools)
    text: Text = live_text(
        job,
        processing_class=processing_class,
        train_dataset=None if job.script.rollouts.is_custom else given.train_dataset,
        eval_dataset=given.eval_dataset if job.settings.evaluates else None,
        reward_funcs=given.reward_funcs,
        eos_token_id=generation_config.eos_token_id if generation_config else model.config.get("eos_token_id"),
        model=model,
        convention=convention,
    )
    text = live_tools.added_to(text, processing_class, convention)
    return replace(
        facts,
        model=model,
        reward_models=tuple(_model(each, None) for each in given.reward_models),
        text=text,
        skipped=(*facts.skipped, *skipped, *live_tools.skipped),
    )


def _model(model: Any, revision: str | None) -> Model:
    if isinstance(model, str):
        return probe_model(model, revision)
    config = model.config.to_dict()
    if "bitsandbytes" in str((config.get("quantization_config") or {}).get("quant_method")).lower():
        del config["quantization_config"]  # quantized as it was loaded, which the job says
    return model_from_config(str(config.get("_name_or_path") or type(model).__name__), config)
