import re
from collections import Counter
from pathlib import Path

import pytest

from grpo_launch.catalog import every_rule, require_known_codes
from grpo_launch.checks.registry import all_rules
from grpo_launch.errors import InputError
from grpo_launch.run.supervise.hang import HANG
from scripts import generate_findings_page
from tests.builders import make_job

CHECKOUT = Path(__file__).parents[1]


def source_in(folder):
    return "".join(path.read_text() for path in (CHECKOUT / folder).rglob("*.py"))


def test_every_rule_that_is_declared_is_listed_under_a_code_of_its_own():
    declared = re.findall(r'\bRule\(\s*"([^"]+)"', source_in("launcher"))
    assert [code for code, count in Counter(declared).items() if count > 1] == []
    assert [rule.code for rule in every_rule()] == sorted(declared)


def test_the_findings_page_is_up_to_date():
    assert generate_findings_page.PAGE.read_text() == generate_findings_page.page(), "run `make findings`"


def test_every_checks_code_is_named_in_a_test():
    named = set(re.findall(r"[\w-]+", source_in("tests")))
    assert [rule.code for rule in all_rules() if rule.code not in named] == []


def test_ignore_knows_the_codes_of_a_run():
    assert HANG not in all_rules()
    require_known_codes([HANG.code], make_job())
    with pytest.raises(InputError, match=f"Did you mean {HANG.code}"):
        require_known_codes([f"{HANG.code}s"], make_job())
