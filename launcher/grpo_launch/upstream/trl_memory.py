"""What decides the trainer's memory, by release.

Sources: TRL's scripts/grpo.py, trainer/grpo_trainer.py, trainer/utils.py, models/utils.py and kernels/; transformers'
modeling_utils.py and integrations/moe.py.
"""

from grpo_launch.upstream.releases import VersionRange

# Loading. Before these spans TRL's script builds the model itself, or passes only its name.
SCRIPT_READS_MODEL_INIT_KWARGS = (VersionRange("trl", since="0.22", before="0.26"), VersionRange("trl", since="1.14.1"))
SCRIPT_FORWARDS_MODEL_ARGUMENTS = VersionRange("trl", since="0.26")  # dtype, attn_implementation and load_in_4bit
UNSET_DTYPE_IS_THE_CHECKPOINTS = VersionRange("transformers", since="5.0")  # float32 before
TRAINER_LOADS_THE_CHECKPOINTS_DTYPE = VersionRange("trl", since="0.26", before="0.27")
TRAINER_ALWAYS_PASSES_DTYPE = VersionRange("trl", since="0.26")
TRAINER_LOADS_FLOAT32 = VersionRange("trl", since="0.27")
LONE_PROCESS_LOADS_ONTO_THE_GPU = VersionRange("trl", since="0.26")
DEQUANTIZES_CHECKPOINTS = VersionRange("trl", since="1.18")
DEQUANTIZED_METHODS = ("fp8", "mxfp4")
EXPERTS_ARE_GROUPED = VersionRange("transformers", since="5.0")  # one grouped product instead of a loop over nn.Linear
SOFT_CAPS_NEED_EAGER_ATTENTION = VersionRange("transformers", since="5.21")  # Gemma 2; sdpa used to ignore them
DEFAULT_ADAM_IS_FUSED = (VersionRange("transformers", since="4.55"), VersionRange("torch", since="2.8"))
# accelerate's utils/fsdp_utils.py. From 1.14 it upcasts what trains; 1.13 means to, but drops the result.
FSDP2_UPCASTS_FROZEN_WEIGHTS = VersionRange("accelerate", before="1.13")
FSDP2_UPCASTS_NOTHING = VersionRange("accelerate", since="1.13", before="1.14")
FSDP2_SKIPS_AUTOCAST = VersionRange("accelerate", since="1.8")  # Accelerator._prepare_fsdp2 bypasses prepare_model
FSDP2_WRAPS_EMBEDDING_AND_HEAD = VersionRange("accelerate", since="1.14")

# The reference model.
REFERENCE_IGNORES_BETA = VersionRange("trl", before="0.16")
ZERO3_REFERENCE_DESPITE_PEFT = VersionRange("trl", before="0.19")
FSDP_REFERENCE_DESPITE_PEFT = VersionRange("trl", since="0.18", before="0.19")
FSDP_SHARDS_THE_REFERENCE = VersionRange("trl", since="0.18")
DEEPSPEED_PREPARES_REWARD_MODELS = VersionRange("trl", since="0.17")
REWARD_MODELS_BUILD_NO_CACHE = VersionRange("trl", since="1.18")
REFERENCE_PASS_IS_IN_THE_LOSS = (VersionRange("trl", before="0.15"), VersionRange("trl", since="0.18", before="0.19"))
REFERENCE_PASS_IS_NOT_SPLIT = VersionRange("trl", since="0.19", before="0.20")

# Adapters.
KBIT_TRAINING_UPCASTS_NORMS = VersionRange("trl", since="0.22", before="0.26")  # models/utils.py:prepare_peft_model
KBIT_TRAINING_UPCASTS_EMBEDDINGS = VersionRange("trl", since="0.22", before="0.25")
QUANTIZED_ADAPTERS_ARE_16_BIT = VersionRange("trl", since="0.26")
# DeepSpeed's partitioned_param_coordinator.py leaves a recomputed frozen weight to the module whose backward pass is
# running. Under reentrant checkpointing that is the whole model. Traced on transformers 4.57 and 5.3; gone on 5.25.
ZERO3_KEEPS_RECOMPUTED_WEIGHTS = (
    VersionRange("deepspeed", since="0.19.3"),
    VersionRange("transformers", before="5.25"),
)
ZERO3_ADAPTERS_STAY_FLOAT32 = VersionRange("trl", before="1.7")  # DeepSpeed does not cast a model that zero.Init built
LORA_REACHES_EXPERTS = VersionRange("transformers", before="5.0")  # later, only in families that PEFT converts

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
LOGPROB_KERNEL = VersionRange("trl", since="1.14", before="1.15")  # with use_liger_kernel, the tiled head instead
FUSED_HEAD = VersionRange("trl", since="1.15")
LIGER_KERNEL_FUSES_THE_LOSS = VersionRange("trl", since="0.25", before="1.14")
LIGER_MAKES_A_SEQUENCES_LOGITS = VersionRange("liger-kernel", before="0.8")  # chunked_loss/fused_linear_ppo.py
TILE_TOKENS = 4096
TILE_VOCABULARY = 32768
LIGER_TILE_VOCABULARY = 8192
SAMPLING_CORRECTION_SCORES_FIRST = VersionRange("trl", since="0.23", before="1.18")
SCORING_BUILDS_A_KV_CACHE = VersionRange("trl", before="0.22")
SDPA_LENGTH_MULTIPLE = 128  # pad_to_multiple_of: auto

# Weight sync.
SYNC_GATHERS_THE_WHOLE_MODEL = VersionRange("trl", before="0.16")
SYNC_MERGES_OUT_OF_PLACE = VersionRange("trl", since="1.18")
