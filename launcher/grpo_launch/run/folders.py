"""Where an attempt keeps its files."""

import socket
from contextlib import suppress
from pathlib import Path

from grpo_launch.config.job import Job
from grpo_launch.errors import InputError
from grpo_launch.protocol.output_lock import ROOT_NAME, launch_root
from grpo_launch.run.record import RECORD_NAME


def attempts_root(job: Job) -> Path:
    output_dir = job.settings.output_dir
    return launch_root(Path(output_dir or ""), beside=bool(output_dir) and job.script.minds_its_output_folder)


def next_folder(job: Job) -> Path:
    """The folder that the next attempt would get. Each machine of a job counts its own attempts."""
    root = attempts_root(job)
    suffix = f"-{socket.gethostname()}" if job.num_machines > 1 else ""
    numbers = [0]
    with suppress(OSError):
        names = (entry.name.removesuffix(suffix) for entry in root.iterdir() if entry.name.endswith(suffix))
        numbers += [int(name) for name in names if name.isdecimal()]
    return root / f"{max(numbers) + 1:03}{suffix}"


def create_folder(job: Job) -> Path:
    try:
        attempts_root(job).mkdir(parents=True, exist_ok=True)
        # Without an output_dir it lies among the user's sources.
        (attempts_root(job) / ".gitignore").write_text("*\n", encoding="utf-8")
        while True:
            with suppress(FileExistsError):  # another launch took this number first
                folder = next_folder(job)
                folder.mkdir()
                return folder
    except OSError as error:
        raise cannot_write(job, error) from error


def attempt_in(folder: Path) -> Path:
    """The folder itself, or the latest attempt of a run that has it as its output_dir."""
    if (folder / RECORD_NAME).is_file():
        return folder
    roots = (folder, launch_root(folder, beside=False), launch_root(folder, beside=True))
    records = [record for root in roots for record in root.glob(f"*/{RECORD_NAME}")]
    if not records:
        help = "Name a run's output_dir, or an attempt's folder such as OUTPUT_DIR/_launch/001."
        raise InputError(f"the folder {folder} holds no run of grpo-launch", help=help)
    return max(records, key=lambda record: (len(record.parent.name), record.parent.name)).parent


def latest_attempt_below(folder: Path) -> Path:
    """Of the runs whose output_dir lies at most two levels down, the one that was last heard from."""
    patterns = (f"{'*/' * depth}*{ROOT_NAME}/*/{RECORD_NAME}" for depth in range(3))
    records = [record for pattern in patterns for record in folder.glob(pattern)]
    return max(records, key=lambda record: record.stat().st_mtime).parent if records else attempt_in(folder)


def log_path(folder: Path, role: str) -> Path:
    return folder / f"{role}.log"


def cannot_write(job: Job, error: OSError) -> InputError:
    return InputError(
        f"cannot write the run's files to {attempts_root(job)}: {error.strerror}",
        help="Set output_dir to a folder that you can write to and that has room.",
        place=job.places.get("output_dir"),
        keys=("output_dir",),
    )
