"""Memory, disk, drivers and installed packages."""

import signal

from grpo_launch.checks.builds import CPU_BUILD, DRIVER_TOO_OLD, GPU_NOT_IN_BUILD, OFFLOAD_COMPILER
from grpo_launch.checks.devices import NOT_ENOUGH_GPUS
from grpo_launch.checks.hardware import GPU_TOO_OLD, PEER_TO_PEER_BROKEN
from grpo_launch.checks.host import DISK_TOO_SMALL, HOST_MEMORY, OUTPUT_NOT_WRITABLE, SHM_TOO_SMALL
from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.checks.packages import FLASH_ATTN_ABI, MISSING_PACKAGE
from grpo_launch.explain.gpu_memory import describe_overflow
from grpo_launch.explain.rules import GPU_FAULT
from grpo_launch.explain.signature import Role, Signature, deaths_by

_DOCTOR = "`grpo-launch doctor` shows what this machine has"

GPU_OVERFLOW = Signature(
    OUT_OF_MEMORY,
    (
        "CUDA out of memory",
        "HIP out of memory",
        "CUDA error: out of memory",
        "CUDA Error: out of memory",  # vLLM's own allocator, on waking
        "[CUDA]: out of memory",  # Triton
        "Cuda failure 2 'out of memory'",
        "Cuda failure 'out of memory'",
        "CUBLAS_STATUS_ALLOC_FAILED",
    ),
    describe=describe_overflow,
)

SIGNATURES = (
    GPU_OVERFLOW,
    Signature(
        HOST_MEMORY,
        (" oom-kill event", " oom_kill event", "ut of memory: Killed process", "the node running low on memory"),
        says="a process was killed because the host, or the job's share of it, ran out of RAM",
    ),
    Signature(
        HOST_MEMORY,
        ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory"),
        says="the host ran out of RAM: {size} more bytes were needed",
        figures=r"allocate (?P<size>\d+) bytes",
    ),
    Signature(
        HOST_MEMORY, ("instance of 'std::bad_alloc'",), says="compiled code could not get the RAM that it asked for"
    ),
    Signature(
        HOST_MEMORY, ("Cannot allocate memory", "MemoryError"), only_where=r"Errno 12|^MemoryError", only_raised=True
    ),
    Signature(
        HOST_MEMORY,
        (*deaths_by(signal.SIGKILL), "exits with return code = -9", "Killed"),
        only_where=r"-9|SIGKILL|OOMKilled|by signal: Killed|(?:^|\d |: )Killed(?:$|  )",
        says="a process was killed with SIGKILL, which is how the kernel ends one when the host runs out of RAM",
        help="Confirm it with `dmesg -T | grep -i oom` or `sacct`; then ask for more RAM (Slurm's --mem, Docker's "
        "--memory) or offload less. Otherwise a user or a scheduler sent it.",
        role=Role.ENDING,
    ),
    Signature(
        SHM_TOO_SMALL,
        (
            "Insufficient space in /dev/shm",
            "failed to extend /dev/shm",
            "Error while creating shared memory segment",
            "insufficient shared memory",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
        ),
    ),
    Signature(
        SHM_TOO_SMALL,
        (*deaths_by(signal.SIGBUS), "Bus error (core dumped)", "Caught signal 7 (Bus error"),
        says="a process died of a bus error, which most often means that /dev/shm is full",
        role=Role.ENDING,
    ),
    Signature(DISK_TOO_SMALL, ("No space left on device", "Disk quota exceeded", "[Errno 27] File too large")),
    Signature(
        DISK_TOO_SMALL,
        ("PytorchStreamWriter failed writing file", "] . unexpected pos "),
        says="torch could not finish writing a checkpoint, which is how it reports a full disk",
    ),
    Signature(
        OUTPUT_NOT_WRITABLE,
        ("Read-only file system", "[Errno 13] Permission denied"),
        help="Point output_dir, or the cache that holds this path (HF_HOME, TRITON_CACHE_DIR), at a folder of yours.",
        only_raised=True,
    ),
    Signature(CPU_BUILD, ("Torch not compiled with CUDA enabled",), help="Install the CUDA build of torch."),
    Signature(
        NOT_ENOUGH_GPUS,
        ("invalid device ordinal", "device >= 0 && device < num_gpus"),
        says="a process asked for a GPU that is not there",
        help="Start no more ranks than CUDA_VISIBLE_DEVICES leaves GPUs.",
        keys=("launch.num_processes",),
    ),
    Signature(
        NOT_ENOUGH_GPUS,
        (
            "No CUDA GPUs are available",
            "Found no NVIDIA driver",
            "Failed to infer device type",
            "no GPUs found!",
            "Unable to proceed, no GPU resources",
        ),
        help=f"Check CUDA_VISIBLE_DEVICES, the container's --gpus and the build of torch; {_DOCTOR}.",
        only_raised=True,
    ),
    Signature(
        DRIVER_TOO_OLD,
        (
            "NVIDIA driver on your system is too old",
            "CUDA driver version is insufficient",
            "PTX was compiled with an unsupported toolchain",
        ),
    ),
    Signature(GPU_NOT_IN_BUILD, ("no kernel image is available for execution",)),
    Signature(
        GPU_TOO_OLD,
        (
            "Bfloat16 is only supported on GPUs with compute capability",
            "FlashAttention only supports Ampere",
            "--tf32 requires Ampere",
            "does not support float16. Reason",  # to which vLLM falls back where there is no bfloat16
            "Type bf16 is not supported on your device",
            "is not supported for the current GPU. Minimum capability",
            "Feature '.bf16' requires .target sm_80",
        ),
    ),
    Signature(
        NOT_ENOUGH_GPUS,
        ("Your setup doesn't support bf16/gpu",),
        says="bf16 is on, and torch sees no GPU that has it",
        help=f"To train on the CPU, set use_cpu: true (use_cpu=True in a script). If there is a GPU, {_DOCTOR}; "
        "one from before Ampere needs bf16: false.",
        keys=("bf16", "use_cpu"),
    ),
    Signature(
        MISSING_PACKAGE,
        (": cannot open shared object file",),
        help=f"A package was built for another CUDA than the one installed, or the driver is missing; {_DOCTOR}.",
        only_where=r"\blib(?:cu|nv|nccl)\w*\.so",
        only_raised=True,
    ),
    Signature(PEER_TO_PEER_BROKEN, ("Using RTX 4000 series doesn't support faster", "peer access is not supported")),
    Signature(GPU_FAULT, ("uncorrectable ECC error", "uncorrectable NVLink error", "has fallen off the bus")),
    Signature(
        OFFLOAD_COMPILER,
        (
            "CUDA_HOME does not exist, unable to compile",
            "cuda/cpp extensions without a matching cuda version",
            "Error building extension 'cpu_adam'",
            "Error building extension 'fused_adam'",
            "Ninja is required to load C++",
            "due to ninja not being installed",
        ),
    ),
    Signature(
        OFFLOAD_COMPILER,
        ("object has no attribute 'ds_opt_adam'",),
        says="DeepSpeed could not compile its CPU optimizer",
        role=Role.ECHO,
    ),
    Signature(
        MISSING_PACKAGE,
        ("Failed to find C compiler", "Python.h: No such file or directory"),
        help="Triton compiles at run time: install gcc and Python's headers (build-essential, python3-dev).",
    ),
    Signature(FLASH_ATTN_ABI, ("undefined symbol",), only_where="flash_attn_2_cuda", only_raised=True),
    Signature(
        MISSING_PACKAGE,
        ("No module named ",),
        says="Python cannot find the module {module}",
        figures=r"No module named '?(?P<module>[\w.]+)",
        help="Install it in the environment that trains; if it is your own, start from the folder that holds it.",
        only_raised=True,
    ),
    Signature(
        MISSING_PACKAGE,
        ("pip install", "seems to be not installed", "doesn't seem to be installed", "is not installed"),
        only_where=r"^(?:Import|Runtime)Error",
        help="Install what the message names.",
        only_raised=True,
    ),
)
