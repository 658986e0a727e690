# PyTorch's FSDP2: weights, gradients and optimizer are sharded.
# Ranks and precision are left out: grpo-launch takes every usable GPU, and the recipe's bf16 or fp16.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: false  # before transformers 5.23, true leaves reference and reward models empty
  fsdp_offload_params: false
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
