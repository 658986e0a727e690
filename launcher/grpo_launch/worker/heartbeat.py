"""Reporting a rank's phase, step and progress to the launcher's watchdog.

Burning CPU is no sign of progress, since NCCL waits by spinning. A rank progresses when it enters or leaves a phase,
generates a token, or reaches code that it has not yet been seen in during this phase, as a compiler keeps doing.
"""

import functools
import inspect
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE, INTERVAL_VARIABLE
from grpo_launch.protocol.heartbeat import Heartbeat, heartbeat_path
from grpo_launch.upstream.trainers import TRAINERS
from grpo_launch.worker.hooks import after_import
from grpo_launch.worker.users_calls import awaited_by
from grpo_launch.worker.wrapping import Function, around

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TOKEN = "token"  # not a phase: it is called once for each token generated
_CLIENT = {"generate": "generate", "chat": "generate", "init_communicator": "engine_start"}
# The phase that each method stands for. What a release does not have is passed over.
_METHODS: Mapping[tuple[str, str], Mapping[str, str]] = {
    ("transformers.trainer", "Trainer"): {
        "train": "train",
        "training_step": "backward",
        "evaluate": "evaluate",
        "save_model": "save",
        "_save_checkpoint": "save",
    },
    ("transformers.generation.utils", "GenerationMixin"): {
        "generate": "generate",
        "_update_model_kwargs_for_generation": _TOKEN,
    },
    ("accelerate.optimizer", "AcceleratedOptimizer"): {"step": "optimizer_step"},
    **{(trainer.module, trainer.class_name): trainer.phases for trainer in TRAINERS},
    ("trl.generation.vllm_generation", "VLLMGeneration"): {"sync_weights": "weight_sync"},
    ("trl.generation.vllm_client", "VLLMClient"): _CLIENT,
    ("trl.extras.vllm_client", "VLLMClient"): _CLIENT,
    ("vllm.entrypoints.llm", "LLM"): {"__init__": "engine_start", "generate": "generate"},
    ("vllm.v1.engine.llm_engine", "LLMEngine"): {"step": _TOKEN},
    ("vllm.engine.llm_engine", "LLMEngine"): {"step": _TOKEN},
}


def start() -> None:
    if INTERVAL_VARIABLE not in os.environ:
        return
    interval_seconds = float(os.environ[INTERVAL_VARIABLE])
    rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
    if rank is not None:
        del os.environ[INTERVAL_VARIABLE]  # a rank's own children inherit its number, but are no ranks
    reporter = _Reporter(Path(os.environ[ATTEMPT_VARIABLE]), rank)
    for (module, class_name), phases in _METHODS.items():
        after_import(module, functools.partial(reporter.attach, class_name, phases))
    threading.Thread(target=reporter.keep_sampling, args=(interval_seconds,), name="grpo-launch", daemon=True).start()


class _Reporter:
    def __init__(self, attempt: Path, rank: int | None) -> None:
        self._heartbeat = Heartbeat(os.getpid(), rank)
        self._trainer: Callable[[], Any] = lambda: None
        self._stacks_seen: set[int] = set()
        self._written = b""
        self._timed_at, self._timing = time.monotonic(), threading.RLock()
        path = heartbeat_path(attempt, self._heartbeat.pid)
        path.parent.mkdir(exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._write()

    def attach(self, class_name: str, phases: Mapping[str, str], module: ModuleType) -> None:
        owner = getattr(module, class_name, None)
        for name, phase in phases.items():
            if callable(getattr(owner, name, None)):
                around(owner, name)(self._counted if phase == _TOKEN else functools.partial(self._in_phase, phase))

    def keep_sampling(self, interval_seconds: float) -> None:
        main_thread = threading.main_thread().ident or 0
        while True:
            time.sleep(interval_seconds)
            self._count_time()
            stack = _stack(sys._current_frames().get(main_thread)) or self._heartbeat.stack
            if hash(stack) not in self._stacks_seen:
                self._stacks_seen.add(hash(stack))
                self._heartbeat.progress += 1
            self._heartbeat.stack = stack
            with suppress(Exception):  # they are the script's objects, and another thread is changing them
                self._heartbeat.waits_in = awaited_by(self._trainer(), sys._current_frames().get(main_thread))
            self._write()

    def _counted(self, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._heartbeat.progress += 1
        return method(*args, **kwargs)

    def _in_phase(self, phase: str, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return method(*args, **kwargs)
        if phase == "train" and args:
            self._follow(args[0])
        outer = self._heartbeat.phase
        self._heartbeat.phases_entered += 1
        self._mark(phase)
        try:
            result = method(*args, **kwargs)
        except BaseException:
            self._mark(self._heartbeat.phase)  # the innermost phase stays on record as the one that failed
            raise
        self._mark("finish" if phase == "train" else outer)
        return result

    def _follow(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)  # a script may drop its trainer to free the GPU
        with suppress(AttributeError, TypeError):
            self._heartbeat.output_dir = str(Path(trainer.args.output_dir).absolute())

    def _mark(self, phase: str) -> None:
        heartbeat = self._heartbeat
        self._count_time()
        heartbeat.phase, heartbeat.waits_in = phase, None
        heartbeat.progress += 1
        heartbeat.step = getattr(getattr(self._trainer(), "state", None), "global_step", heartbeat.step)
        self._stacks_seen.clear()
        with suppress(Exception):  # after a CUDA error, even this raises
            cuda = sys.modules["torch"].cuda
            if cuda.is_initialized():  # our own maximum, because vLLM resets torch's
                heartbeat.torch_peak_allocated_bytes = max(
                    heartbeat.torch_peak_allocated_bytes or 0, cuda.max_memory_allocated()
                )
                heartbeat.torch_peak_reserved_bytes = max(
                    heartbeat.torch_peak_reserved_bytes or 0, cuda.max_memory_reserved()
                )
        self._write()

    def _count_time(self) -> None:
        if os.getpid() != self._heartbeat.pid:  # a fork may have copied the lock while it was held
            return
        with self._timing:
            heartbeat, now = self._heartbeat, time.monotonic()
            seconds = heartbeat.phase_seconds.get(heartbeat.phase, 0) + now - self._timed_at
            heartbeat.phase_seconds = {**heartbeat.phase_seconds, heartbeat.phase: round(seconds, 6)}
            self._timed_at = now

    def _write(self) -> None:
        with suppress(OSError, TypeError):
            encoded = self._heartbeat.encoded()
            if encoded != self._written and os.getpid() == self._heartbeat.pid:  # not from a forked data loader
                self._written = encoded
                os.pwrite(self._file, encoded, 0)


def _stack(frame: FrameType | None) -> str | None:
    """None if the thread has meanwhile left a generator in it, whose frame then no longer leads to its callers."""
    lines = []
    while frame is not None:
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}')
        is_resumable, frame = frame.f_code.co_flags & _RESUMABLE, frame.f_back
        if is_resumable and frame is None:
            return None
    return "\n".join(lines)
