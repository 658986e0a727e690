"""Bugs of the path through Liger's fused loss, which TRL left in 1.14."""

from grpo_launch.upstream.bugs.bug import Bug, Effect, Run, Trace, trl
from grpo_launch.upstream.constraints import corrects_sampling
from grpo_launch.upstream.releases import VersionRange

_SWITCHES = ("use_liger_kernel", "use_liger_loss")


def _lacks_loss(names: tuple[str, ...], trl_since: str, liger_since: str) -> Bug:
    return Bug(
        f"liger-lacks-{names[0]}",
        (VersionRange("liger-kernel", before=liger_since), trl(trl_since, "1.13")),
        Effect.CRASH,
        f"Liger's loss and loss_type {' or '.join(names)}",
        "does not know that loss, and stops at the first step",
        "Liger's chunked_loss/grpo_loss.py",
        when=lambda run: run.uses_liger_loss and run.value("loss_type") in names,
        keys=("loss_type", *_SWITCHES),
        trace=Trace(f"Unknown loss type: {names[0]}", "/liger_kernel/"),
    )


def _is_too_old(floor: str, since: str, before: str) -> Bug:
    return Bug(
        f"liger-below-{floor}",
        (VersionRange("liger-kernel", before=floor), trl(since, before)),
        Effect.CRASH,
        "Liger's loss",
        "is older than TRL accepts, and is reported as not installed",
        "LIGER_KERNEL_MIN_VERSION",
        when=lambda run: run.uses_liger_loss,
        keys=_SWITCHES,
    )


def _adapts_the_head(run: Run) -> bool:
    targets = run.value("lora_target_modules")
    return run.uses_peft and "lm_head" in (targets if isinstance(targets, list) else [targets])


def _scales_logits(run: Run) -> bool:
    return any(run.model_config.get(name) not in (None, 1) for name in ("logit_scale", "output_multiplier"))


BUGS = (
    Bug(
        "liger-skips-the-all-reduce",
        (trl("0.17", "0.18"),),
        Effect.WRONG,
        "Liger's loss under plain data parallel",
        "never averages the gradients, so each rank trains a model of its own",
        "#3260",
        when=lambda run: run.uses_liger_loss and run.is_plain_ddp and run.ranks > 1,
        keys=_SWITCHES,
        avoid={"use_liger_loss": False},
    ),
    Bug(
        "liger-reads-a-sharded-head",
        (trl("0.17", "1.6"),),
        Effect.CRASH,
        "Liger's loss under ZeRO-3",
        "hands Liger the head's weight without gathering it",
        "#5891",
        when=lambda run: run.uses_liger_loss and run.strategy == "zero3",
        surely=lambda run: run.ties_embeddings is False,  # a tied weight may still be there from the embedding
        keys=(*_SWITCHES, "launch.strategy"),
        trace=Trace("size mismatch, got ", " compute_liger_loss "),
        avoid={"launch.strategy": "zero2"},
    ),
    Bug(
        "liger-skips-the-head-adapter",
        (trl("0.18", "1.7"),),
        Effect.WRONG,
        "Liger's loss and an adapter on lm_head",
        "reads the head's frozen weight, so that adapter never trains",
        "#5977",
        when=lambda run: run.uses_liger_loss and _adapts_the_head(run),
        keys=("lora_target_modules", *_SWITCHES),
        is_fixed=False,
        code="adapter-on-head",
    ),
    Bug(
        "liger-ignores-logit-scaling",
        (trl("0.17", "1.14"),),
        Effect.WRONG,
        "Liger's loss and a model that scales or soft-caps its logits",
        "computes the loss from the raw logits",
        "_chunked_logps",
        when=lambda run: (
            run.uses_liger_loss and (_scales_logits(run) or run.model_config.get("final_logit_softcapping"))
        ),
        surely=_scales_logits,
        keys=_SWITCHES,
    ),
    Bug(
        "liger-ignores-the-sampling-correction",
        (trl("0.23", "0.29"),),
        Effect.WRONG,
        "Liger's loss and vLLM's importance sampling correction",
        "computes and logs the correction, but leaves it out of the loss",
        "compute_liger_loss",
        when=lambda run: run.uses_liger_loss and corrects_sampling(run.value),
        surely=lambda run: any(key.startswith("vllm_importance_sampling") for key in run.written),
        keys=("vllm_importance_sampling_correction", *_SWITCHES),
    ),
    Bug(
        "liger-ignores-sapo-temperatures",
        (trl("0.26", "1.4"),),
        Effect.WRONG,
        "Liger's loss and sapo temperatures other than the defaults",
        "trains with the defaults",
        "#5690",
        when=lambda run: (
            run.uses_liger_loss
            and run.value("loss_type") == "sapo"
            and (run.value("sapo_temperature_pos"), run.value("sapo_temperature_neg")) != (1.0, 1.05)
        ),
        keys=("sapo_temperature_pos", "sapo_temperature_neg", *_SWITCHES),
    ),
    Bug(
        "liger-ignores-the-kl-correction",
        (trl("0.26", "1.4"),),
        Effect.WRONG,
        "Liger's loss and use_bias_correction_kl",
        "leaves the KL term uncorrected",
        "#5690",
        when=lambda run: run.uses_liger_loss and run.has_kl_term and run.value("use_bias_correction_kl"),
        keys=("use_bias_correction_kl", *_SWITCHES),
    ),
    Bug(
        "liger-drops-the-router-loss",
        (trl("1.7", "1.14"),),
        Effect.WRONG,
        "Liger's loss and a mixture of experts",
        "leaves out the router's load-balancing loss",
        "compute_liger_loss",
        when=lambda run: run.uses_liger_loss and run.has_experts and run.value("router_aux_loss_coef"),
        surely=lambda run: "router_aux_loss_coef" in run.written,
        keys=("router_aux_loss_coef", *_SWITCHES),
    ),
    Bug(
        "liger-trains-on-tool-output",
        (trl("0.26", "0.29"),),
        Effect.WRONG,
        "Liger's loss and tools",
        "trains on the tools' output as if the model had written it",
        "#4975",
        when=lambda run: run.uses_liger_loss and run.calls_tools,
        surely=lambda run: run.has_built_its_trainer,
        keys=_SWITCHES,
    ),
    _lacks_loss(("dapo",), "0.22", "0.6.4"),
    _lacks_loss(("cispo", "sapo"), "0.26", "0.7"),
    _lacks_loss(("luspo", "vespo"), "0.28", "0.8"),
    _is_too_old("0.5.8", "0.18", "0.26"),
    _is_too_old("0.6.4", "0.26", "0.29"),
    _is_too_old("0.7", "0.29", "1.4"),
    _is_too_old("0.8", "1.4", "1.11"),
    _is_too_old("0.8.2", "1.11", "1.14"),
)
