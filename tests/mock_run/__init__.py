"""Runs of the real launcher over real processes, in which only the training is a mock. They need no torch.

`site/` takes the place of TRL, transformers and vLLM, and `launcher/` that of accelerate and torchrun.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from grpo_launch.run.record import read_record
from tests.builders import NEWEST
from tests.fake_nvml import FakeGpu, fake_nvml_environment
from tests.model_configs import write_model
from tests.processes import kill_all, processes_with

HERE = Path(__file__).parent
WAIT_SECONDS = 120  # only ever reached by a failure
RECIPE = {
    "model_name_or_path": "model",
    "dtype": "bfloat16",
    "dataset_name": "data",
    "reward_funcs": ["think_format_reward"],
    "output_dir": "out",
    "per_device_train_batch_size": 8,
    "max_completion_length": 2048,
    "max_steps": 10**6,
    "save_strategy": "no",  # so that the plan asks for no disk; the mock saves all the same
}
VERSIONS = {**NEWEST, "datasets": "5.2.0"}
SERVER_MODE = {"use_vllm": True, "vllm_mode": "server"}


def wait_for(condition, seconds=WAIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def unwatched(launcher, attempt):
    """Suspends the launcher once it has started the trainer, so that a slow start is not taken for a hang."""
    wait_for(lambda: (attempt / "trainer.log").exists() or launcher.poll() is not None)
    launcher.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        launcher.send_signal(signal.SIGCONT)


class MockRun:
    """A project folder. Leaving the `with` block ends whatever was started from it."""

    def __init__(self, folder, *, gpus=2, habits=(), mock_launcher=True):
        self.folder, self.stage = folder, folder / "stage"
        self.stage.mkdir(parents=True)
        write_model(folder / "model")
        (folder / "data").mkdir()
        (folder / "data/train.jsonl").write_text('{"prompt": [{"role": "user", "content": "Hello"}]}\n' * 64)
        packages = folder / "packages"
        for name in ("trl", "transformers", "vllm", "datasets", *(("accelerate", "torch") if mock_launcher else ())):
            (info := packages / f"{name}-{VERSIONS[name]}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSIONS[name]}\n")
        shutil.copy(HERE.parent / "checkpoints.py", packages)
        search_path = [HERE / "site", packages, *([HERE / "launcher"] if mock_launcher else [])]
        self.env = {
            **{name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"},
            **fake_nvml_environment(folder, [FakeGpu()] * gpus),
            "PYTHONPATH": os.pathsep.join(map(str, search_path)),
            "MOCK_STAGE": str(self.stage),
            "MOCK_HABITS": " ".join(habits),
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(folder / ".cache/huggingface"),
            "XDG_CACHE_HOME": str(folder / ".cache"),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.launcher = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_all(self.processes())
        if self.launcher:
            self.launcher.wait()

    def start(self, *arguments, recipe=(), ignoring=(), command=(), **popen):
        """`ignoring` lists the signals that the launcher inherits as ignored. A `command` follows `--`."""
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump({**RECIPE, **dict(recipe)}))
        for stale in [*self.stage.glob("rank-*"), *self.stage.glob("step-of-*")]:
            stale.unlink()
        # Whatever this process inherited, as under nohup or in the background, the launcher starts from a known state.
        dispositions = {int(each): int(each in ignoring) for each in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)}
        entry = f"import signal, sys\nfor n, d in {dispositions}.items(): signal.signal(n, signal.Handlers(d))\n"
        entry += "from grpo_launch.cli import main\nsys.exit(main())"
        arguments = (*arguments, "--", *command) if command else ("recipe.yaml", *arguments)
        argv = [sys.executable, "-c", entry, "--ignore", "cpu-build", *arguments]
        with (self.folder / "output.txt").open("wb") as output:
            popen = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen}
            self.launcher = subprocess.Popen(argv, cwd=self.folder, env=self.env, start_new_session=True, **popen)
        return self

    def run_command(self, *command):
        """`grpo-launch -- COMMAND 2>&1`, to its end."""
        argv = [sys.executable, "-m", "grpo_launch", "--ignore", "cpu-build", "--", *command]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(argv, cwd=self.folder, env=self.env, text=True, timeout=WAIT_SECONDS, **pipes)

    def tell(self, name, value):
        (self.stage / f".{name}").write_text(json.dumps(value))
        (self.stage / f".{name}").replace(self.stage / name)

    def told(self, name):
        """Waits until a mock process has told it."""
        path = self.stage / name
        wait_for(lambda: path.exists() or self.launcher.poll() is not None)
        assert path.exists(), f"the run ended with status {self.launcher.returncode} before {name}\n{self.output}"
        return json.loads(path.read_text())

    def signal(self, name, number):
        """To a mock process, such as "rank-1" or "server"."""
        pid = self.told(name)["pid"]
        next(process for process in self.processes() if process.pid == pid).send_signal(number)

    def finish(self):
        """Lets the training come to its end, after some more steps."""
        self.reach_step(self.told("step-of-0") + 3)
        self.tell("finish", True)

    def reach_step(self, step):
        wait_for(lambda: self.told("step-of-0") >= step or self.launcher.poll() is not None)

    def unwatched(self):
        return unwatched(self.launcher, self.attempt())

    def check(self, status):
        actual = self.launcher.wait(WAIT_SECONDS)
        assert actual == status, f"exit status {actual}, not {status}\n{self.output[-4000:]}"
        return self

    def processes(self):
        """Every live process that was started from this folder: they all inherit MOCK_STAGE."""
        return processes_with("MOCK_STAGE", str(self.stage))

    @property
    def output(self):
        return (self.folder / "output.txt").read_text(errors="replace")

    def attempt(self, number=1):
        return self.folder / f"out/_launch/{number:03}"

    def record(self, number=1):
        return read_record(self.attempt(number))
