"""Which of vLLM's two engines, V0 or V1, a job gets."""

from collections.abc import Mapping

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.facts.machine import MajorMinor
from grpo_launch.upstream import faults, vllm
from grpo_launch.upstream.releases import Stack

USE_V1_VARIABLE = "VLLM_USE_V1"


def is_v0(stack: Stack, compute_capability: MajorMinor | None, use_v1: bool | None) -> bool:
    """`use_v1` is the variable's value, which overrules vLLM's own choice. None: it is unset."""
    if not stack.has(vllm.HAS_V0_ENGINE):
        return False
    if use_v1 is not None:
        return not use_v1
    is_old = compute_capability is not None and compute_capability < vllm.V1_NEEDS_COMPUTE_CAPABILITY
    return is_old or stack.has(vllm.ONLY_V0_BY_DEFAULT)


def use_v1_of(job: Job, env: Mapping[str, str]) -> bool | None:
    """The variable as vLLM will find it, after the workaround for a start that would hang."""
    if start_would_hang(job, env):
        return False
    return {"0": False, "1": True}.get(env.get(USE_V1_VARIABLE, ""))


def start_would_hang(job: Job, env: Mapping[str, str]) -> bool:
    in_rank_zero = job.engine_mode is EngineMode.RANK_ZERO
    builds_one = in_rank_zero or (job.script.builds_engine and job.settings.use_vllm)
    if not builds_one or not job.stack.has(vllm.ENGINE_STARTS_A_PROCESS) or faults.is_a_bad_guess(job.stack, "vllm"):
        return False
    asks_for_v0 = job.stack.has(vllm.HAS_V0_ENGINE) and env.get(USE_V1_VARIABLE) == "0"
    return not asks_for_v0 and env.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
