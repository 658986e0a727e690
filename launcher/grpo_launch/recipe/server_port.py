"""The port that a server of ours must listen on, where the user chose it."""

from contextlib import suppress
from urllib.parse import urlsplit

from grpo_launch.recipe.job import Job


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
