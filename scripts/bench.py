"""Time the launcher beside what it replaces, and print each figure beside its target. See docs/speed.md.

Run it from the repository's root, as `python -m scripts.bench`, on a machine that is doing nothing else.
"""

import argparse
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
import yaml

from grpo_launch.units import GIB, MIB
from scripts.bench_inputs import COLOCATED, MODEL, remove, write_log, write_prompts, write_recipe
from scripts.bench_timing import Command, Cost, cost_of, side_by_side
from tests.cpu_stack.workspace import NOT_INHERITED, SITE
from tests.mock_run import MockRun
from tests.model_configs import write_model

CHECKOUT = Path(__file__).parents[1]
PROMPTS = 10_000
IDLE_SECONDS = 20
PLAN_MIB = 500
TRLS_SCRIPT = ("accelerate", "launch", "--num_processes", "1", "-m", "trl.scripts.grpo", "--config")
FIT_CASES = {
    "8B on 8xH100": ("qwen3-8b", "8xH100"),
    "70B on 64xH100": ("llama-3.1-70b", "64xH100"),
    "30B MoE on 8xH200": ("qwen3-30b-a3b", "8xH200"),
    "70B on 8xRTX4090, refused": ("llama-3.1-70b", "8xRTX4090"),
}
INIT_CASES = {
    "0.5B on a T4": ("qwen2.5-0.5b", "1xT4"),
    "7B on an H100, with LoRA": ("qwen2.5-7b", "1xH100"),
    "8B on 8xH100": ("qwen3-8b", "8xH100"),
    "30B MoE on 8xH200": ("qwen3-30b-a3b", "8xH200"),
    "70B on 8xH100, with LoRA": ("llama-3.1-70b", "8xH100"),
    "70B on 32xH100": ("llama-3.1-70b", "32xH100"),
}
REHEARSALS = {  # and the most seconds of CPU
    "8B": ("qwen3-8b", "1xH200", "ddp", 30),
    "30B MoE under ZeRO-3": ("qwen3-30b-a3b", "8xH200", "zero3", 90),
}


@dataclass(frozen=True)
class Result:
    subject: str
    figure: float
    limit: float
    unit: str
    detail: str = ""
    is_floor: bool = False

    @property
    def is_met(self) -> bool:
        return self.figure >= self.limit if self.is_floor else self.figure <= self.limit

    def __str__(self) -> str:
        figure, target = f"{self.figure:.2f} {self.unit}", f"{'>=' if self.is_floor else '<='} {self.limit:g}"
        return f"{'ok' if self.is_met else 'MISS':<5}{self.subject:<44}{figure:>11}  {target:<8}{self.detail}".rstrip()


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.cache = folder / "cache"
        self.env = {
            **{name: value for name, value in os.environ.items() if name not in NOT_INHERITED},
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "HF_HOME": _download_model(),
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(folder / "datasets"),
            "XDG_CACHE_HOME": str(self.cache),
            "OMP_WAIT_POLICY": "passive",
            "DS_ACCELERATOR": "cpu",
        }
        # TRL imports vLLM whenever it is installed. Without it the baseline is quicker, and so harder to beat.
        self.training_env = {**self.env, "PYTHONPATH": str(SITE), "CPU_STACK_HIDE": "vllm"}

    def preflight(self) -> Iterator[Result]:
        recipe = self._recipe(PROMPTS, use_cpu=True, bf16=False, per_device_train_batch_size=3, num_generations=8)
        baseline = Command((*TRLS_SCRIPT, recipe), self.folder, self.training_env, "divisible", status=1)
        rejection = self._command(recipe, prints="batch-not-divisible", status=3)
        cold = self._cold_plan(PROMPTS)
        repeated = replace(cold, prepare=lambda: None)
        commands = (baseline, rejection, cold, repeated)
        side_by_side(*commands, rounds=1)  # compiles Python's bytecode and fills the page cache
        theirs, *ours = side_by_side(*commands, rounds=self.rounds)
        print(f"     `accelerate launch` rejects the batch in {_times(theirs)} and {theirs.peak_bytes // MIB} MiB")
        subjects = ("rejecting an indivisible batch", "a plan of 10,000 prompts, cold", "the same plan, repeated")
        for subject, cost, floor in zip(subjects, ours, (12, 2, 12), strict=True):
            yield Result(f"{subject}: faster", theirs.seconds / cost.seconds, floor, "x", _times(cost), is_floor=True)
        yield Result("a plan of 10,000 prompts: memory", ours[1].peak_bytes / MIB, PLAN_MIB, "MiB")

    def prompts(self) -> Iterator[Result]:
        few, many = side_by_side(self._cold_plan(PROMPTS), self._cold_plan(10 * PROMPTS), rounds=min(self.rounds, 3))
        yield Result("ten times the prompts: time", many.seconds / few.seconds, 10, "x", _against(many, few))
        sizes = f"{many.peak_bytes // MIB} MiB against {few.peak_bytes // MIB} MiB"
        yield Result("ten times the prompts: memory", many.peak_bytes / MIB, PLAN_MIB, "MiB", sizes)

    def gpus(self) -> Iterator[Result]:
        recipe = self._recipe_for("qwen3-8b")  # its defaults run out of memory, so each plan has to search
        plans = (self._command(recipe, "--gpus", f"{count}xH100", prints="corrected:") for count in (8, 1024))
        few, many = side_by_side(*plans, rounds=self.rounds)
        yield Result("planning for 1,024 GPUs against 8", many.seconds / few.seconds, 2, "x", _against(many, few))

    def fit(self) -> Iterator[Result]:
        for subject, (model, gpus) in FIT_CASES.items():
            command = self._command("fit", self._recipe_for(model), "--gpus", gpus, prints="Fewest GPUs")
            [cost] = side_by_side(command, rounds=self.rounds)
            yield Result(f"fit: {subject}", cost.seconds, 2, "s", _times(cost))

    def init(self) -> Iterator[Result]:
        """With nothing cached, so the prompts are counted too."""
        data = write_prompts(self.folder / f"prompts-{PROMPTS}", PROMPTS)
        for subject, (model, gpus) in INIT_CASES.items():
            command = self._command("init", self._with_a_tokenizer(model), data, "--gpus", gpus, prints="output_dir:")
            [cost] = side_by_side(replace(command, prepare=partial(remove, self.cache)), rounds=self.rounds)
            yield Result(f"init: {subject}", cost.seconds, 5, "s", _times(cost))

    def explain(self) -> Iterator[Result]:
        log = write_log(self.folder / "run.log", GIB)
        cost = cost_of(self._command("explain", log, prints="out-of-memory"))
        Path(log).unlink()
        yield Result("explain on 1 GiB: time", cost.seconds, 30, "s", _times(cost))
        yield Result("explain on 1 GiB: memory", cost.peak_bytes / 1e6, 100, "MB")

    def demo(self) -> Iterator[Result]:
        output = self.folder / "demo"
        keys = {**yaml.safe_load((CHECKOUT / "recipes/demo.yaml").read_text()), "use_cpu": True}
        keys["output_dir"] = str(output)
        with_launcher = write_recipe(self.folder / "demo.yaml", **keys)
        del keys["launch"]
        without = write_recipe(self.folder / "demo-alone.yaml", **keys)
        training = partial(
            Command, folder=CHECKOUT, env=self.training_env, prints="train_runtime", prepare=partial(remove, output)
        )
        # Left alone, accelerate gives the plain run one thread, and the launcher's `use_cpu` run every core.
        threads = ("--num_cpu_threads_per_process", str(psutil.cpu_count()))
        plain = (*TRLS_SCRIPT[:2], *threads, *TRLS_SCRIPT[2:], without)
        commands = training(plain), training(("grpo-launch", with_launcher, *threads))
        theirs, ours = side_by_side(*commands, rounds=min(self.rounds, 3))
        # Runs of one command differ by up to 7%, so a tighter target would measure that.
        yield Result(
            "the demo's training against accelerate's", ours.seconds / theirs.seconds, 1.2, "x", _against(ours, theirs)
        )

    def idle(self) -> Iterator[Result]:
        """Eight mock ranks step and print once a second, on GPUs that the supervisor samples through a mock NVML."""
        with MockRun(self.folder / "idle", gpus=8) as run:
            run.tell("in-each-step", "import time; time.sleep(1)")
            run.start().told("step-of-7")
            launcher = psutil.Process(run.launcher.pid)
            supervisors = [launcher, *launcher.children()]  # its children are the reapers
            start, used_before = time.perf_counter(), _cpu_seconds(supervisors)
            time.sleep(IDLE_SECONDS)
            share = (_cpu_seconds(supervisors) - used_before) / (time.perf_counter() - start)
            run.finish()
            run.check(0)
        yield Result("the supervisor's share of a core", 100 * share, 1, "%", f"8 ranks, over {IDLE_SECONDS} s")

    def rehearse(self) -> Iterator[Result]:
        for subject, (model, gpus, strategy, cpu_seconds) in REHEARSALS.items():
            keys = {**COLOCATED, "model_name_or_path": self._with_a_tokenizer(model), "max_completion_length": 1024}
            recipe = self._recipe(PROMPTS, **keys, launch={"strategy": strategy})
            cost = cost_of(self._command(recipe, "--rehearse", "--gpus", gpus, prints="rehearsed: 2 steps at"))
            yield Result(f"rehearse {subject}: CPU", cost.cpu_seconds, cpu_seconds, "s", _times(cost))
            yield Result(f"rehearse {subject}: memory", cost.peak_bytes / GIB, 1.5, "GiB")

    def _command(self, *arguments: str, prints: str, status: int = 0) -> Command:
        return Command(("grpo-launch", *arguments), self.folder, self.env, prints, status)

    def _cold_plan(self, prompts: int) -> Command:
        plan = self._command(self._recipe(prompts, **COLOCATED), "--gpus", "8xH100", prints="ready:")
        return replace(plan, prepare=partial(remove, self.cache))

    def _recipe(self, prompts: int, **keys: object) -> str:
        data = write_prompts(self.folder / f"prompts-{prompts}", prompts)
        return write_recipe(Path(tempfile.mkdtemp(dir=self.folder), "recipe.yaml"), dataset_name=data, **keys)

    def _with_a_tokenizer(self, model: str) -> str:
        """At full size, with the small model's tokenizer."""
        from huggingface_hub import hf_hub_download

        folder = Path(tempfile.mkdtemp(dir=self.folder), model)
        write_model(folder, model)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(MODEL, name), folder)
        return str(folder)

    def _recipe_for(self, model: str) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.folder), model)
        write_model(folder, model)
        return self._recipe(PROMPTS, model_name_or_path=str(folder), **COLOCATED)


BENCHMARKS = ("preflight", "prompts", "gpus", "fit", "init", "explain", "demo", "idle", "rehearse")


def _download_model() -> str:
    from huggingface_hub import constants, snapshot_download, utils

    utils.disable_progress_bars()
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    return constants.HF_HOME


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def _times(cost: Cost) -> str:
    return f"{cost.seconds:.2f} s ({cost.cpu_seconds:.2f} s of CPU)"


def _against(cost: Cost, other: Cost) -> str:
    return f"{_times(cost)} against {_times(other)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS, help="run this one; may be repeated")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N", help="runs of a command")
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}")
    misses = 0
    with tempfile.TemporaryDirectory(prefix="grpo-launch-bench-") as folder:
        bench = Bench(Path(folder), arguments.rounds)
        for name in arguments.only or BENCHMARKS:
            for result in getattr(bench, name)():
                print(result, flush=True)
                misses += not result.is_met
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
