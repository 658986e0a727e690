"""The checkpoint that a job will resume from, because its recipe says so or by its script's own doing."""

from pathlib import Path

from grpo_launch.config.job import Job
from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint
from grpo_launch.system.checkpoint_files import last_complete, read_checkpoint
from grpo_launch.system.output_folder import known_output_dir


def checkpoint_to_resume(job: Job) -> Checkpoint | None:
    """A checkpoint that the recipe names is returned even if it is unusable, with its defect."""
    several_machines = job.num_machines > 1
    written = job.recipe.get(RESUME_KEY) if RESUME_KEY in job.keys else None
    if written and str(written).lower() not in ("true", "false", "none"):
        named = Path(str(written))
        last = last_complete(named.parent, several_machines=several_machines)  # which knows what was passed over
        return last if last and last.path == named else read_checkpoint(named, several_machines)
    output_dir = known_output_dir(job)
    wants_the_last = str(written).lower() == "true" or job.script.resumes_by_itself
    return last_complete(output_dir, several_machines=several_machines) if wants_the_last and output_dir else None
