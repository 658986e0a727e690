"""How the mock processes and the test that directs them meet: through files in one folder."""

import json
import os
import signal
import time
from pathlib import Path

FOLDER = Path(os.environ["MOCK_STAGE"])
HABITS = os.environ.get("MOCK_HABITS", "").split()


def tell(name, value=True):
    partial = FOLDER / f".{name}.{os.getpid()}"
    partial.write_text(json.dumps(value))
    partial.replace(FOLDER / name)


def told(name):
    try:
        return json.loads((FOLDER / name).read_text())
    except FileNotFoundError:
        return None


def enter(name):
    """Take up the habits that make a process hard to get rid of."""
    if "ignores-signals" in HABITS:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    if "leaves-a-daemon" in HABITS:
        if (child := os.fork()) == 0:
            os.setsid()
            if os.fork() == 0:
                time.sleep(3600)
            os._exit(0)
        os.waitpid(child, 0)
    tell(name, {"pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "port": os.environ.get("MASTER_PORT")})
