import pytest

from grpo_launch.errors import InputError
from grpo_launch.upstream.compatibility import CORE_PACKAGES, conflicts_in, known_releases, resolve_stack


@pytest.mark.parametrize(
    ("named", "package", "release"),
    [
        ({}, "transformers", "5.25.1"),  # not the newest, which the newest vLLM excludes
        ({"vllm": "0.7.2"}, "trl", "0.16.1"),
        ({"vllm": "0.7.2"}, "torch", "2.5.1"),
        ({"trl": "0.25.0"}, "vllm", "0.10.2"),
        ({"trl": "0.25.0", "vllm": "0.12.0"}, "transformers", "4.57.6"),
        ({"vllm": "0.99"}, "trl", str(known_releases("trl")[-1])),  # not an old one that merely sets no upper bound
        ({"trl": "0.16.0.dev0"}, "vllm", "0.7.2"),
    ],
)
def test_a_package_left_out_takes_the_newest_release_allowed(named, package, release):
    stack = resolve_stack(named)
    assert str(stack.versions[package]) == release
    assert stack.stated == set(named)
    assert tuple(stack.versions) == CORE_PACKAGES


@pytest.mark.parametrize("package", ["trl", "vllm"])
def test_every_known_release_has_a_stack_without_conflicts(package):
    """Unless it is a vLLM that no TRL has been tested with yet."""
    for release in known_releases(package):
        stack = resolve_stack({package: str(release)})
        is_ahead = package == "vllm" and stack.versions["trl"] == known_releases("trl")[-1]
        assert not [one for one in conflicts_in(stack.versions) if one.is_fatal(stack) or not is_ahead], release


@pytest.mark.parametrize(
    ("named", "advice"), [({"vlm": "0.8"}, "Did you mean vllm"), ({"trl": ">=1"}, "trl=1."), ({"trl": ""}, "trl=1.")]
)
def test_a_bad_name_or_version_is_bad_input(named, advice):
    with pytest.raises(InputError, match=advice):
        resolve_stack(named)
