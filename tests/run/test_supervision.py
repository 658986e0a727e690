"""The launcher and its processes, through the command line."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from grpo_launch.run.record import read_record
from grpo_launch.units import MIB
from tests.fake_nvml import FakeGpu, fake_nvml_environment
from tests.mock_run import SERVER_MODE, wait_for
from tests.ports import free_port

SHORT = {"max_steps": 3}


def test_a_finished_run_leaves_its_record_without_secrets_and_no_process(mock_run):
    run = mock_run(habits=["leaves-a-daemon"])
    run.env["WANDB_API_KEY"] = "0123456789abcdef"
    in_two_pieces = "import os, time; print('is 01234567', end='', flush=True); time.sleep(0.02); print('89abcdef')"
    run.tell("in-each-step", f"if rank == 0: exec({in_two_pieces!r})")
    run.start(recipe={**SHORT, "launch": {"num_processes": 1}}).check(0)

    assert run.processes() == []
    record = run.record()
    assert (record.ending, record.exit_status, record.versions["trl"]) == ("finished", 0, "1.20.0")
    assert [(rank.rank, rank.phase, rank.step) for rank in record.ranks] == [(0, "finish", 3)]
    assert json.loads((run.attempt() / "plan.json").read_text())["verdict"] == "ready"
    assert "is <redacted>" in (run.attempt() / "trainer.log").read_text()
    assert not [file for file in run.attempt().rglob("*") if file.is_file() and b"89abcdef" in file.read_bytes()]


def test_the_measured_peak_stands_beside_the_planned_one(mock_run):
    run = mock_run().start()
    run.told("saved-3")
    fake_nvml_environment(run.folder, [FakeGpu(used_mib=20480), FakeGpu(used_mib=10240)])
    run.finish()
    run.check(0)
    gpus = run.record().gpus
    assert [gpu.measured_peak_bytes for gpu in gpus] == [20480 * MIB, 10240 * MIB]
    assert max(used for _, used in gpus[0].series) == 20480 * MIB
    assert f"measured peak 20.0 GiB, planned {gpus[0].planned_peak_bytes / 2**30:.1f} GiB" in run.output


def test_the_trainer_checks_plan_replaces_the_first_in_the_record(mock_run):
    run = mock_run()
    gpu = {"index": 1, "name": "H100", "role": "trainer", "total_bytes": 9, "free_bytes": 8, "peak_bytes": 7}
    answer = json.dumps({"verdict": "ready", "plan": {"gpus": [gpu]}})
    run.tell(
        "in-each-step",
        f"import os\nopen(os.environ['GRPO_LAUNCH_ATTEMPT'] + '/trainer-check.json', 'w').write({answer!r})",
    )
    first, second = run.start(recipe=SHORT).check(0).record().gpus
    assert first.planned_peak_bytes > MIB
    assert second.planned_peak_bytes == 7


def test_with_json_standard_output_holds_only_the_plan(mock_run):
    run = mock_run().start("--json", recipe=SHORT, stdout=subprocess.PIPE)
    assert json.loads(run.launcher.communicate()[0])["verdict"] == "ready"
    assert "rank 0 step 2" in run.check(0).output


def test_a_refused_plan_writes_nothing_and_starts_nothing(mock_run):
    run = mock_run().start(recipe={"num_generations": 1}).check(3)
    assert not (run.folder / "out").exists()
    assert not list(run.stage.iterdir())


def test_a_refusal_at_the_trainer_check_is_status_3_whatever_the_ranks_launcher_returns(mock_run):
    run = mock_run()
    report = "os.environ['GRPO_LAUNCH_ATTEMPT'] + '/trainer-check.json'"
    run.tell(
        "in-each-step", f"""import os\nif rank == 0: open({report}, 'w').write('{{"verdict": "refused"}}'); exit(3)"""
    )
    assert run.start().check(3).record().ending == "refused"


def test_a_script_that_never_came_to_the_trainer_check_is_said_to_be_unchecked(mock_run):
    run = mock_run()
    (run.folder / "train.py").write_text("print('trained somehow')")
    assert "there was no trainer check" in run.start(recipe={"launch": {"script": "train.py"}}).check(0).output


@pytest.mark.parametrize(("end", "status"), [("exit(7)", 7), ("import os; os.kill(os.getpid(), 11)", 139)])
def test_a_ranks_own_status_comes_through_its_launcher(mock_run, end, status):
    run = mock_run()
    run.tell("in-each-step", f"if rank == 1: {end}")
    assert run.start().check(status).record().exit_status == status


def test_a_lone_process_that_is_killed_is_explained_though_it_said_nothing(mock_run):
    run = mock_run(gpus=1)
    (run.folder / "train.py").write_text("import os; os.kill(os.getpid(), 9)")
    assert run.run_command(sys.executable, "train.py").returncode == 137
    assert read_record(run.folder / "_launch/001").findings[0].code == "host-memory"


def test_two_streams_that_go_to_one_place_keep_their_order(mock_run):
    run = mock_run(gpus=1)
    (run.folder / "train.py").write_text("import os\nfor n in range(200): os.write(1 + n % 2, b'%d ' % n)")
    assert " ".join(map(str, range(200))) in run.run_command(sys.executable, "train.py").stdout


def test_nohup_keeps_working(mock_run):
    run = mock_run().start(ignoring=[signal.SIGHUP])
    run.told("saved-3")
    os.killpg(run.launcher.pid, signal.SIGHUP)
    run.finish()
    run.check(0)


@pytest.mark.parametrize("generation", [0, 1])
def test_nothing_survives_a_killed_reaper(mock_run, generation):
    run = mock_run(habits=["leaves-a-daemon"]).start()
    run.told("saved-3")
    reaper = psutil.Process(run.launcher.pid).children()[0]
    if generation:
        reaper = reaper.children()[0]
    reaper.kill()
    if generation == 0:  # the other one carries on alone
        run.launcher.kill()
    run.check(128 + signal.SIGKILL if generation else -signal.SIGKILL)
    wait_for(lambda: not run.processes())


def test_a_launcher_whose_output_nobody_reads_can_still_be_stopped(mock_run):
    run = mock_run()
    run.tell("in-each-step", "if step == 3: print('x' * 10**6)")
    run.start(stdout=subprocess.PIPE).told("saved-3")
    wait_for(lambda: "step 3" in (run.attempt() / "trainer.log").read_text())
    run.launcher.terminate()
    run.check(128 + signal.SIGTERM).launcher.stdout.close()
    assert run.record().ranks[0].step > 3  # the step that was held up has been finished
    assert run.processes() == []


def test_two_launches_at_once_take_different_gpus_and_ports(mock_run):
    first, second = runs = mock_run("first", gpus=6), mock_run("second")
    second.env["FAKE_NVML"] = first.env["FAKE_NVML"]
    for run in runs:
        run.start(recipe={**SERVER_MODE, "launch": {"num_processes": 2, "server": {"tensor_parallel_size": 1}}})
    gpus = [gpu for run in runs for name in ("rank-0", "server") for gpu in run.told(name)["gpus"].split(",")]
    assert sorted(gpus) == list("012345")
    assert first.told("rank-0")["port"] != second.told("rank-0")["port"]
    for run in runs:
        run.finish()
        assert run.check(0).processes() == []


def test_a_server_that_dies_as_it_starts_ends_the_run_with_its_cause(mock_run):
    run = mock_run()
    run.tell("as-the-server-starts", "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')")
    record = run.start(recipe=SERVER_MODE).check(1).record()
    assert [finding.code for finding in record.findings] == ["out-of-memory", "server-died"]
    assert not (run.stage / "rank-0").exists()
    assert run.processes() == []


@pytest.mark.parametrize(("lacks", "status"), [(None, 0), ("/get_world_size", 3)])
def test_the_users_server_is_waited_for_and_checked_and_never_stopped(mock_run, lacks, status):
    run, users, port = mock_run(), mock_run("users"), free_port()
    users.tell("server-lacks", lacks)
    run.start(recipe={**SHORT, **SERVER_MODE, "vllm_server_base_url": f"http://127.0.0.1:{port}"})
    wait_for(lambda: "waiting up to" in run.output or run.launcher.poll() is not None)
    argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "model", "--host", "127.0.0.1", "--port", port]
    users.launcher = subprocess.Popen(list(map(str, argv)), env={**users.env, "CUDA_VISIBLE_DEVICES": ""})
    run.check(status)
    assert users.launcher.poll() is None


def test_our_server_is_given_up_when_its_start_makes_no_progress(mock_run):
    run = mock_run()
    run.tell("as-the-server-starts", "time.sleep(3600)")
    record = run.start(recipe={**SERVER_MODE, "vllm_server_timeout": 1}).check(1).record()
    assert [finding.code for finding in record.findings] == ["server-does-not-answer"]
    assert run.processes() == []


def test_a_users_server_that_never_comes_is_named(mock_run):
    address = {"vllm_server_base_url": f"http://127.0.0.1:{free_port()}", "vllm_server_timeout": 0.1}
    record = mock_run().start(recipe={**SERVER_MODE, **address}).check(1).record()
    assert [finding.code for finding in record.findings] == ["server-does-not-answer"]
