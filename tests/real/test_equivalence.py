"""The short round of `make equivalence`: each of the trainer's corrections once, and changes that must show."""

from grpo_launch.checks.safety import correction_kinds
from grpo_launch.upstream.safe_corrections import CorrectionKind
from tests.builders import make_stack
from tests.equivalence.comparisons import full_round, short_round
from tests.equivalence.training import results_of, stack_in


def test_every_kind_that_a_cpu_can_run_is_compared():
    comparisons = [each for each in full_round(make_stack(), vllm=True) if not each.is_control]

    compared = {kind for each in comparisons for kind in correction_kinds(each.written, each.corrected)}

    assert set(CorrectionKind) - compared == {CorrectionKind.SLEEP, CorrectionKind.COLOCATE}


def test_safe_corrections_keep_the_update_and_the_controls_change_it(workspace):
    results = results_of(workspace, short_round(stack_in()))

    assert all(result.is_right for result in results), "\n".join(map(str, results))
