"""Looking at the part of a model's weights that this rank holds."""

from typing import Any


def not_finite(model: Any) -> set[str]:
    """The names of the trained weights that hold NaN or infinity. It reads each once, and copies none."""
    import torch

    with torch.no_grad():
        shards = {name: _shard(weight) for name, weight in model.named_parameters() if weight.requires_grad}
        extremes = {name: shard.aminmax() for name, shard in shards.items() if shard.numel()}
        names: set[str] = set()
        for device in {shards[name].device for name in extremes}:  # one wait for each device, not for each weight
            here = [name for name in extremes if shards[name].device == device]
            are_finite = torch.stack([end for name in here for end in extremes[name]]).isfinite().view(-1, 2).all(1)
            names.update(name for name, is_finite in zip(here, are_finite.tolist(), strict=True) if not is_finite)
    return names


def _shard(weight: Any) -> Any:
    if hasattr(weight, "ds_tensor"):  # ZeRO-3
        return weight.ds_tensor
    return weight.to_local() if hasattr(weight, "to_local") else weight  # FSDP2
