"""Checks: pure functions from a `CheckContext` to findings. A module here registers its own with `@check`."""
