"""The machine: its GPUs, host, packages, ports and Slurm."""
