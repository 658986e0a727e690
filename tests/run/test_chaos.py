from concurrent.futures import ThreadPoolExecutor
from functools import partial

from scripts import chaos
from tests.mock_run import WAIT_SECONDS


def test_a_round_of_each_fault():
    # `make chaos` holds survivors to the clock. Here the machine may be loaded.
    inject = partial(chaos.inject, limit_seconds=WAIT_SECONDS)
    with ThreadPoolExecutor(5) as pool:
        failures = [line for is_well, line in pool.map(inject, range(len(chaos.FAULTS))) if not is_well]
    assert not failures, "\n".join(failures)
