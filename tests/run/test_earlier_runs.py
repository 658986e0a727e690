"""No launch overwrites another run's weights."""

from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.planner.planning import make_plan
from grpo_launch.script import examine_script
from grpo_launch.system.output_folder import checkpoint_to_resume, output_folder_of
from tests.builders import make_job
from tests.checkpoints import write_checkpoint, write_weights
from tests.mock_run import wait_for
from tests.planning import make_facts, problems

THREE_STEPS = {"max_steps": 3}  # the mock saves at every third


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/_launch/001").mkdir(parents=True)
    for name in ("_launch/001/plan.json", "_launch/001/trainer.log", "README.md"):
        (tmp_path / "out" / name).write_text("{}")
    return tmp_path / "out"


def used(script=None, **keys):
    job = make_job(**keys)
    if script:
        job = replace(job, script=examine_script(Script(script, is_module=False), job.stack, installed=False))
    facts = make_facts(output_folder=output_folder_of(job), checkpoint=checkpoint_to_resume(job))
    return problems(make_plan(job, facts)).get("output-dir-used")


def contents(folder):
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.glob("checkpoint-*/*")}


def test_a_failed_attempts_logs_are_no_reason_to_refuse(out):
    (out / "checkpoint-1").mkdir()
    assert used() is None


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors", "final/model.safetensors"])
def test_a_model_is_kept_unless_the_user_gives_it_up(out, name):
    (out / "final").mkdir()
    write_weights(out / name)
    assert name in used().message
    assert used(launch={"overwrite": True}) is used(overwrite_output_dir=True) is None


def test_only_a_checkpoint_of_its_own_lets_a_run_into_the_folder(out):
    write_checkpoint(out, 2)
    assert "--resume" in used().help
    assert used(resume_from_checkpoint=str(write_checkpoint(out.parent / "other", 2)))
    assert used(resume_from_checkpoint="out/checkpoint-2") is None


@pytest.mark.parametrize(
    ("given", "resumes"),
    [("", False), ("args.resume_from_checkpoint", False), ("get_last_checkpoint('out')", True), ("newest()", True)],
)
def test_a_script_that_resumes_by_itself_goes_on(out, given, resumes):
    write_checkpoint(out, 2)
    (out.parent / "train.py").write_text(f"trainer.train({given})")
    assert (used("train.py") is None) == resumes


def test_a_second_launch_is_refused_and_so_is_resuming_from_nothing_complete(mock_run):
    run = mock_run(gpus=1).start(recipe=THREE_STEPS).check(0)
    (run.folder / "out/checkpoint-3/optimizer.pt").unlink()
    before = contents(run.folder / "out")
    for flags in ([], ["--resume"]):
        run.start("--json", *flags, recipe=THREE_STEPS).check(3)
        assert "checkpoint-3 is incomplete: its optimizer state (optimizer.pt) is missing" in run.output
    assert contents(run.folder / "out") == before


def test_resume_takes_the_last_runs_checkpoint_and_compares_the_recipes(mock_run):
    run = mock_run(gpus=1).start(recipe={"max_steps": 6}).check(0)
    run.start(recipe={**THREE_STEPS, "seed": 1, "launch": {"overwrite": True}}).check(0)
    run.start("--resume", recipe={"max_steps": 4}).check(3)
    assert "seed was 1 and is now 42" in " ".join(run.output.split())
    run.start("--resume", recipe={"max_steps": 4, "seed": 1}).check(0)
    assert "rank 0 starts at step 3" in run.output
    assert "warning:" not in run.output


@pytest.mark.parametrize("in_code", [{}, {"output_dir": "elsewhere"}])
def test_a_requeued_job_goes_on_and_another_job_is_refused(mock_run, in_code):
    run = mock_run(gpus=1)
    run.tell("set-in-code", in_code)
    run.env["SLURM_JOB_ID"] = "7"
    run.start(recipe=THREE_STEPS).check(0)
    run.env["SLURM_RESTART_COUNT"] = "1"
    assert "rank 0 starts at step 3" in run.start(recipe={"max_steps": 4}).check(0).output
    run.env["SLURM_JOB_ID"] = "8"
    assert "error[output-dir-used]" in run.start(recipe=THREE_STEPS).check(3).output


@pytest.mark.parametrize("only_the_script_knows", [False, True])
def test_one_folder_takes_one_launch_at_a_time(mock_run, tmp_path, only_the_script_knows):
    runs, shared = [mock_run(name, gpus=1) for name in ("one", "other")], {"output_dir": str(tmp_path / "shared")}
    for run in runs:
        run.tell("set-in-code", shared if only_the_script_knows else {})
        run.start(recipe={} if only_the_script_knows else shared)
    wait_for(lambda: any(run.launcher.poll() is not None for run in runs))
    refused, going = sorted(runs, key=lambda run: run.launcher.poll() is None)
    assert "error[output-dir-busy]" in refused.check(3).output
    going.finish()
    going.check(0)
