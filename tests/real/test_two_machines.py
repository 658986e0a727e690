"""Two launchers on loopback, each with a folder and GPUs of its own, train one job."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.fake_nvml import MIB, FakeGpu
from tests.ports import free_port


def test_machines_with_different_free_memory_and_the_same_rank_train_one_recipe(make_workspace):
    flags = f"--num_machines 2 --machine_rank 0 --rdzv_backend c10d --main_process_port {free_port()}"
    arguments = ("recipe.yaml", "--json", "--main_process_ip", "127.0.0.1", *flags.split())
    keys = {"per_device_train_batch_size": 16, "launch": {"margin_gib": 0}}
    roomy = make_workspace(gpus=2)
    roomy.write_recipe(**keys)
    alone = json.loads(roomy.launch(*arguments, "--dry-run").check().stdout)
    gpu = alone["gpus"][0]
    tight = make_workspace(gpus=[FakeGpu(used_mib=(gpu["free_bytes"] - gpu["peak_bytes"]) // MIB + 2)])
    tight.write_recipe(**keys)
    for machine in (roomy, tight):
        machine.env["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given a GPU for a model on the CPU

    with ThreadPoolExecutor() as pool:
        runs = [run.check() for run in pool.map(lambda machine: machine.launch(*arguments), (roomy, tight))]

    plan, other_plan = (json.loads(run.stdout) for run in runs)
    assert plan["recipe"] == other_plan["recipe"]
    assert (alone["verdict"], alone["recipe"]["launch"]["num_processes"]) == ("ready", 4)
    assert (plan["verdict"], plan["recipe"]["launch"]["num_processes"]) == ("corrected", 2)
    norms, other_norms = ([step["grad_norm"] for step in run.steps] for run in runs)
    assert len(norms) == 2
    assert norms == other_norms  # of different prompts, so the gradients were averaged
    [with_rank_0] = (machine for machine in (roomy, tight) if (machine.folder / "out/model.safetensors").exists())
    assert with_rank_0.weight_change() > 1e-3
