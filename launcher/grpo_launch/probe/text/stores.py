"""Where a dataset's files are: in a folder, on the Hub, or in one of the two caches."""

import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo_launch.disk import huggingface_home
from grpo_launch.facts.text import Obstacle
from grpo_launch.findings import Change
from grpo_launch.frozen import frozen
from grpo_launch.probe.hub import HUB_ID, TIMEOUT_SECONDS, hub_cache, is_offline, is_switched_on
from grpo_launch.probe.text.errors import AbsentError, UnreadError
from grpo_launch.probe.text.layout import LOADERS, Glob, Layout, Request, glob_over, layout_of, loader_of
from grpo_launch.units import GIB, gib

DOWNLOAD_LIMIT_BYTES = GIB

_SHARD_COUNT = re.compile(r"-\d{5}-of-(\d{5})")


@frozen
class Store:
    layout: Layout
    fetch: Callable[[Sequence[str]], list[Path]]  # the layout's files, on this disk
    obstacle: Obstacle | None = None
    inferred_from: tuple[Path, ...] = ()  # every split's files, where no card states the columns


def open_store(request: Request) -> Store:
    if request.path in LOADERS.values():
        return _local(Path(), layout_of(request, _glob_in(Path()), loader=request.path))
    root = Path(request.path)
    if os.path.isfile(root):  # noqa: PTH113 - unlike pathlib, it does not raise for a name that cannot be a path
        return _lone_file(root)
    if not os.path.isdir(root):  # noqa: PTH112
        return _from_hub(request)
    if (root / "state.json").is_file():
        return _saved_to_disk(root)
    store = _folder(request, root)
    if (root / "README.md").exists():
        return store
    return replace(store, inferred_from=tuple(root / file for files in store.layout.splits.values() for file in files))


def _local(root: Path, layout: Layout, obstacle: Obstacle | None = None) -> Store:
    return Store(layout, lambda files: [root / file for file in files], obstacle)


def _glob_in(root: Path) -> Glob:
    def files(pattern: str) -> list[str]:
        found = glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True)  # noqa: PTH111, PTH207
        return [file for file in found if (root / file).is_file()]

    return files


def _folder(request: Request, root: Path) -> Store:
    return _local(root, layout_of(request, _glob_in(root), _readme(root / "README.md")))


def _readme(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _lone_file(path: Path) -> Store:
    loader = loader_of(path.name)
    if loader is None:
        raise UnreadError(f"{path} is no JSON, CSV, Parquet or Arrow file")
    obstacle = Obstacle(
        f"{path} is a file, but load_dataset takes a folder or a name on the Hub",
        help="Name a folder that holds only this file, or list the file under `datasets:`.",
        remedy=_as_mixture(loader, glob.escape(str(path))),
    )
    return _local(path.parent, Layout(loader, {"train": [path.name]}), obstacle)


def _saved_to_disk(root: Path) -> Store:
    obstacle = Obstacle(
        f"{root} was written by Dataset.save_to_disk, which load_dataset refuses to read",
        help="Export it with to_parquet, or list its Arrow files under `datasets:`.",
        remedy=_as_mixture("arrow", f"{glob.escape(str(root))}/data-*.arrow"),
    )
    return _local(root, Layout("arrow", {"train": sorted(_glob_in(root)("data-*.arrow"))}), obstacle)


def misread_saved_splits(root: Path, store: Store) -> Obstacle | None:
    """What releases of `datasets` that prefer JSON to Arrow make of a folder from DatasetDict.save_to_disk."""
    if not (root / "dataset_dict.json").is_file() or any(len(files) > 1 for files in store.layout.splits.values()):
        return None
    return Obstacle(
        f"{root} was written by save_to_disk, and this release of `datasets` would load its state.json as the data",
        help="Use datasets 5.0 or later, or export each split with to_parquet.",
    )


def _as_mixture(loader: str, pattern: str) -> Change:
    mixture = [{"path": loader, "data_files": pattern}]
    return Change("the same rows, in a form that load_dataset reads", {"datasets": mixture}, ("dataset_name",))


def _from_hub(request: Request) -> Store:
    folder = Path(request.path).parent
    is_a_path = not HUB_ID.fullmatch(request.path) or loader_of(request.path) is not None
    absent = f"there is no dataset at {request.path}"
    if is_a_path:
        raise AbsentError(absent)
    try:
        return _online(request)
    except UnreadError as error:
        if cached := _prepared(request) or _snapshot(request):
            return cached
        if folder.is_dir():  # a bare word, or one inside a folder here, is far likelier a mistyped path than a Hub id
            raise AbsentError(f"{absent}, nor in the cache, and {error}") from None
        raise UnreadError(f"{request.path} is not in the cache, and {error}") from None


def _online(request: Request) -> Store:
    """Like `load_dataset`, it asks for the newest revision: a cached one may no longer be what the run trains on."""
    if is_offline() or is_switched_on("HF_DATASETS_OFFLINE"):
        raise UnreadError("the Hub is switched off")
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        info = HfApi(token=request.token).dataset_info(request.path, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        raise AbsentError(f"{request.path} is no folder, and no dataset on the Hub that you may read") from None
    except Exception as error:  # which HTTP library raises depends on the release of huggingface_hub
        raise UnreadError(f"the Hub did not answer ({type(error).__name__})") from None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    where: dict[str, Any] = {"repo_type": "dataset", "revision": info.sha, "cache_dir": hub_cache()}

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(request.path, file, **where), str)

    def fetch(files: Sequence[str]) -> list[Path]:
        if (size := sum(sizes[file] for file in files if not is_cached(file))) > DOWNLOAD_LIMIT_BYTES:
            raise UnreadError(
                f"it would take a download of {gib(size)}: hf download --repo-type dataset {request.path}"
            )
        try:
            return [Path(hf_hub_download(request.path, file, token=request.token, **where)) for file in files]
        except Exception as error:
            raise UnreadError(f"the files of {request.path} cannot be downloaded ({type(error).__name__})") from None

    if f"{request.path.rpartition('/')[2]}.py" in sizes:
        raise UnreadError(f"{request.path} is built by a script")
    readme = _readme(fetch(["README.md"])[0]) if "README.md" in sizes else ""
    return Store(layout_of(request, glob_over(list(sizes)), readme), fetch)


def _prepared_cache() -> Path:
    return Path(os.environ.get("HF_DATASETS_CACHE") or huggingface_home() / "datasets").expanduser()


def _prepared(request: Request) -> Store | None:
    """The Arrow files of an earlier `load_dataset`, which are what it falls back on without the Hub."""
    if request.data_files or request.data_dir:
        return None
    owner, _, name = request.path.rpartition("/")
    name = re.sub(r"(?<=[A-Z])(?=[A-Z][a-z])|(?<=[a-z\d])(?=[A-Z])", "_", name).lower()
    root = _prepared_cache() / (f"{owner}___{name}" if owner else name)
    try:
        infos = list(root.glob(f"{glob.escape(request.name or '') or '*'}/*/*/dataset_info.json"))
        whole = [path for path in infos if json.loads(path.read_bytes())["config_name"] == path.parts[-4]]
        if len({path.parts[-4] for path in whole}) != 1:
            return None
        newest = max(whole, key=lambda path: path.stat().st_mtime)
        names = list(json.loads(newest.read_bytes())["splits"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    files = _glob_in(newest.parent)
    splits = {split: files(f"*-{split}.arrow") or sorted(files(f"*-{split}-*-of-*.arrow")) for split in names}
    return _local(newest.parent, Layout("arrow", splits)) if all(splits.values()) else None


def _snapshot(request: Request) -> Store | None:
    """Files downloaded earlier. Nothing lists what is missing, so a split that is not there proves nothing."""
    snapshots = hub_cache() / f"datasets--{request.path.replace('/', '--')}" / "snapshots"
    try:
        # Not refs/main, which a download by commit leaves unwritten.
        store = _folder(request, max(snapshots.iterdir(), key=lambda path: path.stat().st_mtime))
    except (OSError, ValueError, AbsentError):
        return None

    def fetch(files: Sequence[str]) -> list[Path]:
        counts = [int(shard[1]) for file in files if (shard := _SHARD_COUNT.search(file))]
        if not files or len(counts) < max(counts, default=0):
            raise UnreadError(f"only a part of {request.path} is in the cache, and the Hub cannot be reached")
        return store.fetch(files)

    return Store(store.layout, fetch)
