"""A user's project folder, and real runs in it."""

import ast
import contextlib
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tests.cpu_stack import tiny
from tests.fake_nvml import FakeGpu, fake_nvml_environment
from tests.ports import free_port
from tests.processes import kill_all, processes_with

SITE = Path(__file__).parent / "site"
TIMEOUT_SECONDS = 600  # only ever reached by a hang
ON_STAND_INS = ("--ignore", "cpu-build")  # the launcher rightly refuses a CPU build of torch on a machine with GPUs

RECIPE = {
    "model_name_or_path": "model",
    "dtype": "float32",
    "bf16": False,
    "dataset_name": "data",
    "reward_funcs": ["rewards.letter_share"],
    "output_dir": "out",
    "per_device_train_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 8,
    "learning_rate": 0.01,
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}

NOT_INHERITED = {"CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE"}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TORCH_EXTENSIONS_DIR": str(Path(sys.prefix, "torch_extensions")),  # offload's optimizer is compiled once
    "DS_ACCELERATOR": "cpu",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": str(Path(sys.prefix, "vllm_cache")),  # spares a subprocess that inspects the model's class
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Run:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def steps(self):
        """The metrics that the trainer logged at each optimizer step."""
        logged = map(ast.literal_eval, re.findall(r"\{'loss': .*?\}", self.output))
        return [{name: float(value) for name, value in metrics.items()} for metrics in logged]

    def check(self, returncode=0):
        assert self.returncode == returncode, f"exit status {self.returncode}\n{self.output}"
        return self


class Workspace:
    """A folder that holds `model/`, `data/` and `rewards.py`. Commands run in it, on the stand-ins.

    The launcher finds `gpus` through NVML, a number of idle H100s or a list of `FakeGpu`, and the ranks that it starts
    for them compute on the CPU. `overlay` is a folder of packages that take the place of the installed ones. `env` may
    be edited between runs.
    """

    def __init__(self, folder, *, gpus=2, vllm=False, overlay=None):
        self.folder = folder
        self.model = tiny.write_model(folder / "model")
        tiny.write_dataset(folder / "data")
        self.write("rewards.py", tiny.REWARDS)
        self.env = {
            **{name: value for name, value in os.environ.items() if name not in NOT_INHERITED},
            **ENVIRONMENT,
            **fake_nvml_environment(folder, [FakeGpu()] * gpus if isinstance(gpus, int) else gpus),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [SITE, overlay]))),
            "HF_HOME": str(folder / ".cache/huggingface"),
            "XDG_CACHE_HOME": str(folder / ".cache"),
            "CPU_STACK_HIDE": "" if vllm else "vllm",  # TRL imports it whenever it can, at several seconds a rank
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def write_recipe(self, name="recipe.yaml", **keys):
        """Two quick steps on the tiny model, with these keys changed; None removes one."""
        recipe = {key: value for key, value in {**RECIPE, **keys}.items() if value is not None}
        return self.write(name, yaml.safe_dump(recipe, sort_keys=False))

    @contextlib.contextmanager
    def start(self, *argv, **popen):
        """Start a command, and on leaving end whatever is left of it."""
        with psutil.Popen(list(map(str, argv)), cwd=self.folder, env=self.env, text=True, **popen) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    kill_all([*process.children(recursive=True), process])

    def run(self, *argv):
        with self.start(*argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        return Run(process.returncode, stdout, stderr)

    def launch(self, *arguments):
        return self.run("grpo-launch", *ON_STAND_INS, *arguments)

    def accelerate(self, *arguments):
        """Plain `accelerate launch`: what happens without the launcher."""
        return self.run("accelerate", "launch", "--main_process_port", free_port(), *arguments)

    def processes(self):
        """Every live process that was started from this folder."""
        return processes_with("FAKE_NVML", self.env["FAKE_NVML"])

    def weight_change(self, trained="out", reference="model"):
        """The largest difference in any weight between two saved models."""
        from safetensors.torch import load_file

        after, before = (load_file(self.folder / name / "model.safetensors") for name in (trained, reference))
        assert {name: after[name].shape for name in after} == {name: before[name].shape for name in before}
        return max(float((after[name].float() - before[name].float()).abs().max()) for name in before)
