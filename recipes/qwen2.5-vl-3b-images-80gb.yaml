# Hardware: 1xA100-80GB
# LoRA on a vision model. Each 28x28 pixels of an image are a token of the prompt, so a 1080p image is 2,691.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
dtype: bfloat16
use_peft: true
lora_r: 32
lora_alpha: 32
lora_target_modules: [q_proj, v_proj] # the vision tower has neither, and stays as it is

dataset_name: recipes/data/dots # columns: prompt, image, answer. TRL puts the image before the user's text
reward_funcs:
  - recipes.demo_rewards.correct

learning_rate: 1.0e-5
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8 # 32 completions a step, whose pixels all stay on the GPU
max_completion_length: 512
bf16: true
gradient_checkpointing: true

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.4
vllm_max_model_length: 4096 # the image, the text and the completion

output_dir: outputs/qwen2.5-vl-3b-images-80gb
max_steps: 100
logging_steps: 1
report_to: none
