"""A trainer with nothing to train. Only its live objects show that, so the rank looks, in `worker.nothing_to_train`."""

from grpo_launch.findings import Rule, Severity

NOTHING_TO_TRAIN = Rule(
    "nothing-to-train",
    Severity.ERROR,
    cause="No parameter of the optimizer gets a gradient, so the run would change no weight.",
    fix="Load an adapter with is_trainable=True, and leave some parameters unfrozen. Build an optimizer of your own "
    "from the model that trains, after its adapters are added.",
)
