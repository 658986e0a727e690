import pytest

from tests.explain.logs import explained


@pytest.mark.parametrize(
    ("log", "code", "advice"),
    [
        ("AttributeError: 'Llama' object has no attribute 'warnings_issued'", "unsupported-versions", "trl 0.27.2 or"),
        ("ImportError: cannot import name 'GuidedDecodingParams' from 'vllm'", "unsupported-versions", "before 0.12"),
        (
            "TypeError: Trainer.__init__() got an unexpected keyword argument 'processing_class'",
            "unsupported-versions",
            "transformers 4.46 or later",
        ),
        (
            "RuntimeError: Failed to import trl.trainer.grpo_trainer because of:\nNo module named 'weave'",
            "unsupported-versions",
            "trl 0.29",
        ),
        ("ImportError: cannot import name 'FSDPModule' from 'torch.distributed'", "unsupported-versions", "torch 2.6"),
        ("UnboundLocalError: local variable 'reward_model' referenced before", "reward-funcs-ignored", "trl 0.20"),
    ],
)
def test_an_excerpt_of_a_fault_between_releases_names_the_one_to_take(log, code, advice):
    [finding] = explained(f"{log}\n")
    assert finding.code == code
    assert advice in finding.help
