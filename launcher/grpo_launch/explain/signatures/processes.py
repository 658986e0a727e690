"""How processes end, wait for each other and report each other's end."""

import signal

from grpo_launch.checks.ports import PORT_IN_USE
from grpo_launch.explain.rules import (
    COLLECTIVE_TIMEOUT,
    KILLED,
    NATIVE_CRASH,
    NCCL_FAILURE,
    RENDEZVOUS_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.explain.signature import Role, Signature, deaths_by

_LOOK_ELSEWHERE = (
    "The process that failed first left no message here: see the other ranks', machines' or server's logs."
)

SIGNATURES = (
    Signature(
        PORT_IN_USE,
        ("EADDRINUSE", "ddress already in use", "but another process is utilizing it"),
        says="port {port} is already in use, often by the ranks of an earlier run",
        figures=r"(?:port:? `?|\]:|[\d.]{7,15}:|', )(?P<port>\d{2,5})",
        help="End what holds it (`ss -ltnp`), or pick another with --main_process_port; grpo-launch picks free ones.",
        only_raised=True,
    ),
    Signature(
        RENDEZVOUS_FAILED,
        ("client socket has timed out", "waiting for clients. ", "RendezvousTimeoutError", "RendezvousConnectionError"),
        only_raised=True,
        role=Role.ENDING,
    ),
    Signature(
        COLLECTIVE_TIMEOUT,
        ("Watchdog caught collective operation timeout",),
        says="rank {rank} waited {ms} ms in an NCCL {operation} that another rank never joined",
        figures=r"Rank (?P<rank>\d+)\].*OpType=_?(?P<operation>\w+).*Timeout\(ms\)=(?P<ms>\d+)",
        keys=("ddp_timeout",),
        role=Role.ENDING,
    ),
    Signature(
        COLLECTIVE_TIMEOUT,
        (
            "ms for recv operation to complete",
            "ms for send operation to complete",
            "ProcessGroupNCCL's watchdog got stuck",
        ),
        keys=("ddp_timeout",),
        role=Role.ENDING,
    ),
    Signature(
        NCCL_FAILURE,
        ("Failed to load NCCL library from",),
        help="Point VLLM_NCCL_SO_PATH at a libnccl.so.2 that loads here, or unset it to use torch's.",
        role=Role.ENDING,
    ),
    Signature(
        NCCL_FAILURE,
        (
            "ncclSystemError: ",
            "ncclUnhandledCudaError",
            "ncclInternalError",
            "NCCL error: unhandled",
            "NCCL error: invalid",
            ", unhandled system error",  # torch names the error's class only on the message's second line
            ", unhandled cuda error",
            ", internal error - please report",
        ),
        role=Role.ENDING,
    ),
    Signature(
        NATIVE_CRASH,
        (
            *deaths_by(signal.SIGSEGV),
            *deaths_by(signal.SIGILL),
            "Segmentation fault",
            "Illegal instruction",
            "an illegal memory access was encountered",
            "device-side assert triggered",
        ),
        says="a process died of signal {number}, a fault in compiled code",
        figures=r"(?:Signal |exitcode: -|<Signals\.\w+: )(?P<number>\d+)",
        role=Role.ENDING,
    ),
    Signature(KILLED, ("DUE TO TIME LIMIT",), says="Slurm ended the job at its time limit"),
    Signature(KILLED, ("DUE TO PREEMPTION", "DUE TO NODE FAILURE")),
    Signature(KILLED, (" CANCELLED AT 2",), only_where=r"CANCELLED AT \S+ (?:\*|DUE to SIG)", role=Role.ENDING),
    Signature(
        KILLED,
        ("Signals.SIGHUP death signal", "Received 1 death signal"),
        says="the terminal was closed, and torchrun ends its ranks on SIGHUP even under nohup",
        help="Start it under tmux or setsid, or through grpo-launch, which nohup does protect.",
        role=Role.ENDING,
    ),
    Signature(KILLED, (" death signal, shutting down",), only_where=r"^(?!.*(?:SIGHUP|Received 1 ))", role=Role.ENDING),
    Signature(
        UNKNOWN_FAILURE,
        ("SyntaxError: ", "IndentationError: "),  # in the script itself, where Python prints no traceback
        help="The script does not compile: the lines above this one show where.",
        only_where=r"^(?:Syntax|Indentation)Error",
        only_through="^$",
        role=Role.CAUGHT,
    ),
    Signature(
        KILLED, ("KeyboardInterrupt",), says="the run was interrupted (Ctrl-C)", only_raised=True, role=Role.ENDING
    ),
    Signature(
        UNKNOWN_FAILURE,
        ("failed (exitcode: ", "exits with return code = ", "grpo-launch: the trainer ended with status "),
        says="a rank ended with status {status}, and the log does not show why",
        figures=r"(?:exitcode:|return code =|with status) (?P<status>-?\d+)",
        help=_LOOK_ELSEWHERE,
        role=Role.ECHO,
    ),
    Signature(
        UNKNOWN_FAILURE,
        (
            "ChildFailedError",
            "SignalException",
            "Engine core initialization failed",
            "EngineDeadError",
            "WorkerProc initialization failed",
            "Connection closed by peer",
            "Connection reset by peer",
            "Remote end closed connection",
            "remote process exited",
            "NCCL communicator was aborted",
            "failed to recv, got 0 bytes",
            "Failed to recv, got 0 bytes",
        ),
        says="the log shows only that another process failed, and not why",
        help=_LOOK_ELSEWHERE,
        only_raised=True,
        role=Role.ECHO,
    ),
    Signature(
        UNKNOWN_FAILURE,
        ("returned non-zero exit status", "died with <Signals."),
        only_where=r"python[\d.]*'",  # as accelerate reports its one process; any other command is a failure of its own
        says="the training process ended with {status}, and the log does not show why",
        figures=r"(?:exit |<Signals\.)(?P<status>status \d+|SIG\w+)",
        help=_LOOK_ELSEWHERE,
        only_raised=True,
        role=Role.ECHO,
    ),
)
