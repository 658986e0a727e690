"""The trainer, the engine and the overheads together, on each GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory import constants
from grpo_launch.estimate.memory.counted import resting_usage, with_count
from grpo_launch.estimate.memory.engine import EngineMemory, Load, engine_memory
from grpo_launch.estimate.memory.engine.choice import use_v1_of
from grpo_launch.estimate.memory.lengths import Lengths, lengths_of
from grpo_launch.estimate.memory.measured import measured_phases, trial_of
from grpo_launch.estimate.memory.phases import Phase, Usage
from grpo_launch.estimate.memory.placement import GpuRole, Placement
from grpo_launch.estimate.memory.trainer import TrainerMemory
from grpo_launch.estimate.memory.trainer_cache import remembered_trainer_memory
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.model import Model
from grpo_launch.facts.trial import Trial
from grpo_launch.units import GIB, ceil_div

# The margin covers what the model cannot see. vLLM measures its own share, so it follows the trainer's part alone.
_SMALLEST_MARGIN_BYTES = GIB
# TRL's two published colocated runs reserved 0.8 and 1.6 GiB more than planned, for a reason that is not known.
_SMALLEST_COLOCATED_MARGIN_BYTES = 2 * GIB
_MARGIN_FRACTION = 0.05
_MARGIN_FRACTION_FOR_AN_ESTIMATED_MODEL = 0.2
_THREADS_THAT_MULTIPLY = 2  # the trainer's and autograd's, each with a cuBLAS handle of its own


@dataclass(frozen=True)
class GpuBudget:
    """The use of GPUs that have the same role, size and free memory."""

    gpus: tuple[Gpu, ...]
    role: GpuRole
    phases: Mapping[Phase, Usage]
    margin_bytes: int
    engine: EngineMemory | None = None
    used_at_engine_start_bytes: int = 0  # by the run, when vLLM looks at what is free

    @property
    def gpu(self) -> Gpu:
        return self.gpus[0]

    @cached_property
    def peak_phase(self) -> Phase:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.phases[self.peak_phase].values())

    @property
    def spare_bytes(self) -> int:
        return self.gpu.free_bytes - self.peak_bytes

    @property
    def engine_can_start(self) -> bool:
        """vLLM's own check that its share is free."""
        required_bytes = self.engine.required_free_bytes if self.engine else 0
        return not required_bytes or required_bytes <= self.gpu.free_bytes - self.used_at_engine_start_bytes

    @property
    def keeps_margin(self) -> bool:
        return self.spare_bytes >= self.margin_bytes and self.engine_can_start


@dataclass(frozen=True)
class Budget:
    gpus: tuple[GpuBudget, ...]
    trainer: TrainerMemory
    engine: EngineMemory | None  # the one with the smallest pool, which every rank then takes
    host: Usage  # RAM on one machine
    lengths: Lengths
    engine_sequences: int  # what one engine would generate at once, if its pool held them

    @property
    def keeps_margin(self) -> bool:
        return all(budget.keeps_margin for budget in self.gpus)

    @property
    def works(self) -> bool:
        """Every GPU keeps its margin, and the KV cache holds one request."""
        return self.keeps_margin and (self.engine is None or self.engine.holds_one_request())

    @property
    def trainer_alone_overflows(self) -> bool:
        """Then no change to the engine can make it fit."""
        trainers = (budget for budget in self.gpus if budget.role is not GpuRole.ENGINE)
        return any(self.trainer.peak_bytes + budget.margin_bytes > budget.gpu.free_bytes for budget in trainers)

    @property
    def concurrent_sequences(self) -> int:
        """How many of `engine_sequences` the KV cache holds at once, at full length."""
        if self.engine is None:
            return self.engine_sequences
        tokens = min(self.lengths.request_tokens, self.engine.max_model_len)
        return min(self.engine_sequences, self.engine.concurrent_requests(tokens))


def budget_for(job: Job, facts: Facts, placement: Placement) -> Budget:
    model = facts.model
    assert model is not None
    lengths = lengths_of(job, model, facts.text)
    trainer = remembered_trainer_memory(job, model, facts.reward_models, lengths, placement.sdpa_kernels)
    if facts.counted_memory:
        trainer = with_count(trainer, job, facts.counted_memory)
    colocated = job.engine_mode is EngineMode.COLOCATE

    budgets = [_trainer_gpu(job, facts, model, trainer, gpus, colocated) for gpus in placement.trainer_groups]
    if placement.shared_gpu:
        budgets.append(_trainer_gpu(job, facts, model, trainer, (placement.shared_gpu,), colocated=True))
    budgets += [_engine_gpu(job, facts, model, lengths, gpus) for gpus in placement.engine_groups]

    if trial := trial_of(job, facts, placement):
        budgets = [_as_measured(budget, trial, job) for budget in budgets]

    engines = [budget.engine for budget in budgets if budget.engine]
    on_host = max(trainer.phases.values(), key=lambda usage: sum(usage.values())) if job.settings.use_cpu else {}
    host = {name: size * job.ranks_per_machine for name, size in {**trainer.host, **on_host}.items()}
    host["engine"] = sum(budget.engine.host_bytes * len(budget.gpus) for budget in budgets if budget.engine)
    if job.engine and placement.missing_gpus and placement.trainer_gpus and not engines:  # as on one GPU more
        engines = [
            engine_memory(job.engine, model, placement.trainer_gpus[0], job.stack, 0, use_v1=_use_v1(job, facts))
        ]
    engine = min(engines, key=lambda engine: engine.kv_cache_bytes, default=None)
    return Budget(
        gpus=tuple(budgets),
        trainer=trainer,
        engine=engine,
        host=_without_zeros(host),
        lengths=lengths,
        engine_sequences=_engine_sequences(job, engine),
    )


def _as_measured(budget: GpuBudget, trial: Trial, job: Job) -> GpuBudget:
    """The margin covers the estimate's error, and a whole trial leaves none."""
    if (gpu := trial.gpus.get(budget.role.value)) is None:
        return budget
    margin_bytes = budget.margin_bytes if trial.ran_out or trial.limits else _margin_bytes(job, 0)
    phases = measured_phases(budget.phases, budget.gpu.free_bytes, gpu, trial)
    return replace(budget, phases=phases, margin_bytes=margin_bytes)


def _trainer_gpu(
    job: Job, facts: Facts, model: Model, trainer: TrainerMemory, gpus: tuple[Gpu, ...], colocated: bool
) -> GpuBudget:
    overheads, slack_bytes = _overheads(job, facts, gpus[0]), _slack_bytes(job, facts, trainer)
    phases = {
        phase: {**usage, "allocator_slack": slack_bytes[phase], **overheads} for phase, usage in trainer.phases.items()
    }
    fraction = _MARGIN_FRACTION_FOR_AN_ESTIMATED_MODEL if _is_estimated(facts) else _MARGIN_FRACTION
    trainer_peak_bytes = max(sum(usage.values()) for usage in phases.values())
    smallest_bytes = _SMALLEST_COLOCATED_MARGIN_BYTES if colocated else _SMALLEST_MARGIN_BYTES
    margin_bytes = _margin_bytes(job, max(smallest_bytes, fraction * trainer_peak_bytes))
    if not (colocated and job.engine):
        return GpuBudget(gpus, GpuRole.TRAINER, {p: _without_zeros(u) for p, u in phases.items()}, margin_bytes)

    gpu = gpus[0]
    resident_bytes = sum(phases[Phase.ENGINE_START].values())
    others_bytes = resident_bytes + gpu.total_bytes - gpu.free_bytes
    engine = engine_memory(
        job.engine, model, gpu, job.stack, others_bytes, beside_trainer=True, use_v1=_use_v1(job, facts)
    )
    together = {phase: _without_zeros({**usage, **_engine_usage(engine, phase)}) for phase, usage in phases.items()}
    return GpuBudget(gpus, GpuRole.COLOCATED, together, margin_bytes, engine, resident_bytes)


def _engine_gpu(job: Job, facts: Facts, model: Model, lengths: Lengths, gpus: tuple[Gpu, ...]) -> GpuBudget:
    assert job.engine is not None
    gpu = gpus[0]
    context_bytes = constants.CUDA_CONTEXT_BYTES
    sequences = job.batch.completions_per_generation
    load = Load(sequences, sequences * lengths.prompt_tokens)
    others_bytes = context_bytes + gpu.total_bytes - gpu.free_bytes
    engine = engine_memory(job.engine, model, gpu, job.stack, others_bytes, load=load, use_v1=_use_v1(job, facts))
    phases = {
        phase: _without_zeros({"cuda_context": context_bytes, **_engine_usage(engine, phase)})
        for phase in (Phase.ENGINE_START, Phase.WEIGHT_SYNC, Phase.GENERATE)
    }
    # Alone on a GPU, vLLM measures its way to its share, so there is no estimate of ours to cover.
    margin_bytes = _margin_bytes(job, _SMALLEST_MARGIN_BYTES if engine.profiles_wrong_gpu else 0)
    return GpuBudget(gpus, GpuRole.ENGINE, phases, margin_bytes, engine, context_bytes)


def _use_v1(job: Job, facts: Facts) -> bool | None:
    return use_v1_of(job, job.rank_env(facts.machine.env))


def _slack_bytes(job: Job, facts: Facts, trainer: TrainerMemory) -> dict[Phase, int]:
    # On running out, torch unmaps the free pages of expandable segments, so none are stranded. Sleep mode forgoes them.
    setting = job.rank_env(facts.machine.env).get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" in setting and not job.settings.vllm_enable_sleep_mode:
        return dict.fromkeys(trainer.phases, 0)
    lasting_bytes = sum(resting_usage(trainer).values())
    return {phase: _stranded_bytes(sum(usage.values()), lasting_bytes) for phase, usage in trainer.phases.items()}


def _stranded_bytes(tensor_bytes: int, lasting_bytes: int) -> int:
    of_transients = max(0, tensor_bytes - lasting_bytes) * constants.ALLOCATOR_SLACK_FRACTION_OF_TRANSIENTS
    return int(min(of_transients, tensor_bytes * constants.ALLOCATOR_SLACK_FRACTION))


def _overheads(job: Job, facts: Facts, gpu: Gpu) -> Usage:
    uses_nccl = job.ranks > 1 or job.engine_mode is EngineMode.SERVER
    return {
        "cuda_context": constants.CUDA_CONTEXT_BYTES,
        "cublas_workspaces": _THREADS_THAT_MULTIPLY * _cublas_workspace_bytes(gpu),
        "nccl": constants.TRAINER_NCCL_BYTES if uses_nccl else 0,
        "reserved": int((job.launch.reserve_gib or 0) * GIB),
        "measured_excess": _excess_bytes(job, facts),
    }


def _cublas_workspace_bytes(gpu: Gpu) -> int:
    is_older = gpu.compute_capability is not None and gpu.compute_capability < constants.LARGE_CUBLAS_WORKSPACE_SINCE
    return constants.OLDER_CUBLAS_WORKSPACE_BYTES if is_older else constants.CUBLAS_WORKSPACE_BYTES


def _excess_bytes(job: Job, facts: Facts) -> int:
    overrun = facts.overrun
    if overrun is None:
        return 0
    scale = job.batch.micro_sequences / overrun.micro_sequences if overrun.while_training else 1
    return int(overrun.excess_bytes * scale)


def _engine_usage(engine: EngineMemory, phase: Phase) -> Usage:
    if phase is Phase.LOAD:
        return {}
    if phase in (Phase.ENGINE_START, Phase.GENERATE):
        return engine.generating
    return engine.syncing if phase is Phase.WEIGHT_SYNC else engine.idle


def _engine_sequences(job: Job, engine: EngineMemory | None) -> int:
    if job.engine is None or engine is None:
        return job.batch.sequences_per_rank
    arguments = job.engine.arguments
    if job.engine.mode is EngineMode.COLOCATE:
        return job.batch.sequences_per_rank * arguments.tensor_parallel_size
    return min(engine.max_num_seqs, ceil_div(job.batch.completions_per_generation, arguments.data_parallel_size))


def _is_estimated(facts: Facts) -> bool:
    models = (facts.model, *facts.reward_models)
    return not facts.counted_memory and any(model and model.estimate_reason for model in models)


def _margin_bytes(job: Job, default_bytes: float) -> int:
    return int(default_bytes if job.launch.margin_gib is None else job.launch.margin_gib * GIB)


def _without_zeros(usage: Usage) -> Usage:
    return {name: size for name, size in usage.items() if size}
