"""A correction is made only where it is known to keep what is learned, whichever route proposes it."""

from dataclasses import replace

import pytest

from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import LOADS_ON_RANK_ZERO, Sharding, Strategy
from grpo_launch.facts.trial import Overrun
from grpo_launch.findings import Severity
from grpo_launch.models.config import model_from_config
from grpo_launch.planner.gpu_count import fewest_gpus
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.units import GIB
from tests.builders import make_job, make_stack
from tests.planning import corrections, make_facts, plan_of, problems, stack_of

ALONE = {"use_vllm": None, "vllm_mode": None, "vllm_max_model_length": None}
ONE_LARGE_BATCH = {
    **ALONE,
    "per_device_train_batch_size": 256,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 2048,
}
BATCH_IS_AUTO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
SIZES = {"vocab_size": 1024, "intermediate_size": 1024, "num_experts_per_tok": 2}
ADAM = {"type": "AdamW", "params": {"lr": "auto"}}


def plan_with_json(config, stack=None, facts=None, **keys):
    sharding = Sharding(Strategy.ZERO2, deepspeed={**BATCH_IS_AUTO, "zero_optimization": {"stage": 2}, **config})
    job = replace(make_job(stack, **{**ALONE, **keys}), launcher_config=LauncherConfig(sharding))
    return make_plan(job, facts or make_facts(gpus="2xH100"))


@pytest.mark.parametrize(("optim", "offload"), [("adamw_torch", "optimizer"), ("adamw_bnb_8bit", "none")])
def test_offload_is_chosen_only_for_an_optimizer_that_it_keeps(optim, offload):
    plan = plan_of(make_facts("qwen2.5-14b"), **ALONE, optim=optim, weight_decay=0.1)

    assert plan.job.sharding.offload == offload


@pytest.mark.parametrize(
    ("optim", "is_flattened"), [("adamw_torch", True), ("adafactor", False), ("galore_adamw", False)]
)
def test_zero_is_not_chosen_for_an_optimizer_of_matrices(optim, is_flattened):
    facts = make_facts("qwen2.5-14b", "8xH100")

    plan = plan_of(facts, **ALONE, optim=optim, dtype="float32")

    assert plan.job.sharding.strategy.is_deepspeed == is_flattened
    assert (fewest_gpus(plan.written, facts, facts.machine.gpus[0]) is not None) == is_flattened


@pytest.mark.parametrize(
    ("trl", "keys", "is_split"),
    [
        ("1.20.0", {}, True),
        ("1.20.0", {"optim": "lomo"}, False),
        ("1.20.0", {"optim": "galore_adamw_layerwise"}, False),
        ("1.20.0", {"loss_type": "bnpo"}, False),
        ("1.20.0", {"top_entropy_quantile": 0.2}, False),
        ("1.10.0", {"use_liger_kernel": True}, False),
        ("1.10.0", {"use_liger_kernel": True, "loss_type": "grpo"}, True),
        ("1.11.0", {"use_liger_kernel": True}, True),
    ],
)
def test_a_split_is_made_only_where_it_keeps_the_update(trl, keys, is_split):
    plan = plan_of(make_facts("qwen2.5-7b"), stack_of(trl=trl), **ONE_LARGE_BATCH, **keys)

    assert ("gradient_accumulation_steps" in corrections(plan)) == is_split
    assert plan.verdict is (Verdict.CORRECTED if is_split else Verdict.REFUSED)


def test_an_unproven_correction_is_suggested_with_its_reason_and_taken_under_fix_all():
    facts, keys = make_facts("qwen2.5-7b"), {**ONE_LARGE_BATCH, "loss_type": "bnpo"}

    advice = problems(plan_of(facts, **keys))["out-of-memory"].help
    taken = plan_of(facts, fix="all", **keys)

    assert "a smaller micro-batch is not known to train the same with the loss bnpo" in advice
    assert taken.verdict is Verdict.CORRECTED
    assert taken.job.batch.accumulation_steps > 1
    assert "changes the experiment" in taken.corrections[0].reason


@pytest.mark.parametrize(("loss", "micro_batch"), [("dapo", 2), ("bnpo", 4)])
def test_a_retry_splits_only_where_that_is_safe(loss, micro_batch):
    plan = plan_of(make_facts(overrun=Overrun(0, 4, True)), **ALONE, loss_type=loss)

    assert plan.job.batch.micro_sequences == micro_batch


@pytest.mark.parametrize("script", [Script(own_optimizer="torch.optim.Muon"), Script(has_own_loss=True)])
def test_a_scripts_own_optimizer_or_loss_is_not_taken_for_the_recipes(script):
    job = replace(make_job(**ONE_LARGE_BATCH), script=script)

    assert not make_plan(job, make_facts("qwen2.5-7b")).corrections


def test_a_loss_that_is_not_known_is_not_taken_for_the_default():
    assert not plan_of(make_facts("qwen2.5-7b"), ignore=["bad-value"], loss_type="new", **ONE_LARGE_BATCH).corrections


@pytest.mark.parametrize(("name", "severities"), [("adamw_torch", []), ("sgd", ["error"]), ("my.Muon", ["warning"])])
def test_offload_is_reported_where_it_replaces_a_scripts_optimizer(name, severities):
    job = make_job(**ALONE, launch={"strategy": "zero2", "offload": "optimizer"})

    plan = make_plan(replace(job, script=Script(own_optimizer=name)), make_facts())

    assert [each.severity.value for each in plan.findings if each.code == "offload-replaces-optimizer"] == severities


@pytest.mark.parametrize(("sampling", "mode"), [(None, "colocate"), ({"seed": 1}, "server")])
def test_a_findings_own_correction_is_gated_too(sampling, mode):
    plan = plan_of(vllm_mode="server", generation_kwargs=sampling)

    assert plan.job.settings.vllm_mode == mode
    assert ("generation_kwargs.seed" in str(problems(plan)["no-gpu-for-engine"].notes)) == bool(sampling)


def test_a_seed_is_refused_under_colocate_alone():
    keys = {"generation_kwargs": {"seed": 1, "top_p": 1.0}}

    assert problems(plan_of(**keys))["identical-completions"].blocks
    assert plan_of(fix="all", **keys).job.value("generation_kwargs") == {"top_p": 1.0}
    assert "identical-completions" not in problems(plan_of(make_facts(gpus="2xH100"), vllm_mode="server", **keys))


@pytest.mark.parametrize(
    ("keys", "severity"),
    [
        ({"optim": "sgd"}, Severity.ERROR),
        ({"optim": "adamw_bnb_8bit", "weight_decay": 0.1}, Severity.ERROR),
        ({"optim": "adamw_bnb_8bit"}, Severity.WARNING),
        ({"optim": "adamw_torch", "weight_decay": 0.1}, None),
    ],
)
def test_written_offload_that_replaces_the_optimizer_is_reported(keys, severity):
    plan = plan_of(**ALONE, **keys, launch={"strategy": "zero2", "offload": "optimizer"})

    assert getattr(problems(plan).get("offload-replaces-optimizer"), "severity", None) is severity
    assert plan.job.sharding.offload == ("none" if severity is Severity.ERROR else "optimizer")


@pytest.mark.parametrize(
    ("trl", "keys", "code"),
    [
        ("1.20.0", {"optim": "adafactor", "launch": {"strategy": "zero1"}}, "flattened-optimizer"),
        ("1.20.0", {"optim": "lomo"}, "depends-on-micro-batch"),
        ("1.20.0", {"optim": "galore_adamw_layerwise"}, "rejected-settings"),
        ("1.10.0", {"use_liger_kernel": True}, "depends-on-micro-batch"),
    ],
)
def test_a_written_pair_that_changes_the_update_is_reported(trl, keys, code):
    apart = {**keys, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 8, "launch": None}

    assert code in problems(plan_of(None, stack_of(trl=trl), **ALONE, **keys))
    assert code not in problems(plan_of(None, stack_of(trl=trl), **ALONE, **apart))


@pytest.mark.parametrize(
    ("config", "trl", "is_lost"),
    [
        ({"model_type": "deepseek_v3"}, "1.20.0", True),
        ({"model_type": "glm4_moe"}, "1.20.0", True),
        ({"model_type": "minimax_m2", "num_local_experts": 8, **SIZES}, "1.20.0", True),
        ({"model_type": "nemotron_h", "n_routed_experts": 8, **SIZES}, "1.20.0", True),
        ({"model_type": "nemotron_h", **SIZES}, "1.20.0", False),
        ({"model_type": "deepseek_v3"}, "0.24.0", False),
        ({"model_type": "deepseek_v3"}, "1.21.0", False),
        ({"model_type": "qwen3_moe"}, "1.20.0", False),
    ],
)
def test_sleep_mode_is_turned_off_where_it_loses_the_routers_bias(config, trl, is_lost):
    small = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8}
    facts = replace(make_facts(), model=model_from_config("model", {**config, **small, "moe_intermediate_size": 64}))

    plan = plan_of(facts, stack_of(trl=trl), vllm_enable_sleep_mode=True)

    assert ("sleep-loses-buffers" in problems(plan)) == is_lost
    assert plan.job.settings.vllm_enable_sleep_mode != is_lost


@pytest.mark.parametrize(("in_buffers", "sleeps"), [(False, True), (True, False), (None, False)])
def test_sleep_mode_is_chosen_only_for_a_model_whose_weights_all_come_back(in_buffers, sleeps):
    facts = make_facts("qwen2.5-7b")
    facts = replace(facts, model=replace(facts.model, has_weights_in_buffers=in_buffers))

    assert plan_of(facts).job.settings.vllm_enable_sleep_mode == sleeps


def test_a_lowered_share_buys_no_cache_that_the_batch_cannot_use():
    plan = plan_of(make_facts("qwen3-1.7b"), vllm_gpu_memory_utilization=0.9)

    budget = plan.budget
    assert budget.concurrent_sequences == budget.engine_sequences
    unused_tokens = budget.engine.kv_tokens - budget.engine_sequences * budget.lengths.request_tokens
    assert unused_tokens * budget.engine.kv_bytes_per_token < 3 * GIB


@pytest.mark.parametrize(("transformers", "on_rank_zero"), [("5.22.0", False), ("5.23.0", True)])
def test_our_fsdp2_loads_on_rank_zero_only_where_frozen_models_survive_it(transformers, on_rank_zero):
    job = make_job(make_stack(transformers=transformers), launch={"strategy": "fsdp2"})

    assert job.sharding.fsdp[LOADS_ON_RANK_ZERO] == on_rank_zero


@pytest.mark.parametrize("written", [{LOADS_ON_RANK_ZERO: True}, {}])
@pytest.mark.parametrize("beta", [0.04, 0])
def test_a_users_fsdp2_that_leaves_the_reference_empty_is_corrected(written, beta):
    sharding = Sharding(Strategy.FSDP2, fsdp={"fsdp_version": 2, **written})
    job = make_job(stack_of(trl="1.4.0", transformers="4.57.6"), **ALONE, beta=beta)
    job = replace(job, launcher_config=LauncherConfig(sharding, accelerate={"distributed_type": "FSDP"}))

    plan = make_plan(job, make_facts(gpus="2xH100"))

    assert plan.verdict is (Verdict.CORRECTED if beta else Verdict.READY)
    assert ("fsdp-empty-frozen-model" in problems(plan)) == bool(beta)
    assert (plan.job.sharding.fsdp.get(LOADS_ON_RANK_ZERO) is False) == bool(beta)


@pytest.mark.parametrize(("deepspeed", "patches"), [("0.19.1", ["float32-rope"]), ("0.19.2", [])])
def test_zero_on_an_old_deepspeed_runs_with_rope_kept_in_float32(deepspeed, patches):
    facts = make_facts("qwen2.5-7b", "8xH100")

    plan = plan_of(facts, make_stack(deepspeed=deepspeed), **ALONE, dtype="float32")

    assert plan.job.sharding.strategy.is_deepspeed
    assert [workaround.patch for workaround in plan.workarounds] == patches
    assert ("rope-loses-precision" in problems(plan)) == bool(patches)


@pytest.mark.parametrize(
    ("config", "keys", "verdict"),
    [
        ({}, {"max_grad_norm": 0.1}, Verdict.CORRECTED),
        ({}, {"max_grad_norm": 1.0}, Verdict.READY),
        ({"gradient_clipping": "auto"}, {"max_grad_norm": 0.1}, Verdict.READY),
        ({"optimizer": ADAM}, {"optim": "sgd"}, Verdict.REFUSED),
        ({"optimizer": ADAM}, {"optim": "adamw_torch"}, Verdict.READY),
        ({"optimizer": ADAM}, {"weight_decay": 0.1}, Verdict.CORRECTED),
        ({"optimizer": {"type": "Lamb"}}, {"learning_rate": 1e-6}, Verdict.CORRECTED),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {"learning_rate": 1e-6}, Verdict.CORRECTED),
        ({"scheduler": {"type": "WarmupLR"}}, {"learning_rate": 1e-6}, Verdict.READY),
        (
            {"scheduler": {"type": "OneCycle", "params": {"cycle_max_lr": 1e-4}}},
            {"learning_rate": 1e-6},
            Verdict.REFUSED,
        ),
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_max_lr": 1e-6}}}, {"learning_rate": 1e-6}, Verdict.READY),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": "auto"}}},
            {"optim": "adamw_torch", "weight_decay": 0.1},
            Verdict.REFUSED,
        ),
        ({"scheduler": {"type": "WarmupLR"}}, {"warmup_steps": 10}, Verdict.CORRECTED),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler_type": "cosine"}, Verdict.REFUSED),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {"lr_scheduler_type": "linear"}, Verdict.READY),
    ],
)
def test_a_deepspeed_json_does_not_overrule_the_recipe_in_silence(config, keys, verdict):
    plan = plan_with_json(config, **keys)

    assert plan.verdict is verdict
    assert ("deepspeed-overrules" in problems(plan)) == (verdict is not Verdict.READY)


def test_an_old_deepspeed_that_never_clips_is_only_a_warning_where_the_recipe_is_silent():
    plan = plan_with_json({}, make_stack(deepspeed="0.19.2"))

    assert plan.verdict is Verdict.READY
    assert "never clips" in problems(plan)["deepspeed-overrules"].message
