# Three steps of GRPO on a 135M model, small enough for a laptop. With no GPU, add --use_cpu true.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
bf16: false

dataset_name: recipes/data/sums
reward_funcs:
  - recipes.demo_rewards.correct
  - recipes.demo_rewards.brief

per_device_train_batch_size: 4
num_generations: 4
max_completion_length: 16
gradient_checkpointing: false
learning_rate: 1.0e-5
max_steps: 3

output_dir: outputs/demo
save_strategy: "no" # no checkpoints; the model itself is saved at the end
logging_steps: 1
report_to: none

launch:
  num_processes: 1
  overwrite: true # so that the demo can be run again
