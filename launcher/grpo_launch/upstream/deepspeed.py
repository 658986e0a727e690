"""What each release of DeepSpeed does."""

from grpo_launch.upstream.releases import VersionRange

# `_get_all_zero_checkpoint_names` wants every rank's shard to exist, though a rank reads only its own.
ZERO_RESUME_NEEDS_EVERY_SHARD = VersionRange("deepspeed", since="0.19.9")

# DeepSpeed's partitioned_param_coordinator.py leaves a recomputed frozen weight to the module whose backward pass is
# running. Under reentrant checkpointing that is the whole model. Traced on transformers 4.57 and 5.3; gone on 5.25.
ZERO3_KEEPS_RECOMPUTED_WEIGHTS = (
    VersionRange("deepspeed", since="0.19.3"),
    VersionRange("transformers", before="5.25"),
)

# zero/stage3.py. Earlier releases mean to, but compare a device with its name.
ZERO3_FLOAT32_WEIGHTS_ARE_THE_MASTER = VersionRange("deepspeed", since="0.20.2")

# zero/stage_1_and_2.py: those of 16-bit weights, in one flat partition that the optimizer is then given.
ZERO_SUMS_FLOAT32_GRADIENTS_IN_PLACE = VersionRange("deepspeed", since="0.19.8")

ZERO3_ADAPTERS_NEED_REENTRANT = VersionRange("deepspeed", before="0.19.3")

# op_builder/fp_quantizer.py asks nvcc for its version at import, and cpu_adam.py builds against the CUDA toolkit.
# Neither does by 0.19.9.
DEEPSPEED_NEEDS_CUDA_TOOLKIT = VersionRange("deepspeed", before="0.19.1")

DEEPSPEED_CLIPS_BY_DEFAULT = VersionRange("deepspeed", since="0.19.3")  # runtime/constants.py
DEEPSPEED_DEFAULT_CLIPPING = 1.0
# The values of lr_scheduler_type that each of DeepSpeed's schedulers stands for.
DEEPSPEED_SCHEDULERS = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}
DEEPSPEED_CASTS_BUFFERS = VersionRange("deepspeed", before="0.19.2")  # runtime/engine.py calls module.bfloat16()
# runtime/lr_schedules.py: without warmup_max_lr these rise to 0.001, whatever the optimizer's rate is.
SCHEDULERS_WITH_A_DEFAULT_RATE = {
    "WarmupLR": VersionRange("deepspeed", before="0.17.2"),
    "WarmupDecayLR": VersionRange("deepspeed"),
}
# These set the rate from a parameter of their own, which cannot be "auto".
SCHEDULERS_OWN_RATES = {"OneCycle": "cycle_max_lr", "LRRangeTest": "lr_range_test_min_lr"}
