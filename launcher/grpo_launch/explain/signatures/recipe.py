"""Settings, data and rewards that TRL, transformers, accelerate or DeepSpeed reject, in their own words."""

from grpo_launch.checks.adapters import ADAPTER_CHECKPOINTING, ADAPTER_ON_HEAD
from grpo_launch.checks.batch import (
    BATCH_NOT_DIVISIBLE,
    EVAL_BATCH_NOT_DIVISIBLE,
    GENERATION_BATCH_CONFLICT,
    TOO_FEW_GENERATIONS,
)
from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.data import (
    DATASET_DOES_NOT_LOAD,
    DATASET_SMALLER_THAN_BATCH,
    NO_DATASET,
    PROMPT_COLUMN_MISSING,
    SPLIT_MISSING,
    STREAMING_UNSUPPORTED,
    STREAMING_WITHOUT_MAX_STEPS,
)
from grpo_launch.checks.deepspeed_file import DEEPSPEED_DISAGREES
from grpo_launch.checks.engine_start import ZERO3_ENGINE_INIT
from grpo_launch.checks.keys import MISSING_KEY, UNKNOWN_KEY
from grpo_launch.checks.launch_files import ACCELERATE_CONFLICT
from grpo_launch.checks.quantization import QUANTIZED_POLICY
from grpo_launch.checks.resume import CHECKPOINT_RANKS_DIFFER, UNUSABLE_CHECKPOINT
from grpo_launch.checks.rewards import (
    REWARD_COLUMN_MISSING,
    REWARD_NOT_FOUND,
    REWARD_REJECTS_ARGUMENTS,
    REWARD_WEIGHTS_MISMATCH,
)
from grpo_launch.checks.strategy import DEEPSPEED_NO_SYNC
from grpo_launch.checks.tokenizer import (
    CHAT_TEMPLATE_FAILS,
    NO_CHAT_TEMPLATE,
    NO_PAD_TOKEN,
    TOKENIZER_EXCEEDS_EMBEDDING,
)
from grpo_launch.checks.values import BAD_VALUE
from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.errors import UNREADABLE_INPUT
from grpo_launch.explain.kinds import DIVERGED, TRAINER_SEES_SEVERAL_GPUS, WEIGHTS_DO_NOT_MATCH
from grpo_launch.explain.signature import Role, Signature

_PLAN = "`grpo-launch RECIPE --dry-run`"
_CALLING_REWARDS = r"(?:_calculate_rewards|_score_completions|_prepare_inputs)$"  # a call that fails adds no frame
_STACK = r"(?:trl|vllm|transformers|accelerate|deepspeed|peft|torch|huggingface_hub|flashinfer|xformers)"

SIGNATURES = (
    Signature(
        EVAL_BATCH_NOT_DIVISIBLE,
        ("The global eval batch size (",),
        help="Make per_device_eval_batch_size times the ranks a multiple of num_generations.",
        keys=("per_device_eval_batch_size", "num_generations"),
    ),
    Signature(
        BATCH_NOT_DIVISIBLE,
        ("train batch size (", "generation_batch_size ("),
        only_where="divisible by",
        help=f"Make the completions of a step, over all ranks, a multiple of num_generations; {_PLAN} lists the ways.",
        keys=("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations"),
    ),
    Signature(
        TOO_FEW_GENERATIONS,
        ("GRPO requires at least 2 generations",),
        help="Set num_generations to 2 or more.",
        keys=("num_generations",),
    ),
    Signature(
        GENERATION_BATCH_CONFLICT,
        ("'steps_per_generation' can not be both configured",),
        help="Keep one of the two.",
        keys=("generation_batch_size", "steps_per_generation"),
    ),
    Signature(
        UNKNOWN_KEY,
        (
            "Some specified arguments are not used by",
            "Some keys are not used by",
            "Unknown arguments from config file",
            "error: unrecognized arguments: ",
        ),
        help=f"It is misspelt, or this release renamed or dropped it; {_PLAN} says which.",
    ),
    Signature(
        UNKNOWN_KEY,
        ("got an unexpected keyword argument",),
        only_where=r"(?:GRPOConfig|TrainingArguments)\.__init__",
        help=f"It is misspelt, or this release renamed or dropped it; {_PLAN} says which.",
        only_raised=True,
    ),
    Signature(BAD_VALUE, (": error: argument -",), help="Give it a value that the message allows."),
    Signature(MISSING_KEY, ("error: the following arguments are required",), help="Add it to the recipe."),
    Signature(
        UNREADABLE_INPUT,
        (": can't open file '", ": No module named ", ": Error while finding module specification"),
        only_where=r"python[\d.]*: (?:can't open|No module|Error while)",
        help="Check the script's path or module name, and the working directory.",
    ),
    Signature(
        REJECTED_SETTINGS,
        (
            "Unknown loss type: ",
            "vllm_mode must be either",
            "Liger Kernels ",
            "Liger kernel does not support",
            "Liger loss does not support",
            "You passed `sync_ref_model=True`",
            "auto_find_batch_size is not supported",
            "needs `vllm_importance_sampling_correction=False`",
            "structured outputs need `top_k > 0`",
            "At most one of fp16 and bf16",
        ),
        help=f"Change what the message names; {_PLAN} finds the others too.",
        only_raised=True,
    ),
    Signature(
        DEEPSPEED_DISAGREES,
        ("Please correct the following DeepSpeed config values", "Check batch related parameters"),
        help='Write "auto" for the batch, accumulation, clipping and precision in the DeepSpeed file.',
    ),
    Signature(
        ACCELERATE_CONFLICT,
        ("When using `deepspeed_config_file`, the following",),
        help="Remove those keys, mixed_precision among them, from the accelerate file.",
    ),
    Signature(
        DEEPSPEED_NO_SYNC,
        ("no_sync context manager is incompatible",),
        help="Upgrade transformers and accelerate, or go back to deepspeed 0.15.4.",
    ),
    Signature(
        ZERO3_ENGINE_INIT,
        ("Cannot copy out of meta tensor",),
        only_through="/vllm/",
        says="vLLM built its copy of the model under the trainer's ZeRO-3 settings, and got tensors without data",
        help="Start it through grpo-launch, which works around this; or use server mode, FSDP2 or vllm 0.34.",
        only_raised=True,
    ),
    Signature(
        UNSUPPORTED_VERSIONS,
        ("cannot import name ", "No module named ", "undefined symbol", "is already used by a Transformers config"),
        only_where=rf"from '{_STACK}\b|named '{_STACK}\.(?!_C')|/{_STACK}/.*undefined symbol|already used by",
        help=f"The installed releases do not go together; {_PLAN} gives the `pip install` line for a set that does.",
        only_raised=True,
    ),
    Signature(
        ADAPTER_CHECKPOINTING,
        ("does not require grad and does not have a grad_fn",),
        help="With LoRA, set gradient_checkpointing_kwargs: {use_reentrant: false}; otherwise no weight is trainable.",
        keys=("gradient_checkpointing_kwargs",),
    ),
    Signature(
        ADAPTER_CHECKPOINTING,
        ("Recomputed values for the following tensors have different metadata",),
        help="With LoRA under ZeRO-3, set gradient_checkpointing_kwargs: {use_reentrant: true}.",
        keys=("gradient_checkpointing_kwargs",),
    ),
    Signature(
        ADAPTER_ON_HEAD,
        ("Applying a PEFT adapter to `lm_head` is not supported",),
        help="Take lm_head out of lora_target_modules.",
        keys=("lora_target_modules",),
    ),
    Signature(
        QUANTIZED_POLICY,
        ("vLLM does not support in-flight 8-bit",),
        help="Load the policy in 4 or 16 bits.",
        keys=("load_in_8bit",),
    ),
    Signature(TRAINER_SEES_SEVERAL_GPUS, ("does not support `nn.DataParallel`", "in replica 0 on device 0")),
    Signature(
        TRAINER_SEES_SEVERAL_GPUS,
        ("Expected all tensors to be on the same device",),
        only_where=r"cuda:\d+.*cuda:\d+",
        only_raised=True,
    ),
    Signature(
        UNREADABLE_INPUT,
        ("is not a local folder and is not a valid model", "Repo id must be in the form", "Unrecognized model in "),
        help="Check the model's name or path; a private one needs `hf auth login` or HF_TOKEN.",
        keys=("model_name_or_path",),
        only_raised=True,
    ),
    Signature(
        UNREADABLE_INPUT,
        ("trying to access a gated repo", "Cannot access gated repo"),
        help="Accept its terms on the Hub, then `hf auth login` or set HF_TOKEN.",
        only_raised=True,
    ),
    Signature(
        UNREADABLE_INPUT,
        ("We couldn't connect to '",),
        help="Download it where there is a network (`hf download NAME`), and name the folder.",
        only_raised=True,
    ),
    Signature(
        UNUSABLE_CHECKPOINT,
        ("No valid checkpoint found in output", "Can't find a valid checkpoint at", "failed finding central directory"),
        help="`grpo-launch RECIPE --resume` takes the last checkpoint that is complete.",
        only_raised=True,
    ),
    Signature(
        CHECKPOINT_RANKS_DIFFER,
        ("The checkpoint being loaded used a DP world size of",),
        help="Resume with as many ranks as wrote the checkpoint.",
        keys=("launch.num_processes",),
    ),
    Signature(WEIGHTS_DO_NOT_MATCH, ("size mismatch for ", "Error(s) in loading state_dict"), only_raised=True),
    Signature(
        TOKENIZER_EXCEEDS_EMBEDDING,
        ("index out of range in self", "srcIndex < srcSelectDimSize", "vectorized gather kernel index out of bounds"),
        says="an index was past the end of its table, most likely a token id that the model's embedding has no row for",
        help=f"Use the model's own tokenizer, or resize the embedding to it; {_PLAN} compares the two.",
        keys=("model_name_or_path",),
    ),
    Signature(NO_PAD_TOKEN, ("Asking to pad but the tokenizer does not",), help="Give the tokenizer a pad_token."),
    Signature(
        NO_CHAT_TEMPLATE,
        ("tokenizer.chat_template is not set",),
        says="the prompts are chats, but the tokenizer has no chat template",
        help="Use an instruct model, give the tokenizer a template, or make the prompts plain text.",
    ),
    Signature(CHAT_TEMPLATE_FAILS, ("jinja2.exceptions.",), only_raised=True),
    Signature(NO_DATASET, ("Either `datasets` or `dataset_name` must be",), help="Set dataset_name."),
    Signature(
        DATASET_DOES_NOT_LOAD, ("DatasetNotFoundError", "DatasetGenerationError", "DataFilesNotFound"), only_raised=True
    ),
    Signature(
        SPLIT_MISSING,
        ("KeyError: 'train'", "KeyError: 'test'", 'Unknown split "'),
        help="Name a split that the dataset has in dataset_train_split and dataset_test_split, or turn evaluation off.",
        only_raised=True,
    ),
    Signature(
        PROMPT_COLUMN_MISSING,
        ("KeyError: 'prompt'", "Column 'prompt' doesn't exist"),
        says="the dataset has no column named prompt",
        help="Rename the column that holds the prompts, or build it with Dataset.map.",
        keys=("dataset_name",),
        only_raised=True,
    ),
    Signature(
        STREAMING_UNSUPPORTED,
        ("Iterable datasets are not yet supported",),
        help="Load the dataset without streaming, or use trl 1.9 or later.",
    ),
    Signature(
        STREAMING_WITHOUT_MAX_STEPS,
        ("max_steps has to be specified", "args.max_steps must be set"),
        help="Set max_steps.",
    ),
    Signature(
        DATASET_SMALLER_THAN_BATCH,
        ("There seems not to be a single sample in your epoch_iterator",),
        says="the dataset did not fill one batch, so training stopped without a step, though it reports success",
        help="Use more prompts, or a smaller generation batch.",
        keys=("dataset_name",),
        role=Role.RISK,
    ),
    Signature(
        REWARD_COLUMN_MISSING,
        ("required positional argument", "required keyword-only argument"),
        only_through=_CALLING_REWARDS,
        help="A reward function gets the dataset's columns by name: add that column, or rename the argument.",
        keys=("reward_funcs", "dataset_name"),
        only_raised=True,
    ),
    Signature(
        REWARD_REJECTS_ARGUMENTS,
        ("got an unexpected keyword argument",),
        only_through=_CALLING_REWARDS,
        help="Add **kwargs to the reward function: TRL passes it every column, and more.",
        keys=("reward_funcs",),
        only_raised=True,
    ),
    Signature(REWARD_NOT_FOUND, ("Could not load reward function",), keys=("reward_funcs",)),
    Signature(
        REWARD_WEIGHTS_MISMATCH,
        ("Number of reward weights (",),
        help="Give one weight for each reward function, reward models included.",
        keys=("reward_weights",),
    ),
    Signature(DIVERGED, ("probability tensor contains either", "Current loss scale already at minimum")),
)
