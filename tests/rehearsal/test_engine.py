"""Rehearsals on the real TRL, transformers and DeepSpeed. Each release is imported once."""

import socket
import subprocess
import sys
import textwrap

import pytest

from grpo_launch.models.config import model_from_config
from grpo_launch.protocol.rehearsal import EARLY_EXIT, Outcome, Phase, ProblemKind, read_report
from tests.rehearsal import projects
from tests.rehearsal.scenes import Scene, rehearse

pytestmark = pytest.mark.stack

ON_BOTH = {
    "faulty": projects.FAULTY_REWARDS,
    "healthy": projects.UNUSUAL_BUT_HEALTHY,
    "moe": projects.MOE_UNDER_ZERO3,
    "lora": projects.LORA_UNDER_ZERO2,
    "hybrid": projects.HYBRID_UNDER_FSDP2,
}
on_both = pytest.mark.parametrize("release", ["newest", pytest.param("of_2025", marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def newest(tmp_path_factory, server):
    scenes = ON_BOTH | {
        "vision": projects.VISION,
        "tools": projects.TOOLS_AND_AN_ENVIRONMENT,
        "rollout": Scene(projects.ROLLOUT.replace("PORT", str(server.getsockname()[1]))),
        "miscounted": projects.TOO_MANY_ROLLOUTS,
        "frozen": projects.FROZEN_ADAPTER,
        "metric": projects.UNKNOWN_BEST_METRIC,
        "import": projects.WRONG_IMPORT,
        "overflows": projects.OVERFLOWS_UNDER_ZERO1,
        "float32": projects.MOE_IN_FLOAT32,
        "padded": projects.PADDED,
    }
    return rehearse(tmp_path_factory.mktemp("newest"), scenes)


@pytest.fixture(scope="module")
def of_2025(tmp_path_factory, stack_2025):
    return rehearse(tmp_path_factory.mktemp("2025"), ON_BOTH, stack_2025)


def only_problem(run):
    assert len(run.report.problems) == 1, run
    return run.report.problems[0]


@on_both
def test_each_faulty_reward_is_named_and_the_healthy_one_is_not(request, release):
    run = request.getfixturevalue(release)["faulty"]
    assert {each.function: (each.kind, each.is_fatal) for each in run.report.problems} == {
        "no_return": (ProblemKind.NOT_NUMBERS, True),
        "lowers_messages": (ProblemKind.TEXT_FOR_MESSAGES, True),
        "searches_messages": (ProblemKind.TEXT_FOR_MESSAGES, True),
        "divides_by_length": (ProblemKind.EXCEPTION, True),
        "strips_the_answer": (ProblemKind.EXCEPTION, True),
        "wants_a_column": (ProblemKind.EXCEPTION, True),
        "trips_on_the_users": (ProblemKind.EXCEPTION, True),
        "trips_on_one_row": (ProblemKind.EXCEPTION, True),
        "leaks": (ProblemKind.EXCEPTION, True),
        "one_for_all": (ProblemKind.WRONG_COUNT, True),
        "not_a_number": (ProblemKind.NOT_FINITE, True),
        "never_applies": (ProblemKind.ALWAYS_NONE, False),
        "always_zero": (ProblemKind.CONSTANT, False),
    }, run


@on_both
@pytest.mark.parametrize(
    ("reward", "row", "completion_kind"),
    [
        ("divides_by_length", 0, "empty"),
        ("strips_the_answer", 300, "prose"),
        ("trips_on_the_users", 0, "yours, 1"),
        ("trips_on_one_row", 350, "prose"),
    ],
)
def test_an_exception_comes_with_its_line_and_input(request, release, reward, row, completion_kind):
    run = request.getfixturevalue(release)["faulty"]
    (problem,) = (each for each in run.report.problems if each.function == reward)
    assert problem.place.file == str(run.folder / "train.py")
    assert problem.place.code.endswith(f"# {reward.partition('_')[0]}")
    assert (problem.phase, problem.input.row_index, problem.input.completion_kind) == (
        Phase.REWARD,
        row,
        completion_kind,
    )


def test_the_table_has_each_chosen_row(newest):
    scores = {(score.reward, score.completion_kind): score for score in newest["faulty"].report.scores}
    assert scores["correct", "answer in tags"].values == (
        1.0,
        1.0,
        0.0,
        1.0,
    )  # the first, the longest, None, 351
    assert scores["correct", "empty"].values == (0.0,) * 4
    assert scores["divides_by_length", "empty"].failures == 4


def test_a_token_stays_out_of_the_report(newest):
    assert "hf_aaaa" not in (newest["faulty"].folder / "rehearsal/rehearsal.json").read_text()


@on_both
def test_what_only_a_rehearsal_cannot_do_is_a_limit(request, release):
    run = request.getfixturevalue(release)["healthy"]
    report = run.report
    assert (report.outcome, report.has_evaluated, report.problems) == (Outcome.FINISHED, True, []), run
    limits = " ".join(limit.what for limit in report.limits)
    for name in ("asks_a_judge", "needs_a_gpu", "needs_a_key", "judges_in_a_thread", "paged_adamw_8bit", "resuming"):
        assert name in limits
    assert "own_tensors" not in limits
    assert report.peak_bytes == {}  # they would be AdamW's


@on_both
def test_nothing_is_saved_and_nothing_follows_training(request, release):
    folder = request.getfixturevalue(release)["healthy"].folder
    assert {each.name for each in folder.iterdir()} == {"log.txt", "model", "rehearsal", "request.pickle", "train.py"}


@on_both
@pytest.mark.parametrize("name", ["moe", "lora", "hybrid"])
def test_sharded_models_take_two_steps(request, release, name):
    run = request.getfixturevalue(release)[name]
    assert (run.report.outcome, run.report.steps_done, run.report.problems) == (Outcome.FINISHED, 2, []), run
    assert bool(run.report.peak_bytes) == (name != "lora")  # its offload was left out


def test_deepspeed_skips_no_step_for_what_hollow_gradients_hold(newest):
    run = newest["overflows"]
    parameters = model_from_config("model", projects.OVERFLOWS_UNDER_ZERO1.model).parameters
    assert run.report.resting_bytes == pytest.approx(parameters * (2 + 12 / 2), rel=0.01), run


def test_experts_run_in_float32(newest):
    assert newest["float32"].report.steps_done == 2, newest["float32"]


def test_sequences_are_padded_as_on_the_planned_gpus(newest):
    assert "multiple 128" in newest["padded"].log


def test_images_reach_the_vision_tower(newest):
    run = newest["vision"]
    assert (run.report.outcome, run.report.problems) == (Outcome.FINISHED, []), run
    assert run.report.gradients.without_gradient == ()
    assert 256 < run.report.prompt_tokens < 512  # one image, and no padding


def test_tools_and_environments_are_called(newest):
    run = newest["tools"]
    assert [
        (each.kind, each.is_fatal, each.place.code.split()[-1], each.input.row_index) for each in run.report.problems
    ] == [
        (ProblemKind.TOOL_EXCEPTION, False, "misspelt", 0),
        (ProblemKind.EXCEPTION, True, "resets", 200),
    ], run
    assert {score.completion_kind for score in run.report.scores if any(score.values)} == {"call of add"}


def test_a_rollout_runs_and_the_server_is_never_reached(newest, server):
    run = newest["rollout"]
    assert (run.report.outcome, run.report.problems) == (Outcome.FINISHED, []), run
    lengths = {score.completion_kind: score.values[0] for score in run.report.scores if score.reward == "turns"}
    assert (lengths["empty"], lengths["full length"]) == (1, 256)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_too_many_rollouts_are_not_held_against_the_reward(newest):
    problem = only_problem(newest["miscounted"])
    assert (problem.kind, problem.place.code.split()[-1]) == (ProblemKind.WRONG_ROLLOUT_COUNT, "repeats")


def test_an_adapter_that_is_not_trainable_fails(newest):
    assert newest["frozen"].report.outcome is Outcome.FAILED
    assert only_problem(newest["frozen"]).kind is ProblemKind.NO_GRADIENT


def test_rloo_fails_where_it_would_choose_its_best_model(newest):
    report, problem = newest["metric"].report, only_problem(newest["metric"])
    assert (report.trainer, report.outcome, problem.phase) == ("RLOOTrainer", Outcome.FAILED, Phase.EVALUATE)
    assert "eval_accuracy" in problem.message


def test_an_import_that_fails_is_reported(newest):
    problem = only_problem(newest["import"])
    assert (newest["import"].report.outcome, problem.phase) == (Outcome.FAILED, Phase.SETUP)
    assert problem.place.code.endswith("# imports")


def test_a_script_may_begin_with_a_library_that_imports_torch(tmp_path):
    script = f"""
        import pathlib, sys
        from grpo_launch.worker import rehearsal

        rehearsal.install(pathlib.Path({str(tmp_path)!r}), rehearsal.Request())
        assert "huggingface_hub" not in sys.modules  # the script may yet set HF_HOME
        import safetensors.torch
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
    assert read_report(tmp_path).limits == [EARLY_EXIT]
