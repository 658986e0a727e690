"""Parse each recipe in a folder as TRL's own script does, and write what became of it. Run as a program."""

import contextlib
import dataclasses
import io
import json
import os
import sys
from enum import Enum
from pathlib import Path
from unittest import mock

from trl.scripts.grpo import make_parser


def parse(path):
    try:
        with mock.patch.dict(os.environ), contextlib.redirect_stderr(io.StringIO()):
            parsed = make_parser().parse_args_and_config(["--config", str(path)])
    except (Exception, SystemExit) as error:
        return {"error": repr(error)[:200]}
    return {"values": {field.name: getattr(one, field.name) for one in parsed for field in dataclasses.fields(one)}}


def plain(value):
    return value.value if isinstance(value, Enum) else None


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {path.stem: parse(path) for path in sorted(folder.glob("*.yaml"))}
    (folder / "results.json").write_text(json.dumps(results, default=plain))
