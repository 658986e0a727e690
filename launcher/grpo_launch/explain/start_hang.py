"""The failures that print nothing: the log just stops while vLLM starts."""

from collections.abc import Iterator

from grpo_launch.checks.engine_start import ENGINE_START_HANG
from grpo_launch.checks.hardware import PEER_TO_PEER_BROKEN
from grpo_launch.explain.lines import lines_of, quotable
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


def link_hang(tail: bytes, source: str) -> Iterator[Finding]:
    """vLLM says this just before it joins its GPUs and sends a first all-reduce over their links."""
    last = next((line for line in reversed(lines_of(tail)) if line.strip()), "")
    if "vLLM is using nccl==" in last:
        yield PEER_TO_PEER_BROKEN.found(
            "the log stops as vLLM first joins its GPUs over NCCL, where a broken peer-to-peer link hangs",
            help="If it is still stuck, set NCCL_P2P_DISABLE=1; NCCL_DEBUG=INFO shows what it waits for.",
            notes=["inferred from where the log stops"],
            place=Place(source, text=quotable(last)),
        )
