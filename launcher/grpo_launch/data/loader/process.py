"""The launcher's end of the child process."""

import os
import pickle
import subprocess
import sys
from collections.abc import Generator, Mapping
from tempfile import TemporaryDirectory

from grpo_launch.data.loader.protocol import LoadError, Reply, Request

# The launcher's import path, without the working directory. Collecting garbage would only slow the imports.
_PROGRAM = """
import gc, sys
sys.path[:] = sys.argv[1:]
gc.disable()
from grpo_launch.data.loader.child import main
gc.freeze()
gc.enable()
main()
"""
_VARIABLES = {
    "USE_TORCH": "0",
    "USE_TF": "0",
    "USE_JAX": "0",
    "HF_DATASETS_TRUST_REMOTE_CODE": "0",
    "HF_DATASETS_IN_MEMORY_MAX_SIZE": "0",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # the default one keeps what is freed
    "OMP_NUM_THREADS": "1",  # each of Arrow's threads holds blocks of its own
}


def ask(request: Request, variables: Mapping[str, str]) -> Generator[Reply]:
    """Closing the generator ends the child, and removes the Arrow files that it made of local data."""
    with (
        TemporaryDirectory(prefix="grpo-launch-data-") as scratch,
        subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **_VARIABLES, **variables},
        ) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with child.stdin:
                pickle.dump((request, scratch), child.stdin)
            while True:
                yield pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            yield LoadError("unread", f"the process that loads it with `datasets` ended with status {child.wait()}")
        finally:
            child.kill()
