"""Measure real memory on this machine's GPUs, beside the plan. Run it with `make gpu-check`."""
