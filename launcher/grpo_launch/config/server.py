"""Server mode: where the trainer looks for vLLM, and whose server that is."""

from contextlib import suppress
from urllib.parse import urlsplit

from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job

_THIS_MACHINE = ("0.0.0.0", "127.0.0.1", "localhost", "::1", "::")


def server_url(job: Job) -> str:
    if base_url := job.value("vllm_server_base_url"):
        return str(base_url).rstrip("/")
    host = str(job.value("vllm_server_host"))
    host = "127.0.0.1" if host == "0.0.0.0" else host
    return f"http://{f'[{host}]' if ':' in host else host}:{job.value('vllm_server_port')}"


def server_is_local(job: Job) -> bool:
    try:
        return urlsplit(server_url(job)).hostname in _THIS_MACHINE
    except ValueError:
        return False


def names_a_server(job: Job) -> bool:
    """Whether the recipe points at a server that the user runs, rather than leaving it to us to start one."""
    if job.engine_mode is not EngineMode.SERVER:
        return False
    if not server_is_local(job):
        return True
    return job.launch.server is None and bool(job.value("vllm_server_base_url"))


def named_server_port(job: Job) -> tuple[str, int] | None:
    """The key that fixes the port, and the port. None: any free one will do."""
    with suppress(ValueError):
        if (url := job.value("vllm_server_base_url")) and (port := urlsplit(str(url)).port):
            return "vllm_server_base_url", port
    can_be_told = job.script.takes_config or job.script.takes_flags
    if ("vllm_server_port" in job.recipe or not can_be_told) and (port := job.value("vllm_server_port")):
        return "vllm_server_port", int(port)
    port = job.written("launch.server.port")
    return ("launch.server.port", port) if isinstance(port, int) else None
