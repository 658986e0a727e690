"""Each kind of correction, with the settings under which it is known to keep what is learned.

Under any other it is only a suggestion. `make equivalence` trains with and without each entry that a CPU can run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from grpo_launch.upstream import trl
from grpo_launch.upstream.releases import VersionRange


class CorrectionKind(Enum):
    SPLIT = "a smaller micro-batch"
    CHECKPOINTING = "gradient checkpointing"
    EVAL_BATCH = "another evaluation batch"
    DDP = "plain data parallel"
    ZERO = "ZeRO"
    FSDP = "FSDP"
    OFFLOAD = "offload"
    ENGINE_SIZE = "another share, length or tensor parallel size for vLLM"
    COLOCATE = "a colocated engine"
    SLEEP = "sleep mode"


class Trait(Enum):
    """Something about a job's loss, sampling or model that some kind of correction does not keep."""

    ENTROPY_MASK = "an entropy mask"
    ENTROPY_BONUS = "an entropy bonus"
    ROUTER_LOSS = "the experts' auxiliary loss"
    DEEPSPEED_SCHEDULE = "a scheduler or clipping that is the DeepSpeed JSON's own"
    SAMPLING_SEED = "generation_kwargs.seed"
    WEIGHTS_IN_BUFFERS = "a model that keeps weights in buffers"
    UNKNOWN_FAMILY = "a model of an unknown family"


@dataclass(frozen=True)
class KnownSafe:
    """None stands for any: the correction does not touch that part of the training."""

    optimizers: frozenset[str] | None = None
    losses: Mapping[str, VersionRange] | None = None  # each with its releases
    not_with: frozenset[Trait] = frozenset()


# Optimizers go by transformers' `optim`, or as "deepspeed TYPE" where the DeepSpeed JSON names one.
TORCH_ADAMW = frozenset({"adamw_torch", "adamw_torch_fused"})
DEEPSPEED_ADAM = frozenset({"deepspeed adam", "deepspeed adamw"})
_TORCH_ELEMENTWISE = TORCH_ADAMW | {"sgd", "rmsprop"}
_BITSANDBYTES_32BIT = frozenset({"paged_adamw_32bit", "lion_32bit", "paged_lion_32bit"})
# ZeRO's flat partitions would also quantize the embeddings and small tensors that these keep in 32 bits.
_QUANTIZED = frozenset(
    {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "lion_8bit", "paged_lion_8bit"}
    | {"adamw_torch_4bit", "adamw_torch_8bit"}
)
NEED_MATRICES = frozenset({"adafactor", "galore_adamw", "galore_adamw_8bit", "galore_adafactor", "apollo_adamw"})
# Unlike LOMO and the layerwise ones, which step inside the backward pass.
_STEP_AFTER_ACCUMULATION = _TORCH_ELEMENTWISE | _BITSANDBYTES_32BIT | _QUANTIZED | NEED_MATRICES | {"adagrad"}

_SPLITTABLE = trl.GENERATION_SPANS_ACCUMULATION  # earlier, a smaller micro-batch is a smaller generation
TOKEN_NORMALISED_LOSSES = ("dapo", "cispo", "vespo")
# Not bnpo, which is defined by the micro-batch.
_INDEPENDENT_OF_THE_MICRO_BATCH = {
    **dict.fromkeys(("grpo", "dr_grpo", "sapo", "luspo", "rloo", *TOKEN_NORMALISED_LOSSES), _SPLITTABLE),
    **{f"liger {loss}": _SPLITTABLE for loss in ("grpo", "dr_grpo", "sapo", "luspo")},
    **{f"liger {loss}": trl.LIGER_COUNTS_THE_STEPS_TOKENS for loss in TOKEN_NORMALISED_LOSSES},
}

KNOWN_SAFE: Mapping[CorrectionKind, KnownSafe] = {
    CorrectionKind.SPLIT: KnownSafe(
        _STEP_AFTER_ACCUMULATION | DEEPSPEED_ADAM,
        _INDEPENDENT_OF_THE_MICRO_BATCH,
        not_with=frozenset({Trait.ENTROPY_MASK, Trait.ENTROPY_BONUS, Trait.ROUTER_LOSS}),
    ),
    CorrectionKind.CHECKPOINTING: KnownSafe(_STEP_AFTER_ACCUMULATION | DEEPSPEED_ADAM),
    CorrectionKind.EVAL_BATCH: KnownSafe(),
    CorrectionKind.DDP: KnownSafe(_STEP_AFTER_ACCUMULATION, not_with=frozenset({Trait.DEEPSPEED_SCHEDULE})),
    CorrectionKind.ZERO: KnownSafe(_TORCH_ELEMENTWISE | _BITSANDBYTES_32BIT | DEEPSPEED_ADAM),
    CorrectionKind.FSDP: KnownSafe(_TORCH_ELEMENTWISE, not_with=frozenset({Trait.DEEPSPEED_SCHEDULE})),
    CorrectionKind.OFFLOAD: KnownSafe(TORCH_ADAMW | DEEPSPEED_ADAM | {"paged_adamw_32bit"}),
    CorrectionKind.ENGINE_SIZE: KnownSafe(),
    CorrectionKind.COLOCATE: KnownSafe(not_with=frozenset({Trait.SAMPLING_SEED})),
    CorrectionKind.SLEEP: KnownSafe(not_with=frozenset({Trait.WEIGHTS_IN_BUFFERS, Trait.UNKNOWN_FAMILY})),
}
