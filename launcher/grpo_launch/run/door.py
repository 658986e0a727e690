"""What the ranks leave behind about the look at the trainer's door."""

import json
from pathlib import Path

DOOR_NAME = "door.json"


def door_verdict(folder: Path) -> str | None:
    """None if no rank came to the door."""
    try:
        return str(json.loads((folder / DOOR_NAME).read_bytes())["verdict"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
