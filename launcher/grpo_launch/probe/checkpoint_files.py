"""Telling a complete checkpoint from a half-written one, by its files' names, headers and lengths.

The layouts are those of transformers' `Trainer._save_checkpoint`, DeepSpeed's `save_checkpoint` and accelerate's
`save_fsdp_model`. Nothing is unpickled, and nothing is changed.
"""

import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.recipe.sharding import Strategy

_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
_RANDOM_STATE = re.compile(r"rng_state_(\d+)\.pth")
_STATE_NAME = "trainer_state.json"  # the last file that rank 0 writes
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*", "adapter_model*", "global_step*/*model_states.pt")
_LARGEST_SAFETENSORS_HEADER_BYTES = 100_000_000  # the format's own limit


class _DefectError(Exception):
    pass


def checkpoint_folders(output_dir: Path) -> list[Path]:
    """The latest step first."""
    try:
        matches = [(_FOLDER_NAME.fullmatch(entry.name), entry) for entry in output_dir.iterdir()]
    except OSError:
        return []
    steps = {entry: int(match[1]) for match, entry in matches if match and entry.is_dir()}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def last_complete(output_dir: Path, *, saved_after: float = 0) -> Checkpoint | None:
    """`saved_after` is a time as `time.time` gives it."""
    passed_over: list[Checkpoint] = []
    for folder in checkpoint_folders(output_dir):
        checkpoint = read_checkpoint(folder)
        if checkpoint.defect:
            passed_over.append(checkpoint)
        elif (folder / _STATE_NAME).stat().st_mtime >= saved_after:
            return replace(checkpoint, passed_over=tuple(passed_over))
    return None


def read_checkpoint(folder: Path) -> Checkpoint:
    try:
        return _read(folder)
    except _DefectError as defect:
        return Checkpoint(folder, defect=str(defect))
    except OSError as error:
        return Checkpoint(folder, defect=f"it cannot be read ({error.strerror})")


def _read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise _DefectError("there is no such folder")
    state = _json_object(folder / _STATE_NAME)
    step = state.get("global_step")
    if not isinstance(step, int):
        raise _DefectError("trainer_state.json names no step")
    _require_weights(folder)
    for file in (*folder.glob("*"), *folder.glob("global_step*/*")):
        if not _is_whole(file):
            raise _DefectError(f"{file.name} is cut short")
    strategies, ranks = _layout(folder)
    return Checkpoint(folder, step, strategies=strategies, ranks=ranks)


def _json_object(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise _DefectError(f"{file.name} is missing") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise _DefectError(f"{file.name} is cut short")
    return content


def _require_weights(folder: Path) -> None:
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise _DefectError("it has no weights")
    for index in folder.glob("*.index.json"):
        shards = _json_object(index).get("weight_map")
        for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            if not (folder / shard).is_file():
                raise _DefectError(f"{shard} is missing")


def _is_whole(file: Path) -> bool:
    if file.suffix not in (".safetensors", ".pt", ".pth", ".bin") or not file.is_file():
        return True
    size_bytes = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        if file.suffix != ".safetensors":
            # torch.save writes a zip, whose directory comes last. Other formats cannot be judged.
            return zipfile.is_zipfile(stream) if b"PK".startswith(start[:2]) else True
        header_bytes = int.from_bytes(start, "little")
        if header_bytes > _LARGEST_SAFETENSORS_HEADER_BYTES:
            return False
        try:
            tensors = json.loads(stream.read(header_bytes))
            ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
            return bool(size_bytes >= len(start) + header_bytes + max(ends, default=0))
        except (ValueError, LookupError, TypeError, AttributeError):
            return False


def _layout(folder: Path) -> tuple[tuple[Strategy, ...], int | None]:
    """The strategies that can load its optimizer, and the ranks that wrote it."""
    # Without a shared file system each machine holds only its own ranks' files, so the highest number is what counts.
    random_states = {int(match[1]) for file in folder.iterdir() if (match := _RANDOM_STATE.fullmatch(file.name))}
    has_gaps = random_states and len(random_states) != max(random_states) - min(random_states) + 1
    if has_gaps or random_states == {0}:  # a lone process does not number its file
        raise _DefectError("the random state of a rank is missing")
    ranks = max(random_states) + 1 if random_states else 1 if (folder / "rng_state.pth").exists() else None

    if any(folder.glob("global_step*")):
        shards = len(list(folder.glob("global_step*/*zero_pp_rank_*optim_states.pt")))
        if not shards and (folder / "latest").exists():  # stage 0 keeps the optimizer with the weights
            return (Strategy.DDP,), ranks
        if shards < max(1, len(random_states)):
            raise _DefectError("the optimizer shard of a rank is missing")
        if any(folder.glob("global_step*/zero_pp_rank_*model_states.pt")):
            return (Strategy.ZERO3,), max(shards, ranks or 0)
        return (Strategy.ZERO2, Strategy.ZERO1), max(shards, ranks or 0)  # the two stages save alike
    if (folder / "optimizer.bin").exists() or any(folder.glob("optimizer_0*")):
        return (Strategy.FSDP2, Strategy.FSDP1), ranks
    if (folder / "optimizer.pt").exists():
        return (Strategy.DDP,), ranks
    if ranks is not None:  # with save_only_model there is no random state either
        raise _DefectError("its optimizer state is missing")
    return (), None
