"""The one failure that prints nothing: the log just stops while vLLM's engine process starts."""

from collections.abc import Iterator

from grpo_launch.checks.engine_start import ENGINE_START_HANG
from grpo_launch.explain.lines import quotable
from grpo_launch.explain.signature import Clue, Clues, figure
from grpo_launch.findings import Finding, Place, Severity

_SIGNS_OF_LIFE = (Clue.ENGINE_WENT_ON, Clue.KV_TOKENS, Clue.THROUGHPUT, Clue.STEP, Clue.FINISH)


def start_hang(clues: Clues, source: str) -> Iterator[Finding]:
    start = clues.get(Clue.ENGINE_START)
    if start is None or Clue.ENGINE_SPAWNED not in clues or Clue.UNDER_TORCHRUN not in clues:
        return
    if any(clues[sign].offset > start.offset for sign in _SIGNS_OF_LIFE if sign in clues):
        return
    release = figure(clues, Clue.ENGINE_START, r"engine \(v([\w.+]{1,40})\)")
    device = figure(clues, Clue.ENGINE_START, r"device_config=(cuda:[0-9]{1,3})")
    yield ENGINE_START_HANG.found(
        f"vLLM{f' {release}' if release else ''} hangs as its engine starts{f' on {device}' if device else ''}: "
        "the spawned engine process inherits torchrun's TORCHELASTIC_USE_AGENT_STORE, and so waits for a "
        "rendezvous store that nobody starts",
        help="Set VLLM_ENABLE_V1_MULTIPROCESSING=0 (or VLLM_USE_V1=0), which keeps the engine in the rank's process; "
        "or use TRL's own colocate or server mode instead of an engine that the script builds.",
        notes=["inferred from where the log stops; a c10d warning about the client socket's hostname is harmless"],
        severity=Severity.ERROR,
        place=Place(source, text=quotable(start.text)),
    )
