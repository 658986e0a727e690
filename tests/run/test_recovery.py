import os

import yaml

from tests.checkpoints import cut_short, write_checkpoint
from tests.mock_run import SERVER_MODE

RUNS_OUT = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"


def recipe_of(run, attempt):
    return yaml.safe_load((run.attempt(attempt) / "recipe.yaml").read_text())


def test_a_retry_splits_the_micro_batch_and_resumes_from_its_own_checkpoint(mock_run):
    run = mock_run()
    os.utime(write_checkpoint(run.folder / "out", 500, ranks=2) / "trainer_state.json", (1000, 1000))
    run.tell("in-each-step", f"if step == 4 and args.train_batch_size == 8: {RUNS_OUT}")
    run.start(recipe={"max_steps": 6, "launch": {"retries": 1, "overwrite": True}}).check(0)

    recipe = recipe_of(run, 2)
    assert recipe["per_device_train_batch_size"] < 8
    assert recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"] == 8
    assert f"rank 1 starts at step 3 with micro-batch {recipe['per_device_train_batch_size']}" in run.output
    assert run.record(2).resumed_from.endswith("checkpoint-3")


def test_a_server_that_runs_out_is_given_a_smaller_share_and_the_trainer_is_left_alone(mock_run):
    run = mock_run()
    run.tell("as-the-server-starts", f"if '0.9' in sys.argv: {RUNS_OUT}")
    run.start(recipe={**SERVER_MODE, "max_steps": 1, "launch": {"retries": 1}}).check(0)
    assert "retry 1 of 1, with launch.server.gpu_memory_utilization: 0.81\n" in run.output
    assert recipe_of(run, 2)["per_device_train_batch_size"] == 8


def test_a_retry_goes_ahead_after_the_terminal_was_closed(mock_run):
    run, (window, terminal) = mock_run(gpus=1), os.openpty()
    closed = "import os, time\nwhile not os.path.exists('closed'): time.sleep(0.05)\nprint('on')\n"
    run.tell("in-each-step", f"{closed}if args.train_batch_size == 8: {RUNS_OUT}")
    run.start(recipe={"max_steps": 1, "launch": {"retries": 1}}, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"starts at step" not in shown:
        shown += os.read(window, 2**16)
    os.close(window)
    (run.folder / "closed").touch()
    assert run.check(0).record(2).ending == "finished"


def test_retries_run_out_and_the_runs_own_status_stands(mock_run):
    run = mock_run()
    run.tell("in-each-step", RUNS_OUT)
    run.start(recipe={"launch": {"retries": 1}}).check(1)
    assert [folder.name for folder in sorted(run.attempt().parent.glob("0*"))] == ["001", "002"]
    assert "error[out-of-memory]" in run.output


def test_there_is_no_retry_after_another_failure_or_without_leave_to_correct(mock_run):
    other, forbidden = mock_run("other"), mock_run("forbidden")
    other.tell("in-each-step", "raise KeyError('answer')")
    forbidden.tell("in-each-step", RUNS_OUT)
    other.start(recipe={"launch": {"retries": 3}})
    forbidden.start("--fix", "none", recipe={"launch": {"retries": 3}})
    assert not other.check(1).attempt(2).exists()
    assert not forbidden.check(1).attempt(2).exists()


def test_resume_keeps_the_checkpoints_ranks_and_leaves_a_half_written_one_alone(mock_run):
    run = mock_run(gpus=4)
    write_checkpoint(run.folder / "out", 3, ranks=2)
    damaged = write_checkpoint(run.folder / "out", 9, ranks=2) / "optimizer.pt"
    cut_short(damaged)
    content = damaged.read_bytes()
    run.start("--resume", recipe={"max_steps": 5}).check(0)
    assert "rank 1 starts at step 3" in run.output
    assert "rank 2" not in run.output
    assert "checkpoint-9" in run.output
    assert damaged.read_bytes() == content


def test_resume_without_a_checkpoint_starts_afresh_and_says_so(mock_run):
    run = mock_run().start("--resume", recipe={"max_steps": 1}).check(0)
    assert "no complete checkpoint" in run.output
