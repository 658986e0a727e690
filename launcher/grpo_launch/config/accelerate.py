"""What `accelerate launch` makes of its file and its flags. Source: its commands/launch.py and config_args.py."""

from collections.abc import Mapping
from typing import Any

from grpo_launch.config.bad_setting import bad_setting, whole_number
from grpo_launch.config.deepspeed import INLINE_KEYS, deepspeed_sharding, read_deepspeed, with_inline_keys
from grpo_launch.config.flags import Flag, value_of
from grpo_launch.config.fsdp import fsdp_sharding
from grpo_launch.config.launcher_config import LauncherConfig
from grpo_launch.config.launchers import LaunchCommand
from grpo_launch.config.sharding import Sharding
from grpo_launch.config.text import Document
from grpo_launch.findings import Finding, Place
from grpo_launch.spelling import did_you_mean

FILE_KEYS = frozenset(
    """compute_environment distributed_type mixed_precision use_cpu debug num_processes machine_rank num_machines
    gpu_ids main_process_ip main_process_port rdzv_backend same_network main_training_function enable_cpu_affinity
    fp8_config deepspeed_config fsdp_config parallelism_config megatron_lm_config mpirun_config ipex_config tp_config
    downcast_bf16 tpu_name tpu_zone tpu_use_cluster tpu_use_sudo command_file commands tpu_vm tpu_env dynamo_config
    dynamo_backend fp16""".split()  # noqa: SIM905
)
# With one of these, accelerate never reads the file's distributed_type.
TYPE_FLAGS = {
    "multi_gpu": "MULTI_GPU",
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "tpu": "XLA",
    "cpu": "MULTI_CPU",
}
_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "DEEPSPEED", "FSDP")
_PRECISIONS = ("no", "bf16", "fp16", "fp8")
_SECTIONS = ("deepspeed_config", "fsdp_config")


def shapes_sharding(flag: Flag) -> bool:
    """Whether the flag's effect is held by `Sharding`, and so reaches the run through the files that we write."""
    return flag.name in (*TYPE_FLAGS, *INLINE_KEYS, "deepspeed_config_file") or flag.name.startswith("fsdp_")


class Accelerate:
    """One view of the file and the flags, by the flags' names."""

    def __init__(self, file: Document, command: LaunchCommand) -> None:
        self._file = file
        self._command = command
        self.values: dict[str, Any] = {name: value for name, value in file.values.items() if name in FILE_KEYS}
        self.places: dict[str, Place] = dict(file.places)
        self.findings: tuple[Finding, ...] = file.findings
        for section in _SECTIONS:
            for name, value in self._section(section).items():
                flat_name = f"fsdp_{name.removeprefix('fsdp_')}" if section == "fsdp_config" else name
                self.values[flat_name] = value
                if place := file.places.get(f"{section}.{name}"):
                    self.places[flat_name] = place
        self.values.pop("fsdp_config", None)
        for flag in command.flags:
            self.values[flag.name] = flag.value if flag.name == "gpu_ids" else value_of(flag, None)
            self.places[flag.name] = flag.place
        self.distributed_type = self._distributed_type()

    @property
    def is_on_cpu(self) -> bool:
        return self.distributed_type == "MULTI_CPU" or (
            self.distributed_type == "NO" and str(self.values.get("use_cpu")).lower() == "true"
        )

    def launcher_config(self) -> LauncherConfig:
        sharding = self._sharding()
        starts_one_process = self.distributed_type == "NO"  # whatever its num_processes
        return LauncherConfig(
            sharding=sharding,
            num_processes=1 if starts_one_process else self.number("num_processes", least=1),
            num_machines=self.number("num_machines", least=1),
            machine_rank=self.number("machine_rank", least=0) or 0,
            port=self.number("main_process_port", least=0, most=2**16 - 1) or None,
            gpu_ids=parse_gpu_ids(self.values.get("gpu_ids")),
            mixed_precision=self._mixed_precision(),
            command=self._command,
            accelerate=self._file.values,
            places=self.places,
        )

    def number(self, name: str, *, least: int, most: int = 2**20) -> int | None:
        value = self.values.get(name)
        if value is None or (name == "num_processes" and value == -1):  # accelerate's mark for "given by a flag"
            return None
        return whole_number(value, name, self.places.get(name), least=least, most=most)

    def _section(self, name: str) -> dict[str, Any]:
        section = self._file.values.get(name) or {}
        if not isinstance(section, Mapping):
            help = "Write its keys on the lines below it, indented."
            raise bad_setting(f"{name} must be a mapping", help=help, key=name, place=self.places.get(name))
        return {str(key): value for key, value in section.items()}

    def _distributed_type(self) -> str | None:
        flags = [flag for flag in self._command.flags if flag.name in TYPE_FLAGS]
        if len({flag.name for flag in flags}) > 1:
            message = f"{' and '.join(flag.argv[0] for flag in flags)} exclude each other"
            raise bad_setting(message, help="Keep one of them.", key=flags[0].name, place=flags[-1].place)
        if not flags and not self._file.values:
            return None
        written = TYPE_FLAGS[flags[0].name] if flags else self._file.values.get("distributed_type")
        if written is False:  # YAML's reading of an unquoted NO
            return "NO"
        if isinstance(written, str) and written in _TYPES:
            return written
        place = flags[0].place if flags else self.places.get("distributed_type") or next(iter(self.places.values()))
        message = f"distributed_type {written} cannot be planned"
        if written is None:
            message = "the accelerate file has no distributed_type"
        help = did_you_mean(str(written).upper(), _TYPES, f"An accelerate file names one of {', '.join(_TYPES)}.")
        raise bad_setting(message, help=help, key="distributed_type", place=place)

    def _mixed_precision(self) -> str | None:
        written = self.values.get("mixed_precision", "fp16" if self.values.get("fp16") else None)
        if written is None:
            return None
        precision = "no" if written is False else str(written).lower()
        if precision not in _PRECISIONS:
            message, help = f"mixed_precision cannot be {written!r}", f"Write one of {', '.join(_PRECISIONS)}."
            raise bad_setting(message, help=help, key="mixed_precision", place=self.places.get("mixed_precision"))
        return precision

    def _sharding(self) -> Sharding | None:
        if self.distributed_type == "FSDP":
            return fsdp_sharding({name: value for name, value in self.values.items() if name.startswith("fsdp_")})
        if self.distributed_type != "DEEPSPEED":
            return None if self.distributed_type is None else Sharding()
        path, named_at = self.values.get("deepspeed_config_file"), self.places.get("deepspeed_config_file")
        file = None if path in (None, "none") else read_deepspeed(path, named_at)
        document = with_inline_keys(file, self.values, self.places)
        self.places |= {f"deepspeed.{key}": place for key, place in document.places.items()}
        self.findings += document.findings
        return deepspeed_sharding(document, named_at)


def parse_gpu_ids(value: Any) -> tuple[str, ...] | None:
    if value is None or value == "all":
        return None
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return tuple(part.strip() for part in text.strip("[]").split(",") if part.strip())
