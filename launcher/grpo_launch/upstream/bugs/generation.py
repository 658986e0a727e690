"""Bugs between the prompt and the reward."""

from math import inf

from packaging.version import InvalidVersion, Version

from grpo_launch.findings import Workaround
from grpo_launch.upstream.bugs.bug import Bug, Effect, Run, Trace, shared, trl
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import RLOO, TRAINER_FILE

_MODEL_DEFAULTS_WIN = VersionRange("transformers", since="4.50", before="5.0")


def _was_saved_with_defaults_that_win(run: Run) -> bool:
    try:
        return Version(str(run.model_config.get("transformers_version"))) >= Version(str(_MODEL_DEFAULTS_WIN.since))
    except InvalidVersion:
        return False


BUGS = (
    Bug(
        "model-overrules-sampling",
        (shared(None, "0.26.2"), _MODEL_DEFAULTS_WIN),
        Effect.BIAS,
        "no vLLM, a temperature of 1 and a model saved by transformers 4.50 or later",
        "samples with the temperature and top_p in the model's generation_config.json, if it has them",
        "_override_model_generation_config",
        when=lambda run: (
            not run.engine and run.number("temperature", 1) == 1 and _was_saved_with_defaults_that_win(run)
        ),
        keys=("temperature", "top_p"),
        is_in_generation=True,
    ),
    Bug(
        "checkpointing-empties-the-cache",
        (trl(None, "0.22"), VersionRange("transformers", since="4.53")),
        Effect.WRONG,
        "no vLLM and gradient checkpointing (which a script may turn on itself)",
        "generates with layers that drop the KV cache, so each token follows from the last one alone",
        "unwrap_model_for_generation",
        when=lambda run: not run.engine and (run.checkpointing or not run.is_trls_script),
        keys=("gradient_checkpointing",),
        workaround=Workaround("checkpointing is off while the model generates", patch="generate-uncheckpointed"),
    ),
    Bug(
        "unscored-completion-crashes",
        (trl("0.20", "0.22"),),
        Effect.CRASH,
        "a completion for which every reward is None",
        "fails as it writes its warning",
        "#3936",
        keys=("reward_funcs",),
        trace=Trace("'TrainerState' object is not subscriptable", "/trl/"),
    ),
    Bug(
        "reward-needs-a-name",
        (trl(None, "1.9"),),
        Effect.CRASH,
        "a reward that is a functools.partial or a callable object",
        "reads its __name__, which it lacks",
        "#6313",
        keys=("reward_funcs",),
        trace=Trace("object has no attribute '__name__'", rf"{TRAINER_FILE} \w+$"),
    ),
    Bug(
        "overlong-punishment-is-a-factory",
        (shared("0.22", "0.23"),),
        Effect.CRASH,
        "get_soft_overlong_punishment in TRL's script",
        "calls the function that makes the reward as if it were the reward",
        "#3972",
        when=lambda run: run.is_trls_script and "get_soft_overlong_punishment" in (run.value("reward_funcs") or ()),
        keys=("reward_funcs",),
        trace=Trace("get_soft_overlong_punishment() got an unexpected keyword"),
    ),
    Bug(
        "truncation-cuts-images",
        (shared("0.24", "0.26").but(RLOO, before="0.27"),),
        Effect.CRASH,
        "images and a max_prompt_length",
        "cuts image tokens out of a longer prompt, which then no longer matches its images",
        "truncate_with_protected_tokens",
        when=lambda run: run.has_images and run.number("max_prompt_length", inf) < (run.longest_prompt_tokens or inf),
        surely=lambda run: False,  # the cut may end before the first image
        keys=("max_prompt_length",),
        avoid={"max_prompt_length": None},
    ),
    Bug(
        "images-need-chats",
        (shared("0.25", None),),
        Effect.CRASH,
        "images beside prompts that are plain text",
        "has no message to put the images in",
        "#5067",
        when=lambda run: run.has_images and run.has_chats is False,
        surely=lambda run: run.is_trls_script,
        keys=("dataset_name",),
        trace=Trace("Multimodal training requires conversational prompts"),
        is_fixed=False,
    ),
    Bug(
        "image-token-types-stop-short",
        (trl("0.29", "0.29.1"), VersionRange("transformers", since="5.3")),
        Effect.CRASH,
        "images and a model that takes mm_token_type_ids",
        "does not extend them over the completion",
        "_generate_and_score_completions",
        when=lambda run: run.has_images,
        surely=lambda run: False,
        keys=("model_name_or_path",),
        trace=Trace("The shape of the mask", r"/trl/.* get_rope_index"),
    ),
    Bug(
        "image-token-is-sampled",
        (trl("0.20", "1.16"),),
        Effect.CRASH,
        "a completion in which the model samples its image token",
        "finds more image tokens than images",
        "suppress_tokens in __init__",
    ),
    Bug(
        "paged-generation-in-inference-mode",
        (trl("0.20", "1.5"),),
        Effect.CRASH,
        "use_transformers_paged",
        "makes tensors in inference mode that transformers' generation thread may not update",
        "#5818",
        keys=("use_transformers_paged",),
        trace=Trace("Inplace update to inference tensor outside InferenceMode", "continuous_batching"),
    ),
    Bug(
        "tools-reject-a-server",
        (trl("0.26", "1.0"),),
        Effect.CRASH,
        "tools and a vLLM server",
        "stops at the first tool call",
        "_tool_call_loop",
        when=lambda run: run.calls_tools and run.engine == "server",
        surely=lambda run: run.has_built_its_trainer,
        keys=("vllm_mode",),
        trace=Trace("Unsupported mode detected: use_vllm"),
        avoid={"vllm_mode": "colocate"},
    ),
    Bug(
        "tools-lose-the-engine",
        (trl("0.28", "0.29.1"),),
        Effect.CRASH,
        "tools and a colocated engine",
        "looks for the engine where it no longer is, at the first tool call",
        "#5302",
        when=lambda run: run.calls_tools and run.engine == "colocate",
        surely=lambda run: run.has_built_its_trainer,
        trace=Trace("object has no attribute 'llm'", " _tool_call_loop$"),
    ),
    Bug(
        "server-mixes-up-tool-turns",
        (trl("1.0", "1.14.1"),),
        Effect.WRONG,
        "tools and a vLLM server",
        "takes the turns after a tool call for copies of one prompt, and continues the wrong ones",
        "_generate_single_turn",
        when=lambda run: run.calls_tools and run.engine == "server",
        surely=lambda run: run.has_built_its_trainer,
        keys=("vllm_mode",),
        avoid={"vllm_mode": "colocate"},
    ),
    Bug(
        "rollout-needs-a-server",
        (trl("0.25", "0.26"),),
        Effect.WRONG,
        "a rollout_func and a colocated engine",
        "never calls it",
        "_generate_single_turn",
        when=lambda run: run.has_rollout_func and run.engine == "colocate",
        surely=lambda run: run.has_built_its_trainer,
        keys=("vllm_mode",),
    ),
    Bug(
        "rollout-needs-vllm",
        (trl("0.25", "0.29.1"),),
        Effect.WRONG,
        "a rollout_func and no vLLM",
        "never calls it",
        "_generate_single_turn",
        when=lambda run: run.has_rollout_func and not run.engine,
        surely=lambda run: run.has_built_its_trainer,
        keys=("use_vllm",),
    ),
    Bug(
        "zero-tool-calls-means-any",
        (trl("0.27", "1.9"),),
        Effect.WRONG,
        "tools and max_tool_calling_iterations: 0",
        "sets no limit",
        "__init__",
        when=lambda run: run.calls_tools and run.value("max_tool_calling_iterations") == 0,
        surely=lambda run: run.has_built_its_trainer,
        keys=("max_tool_calling_iterations",),
    ),
    Bug(
        "gemma3-needs-padded-prompts",
        (shared("1.1", "1.21"), VersionRange("transformers", before="5.3")),
        Effect.CRASH,
        "Gemma 3's processor, and chats of different lengths in one rank's batch",
        "tokenizes them without padding, and the processor fails to make an array of them",
        "#8924",
        when=lambda run: (
            "gemma3-needs-padded-prompts" in run.family_bugs
            and run.has_chats is not False
            and run.micro_sequences * run.steps_per_generation > run.num_generations
        ),
        surely=lambda run: run.has_chats and (run.is_trls_script or run.has_images),  # a script may pass the tokenizer
        keys=("model_name_or_path",),
        trace=Trace("setting an array element with a sequence", r"/processing_gemma3\.py __call__$"),
        is_in_generation=True,
    ),
    Bug(
        "mixed-batches-lose-their-images",
        (shared("0.29.1", "1.21"), VersionRange("transformers", before="4.57")),
        Effect.CRASH,
        "prompts with and without images in one batch",
        "tokenizes them together, and the images no longer match the prompts",
        "_tokenize_prompts",
    ),
    Bug(
        "prompts-keep-their-padding",
        (shared("1.1", "1.21"),),
        Effect.WRONG,
        "a processor that pads by default",
        "takes the padding for a part of the prompt",
        "_tokenize_prompts",
    ),
    Bug(
        "tool-masks-outgrow-completions",
        (trl("0.26", "0.29.1"),),
        Effect.CRASH,
        "tools, and a turn that is shorter once it is tokenized again",
        "makes a mask of the tools' output that is longer than the completion",
        "_tool_call_loop",
    ),
)
