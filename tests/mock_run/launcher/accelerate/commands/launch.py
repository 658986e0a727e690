"""Starts and ends ranks as torchrun does: each in a session of its own, and with half a minute's grace."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--config_file")
parser.add_argument("--num_processes", type=int)
for ignored in ("num_machines", "machine_rank", "main_process_ip"):  # each machine's mock ranks keep to themselves
    parser.add_argument(f"--{ignored}")
parser.add_argument("--main_process_port")
parser.add_argument("-m", dest="module", action="store_const", const=["-m"], default=[])
parser.add_argument("script", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
port = (
    arguments.main_process_port
    or Path(arguments.config_file).read_text().partition("main_process_port: ")[2].split()[0]
)

ranks = [
    subprocess.Popen(
        [sys.executable, *arguments.module, *arguments.script],
        env={**os.environ, "RANK": str(rank), "WORLD_SIZE": str(arguments.num_processes), "MASTER_PORT": port},
        start_new_session=True,
    )
    for rank in range(arguments.num_processes)
]
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.05)
    if failed := next(filter(None, statuses), None):
        print(f"failed (exitcode: {failed}) local_rank: {statuses.index(failed)}", file=sys.stderr)
    sys.exit(int(any(statuses)))
finally:
    for rank in ranks:
        if rank.poll() is None:
            print(f"Sending process {rank.pid} closing signal SIGTERM", file=sys.stderr)
            rank.terminate()
    deadline = time.monotonic() + 30
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
