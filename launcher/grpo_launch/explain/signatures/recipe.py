"""Settings, releases, data and rewards that TRL or transformers rejects, in their own words."""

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
from grpo_launch.checks.keys import MISSING_KEY, UNKNOWN_KEY
from grpo_launch.checks.model import MODEL_TOO_NEW
from grpo_launch.checks.nested_keys import GENERATION_ARGUMENT
from grpo_launch.checks.resume import CHECKPOINT_RANKS_DIFFER, UNUSABLE_CHECKPOINT
from grpo_launch.checks.rewards import (
    NO_REWARD,
    REWARD_COLUMN_MISSING,
    REWARD_FUNCS_IGNORED,
    REWARD_NEEDS_MESSAGES,
    REWARD_NOT_FOUND,
    REWARD_REJECTS_ARGUMENTS,
    REWARD_WEIGHTS_MISMATCH,
)
from grpo_launch.checks.tokenizer import (
    CHAT_TEMPLATE_FAILS,
    NO_CHAT_TEMPLATE,
    NO_PAD_TOKEN,
    TOKENIZER_EXCEEDS_EMBEDDING,
)
from grpo_launch.checks.values import BAD_VALUE
from grpo_launch.checks.versions import UNSUPPORTED_VERSIONS
from grpo_launch.errors import UNREADABLE_INPUT
from grpo_launch.explain.rules import BAD_REWARDS, WEIGHTS_DO_NOT_MATCH
from grpo_launch.explain.signature import Role, Signature
from grpo_launch.upstream.trainers import ANY_NAME, CONFIG_FILE, TRAINER_FILE, TRAINERS

_PLAN = "`grpo-launch RECIPE --dry-run`"
_OTHER_RELEASES = f"The installed releases do not go together; {_PLAN} gives a `pip install` line that fixes them."
_CHANGE_IT = f"Change what the message names; {_PLAN} finds the others too."
_CONSTRUCTORS = (
    rf"/(?:{CONFIG_FILE}|{TRAINER_FILE}|"
    r"(?:(?:base|model)_config|training_args|vllm_generation|transformers/trainer)\.py) "
    r"(?:__init__|__post_init__|_validate_args|create_accelerator_and_postprocess)$"
)
_CALLING_REWARDS = r"(?:_calculate_rewards|_score_completions|_prepare_inputs)$"  # a call that fails adds no frame
_STACK = r"(?:trl|vllm|transformers|accelerate|deepspeed|peft|torch|huggingface_hub|flashinfer|xformers)"

SIGNATURES = (
    Signature(
        EVAL_BATCH_NOT_DIVISIBLE,
        ("The global eval batch size (", "The effective eval batch size ("),
        help="Make per_device_eval_batch_size times the ranks a multiple of num_generations.",
        keys=("per_device_eval_batch_size", "num_generations"),
    ),
    Signature(
        BATCH_NOT_DIVISIBLE,
        ("train batch size (", "generation_batch_size (", "`generation_batch_size` ("),
        only_where="divisible by",
        help=f"Make the completions of a step, over all ranks, a multiple of num_generations; {_PLAN} lists the ways.",
        keys=("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations"),
    ),
    Signature(
        TOO_FEW_GENERATIONS,
        tuple(f"{trainer.name} requires at least 2 generations" for trainer in TRAINERS),
        help="Set num_generations to 2 or more.",
        keys=("num_generations",),
    ),
    Signature(
        GENERATION_BATCH_CONFLICT,
        ("can not be both configured at the same time",),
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
        only_where=rf"(?:{ANY_NAME}Config|TrainingArguments)\.__init__",
        help=f"It is misspelt, or this release renamed or dropped it; {_PLAN} says which.",
        only_raised=True,
    ),
    Signature(
        REJECTED_SETTINGS,
        ("got an unexpected keyword argument", "required positional argument"),
        only_where=rf"{ANY_NAME}Trainer\.__init__",
        help="The trainer takes the tokenizer as processing_class, its config as args, and reward_funcs; settings "
        "belong in the config. Any other argument may need another release of TRL.",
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
        UNSUPPORTED_VERSIONS,
        ("cannot import name ", "No module named ", "undefined symbol", "is already used by a Transformers config"),
        only_where=rf"from '{_STACK}\b|named '{_STACK}\.(?!_C')|/{_STACK}/.*undefined symbol|already used by",
        help=_OTHER_RELEASES,
        only_raised=True,
    ),
    Signature(
        UNSUPPORTED_VERSIONS,
        (
            "EngineArgs.__init__() got an unexpected keyword",
            ": Trainer.__init__() got an unexpected keyword",
            "'LLMEngine' object has no attribute 'model_executor'",
        ),
        help=_OTHER_RELEASES,
        only_raised=True,
    ),
    Signature(
        UNSUPPORTED_VERSIONS,
        ("object has no attribute '",),
        only_where=rf"^AttributeError: '\w*(?:{ANY_NAME})\w*(?:Trainer|Config)' object",
        only_through=r"^(?!.*/trl/\S+ \S+$)",
        help="Most likely this code was written for another release of TRL, whose trainer or config had that "
        "attribute. Install the release that it pins.",
        only_raised=True,
        role=Role.ENDING,
    ),
    Signature(MODEL_TOO_NEW, ("but Transformers does not recognize this arch",)),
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
    Signature(
        REWARD_NEEDS_MESSAGES,
        ("string indices must be integers",),
        only_through=r"/trl/rewards/\S+ \S+$",
        says="one of TRL's reward functions reads completions as messages, but the prompts are plain text",
        only_raised=True,
    ),
    Signature(BAD_REWARDS, ("(one per prompt-completion pair)",), keys=("reward_funcs",)),
    Signature(
        REWARD_FUNCS_IGNORED,
        ("local variable 'reward_model'",),
        only_through=r"/trl/scripts/\w+\.py main$|^$",
        says="this release of TRL's script passes over reward_funcs, and fails without reward_model_name_or_path",
        keys=("reward_funcs", "reward_model_name_or_path"),
        only_raised=True,
    ),
    Signature(NO_REWARD, ("No reward source provided",)),
    Signature(
        GENERATION_ARGUMENT,
        ("Unexpected keyword argument '",),  # msgspec's wording, for vLLM's SamplingParams
        only_through=r"/trl/\S+ \w*generate\w*$",
        help="generation_kwargs goes to vLLM, which lacks this argument: remove it, or use vLLM's name.",
        keys=("generation_kwargs",),
        only_raised=True,
    ),
    Signature(REWARD_NOT_FOUND, ("Could not load reward function",), keys=("reward_funcs",)),
    Signature(
        REWARD_WEIGHTS_MISMATCH,
        ("Number of reward weights (",),
        help="Give one weight for each reward function, reward models included.",
        keys=("reward_weights",),
    ),
    Signature(
        REJECTED_SETTINGS,
        ("Unknown loss type: ",),
        help="Name a loss_type that this release of TRL has. With Liger's fused loss on, liger-kernel needs it too: "
        "upgrade that, or turn it off.",
        keys=("loss_type",),
        only_raised=True,
    ),
    Signature(
        REJECTED_SETTINGS,
        (
            *("vllm_mode must be either", "`vllm_mode` must be either"),
            "importance sampling level: ",
            *("Invalid value for scale_rewards", "Invalid value for `scale_rewards`"),
            *("Invalid multi_objective_aggregation", "Invalid `multi_objective_aggregation`"),
            "dtype` passed to ",
            "Liger Kernels ",
            "Liger kernel does not support",
            "Liger loss ",
            "You passed `sync_ref_model=True`",
            *("auto_find_batch_size is not supported", "`auto_find_batch_size` is not supported"),
            "needs `vllm_importance_sampling_correction=False`",
            "structured outputs need `top_k > 0`",
            "At most one of fp16 and bf16",
        ),
        help=_CHANGE_IT,
        only_raised=True,
    ),
    Signature(
        REJECTED_SETTINGS,
        ("TypeError: get_",),
        only_through=" get_scheduler$",
        help="lr_scheduler_kwargs must hold the arguments of this lr_scheduler_type, and no others.",
        keys=("lr_scheduler_kwargs",),
        only_raised=True,
    ),
    # Whatever else a config or the trainer raises itself as it is built. Any known cause comes before this.
    Signature(
        REJECTED_SETTINGS,
        ("ValueError: ", "NotImplementedError: "),
        only_through=_CONSTRUCTORS,
        help=_CHANGE_IT,
        only_raised=True,
        role=Role.ENDING,
    ),
)
