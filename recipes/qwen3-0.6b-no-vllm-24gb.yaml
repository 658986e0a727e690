# Hardware: 1xL4
# Full fine-tuning with transformers' own generation: slower than vLLM, but there is less to install.
model_name_or_path: Qwen/Qwen3-0.6B
dtype: float32 # with no master weights, a 1e-6 update mostly vanishes in bfloat16
chat_template_kwargs:
  enable_thinking: false # its reasoning would not end within max_completion_length

dataset_name: trl-lib/DeepMath-103K # columns: prompt, solution
reward_funcs:
  - accuracy_reward # needs: pip install 'trl[math_verify]'

learning_rate: 1.0e-6
num_generations: 4
per_device_train_batch_size: 1
gradient_accumulation_steps: 32 # 32 completions a step
steps_per_generation: 8 # generated 8 at a time, since their KV cache must fit beside the optimizer
max_completion_length: 1024
bf16: true
gradient_checkpointing: true

output_dir: outputs/qwen3-0.6b-no-vllm-24gb
max_steps: 500
save_steps: 100
save_total_limit: 2
logging_steps: 1
report_to: none
