import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from grpo_launch.checks.bug_conditions import bugs_of, run_of
from grpo_launch.checks.bugs import known_bugs, rule_of
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.fsdp import fsdp_of_recipe
from grpo_launch.config.job import Job
from grpo_launch.config.script import Rollouts, Script
from grpo_launch.config.sharding import Sharding, Strategy
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.facts.text import Data, Split, Text
from grpo_launch.findings import Change, Dependency, Severity
from grpo_launch.models.families import family_of
from grpo_launch.planner.planning import make_plan
from grpo_launch.upstream.accelerate import FSDP_WRAPS_BY_LAYER
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.compatibility import known_releases
from grpo_launch.upstream.keys import keys_for
from scripts import confirm_bugs, generate_bugs_page
from tests.builders import make_stack
from tests.checks.judging import COLOCATED, SMALLEST_RECIPE
from tests.explain.logs import explained
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

BY_NAME = {bug.name: bug for bug in BUGS}
# A release inside each range that the table has for a package other than TRL.
OTHERS = {
    "accelerate": ("1.15.0", "1.16.0"),
    "deepspeed": ("0.19.2",),
    "liger-kernel": ("0.5.6",),
    "transformers": ("4.57.6", "4.48.3", "5.3.0"),
    "vllm": ("0.9.1",),
}
SERVER = {"use_vllm": True, "vllm_mode": "server"}
LIGER = {"use_liger_loss": True, "use_liger_kernel": True}
LORA = {"use_peft": True}
QLORA = {**LORA, "load_in_4bit": True}
EVALUATES = {"eval_strategy": "epoch"}
SLEEPS = {**COLOCATED, "vllm_enable_sleep_mode": True}
OWN_SCRIPT = {"script": Script("train.py", False)}
TOOLS = {"script": Script("train.py", False, rollouts=Rollouts(has_tools=True))}
ROLLOUT = {"script": Script("train.py", False, rollouts=Rollouts(is_custom=True))}


def on_two(strategy="ddp"):
    return {"launch": {"num_processes": 2, "strategy": strategy}}


def data(*, has_images=False, **prompts):
    return {"text": Text(has_images=has_images, data=Data("d", None, ("train",), Split("train", 9, (), **prompts)))}


# What sets each bug off: keys of the recipe, and `gpus`, `script`, `text`, `checkpoint` or `model`.
CASES = {
    "scores-the-wrong-positions": {},
    "checkpointing-empties-the-cache": {"gradient_checkpointing": True},
    "attends-to-padding": {"per_device_train_batch_size": 2},
    "loss-ignores-temperature": {"temperature": 0.7},
    "stale-batch-taken-as-fresh": {"steps_per_generation": 2, "gradient_accumulation_steps": 3},
    "entropy-threshold-per-rank": {"top_entropy_quantile": 0.2, **on_two()},
    "entropy-gather-is-uneven": {"top_entropy_quantile": 0.2, **on_two()},
    "entropy-gather-is-skipped": {"top_entropy_quantile": 0.2, "mask_truncated_completions": True, **on_two()},
    "reward-scaling-is-swapped": {},
    "loss-scaled-by-generation": {"generation_batch_size": 16},
    "masked-tokens-are-counted": {"mask_truncated_completions": True},
    "cispo-caps-at-epsilon": {"loss_type": "cispo"},
    "kl-weighted-by-sequence": {"beta": 0.1, "importance_sampling_level": "sequence"},
    "off-policy-mask-misses-vllm": {**COLOCATED, "off_policy_mask_threshold": 0.5},
    "luspo-counts-padding": {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.1},
    "vespo-drops-whole-sequences": {**COLOCATED, "loss_type": "vespo", "vllm_importance_sampling_mode": "token_mask"},
    "entropy-bonus-is-diluted": {"entropy_coef": 0.1, "top_entropy_quantile": 0.2},
    "clipped-ratio-is-miscounted": on_two(),
    "logged-reward-is-unweighted": {"reward_weights": [2.0]},
    "liger-skips-the-all-reduce": {**LIGER, **on_two()},
    "liger-reads-a-sharded-head": {**LIGER, **on_two("zero3")},
    "liger-skips-the-head-adapter": {**LIGER, **LORA, "lora_target_modules": ["q_proj", "lm_head"]},
    "liger-ignores-logit-scaling": {**LIGER, "model": {"config": {"logit_scale": 0.0625}}},
    "liger-ignores-the-sampling-correction": {**LIGER, **COLOCATED},
    "liger-ignores-sapo-temperatures": {**LIGER, "loss_type": "sapo", "sapo_temperature_neg": 2.0},
    "liger-ignores-the-kl-correction": {**LIGER, "beta": 0.1, "use_bias_correction_kl": True},
    "liger-drops-the-router-loss": {**LIGER, "model": {"experts": 8}},
    **{f"liger-lacks-{loss}": {**LIGER, "loss_type": loss} for loss in ("dapo", "cispo", "luspo")},
    **{f"liger-below-{floor}": LIGER for floor in ("0.5.8", "0.6.4", "0.7", "0.8", "0.8.2")},
    "sync-sends-adapter-names": {**LORA, "use_vllm": True},
    "sync-unmerges-too-early": {**LORA, "use_vllm": True},
    "sync-sends-empty-shards": {"use_vllm": True, "ds3_gather_for_generation": False, **on_two("zero3")},
    "server-cannot-serialize-a-dtype": SERVER,
    "lone-engine-lacks-a-rank": COLOCATED,
    "colocate-needs-generation-kwargs": COLOCATED,
    "engine-loses-special-tokens": {**SERVER, **data(chat_prompts=9)},
    "server-returns-raw-logprobs": {**SERVER, "temperature": 0.7},
    "colocate-ignores-template-kwargs": {**COLOCATED, "chat_template_kwargs": {"enable_thinking": False}},
    "sleep-skips-a-sync": {**SLEEPS, "steps_per_generation": 1, "gradient_accumulation_steps": 2},
    "sleep-skips-a-sync-to-evaluate": {**SLEEPS, **EVALUATES},
    "sleep-reloads-the-checkpoint": SLEEPS,
    "server-rejects-chats-0.26": {**SERVER, **data(chat_prompts=9)},
    "server-rejects-chats-0.28": {**SERVER, **data(chat_prompts=9)},
    "structured-outputs-stay-a-mapping": {**COLOCATED, "generation_kwargs": {"structured_outputs": {"regex": "a"}}},
    "colocate-distrusts-remote-code": {**COLOCATED, "trust_remote_code": True, "model": {"config": {"auto_map": {}}}},
    "adapters-race-with-tensor-parallel": {**COLOCATED, **LORA, "vllm_tensor_parallel_size": 2},
    "model-overrules-sampling": {"model": {"config": {"transformers_version": "4.51.0"}}},
    "overlong-punishment-is-a-factory": {"reward_funcs": ["get_soft_overlong_punishment"]},
    "truncation-cuts-images": data(has_images=True, chat_prompts=9),
    "images-need-chats": data(has_images=True, text_prompts=9),
    "image-token-types-stop-short": data(has_images=True, chat_prompts=9),
    "tools-reject-a-server": {**TOOLS, **SERVER},
    "tools-lose-the-engine": {**TOOLS, **COLOCATED},
    "server-mixes-up-tool-turns": {**TOOLS, **SERVER},
    "liger-trains-on-tool-output": {**TOOLS, **LIGER},
    "rollout-needs-a-server": {**ROLLOUT, **COLOCATED},
    "rollout-needs-vllm": ROLLOUT,
    "zero-tool-calls-means-any": {**TOOLS, "max_tool_calling_iterations": 0},
    "fsdp-is-never-gathered": {"fsdp_version": 1},
    "sync-lacks-fsdp2": {**COLOCATED, **on_two("fsdp2")},
    "fsdp2-sync-keeps-adapter-names": {**COLOCATED, **LORA, **on_two("fsdp2")},
    "reference-is-wrapped-as-fsdp1": {"beta": 0.1, **on_two("fsdp2")},
    "fsdp2-starts-with-frozen-adapters": {**COLOCATED, **LORA, "beta": 0.04, "bf16": True, **on_two("fsdp2")},
    "fsdp2-generates-ungathered": {**LORA, **on_two("fsdp2")},
    "deepspeed-divides-twice": {"gradient_accumulation_steps": 2, **on_two("zero2")},
    "zero3-hooks-were-renamed": on_two("zero3"),
    "zero3-always-gathers": {"ds3_gather_for_generation": False, **on_two("zero3")},
    "reward-model-is-left-sharded": {"reward_model_name_or_path": "reward", **on_two("zero3")},
    "zero3-mixes-adapter-dtypes": {**LORA, **on_two("zero3")},
    "generation-makes-checkpointing-reentrant": {
        **LORA,
        **on_two(),
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
    },
    "qlora-rebuilds-the-config": {**QLORA, **OWN_SCRIPT},
    "qlora-freezes-given-adapters": {
        **QLORA,
        "script": Script("train.py", False, overrides={Dependency.LORA: "its own"}),
    },
    "second-shard-serves-one-model": {
        "beta": 0.1,
        "launch": {
            "num_processes": 4,
            "strategy": "zero3",
            "deepspeed": {"zero_optimization": {"zero_hpz_partition_size": 2}},
        },
    },
    "float32-head-is-cast-back": {"cast_lm_head_to_fp32": True, **on_two("fsdp2")},
    "float32-head-misses-the-embedding": {"cast_lm_head_to_fp32": True, **LORA, "model": {"tied_embeddings": True}},
    "policy-spreads-over-gpus": on_two(),
    "frozen-models-spread-over-gpus": {**OWN_SCRIPT, "beta": 0.1, **on_two()},
    "qlora-adapters-are-always-bf16": {**QLORA, "fp16": True},
    "qlora-rounds-dora-magnitudes": {**QLORA, "use_dora": True},
    "rounding-becomes-an-advantage": {"multi_objective_aggregation": "normalize_then_sum"},
    "cudnn-attention-gives-nan": {"gpus": "1xB200", "model": {"head_dim": 256}},
    "sync-misnames-mixtrals-experts": {**COLOCATED, "model": {"family": family_of("mixtral")}},
    "sync-sends-fused-experts": {**COLOCATED, "model": {"family": family_of("qwen3_moe")}},
    "sync-skips-the-experts-layout": {**COLOCATED, "gpus": "1xB200", "model": {"experts": 8}},
    "gemma3-needs-padded-prompts": {"gradient_accumulation_steps": 2, "model": {"family": family_of("gemma3")}},
    "fsdp-seeks-gemma3s-pooling-head": {**on_two("fsdp2"), "model": {"family": family_of("gemma3")}},
    "peft-seeks-gemma3s-pooling-head": {**LORA, "fsdp_version": 1, "model": {"family": family_of("gemma3")}},
    "fsdp-seeks-gemma3s-tower": {**on_two("fsdp2"), "model": {"family": family_of("gemma3_text")}},
    "zero3-hooks-stay-on": {"use_vllm": True, "num_train_epochs": 2, **on_two("zero3")},
    "wandb-cannot-type-messages": {**TOOLS, "log_completions": True, "report_to": ["wandb"]},
    "seed-worker-takes-more": {"dataloader_num_workers": 2},
    "two-sources-load-neither": {"datasets": [{"path": "data"}]},
    "tokenizer-ignores-the-revision": {"model_revision": "step-100"},
    "reward-model-gets-the-revision": {"model_revision": "step-100", "reward_model_name_or_path": "reward"},
    "first-evaluation-runs-as-training": {**EVALUATES, "eval_on_start": True, "gradient_accumulation_steps": 2},
    "evaluation-before-a-step": {**EVALUATES, "eval_on_start": True, "loss_type": "grpo"},
    "evaluation-needs-training-groups": {**EVALUATES, "num_generations_eval": 2, "per_device_eval_batch_size": 2},
    "lone-evaluation-has-no-spread": {**EVALUATES, "num_generations_eval": 1},
    "best-model-misses-grpos-metrics": {**EVALUATES, "metric_for_best_model": "reward"},
    "resume-finds-no-batch": {"num_iterations": 2, "checkpoint": Checkpoint(Path("checkpoint-3"), 3)},
    "resume-shifts-the-generations": {"num_iterations": 2, "checkpoint": Checkpoint(Path("checkpoint-3"), 3)},
}


def stack_with(bug):
    """The newest TRL that has the bug."""
    candidates = {"trl": known_releases("trl")[::-1], **{name: map(Version, OTHERS[name]) for name in OTHERS}}
    return make_stack(
        **{
            versions.package: str(next(filter(versions.covers, candidates[versions.package])))
            for versions in bug.releases
        }
    )


def context_of(stack, *, gpus="1xH100", script=None, text=None, checkpoint=None, model=None, fsdp_version=None, **keys):
    facts = make_facts(gpus=gpus, checkpoint=checkpoint)
    facts = replace(facts, text=text or Text(), model=replace(facts.model, **{"config": {}, **(model or {})}))
    job = Job({**SMALLEST_RECIPE, **keys}, stack, script or Script())
    if fsdp_version:
        sharding = Sharding(
            Strategy.FSDP1, fsdp={"fsdp_version": fsdp_version, "fsdp_auto_wrap_policy": FSDP_WRAPS_BY_LAYER}
        )
        job = replace(job, launcher_config=replace(job.launcher_config, sharding=sharding))
    return CheckContext(job, facts)


def found(context):
    return list(bugs_of(run_of(context), context.job.stack))


@pytest.mark.parametrize("bug", [bug for bug in BUGS if bug.when], ids=lambda bug: bug.name)
def test_a_bug_is_found_in_its_case_and_not_without_it(bug):
    stack, case = stack_with(bug), CASES[bug.name]
    context = context_of(stack, **case)
    assert bug in found(context)
    assert any(bug.symptom in finding.message for finding in known_bugs(context))
    if case:
        assert bug not in found(context_of(stack))
    if bug.avoid:
        assert bug not in found(replace(context, job=context.job.changed(Change("", bug.avoid))))


def test_gemma3_runs_under_fsdp_once_its_layers_are_named():
    launch = {**on_two("fsdp2")["launch"], "fsdp": {"fsdp_transformer_layer_cls_to_wrap": "Gemma3DecoderLayer"}}
    assert not found(context_of(make_stack(accelerate="1.15.0"), launch=launch, model={"family": family_of("gemma3")}))


@pytest.mark.parametrize(
    ("fsdp", "transformers", "is_found"),
    [(True, "5.25.1", True), ("full_shard auto_wrap", "4.57.6", True), ("full_shard", "4.57.6", False)],
)
def test_the_recipes_own_fsdp_key_wraps_as_transformers_does(fsdp, transformers, is_found):
    stack = make_stack(accelerate="1.15.0", transformers=transformers)
    context = context_of(stack, model={"family": family_of("gemma3")})
    chosen = replace(context.job.launcher_config, sharding=fsdp_of_recipe(fsdp, None, stack, None))
    context = replace(context, job=replace(context.job, launcher_config=chosen))
    assert (BY_NAME["fsdp-seeks-gemma3s-pooling-head"] in found(context)) == is_found


def test_rows_have_names_of_their_own_and_keys_that_exist():
    assert len(BY_NAME) == len(BUGS)
    ever = {key for release in known_releases("trl") for key in keys_for(make_stack(trl=str(release)))}
    assert {key for bug in BUGS for key in (*bug.keys, *bug.avoid)} - ever == {"launch.strategy"}
    assert {rule_of(bug).code for bug in BUGS} >= {"known-crash", "known-wrong-result"}
    assert {experiment.bug for experiment in confirm_bugs.EXPERIMENTS} <= BY_NAME.keys()


def test_the_page_is_up_to_date():
    assert generate_bugs_page.PAGE.read_text() == generate_bugs_page.page(), "run `make findings`"


def test_the_advice_passes_over_a_release_with_another_of_the_jobs_bugs():
    recipe = {"top_entropy_quantile": 0.2, "eval_on_start": True, "loss_type": "grpo", **EVALUATES, **on_two()}
    stack = stack_of(trl="0.21.0", transformers="4.57.1")
    (finding,) = known_bugs(context_of(stack, **recipe))
    assert finding.blocks
    assert finding.help.endswith("pip install trl==0.27.1")


def test_the_advice_moves_vllm_too_where_no_fixed_release_takes_it():
    stack = stack_of(trl="0.24.0", vllm="0.10.2", transformers="4.57.1")
    (finding,) = known_bugs(context_of(stack, **COLOCATED, generation_batch_size=16))
    assert "pip install trl==1.9.1 vllm==" in finding.help


@pytest.mark.parametrize(
    ("versions", "severity"),
    [
        ({"trl": "0.18.1", "transformers": "4.52.4"}, Severity.ERROR),
        ({"trl": "0.18.2.dev0", "transformers": "4.52.4"}, Severity.WARNING),
        ({"trl": "0.18.1", "vllm": "0.9.1"}, Severity.WARNING),
    ],
)
def test_only_releases_that_are_known_refuse_a_run(versions, severity):
    stack = replace(make_stack(**{"transformers": "4.52.4", **versions}), stated=frozenset(versions))
    (finding,) = known_bugs(context_of(stack, dataloader_num_workers=2))
    assert finding.severity is severity


def test_a_trainer_of_the_users_own_is_not_refused():
    script = Script("train.py", False, overrides={Dependency.ENGINE: "it uses a trainer of its own"})
    job = context_of(stack_of(trl="0.22.1"), script=script).job
    assert not problems(make_plan(job, make_facts()))["known-wrong-result"].blocks


def test_a_harmless_setting_or_a_workaround_lets_the_run_start():
    stack = stack_of(trl="0.19.0", vllm="0.9.1", transformers="4.52.4")
    keys = {"reward_funcs": None, "reward_model_name_or_path": "reward", "dtype": None, "vllm_max_model_length": None}
    plan = plan_of(stack=stack, **keys)
    assert corrections(plan)["generation_kwargs"] == {}
    assert "lone-rank-variables" in [workaround.patch for workaround in plan.workarounds]


def test_a_lone_engine_gets_its_rank_only_as_it_starts(tmp_path):
    (tmp_path / "vllm/entrypoints").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/entrypoints/llm.py").write_text(
        "import os\nclass LLM:\n    def __init__(self): print(os.environ['RANK'], os.environ['MASTER_PORT'])"
    )
    program = (
        "import os; from grpo_launch.worker.workarounds import WORKAROUNDS; WORKAROUNDS['lone-rank-variables']();"
        "from vllm.entrypoints.llm import LLM; print(os.environ.get('RANK')); LLM()"
    )
    env = {**os.environ, "MASTER_PORT": "4242"}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env).split() == [
        b"None",
        b"0",
        b"4242",
    ]


@pytest.mark.parametrize(
    ("versions", "is_refused"),
    [
        ({"trl": "0.28.0", "transformers": "5.3.0"}, True),
        ({"trl": "0.28.0", "transformers": "5.2.0"}, False),
        ({"trl": "0.29.0", "transformers": "5.3.0"}, False),
        ({"trl": "0.29.0", "torch": "2.5.1"}, True),
        ({"trl": "1.14.0", "torch": "2.5.1"}, False),
        ({"trl": "1.12.0", "vllm": "0.28.0"}, True),
        ({"trl": "1.13.0", "vllm": "0.28.0"}, False),
    ],
)
def test_releases_that_cannot_import_each_other(versions, is_refused):
    plan = plan_of(stack=stack_of(**versions), use_vllm=False)
    assert any(finding.blocks for finding in plan.findings if finding.code == "unsupported-versions") == is_refused


def log_of(exception, *frames):
    lines = [f'  File "/env/site-packages/{frame.split()[0]}", line 7, in {frame.split()[1]}' for frame in frames]
    return "\n".join(
        ["Traceback (most recent call last):", '  File "train.py", line 1, in <module>', *lines, exception, ""]
    )


@pytest.mark.parametrize(
    ("exception", "frame", "advice"),
    [
        (
            "TypeError: 'NoneType' object is not iterable",
            "trl/trainer/grpo_trainer.py _generate_and_score_completions",
            "Set generation_kwargs: {}, or use trl 0.19.1 or later.",
        ),
        ("ModuleNotFoundError: No module named 'vllm_ascend'", "trl/generation/vllm_client.py <module>", "trl 0.29"),
        ("ModuleNotFoundError: No module named 'weave'", "trl/trainer/callbacks.py <module>", "trl 0.29"),
        (
            "ValueError: Unknown loss type: dapo",
            "liger_kernel/chunked_loss/grpo_loss.py ppo_loss_fn",
            "liger-kernel 0.6.4",
        ),
    ],
)
def test_explain_knows_a_bug_by_its_message_and_its_place(exception, frame, advice):
    assert advice in explained(log_of(exception, frame))[0].help
    assert advice not in explained(log_of(exception, "rewards.py score"))[0].help
