"""Plan, correct and launch GRPO runs."""
