import pytest

from grpo_launch.facts.machine import Builds
from grpo_launch.findings import Severity
from tests.machines import PACKAGES, facts_on, found, skipped

FLASH = {"attn_implementation": "flash_attention_2"}


def without(package, **fields):
    return facts_on(packages={name: version for name, version in PACKAGES.items() if name != package}, **fields)


@pytest.mark.parametrize(
    ("package", "keys"),
    [
        ("trl", {}),
        ("vllm", {}),
        ("deepspeed", {"launch": {"strategy": "zero2"}}),
        ("peft", {"use_peft": True}),
        ("bitsandbytes", {"optim": "paged_adamw_8bit"}),
        ("liger-kernel", {"use_liger_kernel": True}),
        ("flash-attn", FLASH),
        ("wandb", {"report_to": "wandb"}),
        ("comet-ml", {"report_to": ["comet_ml"]}),
    ],
)
def test_a_package_that_the_job_needs_must_be_installed(package, keys):
    finding = found("missing-package", without(package), **keys)
    assert finding.blocks
    assert f"pip install {package}" in finding.help
    assert not found("missing-package", facts_on(packages={package: "1.0", **PACKAGES}), **keys)


@pytest.mark.parametrize(("package", "keys"), [("kernels", FLASH), ("tensorboardx", {"report_to": "tensorboard"})])
def test_another_package_may_serve(package, keys):
    assert not found("missing-package", facts_on(packages={package: "1.0", **PACKAGES}), **keys)


def test_a_list_that_only_names_releases_misses_nothing():
    facts = facts_on(packages={"trl": "1.20.0"}, packages_are_complete=False)
    assert not found("missing-package", facts)
    assert "installed packages" in skipped(facts)


def test_a_flash_attn_for_another_torch_is_an_error_only_where_it_is_asked_for():
    builds = Builds("cuda", (13, 0), flash_attn_missing_symbol="_ZN3c105ErrorC2")
    facts = facts_on(builds=builds, packages={**PACKAGES, "flash-attn": "2.8.3"})
    assert found("flash-attn-abi", facts, **FLASH).blocks
    assert found("flash-attn-abi", facts).severity is Severity.WARNING
    assert not found("flash-attn-abi", facts_on(), **FLASH)
