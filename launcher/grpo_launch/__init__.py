"""Plan, correct and launch GRPO runs. See `plan`, `rehearse` and `preflight`."""

# Every process of a run imports this package as it starts, so the names below load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from grpo_launch.api import Plan, Preflight, RefusedError, plan, preflight, rehearse
    from grpo_launch.errors import LaunchError
    from grpo_launch.planner.basis import Basis
    from grpo_launch.planner.plan import Verdict

__all__ = ["Basis", "LaunchError", "Plan", "Preflight", "RefusedError", "Verdict", "plan", "preflight", "rehearse"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from grpo_launch import api

    return getattr(api, name)
