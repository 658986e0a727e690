# ZeRO-3 with weights and optimizer in host RAM.
# Ranks and precision are left out: grpo-launch takes every usable GPU, and the recipe's bf16 or fp16.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: configs/zero3_offload.json
  deepspeed_multinode_launcher: standard
