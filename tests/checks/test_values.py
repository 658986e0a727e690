import pytest

from tests.checks.judging import corrected, findings_for, job_on, only_finding


@pytest.mark.parametrize(
    ("written", "result"),
    [
        ({"save_strategy": False}, {"save_strategy": "no"}),
        ({"reward_funcs": "accuracy_reward"}, {"reward_funcs": ["accuracy_reward"]}),
        ({"lr_scheduler_kwargs": {"min_lr": "1e-7"}}, {"lr_scheduler_kwargs": {"min_lr": 1e-7}}),
        ({"env": None}, {}),
    ],
)
def test_what_trl_would_misread_is_rewritten(written, result):
    assert corrected(job_on(**written), "misread-value") == result


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [("vllm_mode", "colocated", "colocate"), ("dtype", "bf16", "bfloat16"), ("dtype", "torch.float16", "float16")],
)
def test_a_near_choice_is_suggested(name, written, meant):
    finding = only_finding(job_on(**{name: written}), "bad-value")
    assert (finding.correction, finding.suggestion.sets) == (None, {name: meant})


def test_a_ratio_of_warm_up_goes_back_to_its_old_key():
    assert corrected(job_on("0.26", warmup_steps=0.1), "bad-value") == {"warmup_ratio": 0.1}


@pytest.mark.parametrize("env", [["HF_TOKEN=hunter2"], {"HF_TOKEN": ["hunter2"]}, {"HF_TOKEN=hunter2": None}])
def test_a_misshapen_env_is_refused_without_showing_its_values(env):
    assert "hunter2" not in repr(only_finding(job_on(env=env), "bad-value"))


def test_names_that_fail_only_as_the_model_loads():
    assert corrected(job_on(dtype="half"), "bad-value") == {"dtype": "float16"}
    assert "flash_attention_2" in only_finding(job_on(attn_implementation="flash_attn_2"), "bad-value").help
    assert findings_for(job_on(attn_implementation="kernels-community/flash-attn3")) == []


def test_token_ids_that_came_through_json_are_numbers_again():
    fixed = corrected(job_on(use_vllm=True, generation_kwargs={"logit_bias": {"7": -100}}), "misread-value")
    assert fixed["generation_kwargs"] == {"logit_bias": {7: -100}}
