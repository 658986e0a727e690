import subprocess

import pytest

from grpo_launch.config.launchers import Launcher
from grpo_launch.run.supervise.rank_status import RankStatus

TORCHRUN = "E0102 10:00:00.000000 9 api.py:874] failed (exitcode: {}) local_rank: 1 (pid: 12) of binary: python\n"


def accelerate(code):
    return f"subprocess.CalledProcessError: {subprocess.CalledProcessError(code, ['python', 'train.py'])}\n"


@pytest.mark.parametrize(
    ("launcher", "output", "own_status", "status"),
    [
        (Launcher.TORCHRUN, TORCHRUN.format(5) + TORCHRUN.format(7), 1, 7),
        (Launcher.ACCELERATE, TORCHRUN.format(-9), 1, 137),
        (Launcher.ACCELERATE, accelerate(7), 1, 7),
        (Launcher.ACCELERATE, accelerate(-11), 1, 139),
        (Launcher.DEEPSPEED, "[launch.py:259:sigkill_handler] ['python'] exits with return code = -9\n", 247, 137),
        (Launcher.ACCELERATE, "ValueError: no such file\n", 1, 1),
        (Launcher.TORCHRUN, TORCHRUN.format(7), 137, 137),  # torchrun was killed after it had restarted the ranks
        (Launcher.PYTHON, accelerate(7), 1, 1),  # the script's own subprocess
    ],
)
def test_the_status_is_the_ranks_where_its_launcher_reports_one(launcher, output, own_status, status):
    rank_status = RankStatus(launcher)
    rank_status.observe(output)
    assert rank_status.instead_of(own_status) == status
