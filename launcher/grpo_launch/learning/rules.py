"""The ways in which a run learns nothing.

A healthy run with a sparse reward has long stretches without a gradient, and its loss is near 0 by design. So the loss
is never judged, and a rule fires only once its condition has held without a break for longer than chance would allow.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.learning.step import Step
from grpo_launch.units import plural
from grpo_launch.upstream.trl.metrics import COMPARES_THE_BATCH

REWARDS_NEVER_DIFFER = Rule(
    "rewards-never-differ",
    Severity.WARNING,
    cause="GRPO learns from differences between the rewards of one prompt's completions, and there were none.",
    fix="Print a few completions with their rewards (log_completions: true). If the scores are right, the task is too "
    "hard or too easy for this model: add a reward for partial success, or raise num_generations or temperature.",
)
REWARD_NOT_FINITE = Rule(
    "reward-not-finite",
    Severity.WARNING,
    cause="A reward function gives NaN, None or infinity in place of scores, and TRL trains on without them.",
    fix="Make it return a finite number for each completion that it applies to.",
)
ALL_COMPLETIONS_MASKED = Rule(
    "all-completions-masked",
    Severity.WARNING,
    cause="Every completion is cut off, and mask_truncated_completions leaves those out of the loss.",
    fix="Raise max_completion_length, check that the model ends with the tokenizer's eos_token, "
    "or turn mask_truncated_completions off.",
)
NO_UPDATE = Rule(
    "no-update",
    Severity.WARNING,
    cause="The rewards differ, but the gradient or the learning rate is 0, so the weights do not follow them.",
    fix="Check that the trained weights take part in the loss, and that nothing masks or clips all of its tokens.",
)
DIVERGED = Rule(
    "diverged",
    Severity.ERROR,
    cause="The gradients or the weights are no longer finite.",
    fix="Use bf16 rather than fp16, lower learning_rate, and check that no reward is NaN. Resume from before it began.",
)
RULES = (REWARDS_NEVER_DIFFER, REWARD_NOT_FINITE, ALL_COMPLETIONS_MASKED, NO_UPDATE, DIVERGED)


@dataclass(frozen=True)
class _Window:
    """Whichever is reached first."""

    steps: int
    prompts: float = math.inf


# For what a healthy run shows too. One with a signal in only 1 step of 12 begins with 64 empty ones once in 260 runs,
# and one in which 1 prompt of 100 gives a signal begins with 512 empty ones once in 170.
_LONG = _Window(steps=64, prompts=512)
_SHORT = _Window(steps=10, prompts=64)
_WHILE_THE_LOSS_SCALE_SETTLES = _Window(steps=40)  # fp16 skips its first steps: up to one for each bit of the scale
_FEWEST_STEPS = 3
_AFTER_A_SIGNAL = 4  # times as long: a run that has learned has earned more trust
STEPS_JUDGED = 2048  # the longest wait, where 8 steps share each generation


@dataclass(frozen=True)
class Series:
    latest: Sequence[Step]  # up to STEPS_JUDGED
    is_from_the_start: bool
    has_finished: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # none, for a log


def no_learning(series: Series) -> Finding | None:
    """Why the latest steps have taught nothing. Of several reasons, the one that the others follow from."""
    rules = (_unscored, _masked, _rewards_alike, gradient_not_finite, _no_learning_rate, _no_gradient)
    return next(filter(None, (rule(series) for rule in rules)), None)


def idle_rewards(series: Series) -> Finding | None:
    """Functions that score nothing, while others do. Each may be meant for one task of several."""
    last = next((step for step in reversed(series.latest) if step.has_generated), None)
    if last is None or last.is_unscored or len(series.latest) < _SHORT.steps:
        return None
    for name in last.rewards:
        if steps := _lasting(series, _lacks_a_score_from(name), _LONG):
            return REWARD_NOT_FINITE.found(
                f"the reward {name} has given only NaN or None in {_span(steps)}, so only the others count",
                keys=["reward_funcs"],
            )
    return None


def diverged_weights(step: int, weight: str, series: Series) -> Finding:
    last = next((each for each in reversed(series.latest) if each.has_generated), None)
    rewards = last.rewards.items() if last else ()
    return DIVERGED.found(
        f"step {step:,} left NaN or infinity in the weights, so the run was stopped and they were not saved",
        notes=[f"one of them is {weight}", *(f"the reward {n} was {v}" for n, v in rewards if not math.isfinite(v))],
    )


def gradient_not_finite(series: Series, *, at_once: bool = False) -> Finding | None:
    def not_finite(step: Step) -> list[str]:
        return [name for name in ("loss", "grad_norm") if not math.isfinite(step.metrics.get(name, 0))]

    steps = _lasting(series, lambda step: bool(not_finite(step)), _for_skipped_steps(series), every_step=True)
    if at_once and not steps:
        steps = list(takewhile(not_finite, reversed(series.latest)))
    if not steps:
        return None
    return DIVERGED.found(f"{not_finite(steps[0])[0]} has not been finite in {_span(steps)}", severity=Severity.WARNING)


def _unscored(series: Series) -> Finding | None:
    if not (steps := _lasting(series, lambda step: step.is_unscored, _SHORT)):
        return None
    names = [name for name, mean in steps[0].rewards.items() if not math.isfinite(mean)]
    message = f"no signal in {_span(steps)}: {_named(names)} gave NaN, None or infinity"
    return REWARD_NOT_FINITE.found(message, keys=["reward_funcs"])


def _masked(series: Series) -> Finding | None:
    if (masks := series.settings.get("mask_truncated_completions")) is False:
        return None

    def is_masked(step: Step) -> bool:
        return step.metrics.get("cut_off_share") == 1 and (bool(masks) or step.metrics.get("grad_norm") == 0)

    steps = _lasting(series, is_masked, _SHORT)
    # A log does not show the setting, and rewards that are alike give no gradient either.
    if not steps or not (masks or not all(step.rewards_are_alike for step in steps)):
        return None
    return ALL_COMPLETIONS_MASKED.found(
        f"no signal in {_span(steps)}: every completion was cut off at {_limit(series)}, "
        "and mask_truncated_completions leaves it out of the loss",
        keys=["mask_truncated_completions", "max_completion_length"],
    )


def _rewards_alike(series: Series) -> Finding | None:
    weights = series.settings.get("reward_weights")
    has_no_weight = bool(weights) and not any(weights or ())
    if not (steps := _lasting(series, lambda step: step.rewards_are_alike, _SHORT if has_no_weight else _LONG)):
        return None
    if has_no_weight:
        message = f"no signal in {_span(steps)}: reward_weights are all 0"
        return REWARDS_NEVER_DIFFER.found(message, help="Give a reward a weight above 0.", keys=["reward_weights"])
    notes = list(_constant_rewards(steps))
    # Only a reward of nothing can be the mark of an unfinished answer.
    if all(step.metrics.get("cut_off_share") == 1 and step.metrics["reward"] <= 0 for step in steps):
        notes.append(f"every completion was cut off at {_limit(series)}, which matters if a reward needs its end")
    return REWARDS_NEVER_DIFFER.found(
        f"no signal in {_span(steps)}: {_named(list(steps[0].rewards))} scored all completions of each prompt alike",
        notes=notes,
        keys=["reward_funcs"],
    )


def _no_learning_rate(series: Series) -> Finding | None:
    window = _for_skipped_steps(series)
    steps = _lasting(series, lambda step: step.metrics.get("learning_rate") == 0, window, every_step=True)
    if len(steps) < _FEWEST_STEPS:  # a warm-up starts at 0, and a decay ends there
        return None
    help = "Set learning_rate above 0, and check its schedule."
    return NO_UPDATE.found(f"the learning rate was 0 in {_span(steps)}", help=help, keys=["learning_rate"])


def _no_gradient(series: Series) -> Finding | None:
    settings = series.settings
    is_sure = settings.get("fp16") is False and all(settings.get(k) != v for k, v in COMPARES_THE_BATCH.items())
    steps = _lasting(series, lambda step: step.metrics.get("grad_norm") == 0, _SHORT if is_sure else _LONG)
    differing = [step for step in steps if not (step.is_unscored or step.rewards_are_alike)]
    is_whole_run = series.has_finished and bool(differing) and _is_since_the_start(series, steps)
    if len(differing) < _FEWEST_STEPS and not is_whole_run:
        return None
    return NO_UPDATE.found(f"the gradient was 0 in {_span(steps)}, though the rewards differed in {len(differing):,}")


def _lasting(series: Series, holds: Callable[[Step], bool], window: _Window, *, every_step: bool = False) -> list[Step]:
    """The latest steps in which it `holds`, the last first; or none, if those are too few to tell."""
    steps = list(takewhile(holds, (step for step in reversed(series.latest) if every_step or step.has_generated)))
    if not steps:
        return []
    is_since_the_start = _is_since_the_start(series, steps, every_step=every_step)
    if is_since_the_start and series.has_finished:
        return steps
    times = 1 if is_since_the_start else _AFTER_A_SIGNAL
    has_many_prompts = len(steps) >= _FEWEST_STEPS and sum(step.prompts for step in steps) >= times * window.prompts
    return steps if has_many_prompts or len(steps) >= times * window.steps else []


def _for_skipped_steps(series: Series) -> _Window:
    return _Window(_SHORT.steps) if series.settings.get("fp16") is False else _WHILE_THE_LOSS_SCALE_SETTLES


def _is_since_the_start(series: Series, steps: Sequence[Step], *, every_step: bool = False) -> bool:
    first = next(step for step in series.latest if every_step or step.has_generated)
    return series.is_from_the_start and steps[-1] is first


def _lacks_a_score_from(name: str) -> Callable[[Step], bool]:
    return lambda step: math.isnan(step.rewards.get(name, 0))


def _constant_rewards(steps: Sequence[Step]) -> Iterator[str]:
    for name, last in steps[0].rewards.items():
        if all(math.isclose(step.rewards.get(name, math.nan), last, rel_tol=1e-5) for step in steps):
            yield f"the mean of {name} was {last:.4g} in each of them"


def _span(steps: Sequence[Step]) -> str:
    count = steps[0].number - steps[-1].number + 1
    return "the last step" if count == 1 else f"the last {plural(count, 'step')}"


def _named(names: Sequence[str]) -> str:
    return f"the reward{'s' * (len(names) > 1)} {', '.join(names)}".rstrip()


def _limit(series: Series) -> str:
    tokens = series.settings.get("max_completion_length")
    return "max_completion_length" + (f" ({tokens:,})" if tokens else "")
