"""Run the checks of keys, releases and combinations on a job, without a machine."""

from dataclasses import replace

from grpo_launch.checks.registry import CheckContext, ordered_checks
from grpo_launch.config.job import Job
from grpo_launch.facts import Facts
from tests.builders import findings_of, make_machine, make_stack
from tests.model_configs import make_model

MODULES = {
    f"grpo_launch.checks.{name}"
    for name in (
        *("adapters", "config_rules", "engine_start", "ignored_keys", "keys", "model", "quantization", "sampling"),
        *("adapter_targets", "bugs", "fsdp", "strategy", "values", "versions"),
    )
}
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
AS_A_RANK = {"env": {"RANK": "0"}}  # trl 0.18 starts vLLM only in a process that has one
# Sets that were in use together, by TRL's release.
STACKS = {
    "0.15": {"trl": "0.15.2", "vllm": "0.7.2", "transformers": "4.49.0", "torch": "2.5.1", "deepspeed": "0.16.4"},
    "0.16": {"trl": "0.16.1", "vllm": "0.7.3", "transformers": "4.50.3", "torch": "2.5.1", "deepspeed": "0.16.4"},
    "0.18": {"trl": "0.18.2", "vllm": "0.8.5", "transformers": "4.52.4", "torch": "2.6.0", "deepspeed": "0.16.8"},
    "0.22": {"trl": "0.22.2", "vllm": "0.10.2", "transformers": "4.56.2", "torch": "2.8.0", "deepspeed": "0.17.6"},
    "0.23": {"trl": "0.23.1", "vllm": "0.10.2", "transformers": "4.56.2", "torch": "2.8.0", "deepspeed": "0.17.6"},
    "0.26": {"trl": "0.26.2", "vllm": "0.10.2", "transformers": "4.57.6", "torch": "2.8.0", "deepspeed": "0.18.2"},
    "1.6": {"trl": "1.6.0", "vllm": "0.19.0", "transformers": "4.57.6", "torch": "2.10.0", "deepspeed": "0.18.9"},
    "1.20": {},
}
SMALLEST_RECIPE = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out"}


def job_on(release="1.20", /, *, stack=None, **recipe):
    return Job({**SMALLEST_RECIPE, **recipe}, stack or make_stack(**STACKS[release]))


def outcomes_for(job, architecture="Qwen2MoeForCausalLM"):
    model = replace(make_model("qwen2.5-0.5b"), architecture=architecture)
    context = CheckContext(job, Facts(make_machine(), model))
    return [outcome for check in ordered_checks() if check.__module__ in MODULES for outcome in check(context)]


def findings_for(job, **facts):
    return findings_of(outcomes_for(job, **facts))


def only_finding(job, code, **facts):
    (finding,) = findings_for(job, **facts)
    assert finding.code == code
    return finding


def corrected(job, code):
    """What the finding's correction makes of the keys under test. It must leave nothing to find."""
    job = job.changed(only_finding(job, code).correction)
    assert findings_for(job) == []
    return {name: value for name, value in job.recipe.items() if name not in SMALLEST_RECIPE}
