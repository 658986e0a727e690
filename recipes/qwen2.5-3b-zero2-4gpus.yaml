# Hardware: 4xL40S
# Full fine-tuning on GPUs without NVLink. ZeRO-2 keeps the weights whole, so no pass has to gather them over PCIe.
model_name_or_path: Qwen/Qwen2.5-3B-Instruct
dtype: bfloat16 # DeepSpeed keeps float32 master weights

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 16 # 128 completions a step
max_completion_length: 1024
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.22
vllm_max_model_length: 3072 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen2.5-3b-zero2-4gpus
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none

launch:
  strategy: zero2
