import sys
from dataclasses import replace

import pytest

from grpo_launch.checks.ports import PORT_IN_USE
from grpo_launch.facts.machine import Host
from grpo_launch.findings import Workaround
from tests.builders import make_machine, make_recipe
from tests.reading import SCRIPT, enter_project, file_of, invoke, read, trainer_line, write, write_accelerate

ACCELERATE = f"{sys.executable} -m accelerate.commands.launch --config_file run/accelerate.yaml"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


def test_a_recipe_runs_trls_script_with_only_the_keys_it_declares():
    write("r.yaml", make_recipe(launch={"num_processes": 2}, no_such_key=1, env={"A": 1}))
    invocation = invoke(read("r.yaml --beta 0.1"), sets={"vllm_gpu_memory_utilization": 0.5})
    assert trainer_line(invocation) == f"{ACCELERATE} --num_processes 2 -m trl.scripts.grpo --config run/recipe.yaml"
    assert file_of(invocation, "recipe.yaml") == make_recipe(beta=0.1, vllm_gpu_memory_utilization=0.5, env={"A": "1"})
    env = invocation.commands[0].env
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("0,1", "PCI_BUS_ID")
    assert file_of(invocation, "accelerate.yaml")["main_process_port"] == 20001


def test_a_workaround_reaches_the_ranks():
    finding = PORT_IN_USE.found("", workaround=Workaround("", env={"A": "1"}, patch="some-patch"))
    env = invoke(read("r.yaml"), findings=(finding,)).commands[0].env
    assert env["A"] == "1"
    assert "some-patch" in env.values()


def test_flags_keep_their_order_and_corrected_ones_are_rewritten():
    job = read(
        "--num_processes 2 --tee 3 train.py --beta=1e-2 --per_device_train_batch_size 8 --torch_dtype float16 --odd a b"
    )
    invocation = invoke(job, sets={"per_device_train_batch_size": 2, "dtype": "float16"}, removes=("torch_dtype",))
    script = "train.py --beta=1e-2 --per_device_train_batch_size 2 --odd a b --dtype float16"
    assert trainer_line(invocation) == f"{ACCELERATE} --num_processes 2 --tee 3 {script}"
    assert "recipe.yaml" not in invocation.files


def test_accelerates_own_accumulation_flag_follows_a_correction():
    job = read("--use_deepspeed --gradient_accumulation_steps 4 train.py --config r.yaml")
    invocation = invoke(job, sets={"gradient_accumulation_steps": 8})
    assert "--gradient_accumulation_steps 8 train.py" in trainer_line(invocation)
    assert file_of(invocation, "deepspeed.json")["gradient_accumulation_steps"] == "auto"


def test_a_script_that_parses_for_itself_gets_its_arguments_untouched():
    write(
        "own.py",
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr')\nparser.parse_args()\n",
    )
    invocation = invoke(read("-- python -u own.py data --lr=3 -v --config mine.toml"), sets={"beta": 0.1})
    assert trainer_line(invocation) == "python -u own.py data --lr=3 -v --config mine.toml"


@pytest.mark.parametrize(
    ("command", "runs"),
    [
        (
            "uv run torchrun --nproc-per-node=2 train.py",
            "uv run torchrun --master_port 20001 --nproc-per-node=2 train.py",
        ),
        ("torchrun --standalone --nproc_per_node gpu -m train", "torchrun --nproc_per_node 4 --standalone -m train"),
        ("deepspeed --num_gpus 2 --master_port 7 train.py", "deepspeed --num_gpus 2 --master_port 7 train.py"),
        ("env A=1 python train.py", "python train.py"),
        (
            "accelerate launch --num_processes 2 train.py",
            "accelerate launch --config_file run/accelerate.yaml --num_processes 2 train.py",
        ),
        ("trl grpo", "trl grpo --master_port 20001 --nproc_per_node 4"),
        ("trl grpo --num_processes 2", "trl grpo --config_file run/accelerate.yaml --num_processes 2"),
    ],
)
def test_the_users_launcher_is_kept(command, runs):
    invocation = invoke(read(f"-- {command} --config r.yaml"))
    assert trainer_line(invocation) == f"{runs} --config run/recipe.yaml"
    assert invocation.commands[0].env.get("A") == ("1" if "A=1" in command else None)


def test_torchrun_is_given_the_recipes_ranks_unless_it_names_its_own():
    write("r.yaml", make_recipe(launch={"num_processes": 3}))
    assert "--nproc_per_node 3 --standalone" in trainer_line(
        invoke(read("-- torchrun --standalone train.py --config r.yaml"))
    )
    assert read("-- torchrun --nproc_per_node 2 train.py --config r.yaml").ranks == 2


def test_flags_that_a_script_may_declare_out_of_sight_pass_untouched():
    write("train.py", SCRIPT.replace("Arguments(ScriptArguments)", "Arguments(elsewhere.Base)"))
    job = read("-- python train.py --num_iter 3 --judge.name x")
    assert "num_iterations" not in job.recipe
    assert trainer_line(invoke(job)) == "python train.py --num_iter 3 --judge.name x"


def test_an_old_trl_command_cannot_pass_flags_so_accelerate_is_started():
    line = trainer_line(invoke(read("-- trl grpo --config r.yaml --num_processes 2", trl="0.21.0")))
    assert line == f"{ACCELERATE} --num_processes 2 -m trl.scripts.grpo --config run/recipe.yaml"


def test_an_opaque_command_runs_as_it_stands():
    invocation = invoke(read("-- bash run.sh 'a b' --config r.yaml"))
    assert invocation.commands[0].argv == ("bash", "run.sh", "a b", "--config", "r.yaml")
    assert "CUDA_VISIBLE_DEVICES" not in invocation.commands[0].env


def test_flags_for_several_machines_pass_through():
    flags = "--machine_rank 1 --main_process_ip head --main_process_port 7 --rdzv_backend c10d"
    invocation = invoke(read(f"r.yaml --num_machines 2 {flags} --launch.strategy zero3"))
    assert f"--num_processes 8 --num_machines 2 --mixed_precision bf16 {flags} -m" in trainer_line(invocation)
    assert file_of(invocation, "accelerate.yaml")["deepspeed_config"]["deepspeed_multinode_launcher"] == "standard"


@pytest.mark.parametrize(
    ("line", "port"),
    [
        ("r.yaml --num_processes 1", "20001"),
        ("-- python train.py --config r.yaml", "20001"),
        ("-- env MASTER_PORT=7 python train.py --config r.yaml", "7"),
        ("--launch.strategy zero2 -- python train.py --config r.yaml", "20001"),
        ("--launch.strategy zero2 -- env MASTER_PORT=7 python train.py --config r.yaml", "7"),
        ("r.yaml --num_processes 2", None),
        ("-- bash run.sh", None),
    ],
)
def test_a_lone_process_is_given_the_port_for_its_colocated_engine(line, port, monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    assert invoke(read(line)).commands[0].env.get("MASTER_PORT") == port


def test_an_exported_master_port_is_kept(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "7")
    env = invoke(read("--launch.strategy zero2 -- python train.py --config r.yaml")).commands[0].env
    assert (env["WORLD_SIZE"], env.get("MASTER_PORT")) == ("1", None)


def test_a_named_port_that_is_taken_gives_way_to_a_free_one():
    machine = replace(make_machine(2), host=Host(listening_ports=frozenset({7})))
    invocation = invoke(read("r.yaml --main_process_port 7"), machine=machine)
    assert "--main_process_port" not in trainer_line(invocation)
    assert file_of(invocation, "accelerate.yaml")["main_process_port"] == 20001


def test_the_deepspeed_key_points_at_the_json_that_runs_or_goes():
    write("d.json", {"zero_optimization": {"stage": 2}})
    job = read("train.py --config r.yaml --deepspeed d.json")
    invocation = invoke(job, sets={"launch.strategy": "zero3"})
    assert trainer_line(invocation).endswith("--deepspeed run/deepspeed.json")
    assert file_of(invocation, "deepspeed.json")["zero_optimization"]["stage"] == 3
    invocation = invoke(job, sets={"launch.strategy": "fsdp2"})
    assert "--deepspeed" not in trainer_line(invocation)
    assert "deepspeed.json" not in invocation.files
    assert "deepspeed" not in invocation.files["recipe.yaml"] + invocation.files["accelerate.yaml"]
    assert file_of(invocation, "accelerate.yaml")["distributed_type"] == "FSDP"


def test_a_strategy_reaches_torchrun_by_variables():
    invocation = invoke(read("--launch.strategy zero2 -- torchrun --nproc_per_node 2 train.py --config r.yaml"))
    assert invocation.commands[0].env["ACCELERATE_DEEPSPEED_CONFIG_FILE"] == str(invocation.folder / "deepspeed.json")


def test_the_rest_of_the_accelerate_file_is_kept_but_not_its_gpu_ids():
    write_accelerate(gpu_ids="3,1", enable_cpu_affinity=True)
    invocation = invoke(read("r.yaml --config_file a.yaml"))
    file = file_of(invocation, "accelerate.yaml")
    assert file["enable_cpu_affinity"]
    assert "gpu_ids" not in file
    assert invocation.commands[0].env["CUDA_VISIBLE_DEVICES"] == "3,1"


@pytest.mark.parametrize(("ranks", "distributed_type"), [(1, "NO"), (2, "MULTI_GPU")])
def test_cpu_ranks(ranks, distributed_type):
    invocation = invoke(read(f"r.yaml --use_cpu --num_processes {ranks}"))
    assert file_of(invocation, "accelerate.yaml")["distributed_type"] == distributed_type
    assert invocation.commands[0].env["CUDA_VISIBLE_DEVICES"] == ""


def test_trl_015_sees_its_spare_gpu_after_the_trainers():
    invocation = invoke(read("r.yaml --num_processes 2", trl="0.15.2", transformers="4.48.2", vllm="0.7.2"))
    (trainer,) = invocation.commands
    assert trainer.env["CUDA_VISIBLE_DEVICES"] == "0,1,2"


@pytest.mark.parametrize(
    ("trl", "starts"),
    [("1.20.0", "vllm.entrypoints.cli.main serve model"), ("0.18.2", "trl.scripts.vllm_serve --model model")],
)
def test_a_server_gets_its_own_gpus_on_loopback(trl, starts):
    write("r.yaml", make_recipe(vllm_mode="server", launch={"server": {"tensor_parallel_size": 2, "swap_space": 1}}))
    invocation = invoke(read("r.yaml", trl=trl))
    server, trainer = invocation.commands
    line = " ".join(server.argv)
    assert f"-m {starts} --host 127.0.0.1 --port 20002" in line
    assert "--tensor-parallel-size 2" in line.replace("_", "-")
    assert ("--swap-space 1" in line) == (trl == "1.20.0")
    assert server.url == "http://127.0.0.1:20002"
    assert (server.env["CUDA_VISIBLE_DEVICES"], trainer.env["CUDA_VISIBLE_DEVICES"]) == ("2,3", "0,1")
    recipe = file_of(invocation, "recipe.yaml")
    assert (recipe["vllm_server_host"], recipe["vllm_server_port"]) == ("127.0.0.1", 20002)
    assert recipe.get("vllm_group_port") == (20003 if trl == "1.20.0" else None)


def test_a_server_with_lora_can_take_trls_adapters():
    write("r.yaml", make_recipe(vllm_mode="server", use_peft=True, lora_r=24, launch={"server": {"enable_lora": True}}))
    server, _ = invoke(read("r.yaml", trl="1.21.0")).commands
    assert "--max-loras 2 --max-lora-rank 32" in " ".join(server.argv)
    assert server.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


def test_a_named_server_port_is_kept():
    assert invoke(read("r.yaml --vllm_mode server --vllm_server_port 9")).commands[0].url.endswith(":9")


def test_the_users_own_server_is_left_alone():
    invocation = invoke(read("r.yaml --vllm_mode server --vllm_server_host elsewhere"))
    assert [command.role for command in invocation.commands] == ["trainer"]
    assert file_of(invocation, "recipe.yaml") == make_recipe(vllm_mode="server", vllm_server_host="elsewhere")


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_key_in_the_deepspeed_json_travels_as_a_variable(is_inline):
    config = {"zero_optimization": {"stage": 2}, "comet": {"enabled": True, "api_key": "s3cr3t-value"}}
    write("d.json", config)
    write("r.yaml", make_recipe(deepspeed=config if is_inline else "d.json"))
    job = read("r.yaml")
    invocation = invoke(job)
    assert "s3cr3t" not in str([invocation.files, job.recipe, job.places, job.launcher_config.places])
    assert not file_of(invocation, "deepspeed.json")["comet"].get("api_key")
    assert invocation.commands[-1].real_env["COMET_API_KEY"] == "s3cr3t-value"


IN_CODE = """
import argparse
from trl import GRPOConfig, GRPOTrainer
parser = argparse.ArgumentParser()
parser.add_argument("--config")
GRPOTrainer("model", args=GRPOConfig(use_vllm=True, **load(parser.parse_args().config))).train()
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [("c.toml", "[model]\nname = 'a'\n"), ("c.yaml", {"env": {"name": "maze"}, "lr": 1, "seed": 1}), ("small", None)],
)
def test_a_config_in_the_scripts_own_format_is_neither_judged_nor_rewritten(name, content):
    write("own.py", IN_CODE)
    if content:
        write(name, content)
    invocation = invoke(read(f"own.py --config {name}"))
    assert trainer_line(invocation).endswith(f"own.py --config {name}")
    assert "name" not in invocation.commands[0].env


def test_a_recipe_that_a_script_reads_by_itself_is_still_planned():
    write("own.py", IN_CODE)
    assert read("own.py --config r.yaml").settings.model_name_or_path == make_recipe()["model_name_or_path"]


@pytest.mark.parametrize(("trl", "visible"), [("0.15.2", "0,1,2,3"), ("1.20.0", "0,1,2")])
def test_a_config_in_code_keeps_the_gpu_where_an_old_release_puts_its_engine(trl, visible):
    write("own.py", IN_CODE)
    assert invoke(read("--num_processes 3 own.py", trl=trl)).commands[0].env["CUDA_VISIBLE_DEVICES"] == visible


def test_lora_that_a_script_never_hands_on_is_not_planned():
    assert not read("train.py --config r.yaml --use_peft").settings.use_peft
    write("train.py", SCRIPT.replace("args=config", "args=config, peft_config=LoraConfig(r=model.lora_r)"))
    assert read("train.py --config r.yaml --use_peft").settings.use_peft
