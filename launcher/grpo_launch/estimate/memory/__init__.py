"""Bytes by GPU, phase and component, from a `Job` and `Facts`."""
