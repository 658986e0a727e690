"""What the result of a call of `load_dataset` depends on, learned without importing `datasets`."""

import glob
import os
from importlib.util import find_spec
from pathlib import Path

from grpo_launch.config.dotted import strings_in
from grpo_launch.data.errors import AbsentError, UnreadError
from grpo_launch.data.loader.protocol import Call, HubFiles
from grpo_launch.disk import huggingface_home
from grpo_launch.models.hub import HUB_ID, TIMEOUT_SECONDS, is_offline, is_switched_on

BUILDERS = {
    ".arrow": "arrow",
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".tsv": "csv",
    ".txt": "text",
}
_LIBRARIES = ("datasets", "pandas", "pyarrow")


def locate(call: Call, token: str | None) -> tuple[Call, list[Path]]:
    """The call with what the Hub says of it, and the files whose change may change its result."""
    if find_spec("datasets") is None:
        raise UnreadError("reading it takes `datasets`: pip install datasets")
    libraries = [Path(spec.origin) for spec in map(find_spec, _LIBRARIES) if spec and spec.origin]
    path, patterns = call.arguments["path"], list(strings_in(call.arguments.get("data_files")))
    if any("://" in pattern for pattern in patterns):
        raise UnreadError("its data_files are URLs")
    is_folder = os.path.isdir(path)
    is_given_files = bool(patterns or call.arguments.get("data_dir"))
    is_builder = path in BUILDERS.values() or (is_given_files and "/" not in path and not is_folder)  # imagefolder
    if is_builder or is_folder:
        root = Path("" if is_builder else path)
        files = _matching(root / call.arguments.get("data_dir", ""), patterns or ["**"])
        return call, [*libraries, *files, *_matching(root, [] if is_builder else ["README.md", ".huggingface.yaml"])]
    if not HUB_ID.fullmatch(path) or not BUILDERS.keys().isdisjoint(Path(path).suffixes):
        raise AbsentError(f"there is no dataset at {path}")
    try:
        return call._replace(hub=_hub_files(path, token)), libraries
    except UnreadError as error:
        if prepared := _prepared(path):
            return call._replace(hub="unreachable"), [*libraries, *prepared]
        if Path(path).parent.is_dir():  # a bare word, or one inside a folder here, is likelier a mistyped path
            raise AbsentError(f"there is no dataset at {path}, nor in the cache, and {error}") from None
        raise UnreadError(f"{path} is not in the cache, and {error}") from None


def _matching(root: Path, patterns: list[str]) -> list[Path]:
    names = (name for each in patterns for name in glob.glob(each, root_dir=root, recursive=True))  # noqa: PTH207
    return sorted(filter(Path.is_file, map(root.joinpath, names)))


def _hub_files(path: str, token: str | None) -> HubFiles:
    """Like `load_dataset`, it asks for the newest revision: a cached one may no longer be what the run trains on."""
    if is_offline() or is_switched_on("HF_DATASETS_OFFLINE"):
        raise UnreadError("the Hub is switched off")
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        info = HfApi(token=token).dataset_info(path, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        raise AbsentError(f"{path} is no folder, and no dataset on the Hub that you may read") from None
    except Exception as error:  # which HTTP library raises depends on the release of huggingface_hub
        raise UnreadError(f"the Hub did not answer ({type(error).__name__})") from None
    return HubFiles(str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()})


def _prepared(path: str) -> list[Path]:
    """What an earlier `load_dataset` left of owner/MathSet, in owner___math_set. It falls back on that."""
    cache = Path(os.environ.get("HF_DATASETS_CACHE") or huggingface_home() / "datasets").expanduser()
    letters = path.lower().replace("/", "").replace("_", "")
    folders = [folder for folder in cache.glob("*") if folder.name.lower().replace("_", "") == letters]
    return [file for folder in folders for file in _matching(folder, ["*/*/*/dataset_info.json"])]
