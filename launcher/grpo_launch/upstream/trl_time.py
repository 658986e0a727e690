"""What decides a run's time, by release. Sources: TRL's trainer/grpo_trainer.py and transformers' trainer.py."""

from grpo_launch.upstream.releases import VersionRange

EPOCH_OMITS_A_PARTIAL_STEP = VersionRange("transformers", before="4.52")
# A step's completions are sorted by length, and each micro-batch is cut to its own longest.
MICRO_BATCHES_ARE_TRIMMED = VersionRange("trl", since="1.18")
