"""Telling a complete checkpoint from a half-written one, by its files' names, headers and lengths.

The layouts are those of transformers' `Trainer._save_checkpoint`, DeepSpeed's `save_checkpoint` and accelerate's
`save_fsdp_model`. Nothing is unpickled, and nothing is changed.
"""

import json
import re
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo_launch.config.sharding import Strategy
from grpo_launch.disk import read_safetensors_header
from grpo_launch.facts.checkpoint import ORIGIN_NAME, Checkpoint, Origin

_FOLDER_NAME = re.compile(r"checkpoint-(\d+)")
_RANDOM_STATE = re.compile(r"rng_state_(\d+)\.pth")
_STATE_NAME = "trainer_state.json"  # the last file that rank 0 writes
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*", "adapter_model*", "global_step*/*model_states.pt")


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


def last_complete(output_dir: Path, *, saved_after: float = 0, several_machines: bool = False) -> Checkpoint | None:
    """The one that was saved last: a higher number may be an older run's. `saved_after` is as `time.time` gives it."""
    checkpoints = [read_checkpoint(folder, several_machines) for folder in checkpoint_folders(output_dir)]
    complete = [each for each in checkpoints if not each.defect and saved_at(each) >= saved_after]
    if not complete:
        return None
    last = max(complete, key=saved_at)
    if last.origin is None:  # copying may have shuffled the files' times
        last = next(each for each in complete if each is last or _continues(each, last))
    later = checkpoints[: checkpoints.index(last)]
    return replace(last, passed_over=tuple(each for each in later if each.defect))


def saved_at(checkpoint: Checkpoint) -> float:
    if checkpoint.origin:
        return checkpoint.origin.saved_at
    with suppress(OSError):
        return (checkpoint.path / _STATE_NAME).stat().st_mtime
    return 0


def _continues(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether both are of one run, by what it had logged."""
    try:
        whole, start = (_json_object(each.path / _STATE_NAME).get("log_history", []) for each in (later, earlier))
        return json.dumps(whole[: len(start)]) == json.dumps(start)  # as text, since NaN differs from itself
    except (_DefectError, OSError, TypeError, KeyError):
        return False


def read_checkpoint(folder: Path, several_machines: bool = False) -> Checkpoint:
    """`several_machines` says that the folder may hold one machine's part, for a checkpoint that does not tell."""
    origin = _origin(folder)
    try:
        return _read(folder, origin, may_be_a_part=origin.on_each_node if origin else several_machines)
    except _DefectError as defect:
        return Checkpoint(folder, defect=str(defect), origin=origin)
    except OSError as error:
        return Checkpoint(folder, defect=f"it cannot be read ({error.strerror})", origin=origin)


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def _origin(folder: Path) -> Origin | None:
    try:
        content = (folder / ORIGIN_NAME).read_bytes()
        return _origin_reader().validate_json(content)
    except (OSError, ValueError):
        return None


@cache
def _origin_reader() -> TypeAdapter[Origin]:
    return TypeAdapter(Origin)


def _read(folder: Path, origin: Origin | None, *, may_be_a_part: bool) -> Checkpoint:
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
    strategies, ranks = _layout(folder, _random_states(folder, origin, may_be_a_part=may_be_a_part))
    return Checkpoint(folder, step, strategies=strategies, ranks=ranks, zero_shards=_zero_shards(folder), origin=origin)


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
    if not has_weights(folder):
        raise _DefectError("it has no weights")
    for index in folder.glob("*.index.json"):
        shards = _json_object(index).get("weight_map")
        for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            if not (folder / shard).is_file():
                raise _DefectError(f"{shard} is missing")


def _is_whole(file: Path) -> bool:
    if file.suffix not in (".safetensors", ".pt", ".pth", ".bin") or not file.is_file():
        return True
    with file.open("rb") as stream:
        if file.suffix != ".safetensors":
            # torch.save writes a zip, whose directory comes last. Other formats cannot be judged.
            return zipfile.is_zipfile(stream) if b"PK".startswith(stream.read(2)) else True
        try:
            tensors = json.loads(read_safetensors_header(stream))
            ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if name != "__metadata__"]
            return bool(file.stat().st_size >= stream.tell() + max(ends, default=0))
        except (ValueError, LookupError, TypeError, AttributeError):
            return False


def _random_states(folder: Path, origin: Origin | None, *, may_be_a_part: bool) -> set[int]:
    """The ranks whose files are here. A lone process does not number its file."""
    ranks = {int(match[1]) for file in folder.iterdir() if (match := _RANDOM_STATE.fullmatch(file.name))}
    if ranks:
        # Without a shared file system each machine holds only its own ranks' files.
        first = min(ranks) if may_be_a_part or not origin else 0
        end = max(ranks) + 1 if may_be_a_part else max(max(ranks) + 1, origin.ranks if origin else 2)
        if (missing := next((rank for rank in range(first, end) if rank not in ranks), None)) is not None:
            raise _DefectError(f"rng_state_{missing}.pth is missing")
    return ranks


def _zero_shards(folder: Path) -> int:
    return len(list(folder.glob("global_step*/*zero_pp_rank_*optim_states.pt")))


def _layout(folder: Path, random_states: set[int]) -> tuple[tuple[Strategy, ...], int | None]:
    """The strategies that can load its optimizer, and the ranks that wrote it."""
    ranks = max(random_states) + 1 if random_states else 1 if (folder / "rng_state.pth").exists() else None

    if any(folder.glob("global_step*")):
        shards = _zero_shards(folder)
        if not shards and (folder / "latest").exists():  # stage 0 keeps the optimizer with the weights
            return (Strategy.DDP,), ranks
        if shards < max(1, len(random_states)):
            raise _DefectError("the optimizer shard of a rank is missing")
        if any(folder.glob("global_step*/zero_pp_rank_*model_states.pt")):
            return (Strategy.ZERO3,), max(shards, ranks or 0)
        return (Strategy.ZERO2, Strategy.ZERO1), max(shards, ranks or 0)  # the two stages save alike
    is_fsdp = (folder / "optimizer.bin").exists() or any(folder.glob("optimizer_0*"))
    if is_fsdp or (folder / "optimizer.pt").exists():
        if not (folder / "scheduler.pt").exists():  # Trainer would then silently load neither
            raise _DefectError("scheduler.pt is missing")
        return (Strategy.FSDP2, Strategy.FSDP1) if is_fsdp else (Strategy.DDP,), ranks
    if ranks is not None:  # with save_only_model there is no random state either
        raise _DefectError("its optimizer state (optimizer.pt) is missing")
    return (), None
