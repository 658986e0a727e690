# ZeRO-3 with colocated vLLM on two 24 GB GPUs, with a common mistake left in for the launcher to correct:
#   grpo-launch recipes/demo-zero3.yaml --gpus 2xRTX4090
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16

dataset_name: recipes/data/sums
reward_funcs:
  - recipes.demo_rewards.correct
  - recipes.demo_rewards.brief

use_vllm: true
vllm_mode: colocate
# Right for a GPU that vLLM has to itself, but here the trainer needs room too.
vllm_gpu_memory_utilization: 0.9

per_device_train_batch_size: 32
gradient_accumulation_steps: 2
num_generations: 8
max_completion_length: 2048
learning_rate: 1.0e-6

output_dir: outputs/demo-zero3
report_to: none

launch:
  strategy: zero3
