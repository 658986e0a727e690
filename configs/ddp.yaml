# Plain data parallel: every GPU holds the whole model and optimizer.
# Ranks and precision are left out: grpo-launch takes every usable GPU, and the recipe's bf16 or fp16.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
