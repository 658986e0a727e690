import io
import os
import shlex
from dataclasses import replace

import pytest

from grpo_launch.findings import Place
from grpo_launch.planner.planning import make_plan
from grpo_launch.report.parts import OVERHEADS, PARTS, bytes_by_part
from grpo_launch.report.terminal import print_plan
from tests.builders import make_job
from tests.planning import make_facts, plan_of, run_cli, write_project


def shown(plan):
    file = io.StringIO()
    print_plan(plan, None, file)
    return file.getvalue()


def bars(text):
    return [line for line in text.splitlines() if line.count("|") == 2]


def test_a_healthy_plan_is_one_screen_of_plain_ascii_in_80_columns():
    text = shown(plan_of(make_facts("qwen3-8b", "8xH100"), launch={"strategy": "zero3"}))
    assert text.isascii()
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert len(text.splitlines()) <= 30
    assert len(bars(text)) == 8
    assert sum(line.endswith("peak") for line in bars(text)) == 1


def test_a_bar_is_as_long_as_its_share_of_the_gpu():
    plan = plan_of()
    [gpu] = plan.budget.gpus
    inside = next(line for line in bars(shown(plan)) if line.endswith("peak")).split("|")[1]
    assert len(inside.rstrip()) == round(len(inside) * gpu.peak_bytes / gpu.gpu.free_bytes)


def test_an_overflow_runs_past_the_gpus_edge():
    text = shown(plan_of(make_facts("qwen3-14b"), fix="none"))
    assert next(line for line in bars(text) if line.endswith("peak")).split("|")[2][0] != " "
    assert "--ignore out-of-memory" in " ".join(text.split())


def test_a_finding_points_at_its_line_which_cannot_steer_the_terminal():
    key = "vllm_gpu_memory_utilization"
    job = replace(make_job(**{key: 0.95}), places={key: Place("r.yaml", 14, f"{key}: 0.95  # [red]\x1b[2J")})
    text = shown(make_plan(job, make_facts()))
    assert f"  --> r.yaml:14\n   |  {key}: 0.95  # [red] [2J\n" in text
    assert f"   = fixed: {key}: 0." in text


def test_only_overheads_are_drawn_as_overheads():
    plans = [
        plan_of(make_facts(gpus="2xH100"), beta=0.1, dtype=None, launch={"strategy": strategy}, use_vllm=use_vllm)
        for strategy in ("ddp", "zero3")
        for use_vllm in (True, False)
    ]
    components = {name for plan in plans for usage in plan.budget.gpus[0].phases.values() for name in usage}
    assert {name for name in components if OVERHEADS in bytes_by_part({name: 1})} == {
        "allocator_slack",
        "cublas_workspaces",
        "cuda_context",
        "nccl",
    }
    assert len({part.letter for part in PARTS}) == len(PARTS)


def test_what_a_described_machine_does_not_state_is_skipped_in_one_entry():
    plan = plan_of(make_facts("qwen3-8b", "8xH100"), launch={"strategy": "zero3", "offload": "optimizer"})
    assert len(plan.skipped) > 4
    assert shown(plan).count("skipped: ") == 1
    assert all(each.check in " ".join(shown(plan).split()) for each in plan.skipped)


def test_what_waits_for_the_scripts_own_data_is_skipped_in_one_entry(tmp_path):
    write_project(tmp_path, reward_funcs=None)
    (tmp_path / "train.py").write_text(
        "from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser\n"
        "_, args, model = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()\n"
        "GRPOTrainer(model.model_name_or_path, [len], args, train_dataset=make_prompts()).train()\n"
    )
    text = " ".join(run_cli(tmp_path, "--gpus", "1xH100", "train.py", "--config", "recipe.yaml").stdout.split())
    assert "skipped: dataset, rewards, prompt lengths (checked when" in text
    assert "script may choose its own data stack" in text
    assert "ready: it may run as written" in text


def test_a_script_with_settings_of_its_own_is_not_said_to_run_nor_to_lack_a_gpu(tmp_path):
    (tmp_path / "train.py").write_text(
        "from trl import GRPOConfig, GRPOTrainer\nGRPOTrainer('model', [len], GRPOConfig(use_cpu=True)).train()\n"
    )
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    text = " ".join(run_cli(tmp_path, "--dry-run", "train.py", env=env).stdout.split())
    assert "train.py:2 builds a GRPOConfig in code" in text
    assert "ready: it may run as written, if what is assumed holds. assumed: the script trains as" in text
    assert text.count("checked when the script builds") == 1
    assert "not-enough-gpus" not in text


@pytest.mark.parametrize("chosen", [(), ("--launch.strategy=ddp",)])
def test_the_command_for_a_new_launch_works_when_pasted(tmp_path, chosen):
    write_project(tmp_path, "qwen3-14b")
    (tmp_path / "recipe.yaml").rename(tmp_path / "it's a recipe.yaml")
    command = ("--", "torchrun", "--nproc_per_node", "8", "-m", "trl.scripts.grpo", "--config", "it's a recipe.yaml")
    refused = run_cli(tmp_path, "--gpus", "8xH100", *chosen, *command, "--hub_token", "a-secret-of-mine")
    assert refused.returncode == 3
    assert "a-secret-of-mine" not in refused.stdout
    line = next(line for line in refused.stdout.splitlines() if line.startswith("$ grpo-launch "))
    assert run_cli(tmp_path, *shlex.split(line)[2:]).returncode == 0
