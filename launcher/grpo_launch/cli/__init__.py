"""The `grpo-launch` command: its arguments, its subcommands and its one error boundary."""

from grpo_launch.cli.boundary import main

__all__ = ["main"]
