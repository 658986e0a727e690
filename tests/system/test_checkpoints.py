import json
import os
from dataclasses import replace

import pytest

from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Strategy
from grpo_launch.script import examine_script
from grpo_launch.system.checkpoint_files import last_complete, read_checkpoint
from grpo_launch.system.output_folder import checkpoint_to_resume
from tests.builders import make_job
from tests.checkpoints import cut_short, write_checkpoint

LAYOUTS = [("ddp", 1), ("ddp", 4), ("zero2", 2), ("zero3", 3), ("fsdp2", 2)]


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_the_files_tell_strategy_and_ranks(tmp_path, strategy, ranks):
    checkpoint = read_checkpoint(write_checkpoint(tmp_path, 7, strategy, ranks))
    assert (checkpoint.defect, checkpoint.step, checkpoint.ranks) == (None, 7, ranks)
    assert checkpoint.strategies[0] is Strategy(strategy)


def test_weights_alone_bind_nothing(tmp_path):
    checkpoint = read_checkpoint(write_checkpoint(tmp_path, 7, strategy=None))
    assert (checkpoint.defect, checkpoint.strategies, checkpoint.ranks) == (None, (), None)


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
@pytest.mark.parametrize("damage", [cut_short, lambda file: file.write_bytes(b"")])
def test_any_one_file_cut_short_is_a_defect(tmp_path, strategy, ranks, damage):
    folder = write_checkpoint(tmp_path, 7, strategy, ranks)
    for file in [file for file in folder.rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        damage(file)
        assert read_checkpoint(folder).defect == f"{file.name} is cut short"
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("strategy", "missing"),
    [
        ("ddp", "trainer_state.json"),
        ("ddp", "model.safetensors"),
        ("ddp", "optimizer.pt"),
        ("ddp", "scheduler.pt"),
        ("ddp", "rng_state_1.pth"),
        ("zero3", "global_step7/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_missing_file_is_a_defect(tmp_path, strategy, missing):
    folder = write_checkpoint(tmp_path, 7, strategy, ranks=3)
    (folder / missing).unlink()
    assert read_checkpoint(folder).defect


def test_a_missing_shard_of_the_weights_is_a_defect(tmp_path):
    folder = write_checkpoint(tmp_path, 7)
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert read_checkpoint(folder).defect == "model-2.safetensors is missing"


def test_the_last_complete_one_goes_by_step_and_passes_over_half_written_ones(tmp_path):
    for step in (9, 10, 100):
        write_checkpoint(tmp_path, step)
    cut_short(tmp_path / "checkpoint-100/optimizer.pt")
    checkpoint = last_complete(tmp_path)
    assert checkpoint.step == 10
    assert [later.path.name for later in checkpoint.passed_over] == ["checkpoint-100"]


@pytest.mark.parametrize(("history", "step"), [([{"loss": 1}, {"loss": 2}], 500), ([{"loss": 7}, {"loss": 2}], 2)])
def test_without_an_origin_a_higher_number_counts_only_if_its_log_is_of_the_same_run(tmp_path, history, step):
    for saved, (number, logged) in enumerate([(500, history), (2, [{"loss": 1}])]):
        state = write_checkpoint(tmp_path, number) / "trainer_state.json"
        state.write_text(json.dumps({"global_step": number, "log_history": logged}))
        os.utime(state, (saved, saved))
    assert last_complete(tmp_path).step == step


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
@pytest.mark.parametrize(
    ("origin", "several_machines", "defect"),
    [
        (None, True, None),
        (None, False, "rng_state_1.pth is missing"),
        ({"on_each_node": True}, False, None),
        ({"on_each_node": False}, True, "rng_state_1.pth is missing"),
    ],
)
def test_a_machine_with_one_rank_holds_only_that_ranks_files(tmp_path, strategy, origin, several_machines, defect):
    folder = write_checkpoint(tmp_path, 7, strategy, ranks=2)
    for file in [folder / "rng_state_1.pth", *folder.glob("*/*pp_rank_1*")]:
        file.unlink()
    if origin:
        (folder / "grpo_launch.json").write_text(json.dumps({"saved_at": 1, "ranks": 2, **origin}))
    assert read_checkpoint(folder, several_machines).defect == defect


def test_an_earlier_experiments_checkpoint_can_be_left_out(tmp_path):
    write_checkpoint(tmp_path, 2)
    os.utime(write_checkpoint(tmp_path, 500) / "trainer_state.json", (1000, 1000))
    assert last_complete(tmp_path, saved_after=2000).step == 2


@pytest.mark.parametrize(
    ("written", "source", "step"),
    [
        (None, "trainer.train()", None),
        (False, "trainer.train()", None),
        (None, "# trainer.train(resume_from_checkpoint=True)", None),
        (True, "trainer.train()", 2),
        ("out/checkpoint-1", "trainer.train()", 1),
        (None, "last = get_last_checkpoint(args.output_dir)", 2),
        (None, "trainer.train(resume_from_checkpoint=True)", 2),
        (None, "from utils import latest; latest(args)", 2),
        (True, "args, = parser.parse_args_and_config(); args.output_dir += now", None),
    ],
)
def test_a_run_resumes_by_its_recipe_or_by_its_script(tmp_path, monkeypatch, written, source, step):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "out", 1)
    write_checkpoint(tmp_path / "out", 2)
    (tmp_path / "train.py").write_text(source)
    (tmp_path / "utils.py").write_text("def latest(args): return get_last_checkpoint(args.output_dir)")
    job = make_job(resume_from_checkpoint=written)
    job = replace(job, script=examine_script(Script("train.py", is_module=False), job.stack, installed=False))
    assert getattr(checkpoint_to_resume(job), "step", None) == step
