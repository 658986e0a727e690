"""What each release of accelerate does."""

from collections.abc import Mapping

from grpo_launch.upstream.releases import VersionRange

# accelerate's utils/fsdp_utils.py. From 1.14 it upcasts what trains; 1.13 means to, but drops the result.
FSDP2_UPCASTS_FROZEN_WEIGHTS = VersionRange("accelerate", before="1.13")
FSDP2_UPCASTS_NOTHING = VersionRange("accelerate", since="1.13", before="1.14")
FSDP2_SKIPS_AUTOCAST = VersionRange("accelerate", since="1.8")  # Accelerator._prepare_fsdp2 bypasses prepare_model
FSDP2_WRAPS_EMBEDDING_AND_HEAD = VersionRange("accelerate", since="1.14")

FSDP_WRAPS_BY_LAYER = "TRANSFORMER_BASED_WRAP"  # a value of fsdp_auto_wrap_policy
FSDP_CLASSES_VARIABLE = "FSDP_TRANSFORMER_CLS_TO_WRAP"  # what fsdp_transformer_layer_cls_to_wrap becomes


def wraps_by_layer(fsdp_config: Mapping[str, object]) -> bool:
    return str(fsdp_config.get("fsdp_auto_wrap_policy")).upper() == FSDP_WRAPS_BY_LAYER
