import json

from packaging.version import Version

from grpo_launch.upstream.compatibility import known_releases
from scripts.generate_stack_tables import EXTRAS, RELEASES_PAGE, bounds_in, table_text, with_known_releases


def test_a_table_holds_only_what_changed():
    text = table_text({Version("1"): {"a": 1, "b": 2}, Version("2"): {"a": 1, "b": 2}, Version("3"): {"a": 3}})
    assert json.loads(text) == {"1": {"a": 1, "b": 2}, "2": {}, "3": {"a": 3, "b": None}}


def test_the_page_of_releases_follows_the_tables():
    page = RELEASES_PAGE.read_text()
    assert with_known_releases(page) == page
    assert with_known_releases("TRL 0.14.0 to 0.15.2.") == f"TRL 0.14.0 to {known_releases('trl')[-1]}."


def test_bounds_are_those_of_linux_and_of_each_package_s_own_extra():
    lines = [
        "transformers>=4.56",
        'transformers!=5.1.0; extra == "deepspeed"',
        'vllm==0.10.2; extra == "vllm"',
        'torch==2.0; sys_platform == "darwin"',
        "rich>=1",
    ]
    assert bounds_in(lines, EXTRAS) == {"transformers": ">=4.56", "vllm": "==0.10.2"}
