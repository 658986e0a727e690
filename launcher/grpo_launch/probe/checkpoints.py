"""The checkpoint that a job will resume from, because its recipe says so or by its script's own doing."""

import re
from pathlib import Path

from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint
from grpo_launch.probe.checkpoint_files import last_complete, read_checkpoint
from grpo_launch.recipe.job import Job

_RESUMES_BY_ITSELF = re.compile(r"^[^#\n]*(get_last_checkpoint\(|resume_from_checkpoint\s*=\s*True)", re.MULTILINE)


def checkpoint_to_resume(job: Job) -> Checkpoint | None:
    """A checkpoint that the recipe names is returned even if it is unusable, with its defect."""
    written = job.recipe.get(RESUME_KEY) if RESUME_KEY in job.keys else None
    if written and str(written).lower() not in ("true", "false", "none"):
        named = Path(str(written))
        last = last_complete(named.parent)  # which knows what was passed over for it
        return last if last and last.path == named else read_checkpoint(named)
    wants_the_last = str(written).lower() == "true" or _RESUMES_BY_ITSELF.search(script_source(job))
    return last_complete(Path(job.settings.output_dir)) if wants_the_last and job.settings.output_dir else None


def script_source(job: Job) -> str:
    """The text of the user's script, or nothing if it is not a file at hand."""
    if job.script.is_trls_own:
        return ""
    path = f"{job.script.target.replace('.', '/')}.py" if job.script.is_module else job.script.target
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace") if Path(path).is_file() else ""
    except OSError:
        return ""
