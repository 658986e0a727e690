"""How much a plan may download, write and hold in memory."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from grpo_launch.data.loader.protocol import Call, HubFiles, LoadError, Request
from grpo_launch.units import GIB, MIB, gib

DOWNLOAD_BYTES = GIB
PREPARE_BYTES = GIB  # more is streamed, which writes nothing
STREAM_BYTES = 2 * GIB  # a larger stream is only sampled: the run may never read most of it
LINE_BYTES = 64 * MIB
JSON_ARRAY_BYTES = 256 * MIB  # `datasets` parses an array in one piece

_LARGEST_EXPANSION = 20  # allowed for, from compressed files to Arrow


def files_of(builder: Any) -> list[str]:
    return [str(file) for listed in (builder.config.data_files or {}).values() for file in listed]


def fetch(builder: Any, call: Call, request: Request) -> list[str]:
    """The call's files on this disk, which a stream from `builder` then reads in place of the Hub's."""
    if call.hub is None or call.hub == "unreachable":
        files = files_of(builder)
        if any("://" in file for file in files):
            raise LoadError("unread", "its data_files are URLs")
        return files
    by_split = builder.config.data_files or {}
    where = {"repo_id": call.arguments["path"], "repo_type": "dataset", "revision": call.hub.commit}
    in_use = [split for split in by_split if str(split) in call.arguments.get("split", request.splits)]
    names = {split: [_name_on_hub(url, call.hub) for url in by_split[split]] for split in in_use}
    absent = [n for listed in names.values() for n in listed if not try_to_load_from_cache(filename=n, **where)]
    if (size := sum(call.hub.sizes[name] for name in absent)) > DOWNLOAD_BYTES:
        command = f"hf download --repo-type dataset {where['repo_id']}"
        raise LoadError("unread", f"it would take a download of {gib(size)}: {command}")
    for split, listed in names.items():
        by_split[split][:] = [hf_hub_download(filename=name, **where) for name in listed]
    return [file for split in in_use for file in by_split[split]]


def size_of(builder: Any, call: Call) -> int:
    """Of every split, since `load_dataset` prepares them all."""
    files = files_of(builder)
    hub = call.hub if isinstance(call.hub, HubFiles) else None
    return sum(hub.sizes[_name_on_hub(f, hub)] if hub and "://" in f else Path(f).stat().st_size for f in files)


def may_prepare(size_bytes: int, scratch: str) -> bool:
    return size_bytes <= min(PREPARE_BYTES, shutil.disk_usage(scratch).free // _LARGEST_EXPANSION)


def check_line_lengths(builder: Any, files: list[str]) -> None:
    if builder.name not in ("json", "csv", "text"):
        return
    for path in files:
        try:
            _check_line_lengths(path, is_json=builder.name == "json")
        except LoadError:
            raise
        except Exception:  # whether a file that cannot be read here loads is for `datasets` to say
            continue


def open_decompressed(path: str) -> Any:
    return fsspec.core.OpenFile(fsspec.filesystem("file"), path, compression="infer")


def _check_line_lengths(path: str, *, is_json: bool) -> None:
    name = Path(path).name
    with open_decompressed(path) as file:
        if is_json and file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            if any(file.tell() > JSON_ARRAY_BYTES for _ in iter(partial(file.read, MIB), b"")):
                reason = f"{name} is one JSON array of over {JSON_ARRAY_BYTES // MIB} MiB; JSON Lines has no such limit"
                raise LoadError("unread", reason)
            return
    with open_decompressed(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LINE_BYTES), b""), start=1):
            if len(line) == LINE_BYTES:
                message = f"the data file {name} has a line of over {LINE_BYTES // MIB} MiB"
                raise LoadError("damaged", message, "Shorten or split it.", path, number)


def _name_on_hub(url: str, hub: HubFiles) -> str:
    name = url.partition(f"@{hub.commit}/")[2]
    if name not in hub.sizes:
        raise LoadError("unread", "its data_files are URLs")
    return name
