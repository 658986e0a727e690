"""A job in the terms of the table of bugs, and the rows that hold for it."""

from collections.abc import Iterator

from grpo_launch.checks.hardware import requested_attention
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.checkpointing import checkpointing_of
from grpo_launch.config.launchers import Launcher
from grpo_launch.config.server import names_a_server
from grpo_launch.estimate.memory.training.loading import (
    has_reference_model,
    loading_of,
    scores_with_reference,
    uses_liger_loss,
    uses_peft,
)
from grpo_launch.findings import Dependency
from grpo_launch.upstream.bugs import BUGS
from grpo_launch.upstream.bugs.bug import Bug, Run
from grpo_launch.upstream.hardware import BLACKWELL
from grpo_launch.upstream.releases import Stack


def bugs_of(run: Run, stack: Stack) -> Iterator[Bug]:
    reached = (bug for bug in BUGS if not (bug.is_in_generation and run.has_rollout_func))
    return (bug for bug in reached if bug.when and stack.has(*bug.releases) and bug.when(run))


def run_of(context: CheckContext) -> Run:
    job, facts = context.job, context.facts
    model, train = facts.model, facts.text.data.train if facts.text.data else None
    checkpointing = checkpointing_of(job)
    has_torchrun = job.launcher in (Launcher.TORCHRUN, Launcher.DEEPSPEED)
    capabilities = filter(None, (gpu.compute_capability for gpu in facts.machine.gpus))
    return Run(
        value=job.value,
        written=frozenset(job.recipe),
        env=context.env,
        is_trls_script=job.script.is_trls_own,
        ranks=job.ranks,
        ranks_per_machine=job.ranks_per_machine,
        has_rank_variables=job.ranks > 1 or not job.sharding.is_plain_ddp or has_torchrun or "RANK" in context.env,
        strategy=job.sharding.strategy.value,
        is_plain_ddp=job.sharding.is_plain_ddp,
        zero_settings=job.sharding.deepspeed_section("zero_optimization"),
        fsdp_settings=job.sharding.fsdp,
        engine=job.engine.mode.value if job.engine else None,
        starts_the_server=not (names_a_server(job) or facts.server_answers),
        micro_sequences=job.batch.micro_sequences,
        accumulation_steps=job.batch.accumulation_steps,
        steps_per_generation=job.batch.steps_per_generation,
        num_iterations=job.batch.num_iterations,
        num_generations=job.batch.num_generations,
        evaluates=job.settings.evaluates,
        resumed_step=facts.checkpoint.step if facts.checkpoint else 0,
        uses_peft=uses_peft(job),
        makes_its_own_adapters=Dependency.LORA in job.script.overrides,
        uses_liger_loss=uses_liger_loss(job),
        has_reference_model=has_reference_model(job),
        has_kl_term=scores_with_reference(job),
        checkpointing=("reentrant" if checkpointing.is_reentrant else "non-reentrant") if checkpointing else None,
        is_quantized=bool(model and loading_of(job, model).bnb_bits),
        is_bf16=job.settings.bf16,
        is_on_a_b200=any(major == BLACKWELL[0] for major, _ in capabilities),
        attention=requested_attention(job)[1] or "sdpa",
        model_config=model.config if model else {},
        family_bugs=model.family.bugs if model else (),
        head_dim=model.head_dim if model else None,
        ties_embeddings=model.tied_embeddings if model else None,
        has_experts=bool(model and model.experts),
        has_a_vision_tower=bool(model and model.has_vision),
        has_chats=bool(train.chat_prompts) if train and (train.chat_prompts or train.text_prompts) else None,
        has_images=facts.text.has_images,
        longest_prompt_tokens=facts.text.longest_prompt_tokens,
        calls_tools=job.script.rollouts.calls_tools,
        has_rollout_func=job.script.rollouts.is_custom,
        has_built_its_trainer=job.script.has_built_its_trainer,
    )
