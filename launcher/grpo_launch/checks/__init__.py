"""Checks: pure functions from a `Situation` to findings. A module in this package registers its own with `@check`."""
