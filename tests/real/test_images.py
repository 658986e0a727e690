"""A tiny vision model with colocated vLLM, and its twin whose prompts lack a placeholder."""

import json
import re

import pytest

from grpo_launch.data import probe_text
from tests.builders import make_job
from tests.cpu_stack import tiny, tiny_vision

COMPLETION_TOKENS = 8
# Prints how long a prompt is to the trainer, to vLLM, and to vLLM without the workaround.
SPY = """
from unittest import mock
import vllm
from vllm.multimodal.processing import BaseMultiModalProcessor as Processor

generate = vllm.LLM.generate

def generate_and_compare(engine, prompts, **options):
    outputs = generate(engine, prompts, **options)
    with mock.patch.object(Processor, "_apply_prompt_updates", Processor._apply_prompt_updates.__wrapped__):
        [unaided] = generate(engine, prompts[:1], **options)
    sent = prompts[0]["prompt_token_ids"]
    print("lengths:", *map(len, (sent, outputs[0].prompt_token_ids, unaided.prompt_token_ids)))
    return outputs

vllm.LLM.generate = generate_and_compare
"""


@pytest.fixture(scope="module")
def project(make_workspace):
    workspace = make_workspace(gpus=1, vllm=True)
    tiny_vision.write_model(workspace.folder / "vision")
    workspace.write("rewards.py", tiny.REWARDS + SPY)
    workspace.write_recipe(
        model_name_or_path="vision",
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=256,
        max_completion_length=COMPLETION_TOKENS,
    )
    return workspace


def write_pictures(project, name, content):
    rows = [{"prompt": [{"role": "user", "content": content}], "images": [tiny_vision.encoded((60, 40))] * 2}] * 8
    return tiny_vision.write_dataset(project.folder / name, rows).name


def test_it_trains_on_the_planned_tokens_and_vllm_sees_the_same(project):
    run = project.launch("recipe.yaml", "--json", "--dataset_name", write_pictures(project, "good", "Which?")).check()
    plan = json.loads(run.stdout)
    assert [each["message"].split()[0] for each in plan["assumptions"]] == ["cpu-build"]  # which the stand-ins need
    planned = probe_text(
        make_job(model_name_or_path=str(project.folder / "vision"), dataset_name=str(project.folder / "good")),
        is_here=True,
    )[0].longest_prompt_tokens
    trained, sampled, unaided = map(int, re.search(r"lengths: (\d+) (\d+) (\d+)", run.output).groups())
    assert planned == trained == sampled < unaided
    assert [step["grad_norm"] > 0 for step in run.steps] == [True, True]


def test_its_twin_is_refused_before_it_trains(project):
    name = write_pictures(project, "bad", [{"type": "image"}, {"type": "text", "text": "Which?"}])
    run = project.launch("recipe.yaml", "--dataset_name", name, "--output_dir", "twin").check(3)
    assert "image-placeholders" in run.output
    assert not run.steps
