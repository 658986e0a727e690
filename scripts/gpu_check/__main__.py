"""Run a short list of trials on this machine's GPUs, each of which prints what it measured beside the plan."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from grpo_launch.system.machine import this_machine

from .shapes import SHAPES, write_description, write_weights

_COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
CASES = {
    "full-bf16": {},
    "colocate": {**_COLOCATED, "vllm_enable_sleep_mode": False},
    "colocate-sleep": {**_COLOCATED, "vllm_enable_sleep_mode": True},
    "lora-bf16": {"use_peft": True},
    "qlora": {"use_peft": True, "load_in_4bit": True},
    "liger": {"use_liger_kernel": True},
    "adam-8bit": {"optim": "adamw_bnb_8bit"},
    "zero3": {"launch": {"strategy": "zero3"}},
    "server": {"use_vllm": True, "vllm_mode": "server"},
    "full-autocast": {"dtype": "float32"},
    "full-fp32": {"dtype": "float32", "bf16": False},
}
_REWARD = "def by_position(completions, **columns):\n    return [float(row % 2) for row in range(len(completions))]\n"
# Everything runs on this machine, which may have no other interface.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def recipe_for(case, shape):
    length = {"vllm_max_model_length": shape.prompt_tokens + 2 * shape.completion_tokens}
    return {
        "model_name_or_path": shape.name,
        "dataset_name": f"{shape.name}/data",
        "reward_funcs": ["rewards.by_position"],
        "output_dir": "out",
        "dtype": "bfloat16",
        "bf16": True,
        "gradient_checkpointing": True,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "num_generations": 2,
        "max_completion_length": shape.completion_tokens,
        "launch": {"strategy": "ddp", "num_processes": 1},
        **(length if CASES[case].get("vllm_mode") == "colocate" else {}),
        **CASES[case],
    }


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__, epilog="Other flags go to grpo-launch.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--model", choices=SHAPES, default="qwen2.5-0.5b", help="a shape, with random weights")
    parser.add_argument("--logs", type=Path, default=Path("outputs/gpu-check"), help="a folder (%(default)s)")
    arguments, flags = parser.parse_known_args()
    if not this_machine().gpus:
        parser.exit(2, "No NVIDIA GPU was found, so nothing was measured.\n")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    shape, failed = SHAPES[arguments.model], []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder = Path(name)
        write_description(shape, folder / shape.name)
        write_weights(shape, folder / shape.name)
        (folder / "rewards.py").write_text(_REWARD)
        env = {**_ENVIRONMENT, **os.environ, "XDG_CACHE_HOME": name}  # so that no trial rests on an earlier one
        for case in arguments.only:
            print(f"\n== {case}", flush=True)
            (folder / f"{case}.yaml").write_text(yaml.safe_dump(recipe_for(case, shape)))
            argv = [sys.executable, "-m", "grpo_launch", f"{case}.yaml", "--trial", "--fix", "none", *flags]
            with (arguments.logs / f"{case}.log").open("w") as log:
                failed += [case] * bool(subprocess.run(argv, cwd=folder, env=env, stderr=log).returncode)
    print(f"\nRefused or failed: {', '.join(failed) or 'none'}. The logs are in {arguments.logs}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
