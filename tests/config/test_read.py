import json
from pathlib import Path

import pytest

from grpo_launch.config.request import Request
from grpo_launch.config.sharding import Strategy
from grpo_launch.errors import BadValueError, InputError
from grpo_launch.findings import Dependency
from tests.builders import make_recipe
from tests.reading import read, read_request, write, write_accelerate


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--learning_rate 1e-6", "learning_rate", 1e-6),
        ("--num-generations=4", "num_generations", 4),
        ("--use_peft", "use_peft", True),
        ("--use_vllm False", "use_vllm", False),
        ("--no_use_vllm", "use_vllm", False),
        ("--reward_funcs a", "reward_funcs", ["a"]),
        ("--reward_weights 1 -0.5", "reward_weights", [1, -0.5]),
        ("--run_name 007", "run_name", "007"),
        ("--save_strategy no", "save_strategy", "no"),
        ("--generation_kwargs '{\"a\": 1}'", "generation_kwargs", {"a": 1}),
        ("--max_completion_len 9", "max_completion_length", 9),
        ("--no_such_key 3", "no_such_key", 3),
        ("--launch.server.max_model_len 64", "launch.server.max_model_len", 64),
        ("--env.NCCL_DEBUG 01", "env.NCCL_DEBUG", "01"),
    ],
)
def test_a_flag_sets_a_key(flags, key, value):
    job = read(f"r.yaml {flags}")
    assert job.written(key) == value
    assert job.places[key].source == "command line"


def test_keys_remember_their_lines():
    write("r.yaml", "beta: 0\nlaunch:\n  server:\n    max-model-len: '64'\n")
    job = read("r.yaml")
    assert (str(job.places["launch.server"]), job.places["beta"].text) == ("r.yaml:3", "beta: 0")
    assert job.launch.server == {"max_model_len": 64}


def test_a_request_from_python():
    assert read_request(Request(Path("r.yaml"))).recipe == make_recipe()
    job = read_request(Request({"output_dir": Path("out"), "reward_weights": (1, 2), "a": {17: 1}}))
    assert job.recipe == {"output_dir": "out", "reward_weights": [1, 2], "a": {17: 1}}
    with pytest.raises(InputError, match="holds a builtin_function"):
        read_request(Request({"reward_funcs": [len]}))


@pytest.mark.parametrize(
    ("launch", "says"),
    [
        ("stratgy: zero3", "Did you mean strategy"),
        ("strategy: ZeRO-3", "Did you mean zero3"),
        ("num_processes: 0", "greater than or equal to 1"),
        ("num_processes: yes", "cannot be true"),
        ("server: {gpu_memory_utilization: 90}", "launch.server.gpu_memory_utilization cannot be 90"),
        ("deepspeed: {zero_optimization: {stage: 3}}", "Set launch.strategy"),
    ],
)
def test_a_bad_launch_key(launch, says):
    write("r.yaml", f"beta: 0\nlaunch:\n  {launch}\n")
    with pytest.raises(BadValueError, match=says) as raised:
        read("r.yaml")
    assert raised.value.finding.place.line == 3
    assert raised.value.finding.code == "bad-launch-setting"


def test_precedence_is_flag_then_launch_then_file():
    write_accelerate(num_processes=8, deepspeed_config={"zero_stage": 3})
    assert read("r.yaml --config_file a.yaml").ranks == 8
    write("r.yaml", make_recipe(launch={"config_file": "a.yaml", "num_processes": 4, "strategy": "zero2"}))
    job = read("r.yaml")
    assert (job.ranks, job.sharding.strategy) == (4, Strategy.ZERO2)
    job = read("--num_processes 3 --zero_stage 1 train.py --config r.yaml")
    assert (job.ranks, job.sharding.strategy) == (3, Strategy.ZERO1)


def test_the_default_accelerate_file_counts_only_in_place_of_accelerate():
    write_accelerate("hf/accelerate/default_config.yaml")
    assert read("train.py --config r.yaml").sharding.strategy is Strategy.ZERO2
    assert read("r.yaml").launcher_config.sharding is None
    assert read("-- torchrun train.py --config r.yaml").launcher_config.sharding is None


@pytest.mark.parametrize(
    "line",
    [
        "--config_file configs/zero3.yaml --num_processes 3 train.py --config r.yaml --beta 0.1",
        "--use_deepspeed --zero_stage 3 --offload_optimizer_device cpu -m train --beta 0.1",
        "-- torchrun --nnodes 2 --nproc_per_node 4 train.py --config r.yaml",
        "-- trl grpo --config r.yaml --accelerate_config zero2 --num_processes 2",
    ],
)
def test_the_recipe_is_valid_as_input_again(line):
    job = read(line)
    again = read_request(Request(json.loads(json.dumps(job.recipe))))
    assert again.recipe == job.recipe
    assert (again.script, again.ranks, again.num_machines) == (job.script, job.ranks, job.num_machines)
    assert (again.sharding.strategy, again.sharding.offload) == (job.sharding.strategy, job.sharding.offload)


@pytest.mark.parametrize(
    ("command", "ranks", "machines", "gpu_ids", "port"),
    [
        ("torchrun", 1, 1, None, None),
        ("env CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc_per_node gpu", None, 1, ("2", "3"), None),
        ("torchrun --nnodes 1:2 --nproc-per-node 4 --rdzv_backend c10d --rdzv_endpoint h:123", 8, 2, None, 123),
        ("deepspeed --include localhost:1,3 --master_port 5", 2, 1, ("1", "3"), 5),
        ("deepspeed --num_nodes 2 --num_gpus 2", 4, 2, ("0", "1"), None),
        ("python", 1, 1, None, None),
        ("accelerate launch --gpu_ids 1 --num_machines 2 --num_processes 2 --main_process_port 7", 2, 2, ("1",), 7),
    ],
)
def test_a_launchers_flags_are_read(command, ranks, machines, gpu_ids, port):
    job = read(f"-- {command} train.py --config r.yaml")
    assert (job.stated_ranks, job.num_machines) == (ranks, machines)
    assert (job.launcher_config.gpu_ids, job.launcher_config.port) == (gpu_ids, port)
    assert job.launcher_config.launcher_is_fixed == ("accelerate" not in command)


def test_an_opaque_command_may_override_everything():
    job = read("-- bash run.sh --config r.yaml")
    assert set(job.script.overrides) == set(Dependency)
    assert job.recipe == {}
    assert job.launcher_config.skipped


def test_a_file_of_type_no_starts_one_process():
    write("a.yaml", "distributed_type: NO\nmixed_precision: no\nnum_processes: 8\ngpu_ids: 1\n")
    launcher_config = read("r.yaml --config_file a.yaml").launcher_config
    assert (launcher_config.num_processes, launcher_config.mixed_precision, launcher_config.gpu_ids) == (
        1,
        "no",
        ("1",),
    )


def test_accelerates_cpu_flag_is_use_cpu():
    assert read("--cpu train.py --config r.yaml").settings.use_cpu


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"distributed_type": "deepspeed"}, "Did you mean DEEPSPEED"),
        ({"distributed_type": None}, "has no distributed_type"),
        ({"num_processes": "two"}, "whole number"),
        ({"mixed_precision": "bfloat16"}, "one of no, bf16"),
        ({"deepspeed_config": {"zero_stage": 4}}, "one of 0, 1, 2, 3"),
        ({"deepspeed_config": "d.json"}, "must be a mapping"),
    ],
)
def test_a_bad_accelerate_value(keys, says):
    write_accelerate(**keys)
    with pytest.raises(BadValueError, match=says) as raised:
        read("r.yaml --config_file a.yaml")
    assert raised.value.finding.place.source == "a.yaml"


def test_a_missing_file_points_at_the_line_that_names_it():
    write_accelerate(deepspeed_config={"deepspeed_config_file": "d.json"})
    with pytest.raises(InputError, match=r"a\.yaml:4: the DeepSpeed file d\.json does not exist"):
        read("r.yaml --config_file a.yaml")
