# Hardware: 8xH100 on each of two machines
# Full fine-tuning of a 32B model, sharded over sixteen GPUs. Each machine's eight hold one vLLM engine between them.
# Under Slurm: sbatch scripts/train.sbatch recipes/qwen3-32b-two-nodes.yaml
model_name_or_path: Qwen/Qwen3-32B
dtype: bfloat16 # DeepSpeed keeps float32 master weights

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 2
gradient_accumulation_steps: 4 # 128 completions a step
max_completion_length: 2048
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_tensor_parallel_size: 8
vllm_gpu_memory_utilization: 0.25
vllm_max_model_length: 4096 # prompt and completion; unset, vLLM reserves for the model's whole context

output_dir: outputs/qwen3-32b-two-nodes # to resume, it must be on a file system that both machines share
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none

launch:
  strategy: zero3
  num_machines: 2
