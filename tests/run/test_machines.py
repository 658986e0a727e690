"""The launchers of one job, as threads that talk over loopback, and as processes that end each other's runs."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from grpo_launch.config.rendezvous import flag_value
from grpo_launch.errors import InputError, LaunchError
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.run.multinode import rendezvous
from grpo_launch.run.multinode.agreement import Agreement
from grpo_launch.run.multinode.rendezvous import meet
from grpo_launch.system.ports import is_free
from tests.mock_run import WAIT_SECONDS, wait_for
from tests.planning import corrections, make_facts, problems
from tests.ports import free_port
from tests.reading import enter_project, read

COLOCATED = "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.5"  # just fits an idle L4


@pytest.fixture
def port(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    return free_port()


def job_at(port, flags="", machines=2):
    return read(f"r.yaml --num_machines {machines} --main_process_ip 127.0.0.1 --main_process_port {port} {flags}")


def launcher(job, facts=None, ignore=(), say=print):
    """The agreed plan, or the error. `facts` may be an error to fail with while probing."""
    facts = facts or make_facts(gpus="2xH100")

    def plan_for(machine):
        return make_plan(job, facts, ignore=ignore, options=PlanOptions(machine=machine))

    try:
        with meet(job, ignore, say) as nodes:
            if isinstance(facts, Exception):
                raise facts
            agreement = Agreement(plan_for(None), nodes)
            plan = agreement.confirm(plan_for(agreement.tightest_machine))
            nodes.leave(0, "finished")
            return plan
    except LaunchError as error:
        return error


def together(*launchers):
    with ThreadPoolExecutor(len(launchers)) as pool:
        return list(pool.map(lambda arguments: launcher(*arguments), launchers))


def test_all_run_the_recipe_that_fits_the_fullest_gpu(port):
    job, idle = job_at(port, COLOCATED), make_facts(gpus="2xL4")
    tight = make_facts(gpus="2xL4", free_gib={1: 17.5})

    first, second = together((job, idle), (job, tight))

    assert corrections(make_plan(job, idle)) != corrections(first) == corrections(second)
    assert first.job.recipe == second.job.recipe == make_plan(job, tight).job.recipe
    [note] = (finding for finding in first.findings if finding.code == "tightest-machine")
    assert "GPU 1 of machine" in note.message
    assert first.budget.gpus[0].gpu.free_bytes == idle.machine.gpus[0].free_bytes
    assert is_free(port)


def test_machines_that_are_alike_get_the_plan_of_one_and_no_remark(port):
    job, facts = job_at(port), make_facts(gpus="2xH100")
    alone = make_plan(job, facts)
    for plan in together((job, facts), (job, facts)):
        assert (plan.job.recipe, plan.findings) == (alone.job.recipe, alone.findings)
        assert {each.check for each in alone.skipped} - {each.check for each in plan.skipped} == {"the other machines"}


def test_every_machine_starts_as_many_ranks_as_the_one_with_the_fewest_usable_gpus(port):
    job = job_at(port, machines=3)
    machines = [make_facts(gpus="4xH100"), make_facts(gpus="3xH100", free_gib={0: 5}), make_facts(gpus="8xH100")]
    plans = together(*((job, facts) for facts in machines))
    assert [plan.job.ranks for plan in plans] == [6, 6, 6]
    assert [gpu.index for gpu in plans[1].placement.trainer_gpus] == [1, 2]
    assert all("has 2 usable GPUs" in problems(plan)["gpu-left-out"].message for plan in plans)


def test_a_share_that_fits_the_fullest_gpu_is_checked_on_a_larger_one(port):
    job = job_at(port, COLOCATED)
    small, large = together((job, make_facts(gpus="1xL4")), (job, make_facts(gpus="1xH100", free_gib={0: 30})))
    assert large.verdict is Verdict.REFUSED
    assert small.finding.code == "other-machine-ended"


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_machines_that_are_all_given_rank_0_are_numbered(port, backend):
    job = job_at(port, f"--machine_rank 0 --rdzv_backend {backend}", machines=3)
    jobs = sorted((plan.job for plan in together(*[(job,)] * 3)), key=lambda job: job.launcher_config.machine_rank)
    assert [flag_value(job, "machine_rank") for job in jobs] == ["0", "1", "2"]
    hosts = [None] * 3 if backend == "static" else ["is_host=1", "is_host=0", "is_host=0"]
    assert [flag_value(job, "rdzv_conf") for job in jobs] == hosts


def test_the_users_own_numbers_are_kept(port):
    plans = together(*((job_at(port, f"--machine_rank {rank}", machines=3),) for rank in (2, 1, 0)))
    assert [plan.job.launcher_config.machine_rank for plan in plans] == [2, 1, 0]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    ("facts", "cause"),
    [(make_facts(gpus="1xH100"), "but only 1 GPU"), (InputError("no model is at /scratch/m", help=""), "/scratch/m")],
)
def test_a_refusal_on_one_machine_ends_all_with_its_cause(port, culprit, facts, cause):
    jobs = [job_at(port, f"--num_processes 6 --machine_rank {rank}", machines=3) for rank in range(3)]
    outcomes = together(*((job, facts if rank == culprit else None) for rank, job in enumerate(jobs)))
    del outcomes[culprit]
    for error in outcomes:
        assert (error.finding.code, error.exit_status) == ("other-machine-ended", 3)
        assert f"machine {culprit}" in error.finding.message
        assert cause in error.finding.message


def test_different_recipes_are_refused_everywhere_unless_overruled(port):
    jobs = job_at(port, "--learning_rate 1e-6"), job_at(port, "--learning_rate 1e-5")
    for plan in together(*((job,) for job in jobs)):
        assert plan.verdict is Verdict.REFUSED
        assert problems(plan)["machines-disagree"].message.endswith(" in learning_rate")
    for plan in together(*((job, None, ["machines-disagree"]) for job in jobs)):
        assert plan.verdict is Verdict.READY


def test_a_checkpoint_that_only_one_machine_has_is_refused(port):
    resuming = replace(make_facts(gpus="2xH100"), checkpoint=Checkpoint(Path("out/checkpoint-5"), 5))
    for plan in together((job_at(port), resuming), (job_at(port),)):
        assert "the step to resume from" in problems(plan)["machines-disagree"].message


def test_each_machine_may_have_folders_and_variables_of_its_own(port):
    own = "--output_dir {0} --model_name_or_path /{0}/qwen --env.NCCL_SOCKET_IFNAME {0}"
    assert not any(map(problems, together(*((job_at(port, own.format(name)),) for name in ("a", "b")))))


def test_different_counts_of_machines_are_refused(port):
    errors = together((job_at(port, machines=2),), (job_at(port, "--machine_rank 1", machines=3),))
    assert all(error.exit_status == 3 and "was started for 2 machines" in error.finding.message for error in errors)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_machine_that_is_left_alone_says_so_and_gives_up(port, rank):
    said = []
    error = launcher(job_at(port, f"--machine_rank {rank} --rdzv_conf timeout=3"), say=said.append)
    assert (error.finding.code, error.exit_status) == ("machines-not-met", 1)
    assert all(f"127.0.0.1:{port}" in text for text in (*said, error.finding.message))


def test_a_health_check_at_the_rendezvous_does_not_disturb_it(port):
    with ThreadPoolExecutor() as pool:
        host = pool.submit(launcher, job_at(port))
        wait_for(lambda: not is_free(port))
        with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as asking:
            asking.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            peer = launcher(job_at(port))
        assert host.result(WAIT_SECONDS).verdict is peer.verdict is Verdict.READY


def test_a_port_that_another_program_has_is_refused(port, monkeypatch):
    monkeypatch.setattr(rendezvous, "_WELCOME_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", port)):
        assert launcher(job_at(port)).finding.code == "port-in-use"


def test_several_machines_need_an_address(port):
    assert launcher(read("r.yaml --num_machines 2")).finding.code == "no-rendezvous"


@pytest.mark.parametrize(
    ("line", "ignored"),
    [
        ("-- deepspeed --num_nodes 2 train.py --config r.yaml", []),
        ("-- torchrun --nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1 train.py --config r.yaml", []),
        ("r.yaml --num_machines 2 --main_process_ip 127.0.0.1", ["machines-not-met"]),
    ],
)
def test_where_the_launchers_cannot_meet_each_plans_alone_and_says_so(port, line, ignored):
    said = []
    assert meet(read(line), ignored, said.append) is None
    assert "plans without the others" in said[0]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_launcher_that_is_ended_ends_the_run_on_the_other_machine(mock_run, ending):
    flags = f"--num_machines 2 --main_process_ip 127.0.0.1 --main_process_port {free_port()} --machine_rank"
    first, second = (mock_run(f"machine-{rank}", gpus=1).start(*flags.split(), str(rank)) for rank in (0, 1))
    for run in (first, second):
        run.told("step-of-0")

    second.launcher.send_signal(ending)

    assert "error[other-machine-ended]: machine 1" in first.check(1).output
    wait_for(lambda: not first.processes())
