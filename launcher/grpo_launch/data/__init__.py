"""The tokenizer, the data and the reward functions that a recipe names."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import TypeVar

from grpo_launch.config.job import Job
from grpo_launch.data.cache import Entry, Reading
from grpo_launch.data.errors import AbsentError, UnreadError
from grpo_launch.data.prompts import Convention, Progress, convention_of
from grpo_launch.data.rewards import probe_rewards
from grpo_launch.data.source import Source, find_source
from grpo_launch.data.tokenizer import OpenTokenizer, TokenizerFiles, find_tokenizer, open_tokenizer
from grpo_launch.errors import InputError
from grpo_launch.facts.text import Text
from grpo_launch.findings import Dependency, Skipped
from grpo_launch.models.hub import Repository
from grpo_launch.upstream import transformers

_Result = TypeVar("_Result")

_HELP_WHEN_ABSENT = {
    "tokenizer": "Save the tokenizer beside the model, with tokenizer.save_pretrained.",
    "dataset": "Check the name. A relative path starts from the working directory; a private dataset needs HF_TOKEN.",
}


def probe_text(job: Job, *, is_here: bool, progress: Progress | None = None) -> tuple[Text, tuple[Skipped, ...]]:
    """`is_here`: the run will be on this machine, so that what is absent here is an error rather than skipped."""
    probe = _Probe(job, is_here)
    rewards, unread_rewards = probe_rewards(job, is_here=is_here)
    reading = probe.read(probe.tokenizer_files(), probe.source(), progress)
    return Text.of(reading.tokenizer, reading.data, rewards), (*probe.skipped, *unread_rewards)


class _Probe:
    def __init__(self, job: Job, is_here: bool) -> None:
        self.job, self.is_here = job, is_here
        self.skipped: list[Skipped] = []

    def tokenizer_files(self) -> TokenizerFiles | None:
        settings = self.job.settings
        if not settings.model_name_or_path:
            self.skipped.append(Skipped("tokenizer", "the recipe names no model"))
            return None
        token = self.job.launcher_config.secret_env.get("HF_TOKEN")
        repository = Repository(settings.model_name_or_path, settings.model_revision, token=token)
        return self._attempt("tokenizer", lambda: find_tokenizer(repository))

    def source(self) -> Source | None:
        script = self.job.script
        if Dependency.DATA in script.overrides:
            self.skipped.append(
                Skipped("dataset", f"the script makes its own prompts: {script.overrides[Dependency.DATA]}")
            )
            return None
        if not self.job.value("datasets") and not self.job.value("dataset_name"):
            self.skipped.append(Skipped("dataset", "the recipe names none"))
            return None
        return self._attempt("dataset", lambda: find_source(self.job))

    def read(self, files: TokenizerFiles | None, source: Source | None, progress: Progress | None) -> Reading:
        if not files and not source:
            return Reading(None, None)
        convention = convention_of(self.job)
        overrides = self.job.stack.has(transformers.TOKENIZER_CLASS_OVERRIDES_ITS_FILE)
        paths = [*(files or {}).values(), *(source.files if source else ())]
        entry = Entry((files, source, convention, overrides), paths)
        if cached := entry.load():
            return cached

        skipped_before = len(self.skipped)
        tokenizer = None
        if files:
            kwargs = convention.template_kwargs
            tokenizer = self._attempt(
                "tokenizer", lambda: open_tokenizer(files, kwargs, class_overrides_file=overrides)
            )
        template = tokenizer.template if tokenizer else None
        try:
            reading = self._measure(tokenizer, source, convention, progress)
            is_repeatable = len(self.skipped) == skipped_before and not (template and template.was_stopped)
        finally:
            if template:
                template.close()
        if is_repeatable and not (source and source.read_other_files):
            entry.store(replace(reading, only_on=date.today() if template and template.writes_the_date else None))
        return reading

    def _measure(
        self, tokenizer: OpenTokenizer | None, source: Source | None, convention: Convention, progress: Progress | None
    ) -> Reading:
        codec = tokenizer.codec if tokenizer else None
        data = self._attempt("dataset", lambda: source.read(codec, convention, progress)) if source else None
        return Reading(tokenizer.facts if tokenizer else None, data)

    def _attempt(self, subject: str, read: Callable[[], _Result]) -> _Result | None:
        """Only of TRL's own script is it certain that it reads the files which the recipe names, and as we do."""
        is_certain = self.job.script.is_trls_own
        try:
            return read()
        except AbsentError as error:
            if is_certain and self.is_here:
                raise self._absent(subject, error) from None
            reason = str(error)
        except InputError as error:
            if is_certain:
                raise
            reason = error.finding.message
        except (UnreadError, OSError) as error:
            reason = str(error)
        self.skipped.append(Skipped(subject, reason))
        return None

    def _absent(self, subject: str, error: AbsentError) -> InputError:
        data_key = "datasets" if self.job.value("datasets") else "dataset_name"
        key = data_key if subject == "dataset" else "model_name_or_path"
        return InputError(str(error), help=_HELP_WHEN_ABSENT[subject], place=self.job.places.get(key), keys=(key,))
