"""Bugs in the advantages and in TRL's own loss."""

from grpo_launch.upstream.bugs.bug import Bug, Effect, Run, shared, trl
from grpo_launch.upstream.constraints import corrects_sampling
from grpo_launch.upstream.releases import VersionRange


def _loss_is(run: Run, *names: str) -> bool:
    return run.value("loss_type") in names and not run.uses_liger_loss


def _divides_by_all_tokens(run: Run) -> bool:
    return _loss_is(run, "dapo", "cispo", "vespo")


def _masks_by_entropy(run: Run) -> bool:
    return run.number("top_entropy_quantile", 1) < 1


def _loss_differs_by_token(run: Run) -> bool:
    corrects_by_token = corrects_sampling(run.value) and "token" in str(run.value("vllm_importance_sampling_mode"))
    is_by_token = run.value("importance_sampling_level") == "token"
    return is_by_token or corrects_by_token or run.has_kl_term or _masks_by_entropy(run)


BUGS = (
    Bug(
        "scores-the-wrong-positions",
        (trl(None, "0.15"), VersionRange("transformers", since="4.52")),
        Effect.WRONG,
        "any settings",
        "asks for logits by a name that transformers has dropped, and scores completions with the prompt's logits",
        "get_per_token_logps",
        when=lambda run: True,
    ),
    Bug(
        "attends-to-padding",
        (trl(None, "0.15"),),
        Effect.BIAS,
        "several prompts in a micro-batch",
        "scores completions without an attention mask, so they attend to the prompts' padding",
        "#2708",
        when=lambda run: run.micro_sequences > run.num_generations,
        keys=("per_device_train_batch_size",),
    ),
    Bug(
        "loss-ignores-temperature",
        (trl(None, "0.16"),),
        Effect.BIAS,
        "a temperature other than 1",
        "samples at that temperature, but computes the loss at 1",
        "#3029",
        when=lambda run: "temperature" in run.written and run.number("temperature", 1) != 1,
        keys=("temperature",),
    ),
    Bug(
        "stale-batch-taken-as-fresh",
        (trl("0.18", "0.20"),),
        Effect.BIAS,
        "a steps_per_generation below the accumulation that does not divide it",
        "trains on completions from before the last update, with no importance ratio or clipping",
        "_generate_and_score_completions",
        when=lambda run: (
            run.num_iterations == 1
            and run.steps_per_generation < run.accumulation_steps
            and run.accumulation_steps % run.steps_per_generation
        ),
        keys=("steps_per_generation", "generation_batch_size", "gradient_accumulation_steps"),
    ),
    Bug(
        "entropy-threshold-per-rank",
        (trl("0.20", "0.21"),),
        Effect.BIAS,
        "top_entropy_quantile on several ranks",
        "takes the quantile on each rank alone",
        "#3833",
        when=lambda run: _masks_by_entropy(run) and run.ranks > 1,
        keys=("top_entropy_quantile",),
    ),
    Bug(
        "entropy-gather-is-uneven",
        (trl("0.21", "0.23"),),
        Effect.CRASH,
        "top_entropy_quantile on several ranks",
        "gathers tensors of different lengths, and hangs or aborts",
        "#3964",
        when=lambda run: _masks_by_entropy(run) and run.ranks > 1,
        keys=("top_entropy_quantile",),
        avoid={"top_entropy_quantile": 1.0},
    ),
    Bug(
        "entropy-gather-is-skipped",
        (trl("0.23", "0.23.1"),),
        Effect.CRASH,
        "top_entropy_quantile and mask_truncated_completions on several ranks",
        "hangs once every completion in one rank's micro-batch is truncated",
        "#4041",
        when=lambda run: _masks_by_entropy(run) and run.ranks > 1 and run.value("mask_truncated_completions"),
        surely=lambda run: False,
        keys=("top_entropy_quantile", "mask_truncated_completions"),
    ),
    Bug(
        "reward-scaling-is-swapped",
        (trl("0.22", "0.22.2"),),
        Effect.WRONG,
        "any scale_rewards",
        "does not scale advantages under `group`, and scales them by group under `none` and `batch`",
        "#3992",
        when=lambda run: True,
        keys=("scale_rewards",),
    ),
    Bug(
        "loss-scaled-by-generation",
        (trl("0.22", "1.9.1"),),
        Effect.WRONG,
        "a dapo, cispo or vespo loss and a generation batch that is not one optimizer step",
        "scales the gradient by gradient_accumulation_steps / steps_per_generation",
        "_compute_loss",
        when=lambda run: _divides_by_all_tokens(run) and run.steps_per_generation != run.accumulation_steps,
        keys=("steps_per_generation", "generation_batch_size", "gradient_accumulation_steps", "loss_type"),
    ),
    Bug(
        "masked-tokens-are-counted",
        (trl("0.22", "1.9"),),
        Effect.BIAS,
        "a dapo, cispo or vespo loss and mask_truncated_completions",
        "counts the masked tokens in the divisor, so the gradient shrinks as more completions are truncated",
        "#6439",
        when=lambda run: _divides_by_all_tokens(run) and run.value("mask_truncated_completions"),
        keys=("mask_truncated_completions", "loss_type"),
    ),
    Bug(
        "cispo-caps-at-epsilon",
        (trl("0.26", "1.18"),),
        Effect.WRONG,
        "the cispo loss and no epsilon_high",
        "caps the importance weight at epsilon, so nearly every token gets that same small weight",
        "__post_init__",
        when=lambda run: run.value("loss_type") == "cispo" and run.value("epsilon_high") is None,
        surely=lambda run: run.number("epsilon", 0) < 1,
        keys=("loss_type", "epsilon_high"),
        avoid={"epsilon_high": 5.0},
    ),
    Bug(
        "kl-weighted-by-sequence",
        (trl("0.26", "1.18"),),
        Effect.BIAS,
        "use_bias_correction_kl and importance sampling by sequence",
        "weights each token's KL term by the ratio of the whole sequence",
        "_compute_loss",
        when=lambda run: (
            run.has_kl_term
            and not run.uses_liger_loss
            and run.value("use_bias_correction_kl")
            and run.value("importance_sampling_level") == "sequence"
        ),
        keys=("use_bias_correction_kl", "importance_sampling_level"),
    ),
    Bug(
        "off-policy-mask-misses-vllm",
        (trl("0.27", "0.27.1"),),
        Effect.WRONG,
        "off_policy_mask_threshold and vLLM",
        "measures the drift from the trainer's own log-probabilities, not from vLLM's",
        "#4857",
        when=lambda run: run.engine and run.value("off_policy_mask_threshold") is not None,
        keys=("off_policy_mask_threshold",),
    ),
    Bug(
        "luspo-counts-padding",
        (trl("0.28", "1.10"),),
        Effect.WRONG,
        "the luspo loss and any term that differs by token, such as a KL term",
        "averages over the padding too",
        "_compute_loss",
        when=lambda run: _loss_is(run, "luspo") and _loss_differs_by_token(run),
        keys=("loss_type", "importance_sampling_level", "beta"),
    ),
    Bug(
        "vespo-drops-whole-sequences",
        (trl("1.0", "1.18"),),
        Effect.BIAS,
        "the vespo loss and token_mask",
        "gives a completion no weight once one of its tokens is masked",
        "get_gamma_weights",
        when=lambda run: (
            _loss_is(run, "vespo")
            and corrects_sampling(run.value)
            and run.value("vllm_importance_sampling_mode") == "token_mask"
        ),
        keys=("vllm_importance_sampling_mode", "loss_type"),
        avoid={"vllm_importance_sampling_mode": "token_truncate"},
    ),
    Bug(
        "entropy-bonus-is-diluted",
        (trl("1.8", "1.10"),),
        Effect.BIAS,
        "an entropy bonus, top_entropy_quantile and a dapo, cispo or vespo loss",
        "divides the bonus by all tokens, not by those that it covers",
        "_compute_loss",
        when=lambda run: (
            (run.value("entropy_coef") or run.value("use_adaptive_entropy"))
            and _masks_by_entropy(run)
            and _divides_by_all_tokens(run)
        ),
        keys=("entropy_coef", "top_entropy_quantile"),
    ),
    Bug(
        "unscored-completions-count-as-zero",
        (trl("0.16", "1.6"),),
        Effect.BIAS,
        "a completion for which every reward is None",
        "gives it a reward of 0, which shifts the advantages of its group",
        "_generate_and_score_completions",
    ),
    Bug(
        "clipped-ratio-is-miscounted",
        (trl("0.18", "0.18.1"),),
        Effect.MISREPORT,
        "several ranks",
        "logs a completions/clipped_ratio that is too low, or negative",
        "_generate_and_score_completions",
        when=lambda run: run.ranks > 1,
    ),
    Bug(
        "logged-reward-is-unweighted",
        (trl("0.27", "1.0"),),
        Effect.MISREPORT,
        "reward_weights",
        "logs reward and reward_std without the weights, though it trains with them",
        "#5353",
        when=lambda run: any(weight != 1 for weight in run.value("reward_weights") or ()),
        keys=("reward_weights",),
    ),
    Bug(
        "rounding-becomes-an-advantage",
        (trl("0.27", "1.21"),),
        Effect.BIAS,
        "normalize_then_sum",
        "scales the rounding error of rewards that are alike up to an advantage",
        "_generate_and_score_completions",
        when=lambda run: run.value("multi_objective_aggregation") == "normalize_then_sum",
        keys=("multi_objective_aggregation",),
    ),
    Bug(
        "cudnn-attention-gives-nan",
        (shared(None, "1.21"),),
        Effect.WRONG,
        "SDPA and attention heads of size 256 on a B200 or B300",
        "lets torch choose cuDNN's attention, which can give NaN gradients for padded prompts",
        "#8916",
        when=lambda run: run.is_on_a_b200 and run.head_dim == 256 and run.attention == "sdpa",
        surely=lambda run: False,  # it depends on the build of cuDNN, and on the padding
        keys=("attn_implementation",),
        avoid={"attn_implementation": "eager"},
    ),
)
