"""What runs inside a case's processes. Each leaves its readings in the case's folder."""

import json
import os
from pathlib import Path

FOLDER_VARIABLE = "GPU_CHECK_FOLDER"
READINGS_NAME = "readings.json"


def report(**readings):
    """Adds to the earlier ones, so that a case which fails later still has these."""
    if os.environ.get("RANK", "0") == "0":
        folder = Path(os.environ[FOLDER_VARIABLE])
        partial = folder / "readings.partial"
        partial.write_text(json.dumps({**readings_in(folder), **readings}))
        partial.replace(folder / READINGS_NAME)


def readings_in(folder):
    path = folder / READINGS_NAME
    return json.loads(path.read_text()) if path.exists() else {}
