"""Checks: pure functions from a `CheckContext` to findings. A module in this package registers its own with `@check`."""
