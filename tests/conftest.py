"""Fixtures for tests on the real training stack. A test that uses one is marked `stack`."""

import importlib.util
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest

from grpo_launch.data.loader import process
from tests.cpu_stack import tiny
from tests.cpu_stack.workspace import Workspace

STACK = ("torch", "transformers", "trl", "accelerate", "deepspeed", "peft", "vllm")
STACK_2025 = Path(os.environ.get("GRPO_LAUNCH_STACK_2025") or Path(sys.prefix, "stack-2025"))
STACK_FIXTURES = {"make_workspace", "stack_2025", "tiny_model"}


def pytest_addoption(parser):
    parser.addoption("--require-stack", action="store_true", help="fail, not skip, if the training stack is missing")


def pytest_configure(config):
    config.addinivalue_line("markers", "loader_child: loads data in a real child process")
    # A recipe's `data`, where there is no such folder, would be read from any dataset of that name in the user's cache.
    home = TemporaryDirectory(prefix="huggingface-")
    config.add_cleanup(home.cleanup)
    os.environ["HF_HOME"] = home.name
    importlib.import_module("huggingface_hub.constants")  # it reads the variables once, so before a test changes them
    missing = _missing_packages() + ([] if STACK_2025.is_dir() else [str(STACK_2025)])
    if missing and config.getoption("--require-stack"):
        raise pytest.UsageError(f"missing: {', '.join(missing)}. `make test` installs the training stack.")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    missing = _missing_packages()
    for item in items:
        if STACK_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.stack)
        if missing and item.get_closest_marker("stack"):
            item.add_marker(pytest.mark.skip(reason=f"needs {', '.join(missing)}, which `make test` installs"))


def _missing_packages():
    return [name for name in STACK if importlib.util.find_spec(name) is None]


@pytest.fixture(scope="module", autouse=True)
def _environment_restored():
    """Libraries set variables as they are used, and which files share a process differs from one run to the next."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _data_loads_in_this_process(request, monkeypatch):
    """The child's own code, without the second that each child spends importing `datasets`."""
    if not request.node.get_closest_marker("loader_child"):
        monkeypatch.setattr(process, "ask", _ask_this_process)


def _ask_this_process(request, variables):
    child = importlib.import_module("grpo_launch.data.loader.child")
    with TemporaryDirectory() as scratch, mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):
        yield from child.replies(request, scratch)


@pytest.fixture(scope="session")
def stack_2025():
    """A folder with TRL 0.24 and the releases of its day, to put on PYTHONPATH. It has no vLLM, and shares torch."""
    if not STACK_2025.is_dir():
        pytest.skip(f"needs {STACK_2025}, which `make test` installs")
    return STACK_2025


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random Llama with a chat tokenizer. It is shared: change a workspace's copy instead."""
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def make_workspace(tmp_path_factory):
    """Takes `Workspace`'s options. Use it from a module's own fixture to share one real run between tests."""
    return lambda **options: Workspace(tmp_path_factory.mktemp("workspace"), **options)


@pytest.fixture
def workspace(make_workspace):
    """Two stand-in GPUs, without vLLM."""
    return make_workspace()
