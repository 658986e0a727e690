"""What can be wrong with a vLLM server, and whether this job can train against one that the user runs."""

import re
from pathlib import Path

from grpo_launch.config.job import Job
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.system.server import get, served_models
from grpo_launch.upstream import trl

WRONG_SERVER = Rule(
    "wrong-server-kind",
    Severity.ERROR,
    cause="The server answers, but lacks the endpoints through which this release of TRL sends it weights.",
    fix="Start it with `trl vllm-serve --model MODEL`, from the same release of TRL as the trainer's.",
)
WRONG_MODEL = Rule(
    "server-has-another-model",
    Severity.ERROR,
    cause="The server holds another model than the one that is trained.",
    fix="Restart the server with the recipe's model, or point the recipe at the right server.",
)
SERVER_IN_USE = Rule(
    "server-in-use",
    Severity.ERROR,
    cause="Two runs that send their weights to one vLLM server would each sample from the other's model.",
    fix="Give this run another vllm_server_port, or leave the port unset so that a free one is taken.",
)
NO_SERVER = Rule(
    "server-does-not-answer",
    Severity.ERROR,
    cause="The recipe names a vLLM server, and none answered there in time.",
    fix="Start it with `trl vllm-serve --model MODEL`, correct its address, or raise vllm_server_timeout.",
)
SERVER_DIED = Rule(
    "server-died",
    Severity.ERROR,
    cause="The vLLM server ended while the run needed it.",
    fix="The cause is in the server's log.",
)

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def examine(job: Job, url: str) -> list[Finding]:
    """Only a clear answer counts: a server that is too busy to reply is taken to be right."""
    return [finding for finding in (_kind(job, url), _model(job, url)) if finding]


def _kind(job: Job, url: str) -> Finding | None:
    path = next(path for versions, path in trl.WORLD_SIZE_PATHS if job.stack.has(versions))
    reply = get(f"{url}{path}")
    if reply is not None and reply.status == 404:
        return WRONG_SERVER.found(f"the server at {url} has no {path}, which {job.stack.label('trl')} calls")
    needs_vllms_own, models = job.stack.has(trl.SERVER_IS_VLLMS_OWN), get(f"{url}/v1/models")
    if models is not None and models.status == (404 if needs_vllms_own else 200):
        kinds = ("vLLM's own server", "TRL's older server")
        needed, found = kinds if needs_vllms_own else reversed(kinds)
        return WRONG_SERVER.found(f"{job.stack.label('trl')} needs {needed}, but {url} is {found}")
    if not needs_vllms_own:
        return None
    reply = get(f"{url}/server_info?config_format=json")
    info = reply.json() if reply else None
    config = info.get("vllm_config") if isinstance(info, dict) else None
    if isinstance(config, dict) and config.get("weight_transfer_config", "not told") is None:
        return WRONG_SERVER.found(f"the server at {url} was started without --weight-transfer-config")
    return None


def _model(job: Job, url: str) -> Finding | None:
    trained, served = job.settings.model_name_or_path, served_models(url)
    if not trained or not served or any(_are_alike(trained, name) for name in served):
        return None
    # A folder may hold any model under any name, so only two names on the Hub prove a difference.
    proven = _HUB_NAME.fullmatch(trained) and _HUB_NAME.fullmatch(served[0]) and not Path(trained).exists()
    return WRONG_MODEL.found(
        f"the server at {url} serves {served[0]}, but the recipe trains {trained}",
        keys=["model_name_or_path"],
        severity=Severity.ERROR if proven else Severity.WARNING,
    )


def _are_alike(trained: str, served: str) -> bool:
    """Whether one's last part is a part of the other, as in a copy or in the Hub's cache."""
    first, second = (re.split(r"/|--", name.lower().rstrip("/")) for name in (trained, served))
    return first[-1] in second or second[-1] in first
