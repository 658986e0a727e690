"""Which batches the budget takes to hold padding. A rehearsal and a trial make theirs so, to meet the same peak."""

import json
import os
from typing import NamedTuple

_VARIABLE = "GRPO_LAUNCH_PADDING"


class Padding(NamedTuple):
    math_rows: int = 0  # a batch of no more may hold none, and then takes SDPA's math kernel
    spares_training: bool = False  # a training pass never holds any

    def is_in(self, rows: int, *, is_training: bool) -> bool:
        return rows > self.math_rows and not (is_training and self.spares_training)

    def as_variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    @classmethod
    def of_this_process(cls) -> "Padding":
        return cls(*json.loads(os.environ.get(_VARIABLE, "[]")))
