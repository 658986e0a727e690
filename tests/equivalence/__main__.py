"""Train with and without every safe correction, on the newest releases and those of 2025."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.conftest import STACK_2025
from tests.cpu_stack.workspace import Workspace
from tests.equivalence.comparisons import full_round
from tests.equivalence.training import results_of, stack_in

OVERLAYS = {"newest": None, "2025": STACK_2025}
AT_ONCE = 60  # in one pair of ranks, which keeps them well within a workspace's timeout


def _batches(comparisons):
    """Those with an engine apart, so that the others need not import vLLM."""
    for has_engine in (False, True):
        alike = [each for each in comparisons if bool(each.written.engine) == has_engine]
        yield from (alike[start : start + AT_ONCE] for start in range(0, len(alike), AT_ONCE))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", choices=OVERLAYS, help="only these releases")
    parser.add_argument("--only", default="", help="only the comparisons whose name holds this")
    options = parser.parse_args()
    results = []
    for name in [options.stack] if options.stack else OVERLAYS:
        overlay = OVERLAYS[name]
        stack = stack_in(overlay)
        print(*map(stack.label, sorted(stack.stated)), sep=", ", flush=True)
        comparisons = [each for each in full_round(stack, vllm=overlay is None) if options.only in each.name]
        for some in _batches(comparisons):
            with tempfile.TemporaryDirectory() as folder:
                workspace = Workspace(Path(folder), vllm=bool(some[0].written.engine), overlay=overlay)
                results += results_of(workspace, some)
            print(*results[-len(some) :], sep="\n", flush=True)
    right = sum(result.is_right for result in results)
    print(f"{right} of {len(results)} comparisons right")
    return 0 if results and right == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
