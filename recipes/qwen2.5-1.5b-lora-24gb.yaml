# Hardware: 1xRTX4090
# LoRA on one 24 GB GPU, which the trainer shares with vLLM.
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-5 # adapters take about ten times the rate of full fine-tuning
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 16 # 32 completions a step
max_completion_length: 1024
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
vllm_max_model_length: 3072 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen2.5-1.5b-lora-24gb
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none
