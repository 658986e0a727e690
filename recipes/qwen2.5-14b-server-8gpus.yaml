# Hardware: 8xH100
# Server mode: six GPUs train and two generate. grpo-launch starts the vLLM server, and stops it at the end.
model_name_or_path: Qwen/Qwen2.5-14B-Instruct
dtype: bfloat16 # DeepSpeed keeps float32 master weights

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 32 # 192 completions a step
max_completion_length: 2048
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: server

output_dir: outputs/qwen2.5-14b-server-8gpus
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none

launch:
  strategy: zero3
  num_processes: 6
  server: # vLLM's own argument names
    tensor_parallel_size: 2
    gpu_memory_utilization: 0.85
    max_model_len: 4096
