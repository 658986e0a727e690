"""The way into each rank: Python imports this file at start-up, as the launcher puts its folder first on PYTHONPATH.

Every Python process below the launcher runs it, whatever its version or environment, a reward's sandbox included.
So it imports next to nothing, and leaves `sys.path` and any other `sitecustomize` as they would be without it.
"""

import os
import sys


class _WarnWhenTrlIsImported:
    """An import finder that finds nothing. Processes that do not train keep their standard error to themselves."""

    def __init__(self, message: str) -> None:
        self._message = message

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "trl" and self._message:
            print(self._message, file=sys.stderr)
            self._message = ""


def _leave_the_path() -> None:
    folder = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != folder]


def _run_the_hidden_sitecustomize() -> None:
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


def _enter() -> None:
    try:
        from grpo_launch.worker.install import install

        install()
    except Exception as error:
        message = (
            f"grpo-launch: warning: {sys.executable} cannot load grpo-launch ({error}), so this process runs without "
            "its checks and workarounds. Install grpo-launch into that environment."
        )
        sys.meta_path.insert(0, _WarnWhenTrlIsImported(message))


if __name__ == "sitecustomize":
    _leave_the_path()
    try:
        _run_the_hidden_sitecustomize()  # first, since it may be what makes grpo_launch importable
    finally:
        if os.environ.get("GRPO_LAUNCH_ATTEMPT") or os.environ.get("GRPO_LAUNCH_SERVER"):
            _enter()
