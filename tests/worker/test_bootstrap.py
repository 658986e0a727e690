"""The way into a rank, tried on real interpreters with small packages that stand where TRL and vLLM would."""

import os
import subprocess
import sys
import textwrap
import venv

import pytest

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE, worker_environment

PACKAGES = {
    "trl/__init__.py": "",
    "transformers/__init__.py": "",
    "transformers/integrations/__init__.py": "",
    "transformers/integrations/deepspeed.py": "_hf_deepspeed_config_weak_ref = 'registered'",
    "vllm/__init__.py": "from vllm.entrypoints.llm import LLM",
    "vllm/entrypoints/__init__.py": "",
    "vllm/entrypoints/llm.py": """
        from transformers.integrations import deepspeed

        class LLM:
            def __init__(self, fail=False):
                print(getattr(deepspeed, "_hf_deepspeed_config_weak_ref", "gone"))
                if fail:
                    raise MemoryError
    """,
}
BUILD_AN_ENGINE = """
    import {imports}
    from transformers.integrations import deepspeed

    try:
        vllm.LLM(fail={fail})
    except MemoryError:
        print("raised")
    print(deepspeed._hf_deepspeed_config_weak_ref)
"""


@pytest.fixture
def run(tmp_path):
    def run(script, *, patches=(), files=None, attached=True, python=sys.executable, env=None):
        for name, text in {**PACKAGES, **(files or {})}.items():
            path = tmp_path / "site" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        site = str(tmp_path / "site")
        ours = worker_environment(tmp_path, patches, site) if attached else {"PYTHONPATH": site}
        done = subprocess.run(
            [python, "train.py", "--flag", "a b"],
            cwd=tmp_path,
            env={**os.environ, **ours, **(env or {})},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_script_sees_what_it_sees_under_plain_python(run):
    script = """
        import pickle, sys
        import trl, vllm

        class Reward: ...

        print(__name__, __file__, sys.argv, sys.path, pickle.dumps(Reward()))
        print([name for name in sys.modules if name.startswith(("trl", "vllm", "transformers"))])
        print(type(trl.__loader__), type(vllm.entrypoints.llm.__spec__.loader))
    """
    attached, plain = run(script, patches=["zero3-engine-init"]), run(script, attached=False)
    assert (attached.stdout, attached.stderr) == (plain.stdout, plain.stderr)


def test_a_process_without_trl_loads_almost_nothing(run):
    script = "import sys; print(*sys.modules)"
    added = set(run(script).stdout.split()) - set(run(script, attached=False).stdout.split())
    assert "grpo_launch.worker.install" in added
    assert {name.partition(".")[0] for name in added} <= {*sys.stdlib_module_names, "grpo_launch", "sitecustomize"}
    assert {name for name in added if name.startswith("grpo_launch.")} <= {
        "grpo_launch.protocol",
        "grpo_launch.protocol.stacks",
        "grpo_launch.worker",
        "grpo_launch.worker.hooks",
        "grpo_launch.worker.install",
    }


def test_it_does_nothing_outside_an_attempt(run):
    assert run("import sys, trl; print('grpo_launch' in sys.modules)", env={ATTEMPT_VARIABLE: ""}).stdout == "False\n"


def test_another_sitecustomize_runs_once_and_keeps_its_name(run):
    done = run("import sitecustomize; print(sitecustomize.OWNER)", files={"sitecustomize.py": "OWNER = 1; print(0)"})
    assert done.stdout.split() == ["0", "1"]


def test_a_broken_sitecustomize_is_reported_and_we_still_attach(run):
    done = run(
        BUILD_AN_ENGINE.format(imports="trl, vllm", fail=False),
        patches=["zero3-engine-init"],
        files={"sitecustomize.py": "import not_installed"},
    )
    assert "not_installed" in done.stderr
    assert done.stdout.split() == ["None", "registered"]


def test_an_interpreter_without_the_launcher_says_so_only_if_it_trains(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare/bin/python"
    assert run("pass", python=python).stderr == ""
    done = run("import trl; print('trained')", python=python)
    assert done.stdout == "trained\n"
    assert done.stderr.count("cannot load grpo-launch") == 1


@pytest.mark.parametrize("imports", ["trl, vllm", "vllm, trl"])
def test_the_engine_is_built_without_the_zero3_configuration(run, imports):
    done = run(BUILD_AN_ENGINE.format(imports=imports, fail=False), patches=["zero3-engine-init"])
    assert done.stdout.split() == ["None", "registered"]


def test_the_engine_s_own_failure_passes_through_and_the_configuration_returns(run):
    done = run(BUILD_AN_ENGINE.format(imports="trl, vllm", fail=True), patches=["zero3-engine-init"])
    assert done.stdout.split() == ["None", "raised", "registered"]


def test_a_workaround_that_the_plan_does_not_name_is_not_applied(run):
    assert run(BUILD_AN_ENGINE.format(imports="trl, vllm", fail=False)).stdout.split() == ["registered", "registered"]


def test_a_workaround_that_no_longer_fits_warns_and_the_run_goes_on(run):
    done = run(
        "import trl, vllm; vllm.LLM()",
        patches=["from-a-later-release", "zero3-engine-init"],
        files={"transformers/integrations/deepspeed.py": ""},
    )
    assert done.stdout == "gone\n"
    assert "from-a-later-release failed" in done.stderr
    assert f"{'zero3-engine-init'} failed" in done.stderr


def test_a_hook_fires_once_and_not_for_a_mere_lookup(run):
    script = """
        import importlib, importlib.util
        from grpo_launch.worker.hooks import after_import

        after_import("lazy", lambda module: 1 / 0)
        after_import("lazy", print)
        importlib.util.find_spec("lazy")
        print("found")
        import lazy
    """
    done = run(script, files={"lazy.py": "import sys; sys.modules[__name__] = 'replacement'"})
    assert done.stdout.split() == ["found", "replacement"]
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("existing", [None, ""])
def test_no_empty_entry_puts_the_working_directory_on_the_path(tmp_path, existing):
    assert os.pathsep not in worker_environment(tmp_path, [], existing)["PYTHONPATH"]
