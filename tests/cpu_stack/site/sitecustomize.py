"""Loaded by every Python process of a test run, since the tests put this folder on PYTHONPATH."""

import gc

import stand_ins

# Most of a tiny run is spent importing, and a fifth of that in collections that free nothing.
gc.set_threshold(200_000)
stand_ins.install()
