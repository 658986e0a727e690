# Hardware: 1xH100
# Several turns with a tool. The script gives the trainer the tool.
model_name_or_path: Qwen/Qwen3-1.7B # TRL must be able to parse its chat template's tool calls
dtype: float32
chat_template_kwargs:
  enable_thinking: false

dataset_name: recipes/data/sums

learning_rate: 1.0e-6
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8 # 32 completions a step
max_completion_length: 1024 # all turns and all tools' results together
max_tool_calling_iterations: 4
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
vllm_max_model_length: 2112 # more than prompt and completion

output_dir: outputs/qwen3-1.7b-tools-80gb
max_steps: 100
save_steps: 50
logging_steps: 1
report_to: none

launch:
  script: recipes/train_with_tools.py
  max_prompt_tokens: 1024 # with the tool's schema; they are measured when the script builds its trainer
