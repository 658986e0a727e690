"""`--trial` from the command line, where it needs no training stack."""

import pytest

from tests.planning import run_cli


@pytest.mark.parametrize("flags", [("--gpus", "1xH100"), ("--dry-run",), ("--rehearse",)])
def test_it_needs_this_machines_devices(tmp_path, flags):
    done = run_cli(tmp_path, "--trial", *flags, "train.py")
    assert (done.returncode, "--trial runs on this machine" in done.stderr) == (2, True)


@pytest.mark.parametrize(("script", "status", "said"), [("exit(7)", 3, "error["), ("", 2, "before it took a step")])
def test_a_script_that_takes_no_step_does_not_pass(mock_run, script, status, said):
    run = mock_run()
    (run.folder / "train.py").write_text(script)
    assert said in run.start("--trial", recipe={"launch": {"script": "train.py"}}).check(status).output
    assert not (run.folder / "out").exists()
