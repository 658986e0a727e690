"""Image tokens against transformers' own processors, and what is found about rows with images."""

import io
import json
from pathlib import Path
from random import Random

import datasets
import pytest
from PIL import Image, ImageFile

import grpo_launch
from grpo_launch.checks.registry import CheckContext, run_checks
from grpo_launch.data.image_headers import header_of
from grpo_launch.data.live import live_text
from grpo_launch.facts import Facts
from grpo_launch.models import model_from_config
from grpo_launch.models.families import FAMILIES
from grpo_launch.models.vision import Wrapper
from grpo_launch.planner.basis import Basis
from grpo_launch.planner.planning import make_plan
from tests.builders import findings_of, make_job, make_machine
from tests.cpu_stack.tiny_vision import encoded, load_processor, write_dataset, write_processor
from tests.model_configs import make_config, make_model
from tests.planning import make_facts, plan_of, problems
from tests.text_builders import text_job, text_of, write, write_rows

VISION_TYPES = [name for name, family in FAMILIES.items() if isinstance(family, Wrapper)]
# Limits that small images reach, since the real processors resize every one.
SMALL_LIMITS = {
    "qwen2_vl": {"max_pixels": 200_000},
    "qwen2_5_vl": {"min_pixels": 20_000, "max_pixels": 100_000},
    "qwen3_vl": {"size": {"shortest_edge": 4096, "longest_edge": 150_000}},
    "gemma3": {"size": {"height": 28, "width": 28}},
    "mistral3": {"size": {"longest_edge": 392}},
    "llama4": {"size": {"height": 112, "width": 112}},
}
QWEN = "qwen2.5-vl-3b"
COLOCATED, SERVER = ({"use_vllm": True, "vllm_mode": mode} for mode in ("colocate", "server"))
PART = {"type": "image"}


def asks(content="What is it?", **columns):
    return {"prompt": [{"role": "user", "content": content}], **columns}


def measured(rows, trl="1.20.0", name=QWEN, **keys):
    write_processor(Path("vision"), make_config(name))
    write_dataset(Path("pictures"), rows)
    return text_of(trl, model_name_or_path="vision", dataset_name="pictures", **keys)


def planned(rows, name=QWEN, gpus="1xH100", **keys):
    facts = make_facts(name, gpus)
    return plan_of(Facts(facts.machine, facts.model, text=measured(rows, name=name)), **keys)


@pytest.mark.stack
@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_prompts_are_as_long_as_the_real_processor_makes_them(model_type):
    from trl.data_utils import prepare_multimodal_messages

    random = Random(model_type)

    def image():
        exif = Image.Exif()
        exif[0x0112] = random.choice([1, 1, 3, 6, 8])
        size = [
            random.choice([random.randint(8, 64), 28 * random.randint(1, 20), random.randint(64, 700)]) for _ in "wh"
        ]
        return encoded(size, random.choice(["PNG", "JPEG"]), exif=exif)

    rows = [asks("a" * row, images=[image() for _ in range(random.randint(1, 3))]) for row in range(1, 21)]
    folder = write_processor(Path("vision"), {"model_type": model_type}, image=SMALL_LIMITS.get(model_type, {}))
    dataset = datasets.Dataset.from_parquet(
        str(write_dataset(Path("pictures"), rows) / "train.parquet"), cache_dir="hf"
    )
    processor = load_processor(folder)

    def real_tokens(row):
        messages = prepare_multimodal_messages(row["prompt"], row["images"])
        return len(processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0])

    read = text_of(model_name_or_path="vision", dataset_name="pictures").data.train
    assert sorted(tokens for tokens, count in read.prompts_by_tokens.items() for _ in range(count)) == sorted(
        map(real_tokens, dataset)
    )
    model = model_from_config("vision", {"model_type": model_type})
    assert live_text(text_job(), processing_class=processor, train_dataset=dataset, model=model).data.train == read


@pytest.mark.stack
@pytest.mark.parametrize("use_vllm", [True, False])
def test_a_limit_that_only_the_scripts_processor_has_is_refused_with_vllm(use_vllm):
    config = make_config(QWEN)
    write_processor(Path("vision"), config)
    processor = load_processor(write_processor(Path("own"), config, image={"max_pixels": 256 * 28 * 28}))
    rows = [asks(image=Image.new("L", size)) for size in [(56, 56), (1920, 1080)] * 8]
    job, model = make_job(use_vllm=use_vllm, vllm_mode="colocate"), model_from_config("vision", config)
    text = live_text(job, processing_class=processor, train_dataset=datasets.Dataset.from_list(rows), model=model)
    found = problems(make_plan(job, Facts(make_machine(), model, text=text))).get("image-tokens-differ")
    assert bool(found) is use_vllm
    assert not found or "row 2 of the train split is 252 tokens to the script's processor, but 2,691" in found.message


@pytest.mark.parametrize(("size", "tokens"), [((1920, 1080), "2,691"), ((4032, 3024), "15,552")])
def test_the_plan_names_the_largest_image_and_assumes_nothing(size, tokens):
    plan = planned([asks(image=encoded(each)) for each in [(64, 64)] * 6 + [size] + [(64, 64)] * 9], gpus="1xB200")
    [note] = (finding for finding in plan.findings if finding.code == "largest-image")
    assert f"{size[0]}x{size[1]} in row 7 of the train split, is {tokens} tokens" in note.message
    assert plan.basis is Basis.ESTIMATED
    assert not {"image memory", "prompt lengths"} & {each.check for each in plan.skipped}


def test_the_example_recipe_is_ready_on_its_own_images():
    write_processor(Path("Qwen/Qwen2.5-VL-3B-Instruct"), make_config(QWEN))
    Path("recipes").symlink_to(Path(__file__).parents[2] / "recipes")
    plan = grpo_launch.plan("recipes/qwen2.5-vl-3b-images-80gb.yaml", gpus="1xA100-80GB", stack={"trl": "1.20.0"})
    assert (plan.verdict, plan.basis) == ("ready", Basis.ESTIMATED)
    assert all(finding.workaround for finding in problems(plan).values())
    assert [row.tokens for row in plan.budget.lengths.image_rows] == [(448 // 28) ** 2] * 8


def test_the_pixels_of_a_whole_generation_are_budgeted_and_one_outlier_only_for_its_group():
    def pixel_bytes(sizes):
        keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 32, "num_generations": 8}
        plan = planned([asks(image=encoded(size)) for size in sizes], fix="none", **keys)
        return plan.budget.trainer.phases["backward"]["pixels"]

    patch_bytes = 3 * 2 * 14 * 14 * 4
    assert pixel_bytes([(1920, 1080)] * 8) == 64 * 4 * 2691 * patch_bytes
    assert pixel_bytes([(1920, 1080)] + [(56, 56)] * 8) == 4 * (8 * 2691 + 56 * 4) * patch_bytes


@pytest.mark.parametrize(
    ("row", "code", "said"),
    [
        (asks([PART], images=[encoded((64, 64))] * 2), "image-placeholders", "2 images and 1 placeholder"),
        (asks([PART], photo="cat.png"), "image-placeholders", "0 images and 1 placeholder"),
        (asks("<|image_pad|>?", image=encoded((64, 64))), "image-placeholders", "1 image and 2 placeholders"),
        (asks(image={"bytes": b"<html>", "path": None}), "unusable-image", "no format"),
        (asks(image=encoded((1000, 4))), "unusable-image", "1000x4"),
    ],
)
def test_a_row_that_would_stop_the_run_is_refused(row, code, said):
    finding = problems(planned([row] * 16))[code]
    assert finding.blocks
    assert said in finding.message


@pytest.mark.parametrize(
    ("trl", "name", "side", "keys", "code", "outcome"),
    [
        ("0.24.0", QWEN, 896, {"max_prompt_length": 512}, "image-truncated", "refuses"),
        ("0.24.0", QWEN, 448, {"max_prompt_length": 512}, "image-truncated", None),
        ("1.20.0", "llama-4-scout", 400, {}, "tiled-images", "refuses"),
        ("1.20.0", "llama-4-scout", 336, {}, "tiled-images", None),
        ("1.20.0", QWEN, 64, COLOCATED, "images-expanded-twice", "is worked around"),
        ("1.20.0", QWEN, 64, SERVER, "images-expanded-twice", None),
        ("1.10.0", QWEN, 64, SERVER, "images-expanded-twice", "warns"),
        ("1.20.0", "gemma-3-4b", 64, COLOCATED, "vision-tower-sync", "is worked around"),
        ("1.20.0", "gemma-3-4b", 64, SERVER, "vision-tower-sync", "refuses"),
        ("1.20.0", QWEN, 64, SERVER, "vision-tower-sync", None),
    ],
)
def test_what_a_release_does_with_images(trl, name, side, keys, code, outcome):
    facts = Facts(make_machine(), make_model(name), text=measured([asks(image=encoded((side, side)))], trl, name))
    found = findings_of(run_checks(CheckContext(text_job(trl, **keys), facts)))
    outcomes = [
        "is worked around" if f.workaround else "refuses" if f.blocks else "warns" for f in found if f.code == code
    ]
    assert outcomes == [outcome] * bool(outcome)


def test_images_for_a_model_that_takes_none_are_refused():
    facts = Facts(make_machine(), make_model(), text=measured([asks(image=encoded((64, 64)))] * 16))
    assert problems(plan_of(facts))["images-without-vision"].blocks


def test_an_image_in_a_file_is_read_again_when_it_changes():
    write_processor(Path("vision"), make_config(QWEN))
    write_rows([asks([{"type": "image", "image": "cat.png"}])])
    text = text_of(model_name_or_path="vision")
    assert (text.data.train.flawed[0].flaw, text.longest_prompt_tokens) == ("absent-image", None)
    for side in (2, 3):
        write("cat.png", encoded((28 * side,) * 2)["bytes"])
        assert text_of(model_name_or_path="vision").heaviest_rows[0].tokens == side**2


@pytest.mark.parametrize("settings", [{"patch_size": 0}, {"size": "large"}, {"do_resize": False}])
def test_settings_that_are_not_understood_leave_the_length_unknown(settings):
    measured([asks(image=encoded((64, 64)))])
    write("vision/preprocessor_config.json", json.dumps(settings))
    assert text_of(model_name_or_path="vision", dataset_name="pictures").longest_prompt_tokens is None


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "TIFF", "BMP"])
def test_no_image_is_decoded(format, monkeypatch):
    stored = encoded((50, 30), format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
    assert header_of({"bytes": io.BytesIO(stored["bytes"])}).size == (50, 30)
