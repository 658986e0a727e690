import json

from packaging.version import Version

from scripts.generate_stack_tables import EXTRAS, bounds_in, table_text


def test_a_table_holds_only_what_changed():
    text = table_text({Version("1"): {"a": 1, "b": 2}, Version("2"): {"a": 1, "b": 2}, Version("3"): {"a": 3}})
    assert json.loads(text) == {"1": {"a": 1, "b": 2}, "2": {}, "3": {"a": 3, "b": None}}


def test_bounds_are_those_of_linux_and_of_each_package_s_own_extra():
    lines = [
        "transformers>=4.56",
        'transformers!=5.1.0; extra == "deepspeed"',
        'vllm==0.10.2; extra == "vllm"',
        'torch==2.0; sys_platform == "darwin"',
        "rich>=1",
    ]
    assert bounds_in(lines, EXTRAS) == {"transformers": ">=4.56", "vllm": "==0.10.2"}
