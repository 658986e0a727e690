# Hardware: 8xH100
# Full fine-tuning of a reasoning model. Every GPU holds a shard of the trainer and a vLLM engine of its own.
model_name_or_path: Qwen/Qwen3-8B
dtype: bfloat16 # DeepSpeed keeps float32 master weights

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - reasoning_accuracy_reward # grades what follows </think>; needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 16 # 128 completions a step
max_completion_length: 8192
mask_truncated_completions: true # reasoning that was cut off is not held against the model
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.45
vllm_max_model_length: 10240 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen3-8b-zero3-8gpus
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none

launch:
  strategy: zero3
