"""What each release of TRL does. What a release accepts is in settings.py, and what it got wrong in ../bugs.

Sources, unless a comment names others: its trainers, their configs and scripts, trainer/utils.py and models/utils.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.upstream.releases import Stack, VersionRange
from grpo_launch.upstream.trainers import GRPO, RLOO

# Batches, and where vLLM runs.
# The micro-batch counts prompts, each of which becomes num_generations sequences; no divisibility rule applies.
BATCH_COUNTS_PROMPTS = VersionRange("trl", before="0.15")
# One generation serves several micro-batches, so accumulation counts towards the batch that num_generations divides.
GENERATION_SPANS_ACCUMULATION = VersionRange("trl", since="0.17")
# A step's completions are sorted by length, and each micro-batch is cut to its own longest.
MICRO_BATCHES_ARE_TRIMMED = VersionRange("trl", since="1.18")
EVAL_BATCH_HOLDS_WHOLE_GROUPS = VersionRange("trl", since="0.15")

ENGINE_INSIDE_RANK_ZERO = VersionRange("trl", before="0.16")
ENGINE_MAY_SHARE_A_LONE_GPU = VersionRange("trl", since="0.15", before="0.16")
ENGINE_IS_ALWAYS_A_SERVER = VersionRange("trl", since="0.16", before="0.18")
ENGINE_LENGTH_IS_SUM_OF_LIMITS = VersionRange("trl", since="0.18", before="0.26").but(RLOO, before="0.27")
ENGINE_SEQUENCES_FOLLOW_ACCUMULATION = VersionRange("trl", since="0.18", before="0.20")
ENGINE_BATCHED_TOKENS_ARE_SET = VersionRange("trl", since="0.19")
ENGINE_BATCHED_TOKENS_FIT_THE_BATCH = VersionRange("trl", since="1.18")
ENGINE_BATCHED_TOKENS = 4096
ENGINE_QUANTIZES_A_4BIT_POLICY = VersionRange("trl", since="0.26", before="1.18")
ENGINE_RETURNS_RAW_LOGPROBS = VersionRange("trl", before="0.24").but(RLOO, before="0.28")
SLEEP_DISCARDS_THE_WEIGHTS = VersionRange("trl", since="0.25")  # level 2
SAMPLING_MASK = (VersionRange("trl", since="1.17"), VersionRange("vllm", since="0.28"))
SERVER_SAMPLING_MASK = VersionRange("trl", since="1.18")  # and only from a server that was started with the flag
GRAMMAR_NEEDS_SAMPLING_MASK = VersionRange("trl", since="1.18")
# Earlier, the lowest vLLM in the metadata was only the one last tested. Since, TRL drops the code for older ones.
OLDEST_VLLM_IS_BINDING = VersionRange("trl", since="0.24")
COLOCATES_WITHOUT_EXTENSIBLE_CACHE = VersionRange("trl", since="1.20")

TRUNCATES_PROMPTS = VersionRange("trl", before="0.26").but(RLOO, before="0.27")
# Earlier, only the trainer did.
ENGINE_GETS_TRUNCATED_PROMPTS = VersionRange("trl", since="0.19.1", before="0.26").but(RLOO, before="0.27")

# Starting a run and its server. Sources: cli/, scripts/vllm_serve.py and vllm_client.py.
# Before this, the `trl` command starts accelerate with its defaults and hands it no flag.
CLI_TAKES_LAUNCHER_FLAGS = VersionRange("trl", since="0.29")
CLI_PREFERS_TORCHRUN = VersionRange("trl", since="1.18")

# Before, `trl vllm-serve` was a server of TRL's own, without vLLM's OpenAI endpoints.
SERVER_IS_VLLMS_OWN = VersionRange("trl", since="1.11")
SERVER_NEEDS_SCALE_OUT = (VersionRange("trl", since="1.14"), VersionRange("vllm", since="0.30"))
SERVER_CAPS_LOGPROBS = VersionRange("trl", since="1.18")
SERVER_DEFAULT_SHARE = 0.9  # TRL's in every release; vLLM's own default varies

# What TRL's own server can be given, besides the model and the address.
OWN_SERVER_ARGUMENTS = {
    **dict.fromkeys(("revision", "tensor_parallel_size", "gpu_memory_utilization", "dtype"), VersionRange("trl")),
    **dict.fromkeys(("max_model_len", "enable_prefix_caching"), VersionRange("trl")),
    **dict.fromkeys(("data_parallel_size", "enforce_eager", "log_level"), VersionRange("trl", since="0.17")),
    "kv_cache_dtype": VersionRange("trl", since="0.18"),
    "trust_remote_code": VersionRange("trl", since="0.19"),
    "vllm_model_impl": VersionRange("trl", since="0.21"),
    "distributed_executor_backend": VersionRange("trl", since="1.1"),
    "speculative_config": VersionRange("trl", since="1.3"),
}
# vLLM's name for an argument that TRL's own server spells differently.
VLLM_SPELLINGS = {"vllm_model_impl": "model_impl", "log_level": "uvicorn_log_level"}

# A plain `vllm serve` has none of these.
WORLD_SIZE_PATHS = (
    (VersionRange("trl", before="0.17"), "/get_tensor_parallel_size/"),
    (VersionRange("trl", since="0.17", before="1.11"), "/get_world_size/"),
    (SERVER_IS_VLLMS_OWN, "/get_world_size"),
)

# Prompts and rewards. Sources: data_utils.py and rewards/.
# TRL renders the template and hands vLLM the text, to which vLLM adds the tokenizer's special tokens.
ENGINE_IS_FED_RENDERED_TEXT = VersionRange("trl", before="0.25")
# A chat must end on a user's message, or on an assistant's, which is then continued.
LAST_ROLE_DECIDES_THE_ENDING = VersionRange("trl", since="0.15", before="0.25")
PLAIN_PROMPTS_GET_SPECIAL_TOKENS = VersionRange("trl", since="0.26").but(RLOO, since="0.27")
PLAIN_PROMPTS_KEEP_ONE_BOS = VersionRange("trl", since="1.21")
COLOCATED_ENGINE_MISSES_TEMPLATE_KWARGS = VersionRange("trl", since="0.25", before="0.26").but(RLOO, before="0.27")
READS_IMAGE_COLUMNS = VersionRange("trl", since="0.20").but(RLOO, since="0.24")
READS_LISTS_OF_IMAGES = VersionRange("trl", since="0.24")  # the column `images`
# In a folder from DatasetDict.save_to_disk, each split's state.json wins the tie with its one Arrow file.
SAVED_SPLITS_ARE_MISREAD = VersionRange("datasets", before="5.0")

PAD_FALLS_BACK_TO_EOS = VersionRange("trl", since="0.17")
# Before, a completion counts as finished only if it ends on the tokenizer's own EOS token.
EVERY_EOS_ID_ENDS_A_COMPLETION = VersionRange("trl", since="1.14.2")
END_OF_TURN_ENDS_A_COMPLETION = VersionRange("trl", since="1.20")  # not in 1.17; the two releases between were not read

SAMPLER_DROPS_A_PARTIAL_BATCH = VersionRange("trl", since="0.16")
EVALUATION_RETURNS_ITS_METRICS = VersionRange("trl", since="1.5")
TRAINS_ON_STREAMS = VersionRange("trl", since="1.9")
SCRIPT_HONOURS_STREAMING = VersionRange("trl", since="0.22")
# The script loads reward_funcs, then gives the trainer only the reward model, and crashes if there is none.
SCRIPT_DROPS_REWARD_FUNCS = VersionRange("trl", since="0.18", before="0.20")

_REWARD_ARGUMENTS = {
    "prompts": VersionRange("trl"),
    "completions": VersionRange("trl"),
    "completion_ids": VersionRange("trl", since="0.18"),
    "trainer_state": VersionRange("trl", since="0.20"),
    "log_extra": VersionRange("trl", since="1.0"),
    "log_metric": VersionRange("trl", since="1.0"),
}


@dataclass(frozen=True)
class BuiltInReward:
    versions: VersionRange
    required: tuple[str, ...] = ()
    reads_messages: bool = True
    expects_think_tag: bool = False
    needs_package: str | None = None


BUILT_IN_REWARDS: Mapping[str, BuiltInReward] = {
    "think_format_reward": BuiltInReward(VersionRange("trl", since="0.18"), expects_think_tag=True),
    "get_soft_overlong_punishment": BuiltInReward(VersionRange("trl", since="0.22"), reads_messages=False),
    "accuracy_reward": BuiltInReward(VersionRange("trl", since="0.24"), ("solution",), needs_package="math_verify"),
    "reasoning_accuracy_reward": BuiltInReward(
        VersionRange("trl", since="0.26"), ("solution",), needs_package="math_verify"
    ),
}


def reward_arguments(stack: Stack) -> tuple[str, ...]:
    """What every reward function is passed besides the dataset's columns."""
    return tuple(name for name, versions in _REWARD_ARGUMENTS.items() if stack.has(versions))


# Loading.
SCRIPT_BUILDS_THE_MODEL = VersionRange("trl", before="0.22")  # and the trainer then rejects model_init_kwargs
SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS = VersionRange("trl", since="0.22", before="0.26").but(RLOO, before="1.5")
SCRIPT_OVERWRITES_MODEL_INIT_KWARGS = VersionRange("trl", since="0.26", before="1.14.1").but(RLOO, since="1.5")
SCRIPT_READS_MODEL_INIT_KWARGS = (SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS, VersionRange("trl", since="1.14.1"))
LOADING_ARGUMENT_IS_TORCH_DTYPE = VersionRange("trl", before="0.23")
# dtype, attn_implementation and load_in_4bit
SCRIPT_FORWARDS_MODEL_ARGUMENTS = VersionRange("trl", since="0.26").but(RLOO, since="1.5")
TRAINER_LOADS_THE_CHECKPOINTS_DTYPE = VersionRange("trl", since="0.26", before="0.27").only(GRPO)
TRAINER_ALWAYS_PASSES_DTYPE = VersionRange("trl", since="0.26").but(RLOO, since="0.27")
TRAINER_LOADS_FLOAT32 = VersionRange("trl", since="0.27")
LONE_PROCESS_LOADS_ONTO_THE_GPU = VersionRange("trl", since="0.26").but(RLOO, since="0.27")
_DEQUANTIZED_METHODS = {
    **dict.fromkeys(("fp8", "mxfp4"), VersionRange("trl", since="1.18")),
    "mxfp8": VersionRange("trl", since="1.21"),
}
SCRIPT_LOADS_THE_VISION_TOWER = VersionRange("trl", since="0.22")
# Later it is dropped under DDP and DeepSpeed.
TRAINER_KEEPS_A_DEVICE_MAP = VersionRange("trl", before="0.26").but(RLOO, before="0.27")
TRAINER_FINDS_UNUSED_PARAMETERS = VersionRange("trl", since="1.16")
TRAINER_REJECTS_CAUSAL_IMAGES = VersionRange("trl", since="1.18")
ROUTER_LOSS_NEEDS_EXPERTS = VersionRange("trl", since="1.14")

# The reference model.
REFERENCE_IGNORES_BETA = VersionRange("trl", before="0.16")
ZERO3_REFERENCE_DESPITE_PEFT = VersionRange("trl", before="0.19")
FSDP_REFERENCE_DESPITE_PEFT = VersionRange("trl", since="0.18", before="0.19")
FSDP_SHARDS_THE_REFERENCE = VersionRange("trl", since="0.18")
FSDP2_WRAPS_THE_REFERENCES_LAYERS = (VersionRange("trl", since="1.21"), VersionRange("accelerate", since="1.13"))
DEEPSPEED_PREPARES_REWARD_MODELS = VersionRange("trl", since="0.17")
REWARD_MODELS_BUILD_NO_CACHE = VersionRange("trl", since="1.18")
REFERENCE_PASS_IS_IN_THE_LOSS = (VersionRange("trl", before="0.15"), VersionRange("trl", since="0.18", before="0.19"))
REFERENCE_PASS_IS_NOT_SPLIT = VersionRange("trl", since="0.19", before="0.20")
REWARD_MODEL_IS_LEFT_SHARDED = VersionRange("trl", before="0.17")
# models/utils.py:prepare_deepspeed hands a frozen model the policy's whole JSON, "auto" and all.
FROZEN_MODELS_GET_THE_OPTIMIZER = VersionRange("trl", before="1.9.1")

# Adapters.
# models/utils.py:prepare_peft_model
KBIT_TRAINING_UPCASTS_NORMS = VersionRange("trl", since="0.22", before="0.26").but(RLOO, before="0.27")
KBIT_TRAINING_UPCASTS_EMBEDDINGS = VersionRange("trl", since="0.22", before="0.25")
QUANTIZED_ADAPTERS_ARE_16_BIT = VersionRange("trl", since="0.26").but(RLOO, since="0.27")
ZERO3_ADAPTERS_STAY_FLOAT32 = VersionRange("trl", before="1.7")  # DeepSpeed does not cast a model that zero.Init built
ADAPTERS_GET_NO_INPUT_GRADIENTS = VersionRange("trl", before="0.16")
TRAINER_FORCES_REENTRANT = VersionRange("trl", since="1.9")
HEAD_TAKES_NO_ADAPTER = VersionRange("trl", since="1.15")
LIGER_SKIPS_A_HEAD_ADAPTER = VersionRange("trl", since="1.7").only(GRPO)
# ModelConfig turns a list of one name into text, which PEFT takes for a pattern of a module's whole path.
LONE_TARGET_BECOMES_A_PATTERN = VersionRange("trl", before="1.17")
# By default, and with either of these.
CHECKPOINTING_IS_NOT_REENTRANT = (VersionRange("trl", since="0.27"), VersionRange("transformers", since="5.0"))

# Log-probabilities.
ALWAYS_LOG_SOFTMAX = VersionRange("trl", before="0.15")  # later, float32 logits go through logsumexp instead
TEMPERATURE_COPIES_LOGITS = (
    VersionRange("trl", since="0.16", before="1.0"),
    VersionRange("trl", since="1.10", before="1.14"),
)
TEMPERATURE_SCALES_A_SLICE_IN_PLACE = VersionRange("trl", since="1.0", before="1.10")
MODEL_OUTPUT_OUTLIVES_SCALING = VersionRange("trl", since="1.7")
ENTROPY_BY_SEQUENCE = VersionRange("trl", since="0.20", before="0.23")
ENTROPY_BY_CHUNK = VersionRange("trl", since="0.23")
ENTROPY_CHUNK_TOKENS = 128
LOGPROB_KERNEL = VersionRange("trl", since="1.14", before="1.15")
LIGER_KERNEL_TILES_THE_HEAD = LOGPROB_KERNEL.only(GRPO)
FUSED_HEAD = VersionRange("trl", since="1.15")
LIGER_KERNEL_FUSES_THE_LOSS = VersionRange("trl", since="0.25", before="1.14").only(GRPO)
LIGER_MAKES_A_SEQUENCES_LOGITS = VersionRange("liger-kernel", before="0.8")  # chunked_loss/fused_linear_ppo.py
# Until then Liger is not given the step's token count, and normalises by the micro-batch's.
LIGER_COUNTS_THE_STEPS_TOKENS = VersionRange("trl", since="1.11")
TILE_TOKENS = 4096
TILE_VOCABULARY = 32768
LIGER_TILE_VOCABULARY = 8192
SAMPLING_CORRECTION_SCORES_FIRST = VersionRange("trl", since="0.23", before="1.18")
SCORING_BUILDS_A_KV_CACHE = VersionRange("trl", before="0.22")
SDPA_LENGTH_MULTIPLE = 128  # pad_to_multiple_of: auto

# Tools, environments and a rollout_func. In every release the turns and the tools' results share
# max_completion_length, yet each turn is sampled up to that length, and cut afterwards.
TAKES_ROLLOUT_FUNC = VersionRange("trl", since="0.25")
TAKES_TOOLS = VersionRange("trl", since="0.26")
TAKES_ENVIRONMENTS = VersionRange("trl", since="0.29")
# The first rank passes each prompt once, and takes num_generations completions for it.
SERVER_ROLLOUT_GETS_UNIQUE_PROMPTS = VersionRange("trl", before="0.28")
# Before, a result of any length is sent to generation, as long as the conversation is within the model's length.
DROPS_RESULTS_PAST_THE_COMPLETION = VersionRange("trl", since="1.2")
ZERO_ITERATIONS_MEANS_NONE = VersionRange("trl", since="1.9")
ENVIRONMENT_HAS_A_REWARD = VersionRange("trl", since="1.8")  # before, `get_reward` is a tool like any other method
ENVIRONMENT_SUPPLIES_THE_PROMPT = VersionRange("trl", since="1.9")

# Images. Sources also: vLLM's multimodal/processing and models/siglip.py; transformers' modeling_siglip.py.
# Up to 0.23 it raises if the image tokens alone are over the limit. Later it cuts them, and the model raises.
TRUNCATES_PROMPTS_WITH_IMAGES = VersionRange("trl", since="0.20", before="0.26")
# It sends the processor's token ids beside the images, and vLLM expands the first placeholder that it finds again.
SENDS_EXPANDED_PROMPTS = VersionRange("trl", since="0.29.1")
SERVER_EXPANDS_PROMPTS = VersionRange("trl", before="1.11")
# SiglipVisionModel lost its inner `vision_model`, which vLLM's still has. TRL 1.21 sends the checkpoint's names.
SYNC_MISNAMES_SIGLIP = (VersionRange("trl", before="1.21"), VersionRange("transformers", since="5.6"))
# It cuts `pixel_values` by row or by image, or asks the processor for `num_patches`, which only InternVL's returns.
LOSES_COUNT_OF_TILES = VersionRange("trl", since="0.20", before="1.21")
# Later it keeps the images on the host, and each pass makes its own micro-batch's pixels.
KEEPS_A_GENERATIONS_PIXELS = VersionRange("trl", before="1.21")

# Weight sync.
SYNC_GATHERS_THE_WHOLE_MODEL = VersionRange("trl", before="0.16")
SYNC_MERGES_OUT_OF_PLACE = VersionRange("trl", since="1.18")
SYNC_REJECTS_UNTIED_COPIES = VersionRange("trl", since="1.18")
SYNC_SENDS_PACKED_WEIGHTS = VersionRange("trl", before="1.18")
SYNC_GATHERS_AN_ADAPTED_MODEL_WHOLE = VersionRange("trl", before="1.21")
SYNC_LEAVES_BUFFERS_OUT = VersionRange("trl", before="1.21")
SYNC_REJECTS_A_QUANTIZED_ENGINE = VersionRange("trl", since="1.21")
# To a server that has enable_lora. It loads the new adapter before it unloads the last.
SYNC_SENDS_THE_ADAPTER_ALONE = VersionRange("trl", since="1.21")
SYNCED_ADAPTERS = 2


def dequantizes(stack: Stack, method: str | None) -> bool:
    """Whether a checkpoint of this quantization is unpacked as it is loaded."""
    return method in _DEQUANTIZED_METHODS and stack.has(_DEQUANTIZED_METHODS[method])
