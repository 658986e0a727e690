import subprocess
import sys

import pytest

from grpo_launch.findings import Severity
from tests.explain.logs import (
    FINISH,
    OVERFLOW,
    PEER_GONE,
    STEP,
    errors,
    explained,
    interleaved,
    torchrun_ends,
    traceback,
)

CAUGHT = traceback("ValueError: cannot parse the answer", "parse", outermost="reward")
OPTIONAL_IMPORT = "Module x was found but failed to import\n" + traceback("ModuleNotFoundError: No module named 'x'")


def test_the_rank_that_failed_is_found_among_those_that_noticed():
    noticed = traceback(PEER_GONE, "gather", prefix="[rank0]: ")
    failed = traceback("KeyError: 'answer'", "train", "score", "check", prefix="[rank1]: ")
    [finding] = explained(OPTIONAL_IMPORT + STEP + interleaved(noticed, failed) + torchrun_ends())
    assert finding.code == "unknown-failure"
    assert "on rank 1, is KeyError: 'answer'" in finding.message
    assert finding.notes[0].endswith("in check")


def test_a_cause_comes_before_the_timeout_that_was_printed_first():
    timeout = "[rank0]:[E] [Rank 0] Watchdog caught collective operation timeout\n"
    assert errors(timeout + traceback(OVERFLOW, prefix="[rank1]: ") + torchrun_ends())[0] == "out-of-memory"


def test_a_killed_rank_is_the_cause_of_what_the_others_print():
    assert errors(CAUGHT + traceback(PEER_GONE, prefix="[rank0]: ") + torchrun_ends(-9)) == ["host-memory"]


def test_the_engines_exception_is_the_cause_of_the_front_ends():
    engine = traceback("AssertionError", "init", prefix="(EngineCore pid=5) ERROR [core.py:7] ", outermost="run_engine")
    [finding] = explained(engine + traceback("RuntimeError: Engine core initialization failed. See root cause above."))
    assert finding.message.endswith("is AssertionError")


def test_steps_that_a_buffer_wrote_late_do_not_hide_the_failure():
    assert errors(traceback(OVERFLOW, prefix="[rank1]: ") + STEP * 3 + torchrun_ends()) == ["out-of-memory"]


def test_the_latest_attempts_failure_comes_first():
    log = traceback(OVERFLOW) + torchrun_ends() + STEP + traceback("OSError: [Errno 28] No space left on device")
    assert errors(log)[0] == "disk-too-small"


def test_a_fatal_exception_is_found_after_any_number_that_were_caught():
    assert (
        "ZeroDivisionError" in explained(CAUGHT * 500 + traceback("ZeroDivisionError: x") + torchrun_ends())[0].message
    )


def test_a_failure_that_training_overcame_is_a_warning():
    [finding] = explained(traceback(OVERFLOW) + torchrun_ends() + STEP + FINISH)
    assert (finding.code, finding.severity) == ("out-of-memory", Severity.WARNING)


def test_a_failure_after_training_counts():
    assert errors(STEP + FINISH + traceback("OSError: [Errno 122] Disk quota exceeded")) == ["disk-too-small"]


def test_it_says_so_when_the_log_does_not_tell():
    assert "does not show why" in explained(torchrun_ends(3))[0].message
    assert [finding.code for finding in explained(STEP)] == ["no-failure-shown"]
    assert [finding.message for finding in explained("")] == ["the log shows nothing"]
    assert "refused this run" in explained("refused: 1 error has no safe correction\n")[0].message


@pytest.mark.parametrize(
    "noise",
    [
        CAUGHT,
        OPTIONAL_IMPORT,
        traceback("ValueError: Invalid process group specified", prefix="[rank0]: ", outermost="_exitfunc"),
        "Exception ignored in: <function Loader.__del__>\n" + traceback("AttributeError: x"),
        traceback("ImportError: libfoo.so", prefix="WARNING [plugins.py:3] "),
        "\u2502 Why do I get CUDA out of memory? \u2502 No space left on device means \u2502 1.00 \u2502\n",
        "INFO Received request 1: prompt: 'Explain: Segmentation fault'\n",
        "[W TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer\n",
        "The pirate Killed the mood\n",
    ],
)
def test_a_healthy_log_gets_no_error(noise):
    assert explained(STEP + FINISH + noise) == []
    assert errors(noise + STEP) == []


MODELS_TEXT = [
    "If you see CUDA out of memory, lower the batch.\nA null pointer gives a Segmentation fault.\n",
    '{"step": 3, "text": "RuntimeError: CUDA out of memory. Tried to allocate 2 GiB"}\n',
    "| why? | No space left on device | 0.0 |\n",
    traceback("NameError: name 'x' is not defined", package="solution"),  # a reward's sandbox ran the model's code
]


@pytest.mark.parametrize("text", MODELS_TEXT)
def test_text_that_training_went_on_from_is_no_failure_and_hides_none(text):
    assert explained(text + STEP + FINISH) == []
    assert errors(text + STEP) == []
    [finding] = explained(text + STEP + traceback("KeyError: 'answer'", "train") + torchrun_ends())
    assert "KeyError" in finding.message


def test_a_sandboxs_traceback_does_not_hide_the_trainers_in_the_same_step():
    assert "KeyError" in explained(MODELS_TEXT[-1] + traceback("KeyError: 'answer'", "train"))[0].message


def test_an_error_line_counts_when_standard_output_was_appended_to_standard_error():
    assert errors(f"{OVERFLOW}\n{STEP}") == ["out-of-memory"]
    assert errors(f"slurmstepd: error: *** JOB 7 DUE TO TIME LIMIT ***\n{STEP}") == ["killed"]


def test_a_script_that_does_not_compile_is_named_though_python_prints_no_traceback():
    output = subprocess.run([sys.executable, "-c", "def f("], capture_output=True, text=True).stderr
    for log in (output, output + torchrun_ends()):
        assert explained(log)[0].message.startswith("SyntaxError")


def test_the_caught_exception_that_ends_the_log_is_the_one_shown():
    last = traceback("KeyError: 'answer'", "train", outermost="main")
    assert "KeyError" in explained(CAUGHT + last)[0].message


def test_secrets_and_control_characters_are_not_quoted():
    token = "hf_" + "a1" * 17
    [finding] = explained(traceback(f"OSError: 401 for https://me:hunter22@hub.example/m with {token} \x07"))
    said = f"{finding.message} {finding.place.text}"
    assert not [secret for secret in (token, "hunter22", "\x07") if secret in said]


def test_pythons_own_chained_traceback_is_read():
    program = "try:\n    {}['answer']\nexcept KeyError:\n    raise RuntimeError('no reward')"
    [finding] = explained(subprocess.run([sys.executable, "-c", program], capture_output=True).stderr)
    assert finding.message.endswith("KeyError: 'answer', which led to RuntimeError: no reward")


@pytest.mark.slow
def test_a_real_rank_that_fails_under_plain_accelerate(workspace):
    workspace.write("needs.py", "def reward(completions, answer, **kwargs): ...")
    workspace.write_recipe(reward_funcs=["needs.reward"])
    run = workspace.accelerate("--num_processes", 1, "-m", "trl.scripts.grpo", "--config", "recipe.yaml").check(1)
    [finding] = explained(run.output)
    assert finding.code == "reward-column-missing"
    assert "'answer'" in finding.message
