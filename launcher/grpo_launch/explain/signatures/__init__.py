"""Every failure that `explain` knows. To add one, add a `Signature` to one of these modules, and a log to its test."""

from collections.abc import Sequence

from grpo_launch.explain.rules import UNKNOWN_FAILURE
from grpo_launch.explain.signature import Role, Signature
from grpo_launch.explain.signatures import bugs, engine, machine, processes, recipe, training
from grpo_launch.explain.tracebacks import Raised

# The first that fits wins, and a known bug says more than its exception's general meaning.
SIGNATURES = tuple(
    each for module in (bugs, engine, recipe, training, machine, processes) for each in module.SIGNATURES
)
UNKNOWN = Signature(UNKNOWN_FAILURE, (), role=Role.ENDING)


def signature_of(chain: Sequence[Raised]) -> tuple[Signature, str]:
    """What a chain of exceptions shows, and the one that shows it. Only the first can make it an echo."""
    known = [
        (signature, raised.text)
        for position, raised in enumerate(chain)
        for signature in SIGNATURES
        if signature.role < Role.RISK and (position == 0 or signature.role < Role.ECHO)
        if signature.fits(raised.text, raised.frames)
    ]
    return min(known, key=lambda match: match[0].role, default=(UNKNOWN, chain[0].text))
