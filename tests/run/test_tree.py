import os
import signal
import subprocess
import sys

import pytest

from grpo_launch.run.supervise.tree import Tree, wait_until_gone


def ended(tree):
    wait_until_gone([tree], 60)
    with tree.stdout, tree.stderr:
        return tree.status, tree.stdout.read() + tree.stderr.read()


@pytest.mark.parametrize(
    ("argv", "status"), [(["sh", "-c", "exit 42"], 42), (["sh", "-c", "kill -9 $$"], 137), (["no-such-program"], 127)]
)
def test_the_status_is_as_a_shell_gives_it(argv, status):
    assert ended(Tree(argv, os.environ))[0] == status


def test_the_command_gets_the_signal_once_and_time_to_act_on_it():
    saves = "import signal as s, time; s.pthread_sigmask(s.SIG_BLOCK, [2]); print(flush=True); s.sigwait([2]); "
    saves += "print('again' if s.sigtimedwait([2], 0.5) else 'saved')"
    tree = Tree([sys.executable, "-c", saves], os.environ)
    tree.stdout.readline()
    tree.stop(signal.SIGINT)
    tree.stop(signal.SIGINT)
    assert ended(tree) == (0, b"saved\n")


def test_a_process_of_another_tree_is_never_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        tree = Tree(["sleep", "3600"], os.environ)
        tree.signal_members([bystander.pid], signal.SIGKILL)
        tree.stop(signal.SIGKILL)
        assert ended(tree)[0] == 137
    assert bystander.returncode == 0
