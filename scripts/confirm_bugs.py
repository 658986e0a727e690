"""Confirm rows of the table of bugs: train a tiny model on the last release with each bug, and on the next.

A crash must occur on the first release only, and `explain` must know its log. A wrong result must make the two
releases' weight updates differ, while they agree under a control that the row's condition leaves out.
"""

import argparse
import functools
import importlib
import io
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from grpo_launch.explain import explain_log
from grpo_launch.upstream.bugs import BUGS
from tests.cpu_stack import tiny

STACK_2025 = Path(sys.prefix, "stack-2025")  # its transformers 4.57 goes with nearly every release of TRL
ROUNDING = 1e-3  # of an update's norm
RUN_SECONDS = 90
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "max_steps": 1,
    "optim": "sgd",  # so that the update is the gradient
    "learning_rate": 1.0,
    "max_grad_norm": 0.0,
    "beta": 0.0,
    "gradient_checkpointing": False,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_completion_length": 96,  # about a third of the completions end earlier
}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 1}


def letter_share(completions, **columns):
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in (each[0]["content"] for each in completions)]


def alike_for_a_prompt(prompts, **columns):
    """In tenths, of which float32 rounds the mean of six."""
    return [int(prompt[0]["content"][-2]) / 10 for prompt in prompts]


def no_reward(completions, **columns):
    return [None] * len(completions)


@dataclass(frozen=True)
class Experiment:
    bug: str
    broken: str
    fixed: str
    settings: dict = field(default_factory=dict)
    control: tuple[dict, dict] | None = None  # for a wrong result: laid over the settings, on each of the releases
    reward: object = letter_share
    ranks: int = 1
    has_adapters: bool = False


def on_both(**settings):
    return settings, settings


EXPERIMENTS = (
    Experiment("seed-worker-takes-more", "0.18.1", "0.18.2", {"dataloader_num_workers": 1}),
    Experiment("unscored-completion-crashes", "0.21.0", "0.22.0", reward=no_reward),
    Experiment("entropy-gather-is-uneven", "0.22.2", "0.23.0", {"top_entropy_quantile": 0.2}, ranks=2),
    Experiment(
        "generation-makes-checkpointing-reentrant",
        "0.25.1",
        "0.26.0",
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        ranks=2,
        has_adapters=True,
    ),
    Experiment(
        "evaluation-needs-training-groups",
        "0.26.0",
        "0.26.1",
        {**EVALUATES, "num_generations_eval": 2, "per_device_eval_batch_size": 2},
    ),
    Experiment(
        "evaluation-before-a-step", "0.27.0", "0.27.1", {**EVALUATES, "eval_on_start": True, "loss_type": "grpo"}
    ),
    Experiment(
        "best-model-misses-grpos-metrics", "1.4.0", "1.5.0", {**EVALUATES, "metric_for_best_model": "eval_reward"}
    ),
    Experiment("reward-needs-a-name", "1.8.0", "1.9.0", reward=functools.partial(letter_share)),
    Experiment(
        "reward-scaling-is-swapped", "0.22.1", "0.22.2", control=({"scale_rewards": "none"}, {"scale_rewards": "group"})
    ),
    Experiment(
        "masked-tokens-are-counted",
        "1.8.0",
        "1.9.0",
        {"mask_truncated_completions": True},
        on_both(mask_truncated_completions=False),
    ),
    Experiment(
        "loss-scaled-by-generation", "1.9.0", "1.9.1", {"steps_per_generation": 4}, on_both(steps_per_generation=2)
    ),
    Experiment(
        "luspo-counts-padding", "1.9.2", "1.10.0", {"loss_type": "luspo"}, on_both(importance_sampling_level="sequence")
    ),
    Experiment("cispo-caps-at-epsilon", "1.17.1", "1.20.0", {"loss_type": "cispo"}, on_both(epsilon_high=5.0)),
    Experiment(
        "rounding-becomes-an-advantage",
        "1.20.0",
        "1.21.0",
        {
            "multi_objective_aggregation": "normalize_then_sum",
            "reward_weights": [0.0, 1.0],
            "num_generations": 6,
            "per_device_train_batch_size": 24,
            "max_completion_length": 16,
        },
        on_both(reward_weights=[1.0, 0.0]),
        reward=[letter_share, alike_for_a_prompt],
    ),
)


def installed(release, cache):
    folder = cache / f"trl-{release}"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--target", folder, f"trl=={release}"], check=True)
    return folder.resolve()


def train(experiment, trl_folder, settings, model_folder, folder, env):
    """In a forked process, which has torch and transformers but no TRL yet."""
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(env)
    sys.path.insert(0, str(trl_folder))
    import datasets
    import peft
    import torch
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    rows = [{"prompt": [{"role": "user", "content": f"What is {row} + {row}?"}]} for row in range(8)]
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trl.GRPOTrainer(
        model=model,
        reward_funcs=experiment.reward,
        args=trl.GRPOConfig(output_dir=str(folder), **{**SETTINGS, **experiment.settings, **settings}),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:2]),
        peft_config=adapters if experiment.has_adapters else None,
    ).train()
    if not experiment.has_adapters:
        torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before, folder / "update.pt")


def rank_variables(ranks):
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared |= {"LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


@dataclass(frozen=True)
class Bench:
    cache: Path
    scratch: Path

    def run(self, experiment, release, settings):
        """Whether it finished, and its folder."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        arguments = (experiment, installed(release, self.cache), settings, self.scratch / "model", folder)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=train, args=(*arguments, env)) for env in rank_variables(experiment.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(RUN_SECONDS)
            rank.kill()
            rank.join()
        return all(rank.exitcode == 0 for rank in ranks), folder

    def finished(self, experiment, release, settings):
        has_finished, folder = self.run(experiment, release, settings)
        if not has_finished:
            raise RuntimeError(f"trl {release} failed:\n{(folder / 'log').read_text()[-1500:]}")
        return folder

    def difference(self, experiment, broken_settings, fixed_settings):
        import torch

        broken = torch.load(self.finished(experiment, experiment.broken, broken_settings) / "update.pt")
        fixed = torch.load(self.finished(experiment, experiment.fixed, fixed_settings) / "update.pt")
        return float((broken - fixed).norm() / max(fixed.norm(), broken.norm()))

    def judge(self, experiment):
        """Whether the row holds, and what was seen."""
        if experiment.control:
            apart, control = self.difference(experiment, {}, {}), self.difference(experiment, *experiment.control)
            return control < ROUNDING < apart, f"the updates differ by {apart:.1%}, and by {control:.1%} in the control"
        self.finished(experiment, experiment.fixed, {})
        has_finished, folder = self.run(experiment, experiment.broken, {})
        if has_finished:
            return False, "both releases finished"
        bug = next(bug for bug in BUGS if bug.name == experiment.bug)
        # multiprocessing's first frame, _bootstrap, marks the traceback as fatal.
        finding = explain_log(io.BytesIO((folder / "log").read_bytes()))[0]
        return not bug.trace or bug.symptom in finding.message, f"{finding.code}: {finding.place.text}"[:200]


def import_the_rest_of_the_stack():
    """Once, for every run to inherit."""
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1")
    sys.path.insert(0, str(STACK_2025))
    sys.modules.update(vllm=None, deepspeed=None)  # old releases of TRL cannot import the installed ones
    for name in ("transformers.trainer", "transformers.models.llama.modeling_llama", "datasets", "peft"):
        importlib.import_module(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="confirm the bugs whose name holds this word")
    parser.add_argument("--cache", type=Path, default=Path("build/releases"), help="where TRL's releases are kept")
    options = parser.parse_args()
    import_the_rest_of_the_stack()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.cache, Path(scratch))
        tiny.write_model(bench.scratch / "model")
        for experiment in (each for each in EXPERIMENTS if options.only in each.bug):
            try:
                holds, seen = bench.judge(experiment)
            except RuntimeError as error:
                holds, seen = False, error
            failures += not holds
            verdict = "confirmed" if holds else "NOT CONFIRMED"
            print(f"{verdict}: {experiment.bug} ({experiment.broken}, {experiment.fixed}): {seen}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
