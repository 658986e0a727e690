"""Pieces of logs, in the shapes that the real programs print."""

import io

from grpo_launch.explain import explain_log
from grpo_launch.findings import Severity

STEP = "{'loss': 0.01, 'grad_norm': 0.4, 'learning_rate': 1e-06, 'epoch': 0.1}\n"
FINISH = "{'train_runtime': 12.5, 'train_loss': 0.01}\n"
OVERFLOW = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.50 GiB. GPU 1 has a total capacity of 79.19 GiB "
    "of which 512.00 MiB is free. Including non-PyTorch memory, this process has 70.00 GiB memory in use."
)
PEER_GONE = "RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:4242"


def traceback(exception, *functions, prefix="", outermost="<module>", package="trl"):
    lines = ["Traceback (most recent call last):"]
    for function in (outermost, *functions):
        lines += [f'  File "/env/site-packages/{package}/x.py", line 7, in {function}', "    call(it)"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, exception])


def torchrun_ends(status=1):
    failed = (
        f"E0102 10:00:00.000000 9 api.py:874] failed (exitcode: {status}) local_rank: 1 (pid: 12) of binary: python\n"
    )
    return failed + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "main")


def interleaved(*logs):
    rows = [log.splitlines(keepends=True) for log in logs]
    return "".join(row[position] for position in range(max(map(len, rows))) for row in rows if position < len(row))


def explained(log):
    return explain_log(io.BytesIO(log if isinstance(log, bytes) else log.encode()))


def errors(log):
    return [finding.code for finding in explained(log) if finding.severity is Severity.ERROR]
