import re
from pathlib import Path

import pytest

import grpo_launch
from grpo_launch.config.settings import Settings
from grpo_launch.upstream.keys import every_key_name
from grpo_launch.upstream.ranges import RANGES
from grpo_launch.upstream.trl.settings import CONSTRAINTS
from tests.builders import make_job


def test_a_key_of_another_release_is_none_but_a_misspelt_one_fails():
    assert make_job(max_prompt_length=64).value("max_prompt_length") is None
    with pytest.raises(KeyError, match="max_promt_length"):
        make_job(max_promt_length=64).value("max_promt_length")


def test_every_key_that_our_code_asks_for_exists():
    source = "".join(path.read_text() for path in Path(grpo_launch.__file__).parent.rglob("*.py"))
    asked = set(re.findall(r"""\b(?:value|v)\(["'](\w+)["']\)""", source))
    assert "use_vllm" in asked
    assert (
        not {*asked, *RANGES, *Settings.model_fields, *(key for rule in CONSTRAINTS for key in rule.keys)}
        - every_key_name()
    )
