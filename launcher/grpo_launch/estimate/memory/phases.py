"""The phases of a run, each of which has a peak of its own."""

from collections.abc import Mapping
from enum import Enum

Usage = Mapping[str, int]  # bytes by component


class Phase(str, Enum):
    LOAD = "load"
    ENGINE_START = "engine_start"
    WEIGHT_SYNC = "weight_sync"
    GENERATE = "generate"
    SCORE = "score"
    BACKWARD = "backward"
    OPTIMIZER_STEP = "optimizer_step"
    SAVE = "save"
