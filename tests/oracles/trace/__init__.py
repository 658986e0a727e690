"""What runs inside the process that traces TRL's GRPO script. It shares no arithmetic with the planner."""
