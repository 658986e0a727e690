from contextlib import ExitStack

import pytest

from tests.mock_run import MockRun


@pytest.fixture
def mock_run(tmp_path):
    """Takes `MockRun`'s options."""
    with ExitStack() as runs:
        yield lambda name="project", **options: runs.enter_context(MockRun(tmp_path / name, **options))
