import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_launch.errors import InputError
from grpo_launch.estimate.memory.engine import engine_memory
from grpo_launch.facts.model import Mixer, Role
from grpo_launch.models import model_from_config
from grpo_launch.models.families import FAMILIES
from tests.builders import make_job, make_machine
from tests.model_configs import CONFIGS, make_config, make_model
from tests.oracles import parameters

LAYER_TYPES = {"sliding_attention": "sliding", "chunked_attention": "chunked", "linear_attention": "linear"}


@pytest.mark.stack
@pytest.mark.parametrize("name", parameters.CASES)
def test_tensors_and_layers_are_those_that_transformers_builds(name):
    model = model_from_config(name, parameters.CASES[name])
    reference = parameters.reference_model(parameters.CASES[name])

    assert model.estimate_reason is None
    assert model.parameters == reference.num_parameters()
    assert parameters.planned_sizes(model) == parameters.Counter(each.numel() for each in reference.parameters())
    names = [name for name, _ in reference.named_parameters()]
    for tensor in model.tensors:  # LoRA's targets are matched against these names
        assert not tensor.is_linear or any(name.endswith(f".{tensor.name}") for name in names), tensor.name
    layer_types = getattr(reference.config.get_text_config(), "layer_types", None)
    if layer_types and model.layers[0].mixer is not Mixer.LATENT:
        assert [layer.mixer for layer in model.layers] == [LAYER_TYPES.get(kind, "full") for kind in layer_types]


@pytest.mark.parametrize(
    ("name", "count"), [("gpt2", 124_439_808), ("llama-3.1-8b", 8_030_261_248), ("qwen2.5-0.5b", 494_032_768)]
)
def test_published_parameter_counts(name, count):
    assert make_model(name).parameters == count


def test_a_window_that_is_switched_off_is_no_window():
    model = make_model("qwen2.5-7b")
    assert model.window_tokens is None
    assert {layer.mixer for layer in model.layers} == {Mixer.FULL}


def test_both_spellings_of_dtype_and_rope_are_read():
    rope = {"rope_type": "linear", "factor": 2.0}
    old = make_model("qwen3-8b", torch_dtype="float16", rope_scaling=rope)
    new = make_model("qwen3-8b", torch_dtype=None, dtype="float16", rope_parameters=rope)
    assert old.checkpoint_dtype == new.checkpoint_dtype == "float16"
    assert old.config["rope_scaling"] == new.config["rope_scaling"]
    assert new.config["rope_scaling"]["factor"] == 2


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"load_in_4bit": True}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}},
            },
            4.5,
        ),
    ],
)
def test_quantization_packs_projections_and_nothing_else(quantization, bits):
    model = make_model("qwen3-8b", quantization_config=quantization)
    assert model.estimate_reason is None
    assert model.packing.bits == bits
    for tensor in model.tensors:
        assert model.packing.covers(tensor) == tensor.name.endswith("_proj.weight")


def test_mxfp4_packs_only_the_experts():
    model = make_model("gpt-oss-20b")
    packed = {tensor.name for tensor in model.tensors if model.packing.covers(tensor)}
    assert packed == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "novel"}, "novel"),
        ({"model_type": "uneven", "intermediate_size": [64, 14336], "num_attention_heads": None}, "uneven"),
        ({"quantization_config": {"quant_method": "ternary"}}, "ternary"),
        ({"model_type": "seeing", "text_config": CONFIGS["llama-3.1-8b"], "vision_config": {"depth": 2}}, "seeing"),
    ],
)
def test_what_is_not_known_is_a_stated_estimate(changes, named):
    model = make_model("llama-3.1-8b", **changes)
    assert named in model.estimate_reason
    text_parameters = sum(each.elements * each.count for each in model.tensors if each.role is not Role.VISION)
    assert text_parameters == make_model("llama-3.1-8b").parameters
    assert model.has_vision == ("vision_config" in changes)


@pytest.mark.stack
@pytest.mark.parametrize("name", parameters.ESTIMATED_CASES)
def test_an_estimate_from_the_config_alone_is_near_what_transformers_builds(name):
    model = model_from_config(name, parameters.ESTIMATED_CASES[name])
    reference = parameters.reference_model(parameters.ESTIMATED_CASES[name])

    assert model.estimate_reason
    assert 0.9 < model.parameters / reference.num_parameters() < 1.2
    names = [name for name, _ in reference.named_parameters()]
    attending = sum(name.endswith(("self_attn.q_proj.weight", "mixer.q_proj.weight")) for name in names)
    assert len(model.layers) - model.layers_by_mixer.get(Mixer.LINEAR, 0) == attending


def test_experts_per_token_are_read_in_other_spellings():
    assert model_from_config("gemma", parameters.ESTIMATED_CASES["gemma4 with experts"]).experts_per_token == 8


def test_latent_attention_among_linear_layers_is_cached_as_latents():
    kinds = ["linear_attention"] * 26 + ["full_attention"]
    model, job = make_model("deepseek-v2-lite", model_type="novel", layer_types=kinds), make_job()
    assert engine_memory(job.engine, model, make_machine().gpus[0], job.stack, 0).kv_bytes_per_token == (512 + 64) * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": "big"},
        {"hidden_size": True},
        {"num_hidden_layers": 0},
        {"num_hidden_layers": 10**9},
        {"vocab_size": -1},
        {"num_key_value_heads": 5},
        {"layer_types": ["full_attention"]},
        {"rope_scaling": "yarn"},
        {"model_type": None},
        {"is_encoder_decoder": True},
    ],
    ids=str,
)
def test_nonsense_is_an_error_that_names_the_key(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        make_model("qwen3-8b", **changes)


KEYS = sorted(
    {key for config in CONFIGS.values() for key in config}
    | {key for family in FAMILIES.values() for key in getattr(family, "defaults", ())}
    | {"layer_types", "moe_layers", "mlp_only_layers", "rope_parameters", "mlp_layer_types", "model_max_length"}
    | {"hybrid_override_pattern", "attn_layer_period", "hidden_size_per_layer_input", "audio_config"}
)
VALUES = st.sampled_from([None, 0, 1, -1, 3, 2.5, float("nan"), 10**30, True, "", "x", [], [1], {}, {"factor": "x"}])


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(CONFIGS)), st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_config_is_either_refused_or_can_be_budgeted(name, changes):
    try:
        model = model_from_config(name, make_config(name, **changes))
    except InputError:
        return
    job = make_job()
    memory = engine_memory(job.engine, model, make_machine().gpus[0], job.stack, 0)
    assert memory.weights_bytes > 0
    assert memory.concurrent_requests(100) <= memory.kv_blocks
