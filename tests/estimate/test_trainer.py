"""What the oracles cannot reach: other releases, quantization, offload, the host and the disk."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_launch.config.job import Job
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.script import Script
from grpo_launch.config.sharding import Sharding, Strategy
from grpo_launch.estimate.memory.lengths import lengths_of
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.trainer import trainer_memory
from grpo_launch.facts.text import Text
from grpo_launch.units import GIB
from grpo_launch.upstream.trainers import GRPO, RLOO
from tests.builders import make_job, make_recipe, make_stack
from tests.model_configs import CONFIGS, make_model
from tests.oracles import trainer_runs
from tests.planning import make_facts, plan_of

QWEN = make_model("qwen2.5-7b")
PARAMETERS = 7_615_616_512
EMBEDDING = 152064 * 3584
USERS_SCRIPT = Script("train.py", is_module=False)


def stack_of(trl):
    return make_stack(trl=trl, transformers="4.57.6" if trl.startswith("0.") else "5.25.1")


def memory_of(model=QWEN, trl="1.20.0", rewards=(), **keys):
    return trainer_memory(make_job(stack_of(trl), **keys), model, rewards, 256, 1024)


def on(strategy, ranks=8, **launch):
    return {"launch": {"strategy": strategy, "num_processes": ranks, **launch}}


def idle(memory):
    return memory.phases[Phase.GENERATE]


def about(size):
    return pytest.approx(size, rel=0.002)


@pytest.mark.parametrize(("name", "planned", "measured"), trainer_runs.grpo_rows())
def test_grpo_peaks_measured_on_a_gpu(name, planned, measured):
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(("name", "planned", "measured"), trainer_runs.state_rows())
def test_model_states_measured_on_a_gpu(name, planned, measured):
    assert planned == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize(
    ("trl", "keys", "dtype"),
    [
        ("0.18.2", {"torch_dtype": "bfloat16", "model_init_kwargs": {"torch_dtype": "bfloat16"}}, "float32"),
        ("0.22.2", {"model_init_kwargs": {"torch_dtype": "bfloat16"}}, "bfloat16"),
        ("0.24.0", {"dtype": "bfloat16"}, "float32"),
        ("0.24.0", {"model_init_kwargs": {"dtype": "auto"}}, "bfloat16"),
        ("0.26.2", {"dtype": "float16"}, "float16"),
        ("0.27.2", {"dtype": None}, "float32"),
        ("1.13.0", {"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}, "float32"),
        ("1.20.0", {"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}, "bfloat16"),
        ("1.20.0", {"dtype": None, "model_init_kwargs": {"torch_dtype": "bfloat16"}}, "float32"),
    ],
)
def test_trls_script_loads_the_dtype_of_its_release(trl, keys, dtype):
    assert memory_of(trl=trl, **keys).load_dtype == dtype


@pytest.mark.parametrize(("ignores", "dtype"), [((), "bfloat16"), (("torch_dtype",), "float32")])
def test_a_users_script_loads_the_written_dtype_if_it_passes_it_on(ignores, dtype):
    script = Script("train.py", is_module=False, ignores=frozenset(ignores))
    job = Job(make_recipe(torch_dtype="bfloat16"), stack_of("0.18.2"), script)
    assert trainer_memory(job, QWEN, (), 256, 1024).load_dtype == dtype


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, False), ({"dtype": "float32"}, True), ({"use_peft": True}, True), (on("zero2"), True), (on("fsdp2"), True)],
)
def test_master_weights(keys, expected):
    assert memory_of(**keys).has_master_weights is expected


@pytest.mark.parametrize(
    ("trl", "keys", "bytes_per_parameter"),
    [
        ("1.20.0", {}, 0),
        ("1.20.0", {"beta": 0.04}, 2),
        ("1.20.0", {"beta": 0.04, "use_peft": True}, 0),
        ("1.20.0", {"beta": 0.04, **on("zero2")}, 2),
        ("1.20.0", {"beta": 0.04, **on("zero3")}, 2 / 8),
        ("1.20.0", {"beta": 0.04, **on("fsdp2")}, 2 / 8),
        ("0.15.2", {"beta": 0.0}, 4),
        ("0.18.2", {"bf16": True, "use_peft": True, **on("zero3")}, 2 / 8),
    ],
)
def test_the_reference_model(trl, keys, bytes_per_parameter):
    assert idle(memory_of(trl=trl, **keys)).get("reference_model", 0) == about(bytes_per_parameter * PARAMETERS)


@pytest.mark.parametrize(
    ("keys", "bytes_per_parameter"),
    [({}, 2), ({"beta": 0.04}, 4), (on("ddp") | {"beta": 0.04}, 2), (on("zero2"), 0), (on("zero3"), 2 / 8)],
)
def test_what_vllm_finds_on_the_gpu(keys, bytes_per_parameter):
    assert sum(memory_of(**keys).phases[Phase.ENGINE_START].values()) == about(bytes_per_parameter * PARAMETERS)


@pytest.mark.parametrize(
    ("optim", "state_bytes", "step_bytes"),
    [(None, 8, 0), ("adamw_torch", 8, 4), ("paged_adamw_8bit", 2.03, 0), ("lion_32bit", 4, 0), ("sgd", 0, 0)],
)
def test_optimizers(optim, state_bytes, step_bytes):
    step = memory_of(dtype="float32", optim=optim).phases[Phase.OPTIMIZER_STEP]
    assert step.get("optimizer", 0) == about(state_bytes * PARAMETERS)
    assert step.get("optimizer_buffers", 0) == about(step_bytes * PARAMETERS)


@pytest.mark.parametrize(
    ("keys", "trainable"),
    [
        ({}, 5_046_272),
        ({"lora_target_modules": "all-linear"}, 40_370_176),
        ({"lora_target_modules": r".*\.(q|v)_proj"}, 5_046_272),
        ({"lora_target_modules": ["embed_tokens"]}, 2_490_368),
        ({"use_dora": True}, 5_160_960),
        ({"lora_modules_to_save": ["lm_head"]}, 5_046_272 + EMBEDDING),
    ],
)
def test_what_lora_trains(keys, trainable):
    memory = memory_of(dtype="float32", use_peft=True, **keys)
    assert memory.phases[Phase.OPTIMIZER_STEP]["gradients"] == 4 * trainable
    assert idle(memory)["policy_weights"] == 4 * (PARAMETERS + trainable)


def test_qlora_shrinks_the_projections_but_not_the_embeddings():
    weights = idle(memory_of(use_peft=True, load_in_4bit=True))["policy_weights"]
    assert weights == pytest.approx((PARAMETERS - 2 * EMBEDDING) * 4.5 / 8 + 2 * EMBEDDING * 2, rel=0.003)


def test_a_quantized_checkpoint_is_unpacked_only_by_releases_that_do_so():
    model = make_model("qwen3-8b-fp8")
    packed, unpacked = (idle(memory_of(model, trl, use_peft=True))["policy_weights"] for trl in ("1.17.1", "1.20.0"))
    assert unpacked == about(2 * model.parameters)
    assert packed < 0.6 * unpacked


def test_a_4_bit_model_without_a_dtype_loads_in_float16_under_transformers_4():
    assert memory_of(trl="0.26.2", use_peft=True, load_in_4bit=True, dtype=None).load_dtype == "float16"


def test_4_bit_projections_keep_float32_activations_despite_autocast():
    keys = {"use_peft": True, "dtype": "float32", "bf16": True, "gradient_checkpointing": False}
    activations = memory_of(load_in_4bit=True, **keys).phases[Phase.BACKWARD]["activations"]
    gate_up_and_activation = 3 * 28 * 4 * 1280 * 18944
    assert activations > gate_up_and_activation * 4


@pytest.mark.parametrize(("trl", "bf16", "size"), [("0.24.0", False, 4), ("0.24.0", True, 2), ("0.25.1", False, 2)])
def test_kbit_training_leaves_embeddings_in_float32_only_without_bf16_before_0_25(trl, bf16, size):
    loaded = {"dtype": "float16", "load_in_4bit": True}
    weights = idle(memory_of(trl=trl, use_peft=True, bf16=bf16, model_init_kwargs=loaded))["policy_weights"]
    assert weights == pytest.approx((PARAMETERS - 2 * EMBEDDING) * 4.5 / 8 + 2 * EMBEDDING * size, rel=0.005)


def test_ligers_loss_runs_without_autocast():
    mixed, plain = (
        memory_of(trl="0.26.2", use_liger_kernel=True, dtype="float32", bf16=flag).phases[Phase.BACKWARD]
        for flag in (True, False)
    )
    assert mixed == plain


@pytest.mark.parametrize(("liger", "size"), [("0.6.4", 2 + 2), ("0.8.2", 2 + 4 + 2)])
def test_liger_differentiates_a_frozen_head(liger, size):
    job = make_job(make_stack(trl="1.9.2", **{"liger-kernel": liger}), use_peft=True, use_liger_kernel=True)
    logits = trainer_memory(job, QWEN, (), 1, 1).phases[Phase.BACKWARD]["logits"]
    assert logits == about(EMBEDDING * size)


def test_trl_0_18_runs_the_reference_while_the_policys_logits_wait():
    keys = {"beta": 0.04, "bf16": True, "per_device_train_batch_size": 8, **on("zero2")}
    before, within = (memory_of(trl=trl, **keys).phases[Phase.BACKWARD]["logits"] for trl in ("0.17.0", "0.18.2"))
    assert within - before == about(8 * 1025 * 152064 * 2)
    assert ["logits" in memory_of(trl=trl, **keys).phases[Phase.SCORE] for trl in ("0.17.0", "0.18.2")] == [True, False]


def test_rloo_scores_even_a_batch_that_is_on_policy():
    def scoring(trainer):
        job = Job(make_recipe(beta=0.0, use_vllm=False), stack_of("0.24.0"), replace(USERS_SCRIPT, trainer=trainer))
        return trainer_memory(job, QWEN, (), 256, 1024).phases[Phase.SCORE]

    assert ("logits" in scoring(GRPO), "logits" in scoring(RLOO)) == (False, True)


def test_liger_spares_the_logits_of_a_large_batch():
    plain, liger = (
        memory_of(make_model(), "0.26.2", per_device_train_batch_size=16, use_vllm=False, use_liger_kernel=flag)
        for flag in (False, True)
    )
    assert liger.peak_bytes < plain.peak_bytes / 3


def test_scoring_keeps_one_micro_batchs_logits_through_the_next():
    keys = {"trl": "0.26.2", "beta": 0.04, "dtype": "bfloat16"}
    alone, twice = (memory_of(gradient_accumulation_steps=steps, **keys).phases[Phase.SCORE] for steps in (1, 2))
    assert twice["logits"] - alone["logits"] == about(4 * 1025 * 152064 * 2)


@pytest.mark.parametrize(
    ("accelerate", "keys", "size"),
    [("1.12.0", {"use_peft": True}, 4), ("1.14.0", {"use_peft": True}, 2), ("1.13.0", {}, 2), ("1.14.0", {}, 4)],
)
def test_what_fsdp2_upcasts_follows_accelerate(accelerate, keys, size):
    memory = trainer_memory(make_job(make_stack(accelerate=accelerate), **keys, **on("fsdp2")), QWEN, (), 1, 1)
    assert idle(memory)["policy_weights"] == about(PARAMETERS * size / 8)


@pytest.mark.parametrize(("accelerate", "is_like_deepspeed"), [("1.7.0", False), ("1.8.1", True)])
def test_fsdp2_leaves_the_logits_in_16_bits(accelerate, is_like_deepspeed):
    stack = make_stack(trl="0.26.2", accelerate=accelerate)
    fsdp2, zero2 = (
        trainer_memory(make_job(stack, use_peft=True, **on(strategy)), QWEN, (), 64, 4096).phases[Phase.BACKWARD]
        for strategy in ("fsdp2", "zero2")
    )
    assert (fsdp2["logits"] == zero2["logits"]) is is_like_deepspeed


def test_adafactor_cannot_factor_deepspeeds_flat_partitions():
    assert idle(memory_of(optim="adafactor", **on("zero2")))["optimizer"] == about(PARAMETERS * (4 + 4) / 8)


@pytest.mark.parametrize(("strategy", "size"), [("zero1", 2), ("zero3", 4 / 8)])
def test_without_mixed_precision_only_zero3_converts_the_model(strategy, size):
    assert idle(memory_of(bf16=False, **on(strategy)))["policy_weights"] == about(PARAMETERS * size)


def test_zero3_saves_more_for_adapters_than_zero2():
    keys = {"trl": "1.9.2", "use_peft": True, "gradient_checkpointing": False}
    zero2, zero3 = (memory_of(**keys, **on(name)).phases[Phase.BACKWARD]["activations"] for name in ("zero2", "zero3"))
    assert zero3 - zero2 == 28 * 4 * 1280 * (18944 + 2 * 3584) * 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_without_checkpointing_zero3_cannot_release_experts(checkpointing):
    memory = memory_of(make_model("qwen3-30b-a3b"), gradient_checkpointing=checkpointing, **on("zero3"))
    assert (memory.phases[Phase.BACKWARD]["gathered_weights"] < 50 * GIB) is checkpointing


def test_an_mlp_under_unknown_names_is_budgeted():
    renamed = replace(QWEN, tensors=tuple(replace(t, name=t.name.replace("down_proj", "out")) for t in QWEN.tensors))
    assert memory_of(renamed, gradient_checkpointing=False) == memory_of(gradient_checkpointing=False)


def test_embeddings_for_each_layer_are_not_taken_for_the_tied_head():
    plain, fed = (make_model(hidden_size_per_layer_input=width) for width in (0, 256))
    keys = {"use_peft": True, "dtype": "float32", "trl": "1.9.2"}
    assert len({memory_of(model, **keys).phases[Phase.BACKWARD]["logits"] for model in (plain, fed)}) == 1


@pytest.mark.parametrize(
    ("use_vllm", "name", "tokens"), [(True, "max_tokens", 900), (False, "max_new_tokens", 900), (False, "top_k", 256)]
)
def test_a_limit_in_generation_kwargs_is_budgeted(use_vllm, name, tokens):
    job = make_job(use_vllm=use_vllm, generation_kwargs={name: 900})
    assert lengths_of(job, QWEN, Text()).completion_tokens == tokens


@pytest.mark.parametrize(
    ("deepspeed", "reentrant", "is_whole"), [("0.19.3", True, True), ("0.19.2", True, False), ("0.19.3", False, False)]
)
def test_zero3_keeps_the_frozen_weights_that_a_reentrant_checkpoint_recomputes(deepspeed, reentrant, is_whole):
    stack = make_stack(trl="0.26.2", transformers="4.57.6", deepspeed=deepspeed)
    job = make_job(stack, use_peft=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant}, **on("zero3"))
    gathered = trainer_memory(job, QWEN, (), 64, 64).phases[Phase.BACKWARD]["gathered_weights"]
    assert (gathered >= 2 * (PARAMETERS - EMBEDDING) * 0.999) is is_whole


def test_zero3_prefetches_in_vain_for_a_lone_scoring_pass():
    keys = {"use_peft": True, "gradient_accumulation_steps": 1, **on("zero3")}
    once, twice = (memory_of(num_iterations=count, **keys).phases[Phase.BACKWARD] for count in (1, 2))
    assert twice["gathered_weights"] - once["gathered_weights"] == pytest.approx(2 * 10**9, rel=0.1)


@pytest.mark.parametrize(
    ("model", "trainer", "keys", "traced_gib"),
    [
        ("qwen2.5-7b", GRPO, {"use_peft": True}, 6.91),
        ("qwen2.5-7b", GRPO, {"use_peft": True, "beta": 0.04}, 6.45),  # no pass follows the recorded one
        ("qwen2.5-3b", RLOO, {"gradient_accumulation_steps": 2}, 17.49),  # scoring follows training, and is misled
        ("qwen2.5-3b", RLOO, {"gradient_accumulation_steps": 2, "use_peft": True, "beta": 0.04}, 5.34),
    ],
)
def test_what_zero3_prefetches_depends_on_the_passes_before(model, trainer, keys, traced_gib):
    shared = {"dtype": "bfloat16", "bf16": True, "beta": 0.0, "ds3_gather_for_generation": False, **on("zero3", 4)}
    recipe = {**shared, "per_device_train_batch_size": 4, "num_generations": 2, **keys}
    job = Job(recipe, make_stack().training_with(trainer), replace(USERS_SCRIPT, trainer=trainer))
    assert 0.99 <= trainer_memory(job, make_model(model), (), 256, 512).peak_bytes / GIB / traced_gib <= 1.05


@pytest.mark.parametrize(
    ("gpus", "attention", "tokens"),
    [("1xH100", "sdpa", 128 + 256), ("1xB200", "sdpa", 128 + 256), ("1xL40S", "sdpa", 300), ("1xH100", "eager", 300)],
)
def test_sequences_are_padded_only_where_cudnn_attends(gpus, attention, tokens):
    def activations(prompt_tokens, **keys):
        facts = make_facts(gpus=gpus, prompt_tokens=prompt_tokens)
        keys |= {"attn_implementation": attention, "max_completion_length": 256, "gradient_checkpointing": False}
        return plan_of(facts, fix="none", **keys).budget.trainer.phases[Phase.BACKWARD]["activations"]

    assert activations(44) == activations(tokens - 256, pad_to_multiple_of=1)


@pytest.mark.parametrize(("trl", "dtype"), [("0.26.2", "float32"), ("0.29.1", "float32"), ("1.5.0", "bfloat16")])
def test_rloos_script_passes_the_dtype_on_later_than_grpos(trl, dtype):
    job = Job({"dtype": "bfloat16"}, stack_of(trl).training_with(RLOO), Script(RLOO.script_module, True, RLOO))
    assert trainer_memory(job, QWEN, (), 64, 64).load_dtype == dtype


@pytest.mark.parametrize(
    "keys", [{"num_generations": 2}, {"mask_truncated_completions": True}, {"pad_to_multiple_of": 8}, {"trl": "1.16.0"}]
)
def test_a_lone_sequence_is_masked_wherever_it_may_be_padded(keys):
    lone = {"per_device_train_batch_size": 1, "num_generations": 4, "pad_to_multiple_of": 1}
    lone |= {"gradient_checkpointing": False}
    plain, padded = (memory_of(**lone | each).phases[Phase.BACKWARD]["activations"] for each in ({}, keys))
    assert padded - plain > 28 * 1280**2 * 2


def test_deepspeed_casts_adapters_only_under_mixed_precision():
    keys = {"use_peft": True, "dtype": "bfloat16", **on("zero1")}
    mixed, plain = (idle(memory_of(bf16=flag, **keys))["policy_weights"] - 2 * PARAMETERS for flag in (True, False))
    assert plain == 2 * mixed


def test_a_large_evaluation_batch_can_be_the_peak():
    keys = {"per_device_eval_batch_size": 64, "use_peft": True, "trl": "1.9.2"}
    assert memory_of(eval_strategy="steps", **keys).peak_bytes > 2 * memory_of(**keys).peak_bytes


def test_a_reward_model_stays_without_its_head_and_scores_a_whole_generation():
    few, many = (memory_of(rewards=(QWEN,), gradient_accumulation_steps=steps) for steps in (2, 8))
    assert idle(few)["reward_models"] == 2 * (PARAMETERS - EMBEDDING)
    assert many.phases[Phase.SCORE]["activations"] == about(4 * few.phases[Phase.SCORE]["activations"])


@pytest.mark.parametrize(
    ("trl", "keys", "at_least", "at_most"),
    [
        ("1.20.0", {}, EMBEDDING, EMBEDDING),
        ("1.20.0", {"use_peft": True}, PARAMETERS, 1.01 * PARAMETERS),
        ("1.21.0", {"use_peft": True}, EMBEDDING, 1.1 * EMBEDDING),
        ("0.15.2", {"bf16": True}, PARAMETERS, PARAMETERS),
    ],
)
def test_zero3_gathers_for_the_weight_sync(trl, keys, at_least, at_most):
    gathered = memory_of(trl=trl, **keys, **on("zero3")).phases[Phase.WEIGHT_SYNC]["gathered_weights"]
    assert 2 * at_least <= gathered <= 2 * at_most


def test_without_vllm_zero3_gathers_the_model_to_generate_unless_told_not_to():
    gathers, streams = (
        memory_of(use_vllm=False, ds3_gather_for_generation=flag, **on("zero3")) for flag in (True, False)
    )
    assert Phase.WEIGHT_SYNC not in gathers.phases
    assert gathers.phases[Phase.GENERATE]["gathered_weights"] == 2 * PARAMETERS
    assert streams.phases[Phase.GENERATE]["gathered_weights"] < PARAMETERS / 2


def test_zero3_gathers_both_models_to_sync_the_reference():
    step = memory_of(beta=0.04, sync_ref_model=True, **on("zero3")).phases[Phase.OPTIMIZER_STEP]
    assert step["gathered_weights"] == 4 * PARAMETERS


def test_accelerates_mixed_precision_holds_where_the_recipe_has_none():
    def weights(precision):
        job = Job(
            make_recipe(**on("zero2")), stack_of("0.18.2"), launcher_config=LauncherConfig(mixed_precision=precision)
        )
        return idle(trainer_memory(job, QWEN, (), 256, 1024))["policy_weights"]

    assert (weights("bf16"), weights("no")) == (2 * PARAMETERS, 4 * PARAMETERS)


def test_gradients_wait_through_a_generation_inside_a_step():
    assert "gradients" not in idle(memory_of())
    assert idle(memory_of(steps_per_generation=2))["gradients"] == 2 * PARAMETERS


def test_offload_moves_states_to_the_host():
    none, optimizer, everything = (memory_of(**on("zero3", offload=kind)) for kind in ("none", "optimizer", "all"))
    assert sum(idle(optimizer).values()) == pytest.approx(2 * PARAMETERS / 8, rel=0.02)
    assert sum(idle(everything).values()) < 0.1 * GIB
    assert "offloaded_states" not in none.host
    assert optimizer.host["offloaded_states"] == about(18 * PARAMETERS / 8)
    assert everything.host["offloaded_states"] == about(20 * PARAMETERS / 8)


def test_deepspeeds_own_bucket_sizes_are_read_and_nonsense_takes_the_default():
    def buckets(size):
        keys = on("zero3", deepspeed={"zero_optimization": {"reduce_bucket_size": size}})
        return idle(memory_of(**keys))["buckets"]

    assert [buckets(size) for size in ("auto", 1e6, "2e6", -1)] == [2 * 3584**2, 2e6, 4e6, 1e9]


def test_deepspeed_at_stage_0_keeps_master_weights_on_every_rank():
    sharding = Sharding(Strategy.DDP, deepspeed={"zero_optimization": {"stage": 0}})
    job = Job(make_recipe(), make_stack(), launcher_config=LauncherConfig(sharding=sharding, num_processes=8))
    assert idle(trainer_memory(job, QWEN, (), 256, 1024))["optimizer"] == 12 * PARAMETERS


def test_converting_the_checkpoint_takes_a_copy_on_the_host():
    assert memory_of(dtype="float32", **on("ddp")).host == {"loading": 4 * PARAMETERS}
    assert "loading" not in memory_of(**on("ddp")).host


def test_resuming_reads_the_optimizer_through_the_host():
    assert memory_of(resume_from_checkpoint="out/checkpoint-1", **on("zero3")).host == {"resuming": 12 * PARAMETERS / 8}


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({}, 6 * PARAMETERS),
        ({"save_only_model": True}, 2 * PARAMETERS),
        (on("zero3"), 16 * PARAMETERS),
        ({"use_peft": True}, 12 * 5_046_272),
    ],
)
def test_checkpoint_size(keys, size):
    assert memory_of(**keys).checkpoint_bytes == size


OPTIONS = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["bfloat16", "float32"]),
        "attn_implementation": st.sampled_from([None, "eager", "flash_attention_2"]),
        "beta": st.sampled_from([0.0, 0.04]),
        "gradient_accumulation_steps": st.sampled_from([1, 4]),
        "launch": st.fixed_dictionaries(
            {
                "strategy": st.sampled_from(["ddp", "zero1", "zero2", "zero3", "fsdp2"]),
                "offload": st.sampled_from(["none", "optimizer", "all"]),
                "num_processes": st.sampled_from([1, 3, 512]),
            }
        ),
        **dict.fromkeys(
            ("bf16", "gradient_checkpointing", "use_peft", "use_vllm", "use_liger_kernel", "load_in_4bit"),
            st.booleans(),
        ),
    }
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    model=st.sampled_from(sorted(CONFIGS)),
    trl=st.sampled_from(["0.14.0", "0.19.1", "0.21.0", "0.26.2", "1.9.2", "1.14.2", "1.20.0"]),
    options=OPTIONS,
    sizes=st.tuples(st.integers(1, 32), st.integers(1, 4096), st.integers(1, 8192)),
    more=st.tuples(st.integers(0, 3), st.integers(0, 300), st.integers(0, 300)),
)
def test_a_larger_batch_or_a_longer_text_never_costs_less(model, trl, options, sizes, more):
    def totals(sequences, prompt, completion):
        job = Job(make_recipe(per_device_train_batch_size=sequences, **options), stack_of(trl), USERS_SCRIPT)
        phases = trainer_memory(job, make_model(model), (), prompt, completion).phases
        return {phase: sum(usage.values()) for phase, usage in phases.items()}

    smaller, larger = totals(*sizes), totals(*map(sum, zip(sizes, more, strict=True)))
    assert [phase for phase in smaller if larger[phase] < smaller[phase]] == []


def test_fsdp_runs_adapters_in_16_bits_as_deepspeed_does():
    lora = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.0, "gradient_checkpointing": False}
    fsdp, zero, ddp = (memory_of(**lora, **on(name)).phases[Phase.BACKWARD] for name in ("fsdp2", "zero2", "ddp"))
    assert fsdp["activations"] == pytest.approx(zero["activations"], rel=0.02)
    assert fsdp["activations"] < 0.9 * ddp["activations"]


@pytest.mark.parametrize(("deepspeed", "float32_copies"), [("0.19.9", 3), ("0.20.2", 2)])
def test_zero3_keeps_no_master_beside_float32_weights_on_newer_releases(deepspeed, float32_copies):
    job = make_job(make_stack(deepspeed=deepspeed), dtype="float32", bf16=False, **on("zero3"))
    assert idle(trainer_memory(job, QWEN, (), 256, 1024))["optimizer"] == about(float32_copies * 4 * PARAMETERS / 8)
