# Hardware: 1xA100-80GB
# RLOO instead of GRPO. Its beta is 0.05 unless you set it, so a reference model is loaded too.
launch:
  script: -m trl.scripts.rloo

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: float32 # mixed precision: the optimizer keeps small updates

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 4 # each completion's baseline is the mean reward of the other three
per_device_train_batch_size: 8
gradient_accumulation_steps: 8 # 64 completions a step
max_completion_length: 1024
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.25
vllm_max_model_length: 2048 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen2.5-1.5b-rloo-80gb
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none
