import pytest

from grpo_launch.config.sharding import Strategy
from grpo_launch.findings import Change
from tests.builders import make_recipe
from tests.reading import read, write, write_accelerate

USERS_JSON = {
    "gradient_accumulation_steps": 4,
    "train_micro_batch_size_per_gpu": 4,
    "wall_clock_breakdown": True,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1000,
        "stage3_prefetch_bucket_size": "auto",
        "offload_optimizer": {"device": "nvme", "nvme_path": "/fast"},
        "offload_param": {"device": "cpu"},
    },
}


def corrected(job, **launch):
    return job.changed(Change("", {f"launch.{name}": value for name, value in launch.items()})).sharding


@pytest.mark.parametrize(
    ("name", "strategy", "offload"),
    [
        ("ddp", "ddp", "none"),
        ("zero2", "zero2", "none"),
        ("zero3", "zero3", "none"),
        ("zero3_offload", "zero3", "all"),
        ("fsdp2", "fsdp2", "none"),
    ],
)
def test_our_files_are_found_from_anywhere_and_equal_the_strategy_of_their_name(name, strategy, offload):
    # A file cannot follow the release, so it holds what is safe on all of them.
    on_every_rank = "--launch.fsdp.fsdp_cpu_ram_efficient_loading false"
    by_name = read(f"r.yaml --launch.strategy {strategy} --launch.offload {offload} {on_every_rank}")
    assert read(f"r.yaml --config_file configs/{name}.yaml").sharding == by_name.sharding


def test_the_users_own_configs_folder_comes_first():
    write_accelerate("configs/zero3.yaml", deepspeed_config={"zero_stage": 1})
    assert read("r.yaml --config_file configs/zero3.yaml").sharding.strategy is Strategy.ZERO1


@pytest.mark.parametrize(
    ("keys", "versions", "strategy", "offload"),
    [
        ({"deepspeed": "d.json"}, {}, Strategy.ZERO3, "all"),
        ({"deepspeed": USERS_JSON}, {}, Strategy.ZERO3, "all"),
        ({"deepspeed": '{"zero_optimization": {"stage": 2, "cpu_offload": true}}'}, {}, Strategy.ZERO2, "optimizer"),
        ({"fsdp": "full_shard auto_wrap offload"}, {"transformers": "4.57.6"}, Strategy.FSDP1, "all"),
        ({"fsdp": True}, {}, Strategy.FSDP2, "none"),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, {}, Strategy.FSDP1, "none"),
        ({"accelerate_config": "zero3"}, {}, Strategy.ZERO3, "none"),
    ],
)
def test_the_recipes_own_keys_choose_the_strategy(keys, versions, strategy, offload):
    write("d.json", USERS_JSON)
    write("r.yaml", make_recipe(**keys))
    sharding = read("r.yaml", **versions).launcher_config.sharding
    assert (sharding.strategy, sharding.offload) == (strategy, offload)


def test_a_lower_stage_keeps_what_still_applies():
    write("d.json", USERS_JSON)
    sharding = corrected(read("r.yaml --deepspeed d.json"), strategy="zero2")
    assert sharding.offload == "optimizer"
    assert sharding.deepspeed["wall_clock_breakdown"]
    assert sharding.deepspeed["zero_optimization"] == {
        "stage": 2,
        "reduce_bucket_size": 1000,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/fast"},
    }


def test_batch_values_that_agree_follow_later_corrections():
    write("d.json", USERS_JSON)
    config = read("r.yaml --deepspeed d.json --gradient_accumulation_steps 2").sharding.deepspeed
    assert (config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"]) == ("auto", 4)


def test_inline_settings_keep_deepspeeds_large_buckets_until_the_stage_changes():
    write_accelerate(deepspeed_config={"zero_stage": 2, "offload_param_device": "cpu"})
    job = read("r.yaml --config_file a.yaml")
    assert job.sharding.offload == "none"
    assert "reduce_bucket_size" not in job.sharding.deepspeed["zero_optimization"]
    zero = corrected(job, strategy="zero3").deepspeed["zero_optimization"]
    assert zero["reduce_bucket_size"] == "auto"
    assert zero["stage3_gather_16bit_weights_on_model_save"]
    assert "offload_param" not in zero


def test_numbers_that_yaml_reads_as_text():
    write_accelerate(deepspeed_config={"zero_stage": "3", "zero3_save_16bit_model": "True"})
    job = read("r.yaml --config_file a.yaml")
    assert job.sharding.strategy is Strategy.ZERO3
    assert job.sharding.deepspeed["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] is True
    write("r.yaml", "deepspeed: {zero_optimization: {stage: 2, reduce_bucket_size: 5e8}}")
    assert read("r.yaml").sharding.deepspeed["zero_optimization"]["reduce_bucket_size"] == 5e8


def test_fsdp1_becomes_fsdp2_with_its_wrapping():
    fsdp = {"fsdp_sharding_strategy": "FULL_SHARD", "fsdp_transformer_layer_cls_to_wrap": "Block"}
    write_accelerate(distributed_type="FSDP", fsdp_config=fsdp)
    config = corrected(read("r.yaml --config_file a.yaml"), strategy="fsdp2", offload="all").fsdp
    assert (config["fsdp_version"], config["fsdp_offload_params"]) == (2, True)
    assert config["fsdp_transformer_layer_cls_to_wrap"] == "Block"
    assert "fsdp_sharding_strategy" not in config
