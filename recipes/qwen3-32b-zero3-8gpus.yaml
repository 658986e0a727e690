# Hardware: 8xH200
# Full fine-tuning of a 32B model on one machine. The optimizer takes most of each GPU, so vLLM is sharded too.
model_name_or_path: Qwen/Qwen3-32B
dtype: bfloat16 # DeepSpeed keeps float32 master weights
chat_template_kwargs:
  enable_thinking: false # its reasoning would not end within max_completion_length

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 8 # 128 completions a step
max_completion_length: 2048
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 8
vllm_gpu_memory_utilization: 0.17
vllm_max_model_length: 4096 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen3-32b-zero3-8gpus
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none

launch:
  strategy: zero3
