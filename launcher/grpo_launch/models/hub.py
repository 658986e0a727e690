"""The small files of a model, from a folder, the Hugging Face cache or the Hub, in that order."""

import os
import re
from contextlib import suppress
from pathlib import Path

from grpo_launch.disk import huggingface_home, own_cache, write_to_cache
from grpo_launch.errors import InputError

TIMEOUT_SECONDS = 5
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_offline() -> bool:
    return is_switched_on("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def is_switched_on(*variables: str) -> bool:
    """By the first of them that is set, as the Hub's libraries read it."""
    return next(filter(None, map(os.environ.get, variables)), "").upper() in {"1", "ON", "YES", "TRUE"}


def hub_cache() -> Path:
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or huggingface_home() / "hub"
    return Path(os.path.expandvars(cache)).expanduser()


class Repository:
    """A folder, or a Hub id at a revision. `key` is the recipe key that names it, for messages."""

    def __init__(
        self, name: str, revision: str | None = None, *, key: str = "model_name_or_path", token: str | None = None
    ) -> None:
        self.name = name
        self.revision = revision or "main"
        self.key = key
        self.token = token  # None: the user's own, as huggingface_hub finds it
        self.folder = Path(name) if name and os.path.isdir(name) else None
        self.reached_hub = False
        self._failure: InputError | None = None
        self._cache_name = f"models--{name.replace('/', '--')}"

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be; None if the repository has none. Raises InputError if there is no telling.

        Offline, whatever a cached snapshot lacks counts as absent, as it does for transformers.
        """
        if path := self.file_at_hand(name):
            return path
        if self.folder:
            return None
        if not self._is_hub_id():
            raise self._not_a_folder()
        if self._is_known_absent(name):
            return None
        if is_offline():
            if self._commit():
                return None
            raise self.error(
                "is neither a folder nor in the Hugging Face cache, and HF_HUB_OFFLINE is set",
                f"Check the name, unset HF_HUB_OFFLINE, or run `hf download {self.name}` where the Hub can be reached.",
            )
        if self._failure:  # one timeout is enough
            raise self._failure
        return self._download(name)

    def file_at_hand(self, name: str) -> Path | None:
        """The file if it is already on this machine."""
        commit = None if self.folder else self._commit()
        root = self.folder or (commit and hub_cache() / self._cache_name / "snapshots" / commit)
        return root / name if root and os.path.isfile(root / name) else None

    def note_path(self, name: str) -> Path | None:
        """Where to keep something learned about this commit; None for a folder, whose files can change."""
        commit = None if self.folder else self._commit()
        return own_cache() / "hub" / self._cache_name / commit / name if commit else None

    def keep_note(self, name: str, text: str = "") -> None:
        if path := self.note_path(name):
            with suppress(OSError):  # a read-only cache only costs time
                write_to_cache(path, text.encode())

    def url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return str(hf_hub_url(self.name, name, revision=self._commit() or self.revision))

    def error(self, cause: str, help: str) -> InputError:
        return InputError(f"the model {self.name!r} {cause}", help=help, keys=(self.key,))

    def _is_hub_id(self) -> bool:
        return bool(HUB_ID.fullmatch(self.name)) and len(self.name) < 200 and not os.path.isfile(self.name)

    def _commit(self) -> str | None:
        if not self._is_hub_id():
            return None
        if _COMMIT.fullmatch(self.revision):
            return self.revision if (hub_cache() / self._cache_name / "snapshots" / self.revision).is_dir() else None
        try:
            commit = (hub_cache() / self._cache_name / "refs" / self.revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def _is_known_absent(self, name: str) -> bool:
        commit, note = self._commit(), self.note_path(f"{name}.absent")
        if not commit or not note:
            return False
        return (hub_cache() / self._cache_name / ".no_exist" / commit / name).exists() or note.exists()

    def _not_a_folder(self) -> InputError:
        if os.path.isfile(self.name):
            return self.error("is a file", "Name the folder that holds it.")
        hint = "transformers does not expand `~`; write the whole path." if self.name.startswith("~") else None
        return self.error(
            "is neither a folder nor a Hub id",
            hint or f"Check the path; a relative one starts from the working directory, {Path.cwd()}.",
        )

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download

        try:
            # Asked first because hf_hub_download retries a dead connection for half a minute.
            get_hf_file_metadata(self.url(name), token=self.token, timeout=TIMEOUT_SECONDS)
            self.reached_hub = True
            path = hf_hub_download(
                self.name,
                name,
                revision=self._commit() or self.revision,  # the files of one plan come from one commit
                cache_dir=hub_cache(),
                token=self.token,
                etag_timeout=TIMEOUT_SECONDS,
            )
        except Exception as error:  # the types differ between the releases on requests and those on httpx
            is_absent = isinstance(error, errors.EntryNotFoundError) or (_status(error) == 404 and self._commit())
            if is_absent and not isinstance(error, errors.LocalEntryNotFoundError | errors.RepositoryNotFoundError):
                self.keep_note(f"{name}.absent")
                return None
            self._failure = self._explain(error)
            raise self._failure from None
        return Path(path)

    def _explain(self, error: Exception) -> InputError:
        """Never quotes the exception, whose text can hold a token or a signed URL."""
        from huggingface_hub import errors

        status = _status(error)
        if isinstance(error, errors.GatedRepoError):
            return self.error("is gated", "Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN.")
        if isinstance(error, errors.RevisionNotFoundError):
            return self.error(f"has no revision {self.revision!r}", "Name one of its branches, tags or commits.")
        if isinstance(error, errors.HFValidationError):
            return self._not_a_folder()
        if status in {401, 403, 404}:
            return self.error(
                "is not a folder here, and the Hub does not have it or does not show it to you",
                "Check the spelling; if it is private, run `hf auth login` or set HF_TOKEN.",
            )
        if isinstance(error, OSError) and error.filename:
            return self.error(
                f"cannot be written to the cache {hub_cache()}: {error.strerror}", "Set HF_HOME to a writable folder."
            )
        cause = f"answered with status {status}" if status else f"cannot be reached ({type(error).__name__})"
        return self.error(
            f"is not a folder here, a file of it is not cached, and the Hub {cause}",
            "Check the network, HF_ENDPOINT and proxy settings; or name a local folder; "
            "or set HF_HUB_OFFLINE=1 to use only the cache.",
        )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
