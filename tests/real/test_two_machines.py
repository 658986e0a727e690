"""Two launchers on loopback, each with a folder and GPUs of its own, train one job."""

import json
from concurrent.futures import ThreadPoolExecutor

from grpo_launch.probe.ports import free_port
from tests.cpu_stack.workspace import Run
from tests.fake_nvml import FakeGpu

ONLY_A_GIB_IS_FREE = FakeGpu(used_mib=FakeGpu.total_mib - FakeGpu.reserved_mib - 1024)


def test_machines_with_different_free_memory_and_the_same_rank_train_one_recipe(make_workspace):
    roomy, tight = make_workspace(gpus=2), make_workspace(gpus=[ONLY_A_GIB_IS_FREE])
    flags = f"--num_machines 2 --machine_rank 0 --rdzv_backend c10d --main_process_port {free_port()}"
    arguments = ("recipe.yaml", "--json", "--main_process_ip", "127.0.0.1", *flags.split())
    for machine in (roomy, tight):
        machine.write_recipe(per_device_train_batch_size=8, save_on_each_node=True)
    alone = json.loads(roomy.launch(*arguments, "--dry-run").check().stdout)

    with ThreadPoolExecutor() as pool:
        runs = [run.check() for run in pool.map(lambda machine: machine.launch(*arguments), (roomy, tight))]

    recipe, other_recipe = (json.loads(run.stdout)["recipe"] for run in runs)
    assert recipe == other_recipe
    assert (alone["recipe"]["launch"]["num_processes"], recipe["launch"]["num_processes"]) == (4, 2)
    assert recipe["per_device_train_batch_size"] < alone["recipe"]["per_device_train_batch_size"]
    assert recipe["per_device_train_batch_size"] * recipe["gradient_accumulation_steps"] == 8
    assert len(Run(0, runs[0].stderr, "").steps) == 2
    assert roomy.weight_change() > 1e-3
    assert roomy.weight_change("out", tight.folder / "out") == 0  # so their gradients were averaged
