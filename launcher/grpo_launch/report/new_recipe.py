"""The recipe that `init` writes, with a comment wherever a choice was made for the user."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from grpo_launch.config.job import Job
from grpo_launch.planner.plan import Plan
from grpo_launch.planner.starting_points import MATH_REWARD
from grpo_launch.report.time import time_rows

_COMMENT_COLUMNS = 110
# Each paragraph takes the keys that begin with one of these, in this order. The one with "" takes all the others.
_PARAGRAPHS = (
    ("model_", "dtype", "torch_dtype", "bf16", "fp16", "use_peft", "lora_"),
    ("dataset_", "reward_"),
    ("learning_rate", "num_generations", "max_prompt", "max_completion", "per_device_", "gradient_accumulation", ""),
    ("use_vllm", "vllm_"),
    ("output_dir", "num_train_epochs", "max_steps", "save_", "logging_", "report_to"),
    ("launch",),
)


def new_recipe(plan: Plan, given: Job) -> str:
    """`given` holds the user's own keys, which need no comment."""
    comments = {key: text for key, text in _comments(plan).items() if given.written(key) is None}
    header = [*_hardware_and_time(plan), *choices_to_know(plan, given)]
    paragraphs = [[f"# {line}" for text in header for line in textwrap.wrap(text, _COMMENT_COLUMNS)]]
    for prefixes in _PARAGRAPHS:
        keys = [key for prefix in prefixes for key in plan.job.recipe if _prefix_of(key) == prefix]
        paragraphs.append([line for key in keys for line in _lines(key, plan.job.recipe[key], comments)])
        if "reward_" in prefixes and _lacks_a_reward(plan):
            paragraphs[-1] += _reward_example(plan)
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def choices_to_know(plan: Plan, given: Job) -> Iterator[str]:
    """Those that decide what is learned."""
    if plan.job.settings.use_peft and given.written("use_peft") is None:
        if plan.facts.machine.host.memory_bytes is None and plan.job.sharding.offload == "none":
            yield (
                "This trains a LoRA adapter, as full training does not fit these GPUs. Their host's RAM is not known, "
                "so offload was not counted on: --use_peft false tries it."
            )
        else:
            yield "This trains a LoRA adapter, as full training does not fit this machine."
    if not (plan.job.engine or plan.job.settings.use_cpu) and given.written("use_vllm") is None:
        yield "This generates slowly, without vLLM. --use_vllm true takes LoRA to fit it, or says what it lacks."
    if plan.budget and plan.budget.lengths.prompt_is_assumed:
        reasons = {each.check: f" ({each.reason})" for each in plan.skipped}
        yield (
            f"The prompts were not measured{reasons.get('dataset') or reasons.get('tokenizer', '')}, so this assumes "
            f"{plan.budget.lengths.prompt_tokens:,} tokens. State the longest with --launch.max_prompt_tokens."
        )
    if given.written("reward_funcs") is None and plan.job.written("reward_funcs"):
        yield (
            f"The reward is a guess from the column `solution`: {MATH_REWARD} compares a \\boxed{{}} answer with it, "
            "as mathematics. For any other task it teaches nothing, so name your own in reward_funcs."
        )
    if _lacks_a_reward(plan):
        yield "You have to supply the reward, and the recipe is refused until you do. It shows how, at reward_funcs."


def _hardware_and_time(plan: Plan) -> Iterator[str]:
    job, placement = plan.job, plan.placement
    counts = Counter(gpu.name for gpu in placement.trainer_gpus + placement.engine_gpus)
    hardware = " and ".join(f"{count}x{name}" for name, count in counts.items()) or "the CPU"
    machines = f" on each of {job.num_machines} machines" * (job.num_machines > 1)
    releases = ", ".join(map(job.stack.label, ["trl", "vllm"] if job.engine else ["trl"]))
    yield f"Written by grpo-launch init for {hardware}{machines}, with {releases}."
    if plan.time.seconds_per_step and plan.time.steps:
        yield f"Estimated: {dict(time_rows(plan.time))['run']}."


def _comments(plan: Plan) -> dict[str, str]:
    job, budget = plan.job, plan.budget
    assert budget is not None
    comments = {
        "fp16": "in place of bf16",
        "learning_rate": "adapters take about ten times the rate of full training" * job.settings.use_peft,
        "num_generations": "completions of each prompt, which are compared with each other",
        "max_completion_length": "raise it if completions/clipped_ratio is high",
        "gradient_accumulation_steps": f"{job.batch.completions_per_step:,} completions a step",
        "num_train_epochs": "TRL's default; max_steps overrides it",
        "vllm_mode": "colocate shares the trainer's GPUs, and a server has its own",
        "vllm_max_model_length": "the longest prompt and a completion",
        "vllm_enable_sleep_mode": "vLLM gives its memory back while the trainer works",
        "vllm_gpu_memory_utilization": f"for {budget.concurrent_sequences:,} of {budget.engine_sequences:,} sequences",
        "launch.offload": "nothing fits without host RAM; this is slower",
    }
    if plan.facts.text.tokenizer and plan.facts.text.tokenizer.thinks:
        comments["max_completion_length"] = f"the model reasons first; {comments['max_completion_length']}"
    if not job.settings.use_peft:
        is_half = budget.trainer.load_dtype != "float32"
        why = "the optimizer keeps a float32 copy" if is_half else "16-bit weights would round small updates away"
        comments |= dict.fromkeys(("dtype", "torch_dtype"), why)
    if plan.facts.model and plan.facts.model.family.overflows_in_float16 and not job.settings.bf16:
        comments |= dict.fromkeys(("dtype", "torch_dtype"), "this model overflows in float16")
    return comments


def _lacks_a_reward(plan: Plan) -> bool:
    job = plan.job
    return job.script.is_trls_own and not (job.written("reward_funcs") or job.written("reward_model_name_or_path"))


def _reward_example(plan: Plan) -> list[str]:
    split = plan.facts.text.data and plan.facts.text.data.train
    columns = [name for name in (split.columns if split else ()) if name != "prompt" and name.isidentifier()]
    column = "answer" if "answer" in columns else next(iter(columns), None)
    text = "c" if split and split.text_prompts else 'c[0]["content"]'
    scores = f"float(str(x) in {text}) for c, x in zip(completions, {column})" if column else None
    return [
        "# Write rewards.py in the folder that you launch from, with a score for each completion. For example:",
        f"#   def score(completions, {f'{column}, ' if column else ''}**other_columns):",
        f"#       return [{scores or f'my_score({text}) for c in completions'}]",
        "# Then take the # off the next line, and try it with --rehearse.",
        "# reward_funcs: [rewards.score]",
    ]


def _prefix_of(key: str) -> str:
    return max((prefix for prefixes in _PARAGRAPHS for prefix in prefixes if key.startswith(prefix)), key=len)


def _lines(key: str, value: Any, comments: Mapping[str, str], parent: str = "") -> list[str]:
    if key == "launch" and value and not parent:
        return ["launch:", *(f"  {line}" for name in value for line in _lines(name, value[name], comments, "launch."))]
    lines = yaml.safe_dump({key: value}, sort_keys=False, width=math.inf).splitlines()
    comment = comments.get(parent + key)
    return [f"{lines[0]} # {comment}"] if comment and len(lines) == 1 else lines
