"""A script's imports from TRL, against the release in use."""

import importlib
import importlib.metadata
from pathlib import Path

import pytest

from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.planner.plan import Verdict
from grpo_launch.planner.planning import make_plan
from grpo_launch.script import examine_script
from grpo_launch.upstream.trl.exports import is_in_folder, is_in_release
from tests.builders import make_recipe, make_stack
from tests.planning import make_facts, problems

GONE = "from trl import get_kbit_device_map"


@pytest.fixture
def plan_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(files, **versions):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        stack = make_stack(**versions)
        script = examine_script(Script("train.py", is_module=False), stack, installed=False)
        return make_plan(Job(make_recipe(), stack, script), make_facts())

    return plan


def test_an_import_that_a_package_of_the_project_makes_is_refused_with_its_place(plan_script):
    """As open-r1's is."""
    files = {
        "train.py": "from open_r1.utils.callbacks import get_callbacks",
        "src/open_r1/__init__.py": "",
        "src/open_r1/utils/__init__.py": "from .model_utils import get_model",
        "src/open_r1/utils/callbacks.py": "",
        "src/open_r1/utils/model_utils.py": f"import torch\n{GONE}, ModelConfig",
    }
    plan = plan_script(files)
    assert plan.verdict is Verdict.REFUSED
    finding = problems(plan)["import-fails"]
    assert finding.message.startswith("model_utils.py:2 imports get_kbit_device_map from trl, which trl 1.")
    assert "import-fails" not in problems(plan_script(files, trl=finding.help.partition("==")[2]))


@pytest.mark.parametrize(
    "text",
    ["import trl.extras.vllm_client", "from trl.trainer.utils import gone", f"if __name__ == '__main__': {GONE}"],
)
def test_an_import_that_is_sure_to_fail_is_found(plan_script, text):
    assert "import-fails" in problems(plan_script({"train.py": text}))


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": f"try:\n    {GONE}\nexcept ImportError:\n    pass"},
        {"train.py": f"import trl\nif hasattr(trl, 'x'):\n    {GONE}"},
        {"train.py": f"def unused():\n    {GONE}"},
        {"train.py": f"import trl\ntrl.get_kbit_device_map = print\n{GONE}"},
        {"train.py": "import shim\n" + GONE, "shim.py": "import trl\ntrl.get_kbit_device_map = print"},
        {"train.py": GONE, "trl/__init__.py": "get_kbit_device_map = print"},
        {"train.py": "try:\n    import old\nexcept ImportError:\n    pass", "old.py": GONE},
        {"train.py": "from trl import rewards, __version__\nfrom trl.trainer.sft_trainer import pad"},
    ],
)
def test_an_import_that_is_guarded_or_provided_for_is_not_held_against_a_script(plan_script, files):
    assert "import-fails" not in problems(plan_script(files))


@pytest.mark.stack
def test_whatever_the_installed_trl_offers_is_known_to_exist():
    trl = importlib.import_module("trl")
    folder, release = Path(trl.__file__).parent, make_stack(trl=importlib.metadata.version("trl")).versions["trl"]
    for name in [*trl.__all__, "no_such_name"]:
        assert is_in_release("trl", name, release) == is_in_folder("trl", name, folder) == (name in trl.__all__), name
