"""Bugs under DDP, ZeRO and FSDP, and with adapters."""

from dataclasses import replace

from grpo_launch.upstream.accelerate import FSDP_CLASSES_VARIABLE, wraps_by_layer
from grpo_launch.upstream.bugs.bug import Bug, Condition, Effect, Run, Trace, shared, trl
from grpo_launch.upstream.constraints import mapping_of
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import RLOO
from grpo_launch.upstream.trl import REWARD_MODEL_IS_LEFT_SHARDED

_STRATEGY = "launch.strategy"
_UNLESS_NAMED = "unless fsdp_transformer_layer_cls_to_wrap is Gemma3DecoderLayer"


def _under_fsdp(
    name: str, versions: VersionRange, case: str, symptom: str, source: str, when: Condition, trace: Trace | None = None
) -> Bug:
    return Bug(
        name,
        (versions,),
        Effect.CRASH,
        case,
        symptom,
        source,
        when=when,
        keys=(_STRATEGY, "use_vllm"),
        trace=trace,
        avoid={_STRATEGY: "zero3"},
        avoiding_is_safe=True,
        code="fsdp-unsupported",
    )


def _wraps_what_the_model_names(run: Run) -> bool:
    """Its `_no_split_modules`, which may name classes that it does not have."""
    settings = run.fsdp_settings
    is_told = settings.get("fsdp_transformer_layer_cls_to_wrap") or run.env.get(FSDP_CLASSES_VARIABLE)
    return wraps_by_layer(settings) and not is_told


def _seeks_an_absent_class(name: str, case: str, absent: str, *releases: VersionRange) -> Bug:
    bug = _under_fsdp(
        name,
        releases[0],
        f"{case}, {_UNLESS_NAMED}",
        f"fails to find {absent}, which the model names and does not have",
        "set_auto_wrap_policy",
        lambda run: name in run.family_bugs and _wraps_what_the_model_names(run),
        Trace("Could not find the transformer layer class Siglip"),
    )
    return replace(
        bug,
        releases=releases,
        surely=lambda run: run.is_trls_script,  # a script may mend the list
        keys=(_STRATEGY, "model_name_or_path"),
    )


_SEEKS_THE_POOLING_HEAD = _seeks_an_absent_class(
    "fsdp-seeks-gemma3s-pooling-head",
    "Gemma 3 and its vision tower under FSDP",
    "SigLIP's pooling head",
    VersionRange("accelerate", before="1.16"),
)


def _sees_other_ranks_gpus(run: Run) -> bool:
    """TRL's script gives a quantized model a device_map of its own, and the trainer drops it for DeepSpeed."""
    has_a_map = run.is_quantized or (
        not run.is_trls_script and "device_map" in mapping_of(run.value, "model_init_kwargs")
    )
    return run.ranks_per_machine > 1 and not (run.uses_deepspeed or has_a_map or run.value("use_cpu"))


BUGS = (
    _under_fsdp(
        "fsdp-is-never-gathered",
        trl(None, "0.18"),
        "FSDP1",
        "cannot gather the weights to generate, or send vLLM the weights",
        "#3260",
        lambda run: run.strategy == "fsdp1",
    ),
    _under_fsdp(
        "sync-lacks-fsdp2",
        trl(None, "0.20"),
        "FSDP2 and vLLM",
        "cannot send vLLM the weights",
        "#3687",
        lambda run: run.strategy == "fsdp2" and run.engine and not run.uses_peft,
    ),
    _under_fsdp(
        "fsdp2-sync-keeps-adapter-names",
        shared(None, "0.26"),
        "FSDP2, vLLM and adapters",
        "cannot send vLLM the weights of a model with adapters",
        "#4603",
        lambda run: run.strategy == "fsdp2" and run.engine and run.uses_peft,
    ),
    _under_fsdp(
        "reference-is-wrapped-as-fsdp1",
        shared("0.18", "0.29"),
        "FSDP2 and a beta above 0",
        "cannot wrap the reference model, as it gives FSDP1 the settings of FSDP2",
        "#4838",
        lambda run: run.strategy == "fsdp2" and run.has_reference_model,
        Trace("Error", r"/trl/\S+ prepare_fsdp ", matching="^(?:Attribute|Key)Error"),
    ),
    _under_fsdp(
        "fsdp2-generates-ungathered",
        VersionRange("transformers", before="5.0"),
        "FSDP2, adapters and no vLLM",
        "generates without gathering the weights",
        "transformers #42436",
        lambda run: run.strategy == "fsdp2" and run.uses_peft and not run.engine,
        Trace("got mixed torch.Tensor and DTensor", r"/peft/\S+ generate "),
    ),
    _SEEKS_THE_POOLING_HEAD,
    replace(
        _SEEKS_THE_POOLING_HEAD,
        name="peft-seeks-gemma3s-pooling-head",
        releases=(VersionRange("accelerate", since="1.16"),),  # earlier ones fail without adapters too
        case=f"Gemma 3, its vision tower and adapters under FSDP1, {_UNLESS_NAMED}",
        source="PEFT's fsdp_auto_wrap_policy",
        when=lambda run: (
            _SEEKS_THE_POOLING_HEAD.name in run.family_bugs
            and _wraps_what_the_model_names(run)
            and run.strategy == "fsdp1"
            and run.uses_peft
        ),
        trace=None,
        is_fixed=False,
    ),
    _seeks_an_absent_class(
        "fsdp-seeks-gemma3s-tower",
        "Gemma 3 for text under FSDP",
        "SigLIP's layers",
        VersionRange("accelerate", before="1.16"),
        VersionRange("transformers", before="5.15"),
    ),
    Bug(
        "fsdp2-starts-with-frozen-adapters",
        (trl("1.18", None),),  # earlier, the policy scored vLLM's samples first
        Effect.CRASH,
        "FSDP2, vLLM, adapters and a beta above 0 in bf16",
        "makes its first pass with the adapters off, so FSDP2 never learns their gradients' dtype",
        "torch's _init_mp_dtypes",
        when=lambda run: (
            run.strategy == "fsdp2"
            and run.engine
            and run.uses_peft
            and run.has_kl_term
            and run.is_bf16
            and run.accumulation_steps % run.steps_between_generations == 0
        ),
        # torch 2.14 takes the frozen weights' dtype if they have only one, and a script's own adapter may be copied.
        surely=lambda run: run.is_trls_script and run.value("dtype") == "bfloat16" and not run.is_quantized,
        keys=(_STRATEGY, "beta"),
        trace=Trace("attempting to assign a gradient with dtype", r"/fsdp/"),
        avoid={_STRATEGY: "zero3"},
        avoiding_is_safe=True,
        is_fixed=False,
        code="fsdp-unsupported",
    ),
    Bug(
        "deepspeed-divides-twice",
        (VersionRange("transformers", since="4.48", before="4.49"),),
        Effect.BIAS,
        "gradient accumulation under DeepSpeed",
        "divides the loss by the accumulation steps, and DeepSpeed does so again",
        "transformers #35808",
        when=lambda run: run.uses_deepspeed and run.accumulation_steps > 1,
        keys=("gradient_accumulation_steps",),
    ),
    Bug(
        "fsdp2-sync-sends-buffers",
        (trl("0.20", "1.16"),),
        Effect.CRASH,
        "FSDP2, vLLM and a model that saves buffers",
        "takes a buffer for a sharded weight",
        "_iter_fsdp2_params",
        keys=(_STRATEGY,),
        trace=Trace("object has no attribute 'full_tensor'", r"_fsdp2_params\w*$"),
        avoid={_STRATEGY: "zero3"},
        code="fsdp-unsupported",
    ),
    Bug(
        "zero3-hooks-were-renamed",
        (trl(None, "0.15"), VersionRange("deepspeed", since="0.16.4")),
        Effect.CRASH,
        "ZeRO-3",
        "restores DeepSpeed's hooks by a name that is gone",
        "add_hooks",
        when=lambda run: run.strategy == "zero3",
        keys=(_STRATEGY,),
        trace=Trace("has no attribute '_register_hooks_recursively'"),
        avoid={_STRATEGY: "zero2"},
    ),
    Bug(
        "zero3-always-gathers",
        (trl("0.15", "0.16"),),
        Effect.CRASH,
        "ZeRO-3, no vLLM and ds3_gather_for_generation off",
        "gathers the whole model all the same, which may not fit",
        "_prepare_inputs",
        when=lambda run: not run.engine and run.strategy == "zero3" and run.value("ds3_gather_for_generation") is False,
        surely=lambda run: False,
        keys=("ds3_gather_for_generation",),
    ),
    Bug(
        "reward-model-is-left-sharded",
        (REWARD_MODEL_IS_LEFT_SHARDED,),
        Effect.CRASH,
        "ZeRO-3 and a reward model",
        "calls the reward model with its weights still sharded",
        "#3326",
        when=lambda run: run.strategy == "zero3" and run.value("reward_model_name_or_path"),
        keys=("reward_model_name_or_path", _STRATEGY),
        avoid={_STRATEGY: "zero2"},
        avoiding_is_safe=True,
        code="sharded-reward-model",
    ),
    Bug(
        "second-shard-serves-one-model",
        (VersionRange("deepspeed", since="0.15.4"),),  # the first that was read
        Effect.CRASH,
        "zero_hpz_partition_size and a reference model",
        "fails as the second model is loaded, since it makes that group of ranks only once",
        "_create_zero_param_parallel_group",
        when=lambda run: (
            run.strategy == "zero3"
            and run.has_reference_model
            and run.zero_settings.get("zero_hpz_partition_size", 1) not in (0, 1)
        ),
        surely=lambda run: run.is_trls_script,  # another may load its policy before ZeRO-3 is set up
        keys=("beta", _STRATEGY),
        trace=Trace("ZeRO parameter intra parallel group is already initialized"),
        is_fixed=False,
    ),
    Bug(
        "zero3-mixes-adapter-dtypes",
        (VersionRange("deepspeed", since="0.19.2", before="0.19.3"), shared(None, "1.7")),
        Effect.CRASH,
        "adapters under ZeRO-3 in bf16",
        "gathers the float32 adapters into 16-bit buffers, and stops at the first optimizer step",
        "#6091",
        when=lambda run: run.strategy == "zero3" and run.ranks > 1 and run.uses_peft and run.is_bf16,
        surely=lambda run: run.is_trls_script,
        keys=("use_peft", _STRATEGY),
        trace=Trace("output tensor must have the same type as input tensor", " _allgather_params"),
        code="adapter-precision",
    ),
    Bug(
        "generation-makes-checkpointing-reentrant",
        (shared("0.22", "0.26"), VersionRange("transformers", before="5.0")),
        Effect.CRASH,
        "adapters under plain data parallel, no vLLM and use_reentrant: false",
        "turns checkpointing back on as reentrant after it generates, so gradients are marked as ready twice",
        "unwrap_model_for_generation",
        when=lambda run: (
            run.uses_peft
            and run.is_plain_ddp
            and run.ranks > 1
            and not run.engine
            and run.checkpointing == "non-reentrant"
            and run.value("ddp_find_unused_parameters") is not False
        ),
        keys=("ddp_find_unused_parameters", "gradient_checkpointing_kwargs", "use_peft"),
        avoid={"ddp_find_unused_parameters": False},
        avoiding_is_safe=True,
        code="adapter-checkpointing",
    ),
    Bug(
        "qlora-rebuilds-the-config",
        (shared("0.22", "0.23"),),
        Effect.CRASH,
        "adapters on a quantized model",
        "builds its config a second time, which then rejects the batch sizes that it filled in itself",
        "#3981",
        when=lambda run: run.uses_peft and run.is_quantized,
        keys=("load_in_4bit", "load_in_8bit", "use_peft"),
        trace=Trace("can not be both configured", " prepare_peft_model "),
    ),
    Bug(
        "qlora-freezes-given-adapters",
        (shared("0.22", "0.23.1"),),
        Effect.WRONG,
        "a quantized model that already has its adapters",
        "freezes them, so nothing is trained",
        "prepare_peft_model",
        when=lambda run: run.makes_its_own_adapters and run.is_quantized,
        surely=lambda run: False,  # the script may leave it to the trainer to apply them
        keys=("load_in_4bit", "load_in_8bit"),
    ),
    Bug(
        "float32-head-is-cast-back",
        (trl("0.25", "1.9"),),
        Effect.CRASH,
        "cast_lm_head_to_fp32 under ZeRO-3 or FSDP2 in bf16",
        "multiplies float32 inputs by a head that was gathered in 16 bits",
        "#6330",
        when=lambda run: run.value("cast_lm_head_to_fp32") and run.strategy in ("zero3", "fsdp2") and run.is_bf16,
        surely=lambda run: not (run.engine and run.uses_liger_loss),  # which may never call the head
        keys=("cast_lm_head_to_fp32", _STRATEGY),
        avoid={"cast_lm_head_to_fp32": False},
    ),
    Bug(
        "float32-head-misses-the-embedding",
        (trl("0.25", None),),
        Effect.CRASH,
        "cast_lm_head_to_fp32 on a tied head, under adapters or in a vision model",
        "fails as the trainer is built, since it cannot find the embedding",
        "_cast_lm_head_to_fp32",
        when=lambda run: (
            run.value("cast_lm_head_to_fp32") and run.ties_embeddings and (run.uses_peft or run.has_a_vision_tower)
        ),
        # Until then, a script may yet load the language model alone.
        surely=lambda run: run.uses_peft or run.is_trls_script or run.has_built_its_trainer,
        keys=("cast_lm_head_to_fp32",),
        trace=Trace("object has no attribute 'embed_tokens'", through="_cast_lm_head_to_fp32"),
        avoid={"cast_lm_head_to_fp32": False},
        is_fixed=False,
    ),
    Bug(
        "policy-spreads-over-gpus",
        (trl("0.26", "0.27"),),
        Effect.CRASH,
        "several ranks on a machine without DeepSpeed",
        "loads the model with device_map auto, so every rank spreads it over all the GPUs",
        "#3950",
        when=_sees_other_ranks_gpus,
        surely=lambda run: run.is_trls_script,  # another may load the model itself
        keys=(_STRATEGY, "model_init_kwargs"),
        avoid={_STRATEGY: "zero2"},
    ),
    Bug(
        "frozen-models-spread-over-gpus",
        (shared("0.27", "0.28"),),
        Effect.CRASH,
        "a reference model and several ranks on a machine without DeepSpeed",
        "loads that model with device_map auto, so every rank spreads it over all the GPUs",
        "__init__",
        when=lambda run: (
            _sees_other_ranks_gpus(run)
            and not run.is_trls_script  # whose model_init_kwargs keep the policy's device_map for the others
            and run.has_reference_model
        ),
        surely=lambda run: False,  # the script may set model_init_kwargs
        keys=("beta", _STRATEGY),
        avoid={_STRATEGY: "zero2"},
    ),
    Bug(
        "qlora-adapters-are-always-bf16",
        (shared("0.26", "1.18").but(RLOO, since="0.27"),),
        Effect.CRASH,
        "adapters on a quantized model in fp16",
        "casts the adapters to bfloat16, whose gradients the loss scaler may refuse",
        "__init__",
        when=lambda run: run.uses_peft and run.is_quantized and run.value("fp16") and run.is_plain_ddp,
        surely=lambda run: False,
        keys=("fp16", "load_in_4bit", "load_in_8bit"),
        trace=Trace("_unscale_cuda\" not implemented for 'BFloat16'"),
        avoid={"fp16": False},
    ),
    Bug(
        "qlora-rounds-dora-magnitudes",
        (shared("0.26", "1.15").but(RLOO, since="0.27"),),
        Effect.BIAS,
        "DoRA on a quantized model",
        "keeps the magnitudes in bfloat16, where small updates are lost to rounding",
        "__init__",
        when=lambda run: run.uses_peft and run.is_quantized and run.value("use_dora"),
        keys=("use_dora",),
    ),
    Bug(
        "zero3-hooks-stay-on",
        (trl("0.15", "0.16"),),
        Effect.CRASH,
        "ZeRO-3, vLLM and more than one epoch",
        "gathers the weights with DeepSpeed's hooks still on, which can fail an assertion as an epoch ends",
        "#2871",
        when=lambda run: run.strategy == "zero3" and run.engine and run.number("num_train_epochs", 1) > 1,
        surely=lambda run: False,  # it is reported often, but what sets it off is not known
        keys=(_STRATEGY, "num_train_epochs"),
        trace=Trace("'active_sub_modules': {", r" unwrap_model_for_generation .* free_param$"),
        avoid={_STRATEGY: "zero2"},
    ),
    Bug(
        "reference-is-the-residual-model",
        (shared(None, "1.21"),),
        Effect.WRONG,
        "a beta above 0 and adapters that start from PiSSA, OLoRA or the like",
        "takes the model without its adapters for the reference, though they hold a part of its weights",
        "#9092",
    ),
    Bug(
        "reference-lacks-embedding-adapters",
        (shared("0.27", "1.21"),),
        Effect.BIAS,
        "a beta above 0 and a trained adapter on the embedding",
        "leaves that adapter out of the reference's copy",
        "__init__",
    ),
    Bug(
        "tensor-parallel-ranks-sample-apart",
        (trl(None, "1.21"),),
        Effect.WRONG,
        "a parallelism_config with tensor parallelism",
        "seeds the ranks that share one model differently, so they train it on different completions",
        "__init__",
    ),
)
