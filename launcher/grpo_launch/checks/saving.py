"""What the end of training leaves in output_dir."""

from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.findings import Dependency, Finding, Rule, Severity

_STATE_DICT = "fsdp_state_dict_type"

FSDP_SAVES_NO_MODEL = Rule(
    "fsdp-saves-no-model",
    Severity.WARNING,
    cause="Under FSDP, Trainer.save_model writes nothing unless the state dict is full. Only sharded checkpoints are "
    "left, and without those it is an error.",
    fix=f"Set {_STATE_DICT}: FULL_STATE_DICT, or join the last checkpoint with `accelerate merge-weights`.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def fsdp_saves_the_model(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    state_dict = job.sharding.fsdp.get(_STATE_DICT)
    if not job.sharding.strategy.is_fsdp or state_dict not in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        return
    place = job.launcher_config.places.get(_STATE_DICT)
    if job.value("save_only_model") and state_dict == "SHARDED_STATE_DICT":
        yield REJECTED_SETTINGS.found(
            f"transformers rejects save_only_model beside {state_dict}",
            help=f"Set {_STATE_DICT}: FULL_STATE_DICT, or remove save_only_model.",
            keys=["save_only_model", _STATE_DICT],
        )
        return
    is_lost = job.value("save_strategy") == "no" and job.script.is_trls_own  # a script may switch to a full one
    yield FSDP_SAVES_NO_MODEL.found(
        f"with {state_dict}, the last save writes no model{', and there is no checkpoint' if is_lost else ''}",
        keys=[_STATE_DICT, "save_strategy"],
        place=place,
        severity=Severity.ERROR if is_lost else None,
    )
