"""One step's metrics, under the same names whatever the release."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.upstream.trl.metrics import NAMES, REWARD_FUNCTION_MEAN

_ROUNDING = 1e-6  # in float32, the deviation of equal numbers can be this share of them


@dataclass(frozen=True)
class Step:
    number: int
    metrics: Mapping[str, float]  # by the keys of NAMES
    rewards: Mapping[str, float]  # the mean of each function
    prompts: int = 0  # that were newly answered, where that is known

    @classmethod
    def of(cls, number: int, logged: Mapping[str, float], prompts: int = 0) -> "Step":
        metrics = {ours: logged[name] for ours, names in NAMES.items() for name in names if name in logged}
        means = filter(None, map(REWARD_FUNCTION_MEAN.fullmatch, logged))
        return cls(number, metrics, {mean[1]: logged[mean[0]] for mean in means}, prompts)

    @property
    def has_generated(self) -> bool:
        return "reward" in self.metrics

    @property
    def is_unscored(self) -> bool:
        """Some releases add NaN rewards up to 0."""
        no_function_scored = bool(self.rewards) and not any(map(math.isfinite, self.rewards.values()))
        return no_function_scored or not math.isfinite(self.metrics["reward"])

    @property
    def rewards_are_alike(self) -> bool:
        """Within every group, so that no completion has an advantage."""
        spread = self.metrics.get("reward_std", math.inf)
        return self.metrics.get("alike_share") == 1 or spread <= _ROUNDING * abs(self.metrics["reward"])

    @property
    def has_signal(self) -> bool:
        has_gradient = 0 < self.metrics.get("grad_norm", 1) < math.inf  # an optimizer may skip one that overflows
        return has_gradient and not (self.is_unscored or self.rewards_are_alike)
