"""How TRL's releases batch, and where they run vLLM. Source: trainer/grpo_trainer.py and grpo_config.py."""

from grpo_launch.upstream.releases import VersionRange

# The micro-batch counts prompts, each of which becomes num_generations sequences; no divisibility rule applies.
BATCH_COUNTS_PROMPTS = VersionRange("trl", before="0.15")
# One generation serves several micro-batches, so accumulation counts towards the batch that num_generations divides.
GENERATION_SPANS_ACCUMULATION = VersionRange("trl", since="0.17")
EVAL_BATCH_HOLDS_WHOLE_GROUPS = VersionRange("trl", since="0.15")

ENGINE_INSIDE_RANK_ZERO = VersionRange("trl", before="0.16")
ENGINE_MAY_SHARE_A_LONE_GPU = VersionRange("trl", since="0.15", before="0.16")
ENGINE_IS_ALWAYS_A_SERVER = VersionRange("trl", since="0.16", before="0.18")
ENGINE_LENGTH_IS_SUM_OF_LIMITS = VersionRange("trl", since="0.18", before="0.26")
ENGINE_SEQUENCES_FOLLOW_ACCUMULATION = VersionRange("trl", since="0.18", before="0.20")
ENGINE_BATCHED_TOKENS_ARE_SET = VersionRange("trl", since="0.19")
ENGINE_BATCHED_TOKENS_FIT_THE_BATCH = VersionRange("trl", since="1.18")
ENGINE_BATCHED_TOKENS = 4096
ENGINE_QUANTIZES_A_4BIT_POLICY = VersionRange("trl", since="0.26", before="1.18")

TRUNCATES_PROMPTS = VersionRange("trl", before="0.26")
ENGINE_GETS_TRUNCATED_PROMPTS = VersionRange("trl", since="0.19.1", before="0.26")  # earlier, only the trainer did
