from dataclasses import replace

import pytest

from grpo_launch.config.engine import Engine, EngineArguments, EngineMode
from grpo_launch.estimate.memory.engine import engine_memory
from grpo_launch.units import GIB
from tests.builders import make_machine, make_stack
from tests.model_configs import make_model
from tests.oracles import engine_logs, kv_cache

H100 = make_machine().gpus[0]
COLOCATED = {"gpu_memory_utilization": 0.5, "max_model_len": 2048, "max_num_seqs": 16, "max_num_batched_tokens": 4096}
RELEASES = ["0.7.0", "0.8.5", "0.10.2", "0.12.0", "0.19.0", "0.23.0", "0.32.0", "0.35.0"]


def make_engine(mode=EngineMode.COLOCATE, **arguments):
    defaults = COLOCATED if mode is EngineMode.COLOCATE else {}
    return Engine(mode, EngineArguments.model_construct(**{**defaults, **arguments}), "share", None, None)


def memory_of(model="qwen3-8b", vllm="0.35.0", trl="1.20.0", gpu=H100, others=0, **arguments):
    return engine_memory(make_engine(**arguments), make_model(model), gpu, make_stack(vllm=vllm, trl=trl), others)


@pytest.mark.stack
def test_the_cache_is_what_vllm_plans():
    assert [row for row in kv_cache.rows() if row[1] != row[2]] == []


@pytest.mark.parametrize("log", engine_logs.LOGS, ids=lambda log: "-".join(map(str, log[:4])))
def test_start_ups_that_others_logged(log):
    *setting, weights_gib, pool_gib = log
    memory = engine_logs.planned(*setting)
    assert memory.weights_bytes / GIB == pytest.approx(weights_gib, rel=0.005)
    assert memory.kv_cache_bytes / GIB == pytest.approx(pool_gib, abs=0.25)


@pytest.mark.parametrize(("vllm", "counts"), [("0.7.2", False), ("0.8.5", True), ("0.9.1", False), ("0.35.0", False)])
def test_the_trainer_counts_against_the_share_only_in_early_v1(vllm, counts):
    lost_bytes = memory_of(vllm=vllm).kv_cache_bytes - memory_of(vllm=vllm, others=10 * GIB).kv_cache_bytes
    assert lost_bytes == (10 * GIB if counts else 0)


@pytest.mark.parametrize(("vllm", "share"), [("0.8.5", 0), ("0.9.1", 0.5), ("0.35.0", 0.5)])
def test_the_share_must_be_free(vllm, share):
    assert memory_of(vllm=vllm).required_free_bytes == pytest.approx(share * H100.total_bytes, abs=1)


def test_graphs_come_on_top_of_the_share_until_they_are_estimated():
    before, after = memory_of(vllm="0.19.0"), memory_of(vllm="0.20.0")
    assert before.generating["engine_graphs"] > 0
    assert sum(before.generating.values()) == H100.total_bytes // 2 + before.generating["engine_graphs"]
    assert sum(after.generating.values()) == H100.total_bytes // 2


def test_a_small_batch_leaves_more_for_the_pool():
    small, large = memory_of(vllm="0.10.2"), memory_of(vllm="0.10.2", max_num_seqs=1024)
    assert small.kv_cache_bytes - large.kv_cache_bytes > 5 * GIB  # the sampler sorts 1,024 rows of logits
    assert small.generating["engine_graphs"] < large.generating["engine_graphs"] / 4


def test_only_an_engine_that_compiles_pays_for_graphs_and_a_cold_cache():
    compiled, eager = memory_of(vllm="0.32.0"), memory_of(vllm="0.32.0", enforce_eager=True)
    assert eager.generating["engine_graphs"] == 0
    assert eager.kv_cache_bytes - compiled.kv_cache_bytes > 0.8 * GIB


@pytest.mark.parametrize(
    ("vllm", "beside_trainer", "is_wrong"), [("0.7.2", False, True), ("0.7.2", True, False), ("0.7.3", False, False)]
)
def test_the_profiler_that_measured_the_wrong_gpu(vllm, beside_trainer, is_wrong):
    engine, stack = make_engine(EngineMode.RANK_ZERO, gpu_memory_utilization=0.9), make_stack(vllm=vllm, trl="0.15.2")
    memory = engine_memory(engine, make_model("llama-3.1-8b"), H100, stack, 0, beside_trainer=beside_trainer)
    assert memory.profiles_wrong_gpu == is_wrong
    assert (round(memory.kv_cache_bytes / GIB, 2) == 71.19) == is_wrong  # as logged in huggingface/trl#2688
    assert (sum(memory.generating.values()) > H100.total_bytes) == is_wrong


def test_the_extensible_cache_takes_what_is_free_and_demands_nothing():
    memory = memory_of(mode=EngineMode.SERVER, gpu_memory_utilization=1.0, others=30 * GIB)
    assert memory.required_free_bytes == 0
    assert H100.total_bytes - 33 * GIB < sum(memory.generating.values()) <= H100.total_bytes - 31 * GIB


def test_a_fixed_cache_size_replaces_the_sizing_but_not_the_check():
    memory = memory_of(mode=EngineMode.SERVER, kv_cache_memory_bytes=GIB)
    assert memory.kv_cache_bytes == GIB
    assert memory.required_free_bytes > 70 * GIB
    assert memory_of(vllm="0.9.1", mode=EngineMode.SERVER, kv_cache_memory_bytes=GIB).kv_cache_bytes > 40 * GIB


def test_sleep_frees_weights_and_pool():
    awake, asleep = memory_of(), memory_of(enable_sleep_mode=True)
    assert sum(awake.idle.values()) > 35 * GIB
    assert 0 < sum(asleep.idle.values()) < GIB
    assert sum(asleep.syncing.values()) == sum(asleep.idle.values()) + asleep.weights_bytes
    assert asleep.host_bytes == 0
    level_one = memory_of(vllm="0.10.2", trl="0.24.0", enable_sleep_mode=True)
    assert level_one.host_bytes == level_one.weights_bytes


def test_an_old_gpu_falls_back_to_the_engine_that_profiles_a_whole_request():
    t4 = replace(H100, compute_capability=(7, 5))
    arguments = {"vllm": "0.10.2", "max_model_len": 32768, "max_num_batched_tokens": None}
    old, new = memory_of(gpu=t4, **arguments), memory_of(**arguments)
    # Twice the tokens, and one hidden state fewer for each.
    assert old.generating["engine_activations"] == 2 * new.generating["engine_activations"] - 32768 * 4096 * 2
    assert (old.host_bytes, new.host_bytes) == (4 * GIB, 0)


def test_weights_follow_quantization_and_not_the_checkpoint_dtype():
    full = memory_of().weights_bytes
    assert memory_of("qwen3-8b-fp8").weights_bytes == pytest.approx(8.8 * GIB, rel=0.01)
    assert memory_of(quantization="bitsandbytes").weights_bytes == pytest.approx(6.0 * GIB, rel=0.02)
    float32 = make_model("qwen3-8b", torch_dtype="float32")
    assert engine_memory(make_engine(), float32, H100, make_stack(), 0).weights_bytes == full


def test_a_long_context_lets_a_vision_model_profile_a_video():
    short, long = (memory_of("qwen2.5-vl-7b", max_model_len=tokens) for tokens in (2048, None))
    assert short.kv_cache_bytes < memory_of("qwen2.5-7b").kv_cache_bytes - 2 * GIB
    assert long.generating["engine_activations"] == 7 * short.generating["engine_activations"]


def test_windows_let_more_long_requests_in_only_where_layers_are_grouped():
    def tokens_held(vllm):
        memory = memory_of("gemma-3-1b", vllm, max_model_len=32768)
        return memory.concurrent_requests(32768) * 32768 * memory.kv_bytes_per_token / memory.kv_cache_bytes

    assert tokens_held("0.8.5") <= 1 < 5 < tokens_held("0.10.2")


@pytest.mark.parametrize("share", [0.0, -1.0, 0.01])
def test_a_share_below_the_weights_leaves_no_pool(share):
    memory = memory_of(gpu_memory_utilization=share)
    assert (memory.kv_cache_bytes, memory.kv_tokens, memory.concurrent_requests(1)) == (0, 0, 0)
    assert not memory.holds_one_request()


def test_a_pipeline_stage_holds_its_layers_and_one_end():
    server = {"mode": EngineMode.SERVER, "max_model_len": 2048}
    whole, stage = (memory_of("llama-3.1-8b", **server, pipeline_parallel_size=size) for size in (1, 4))
    end_bytes = 128256 * 4096 * 2
    assert stage.weights_bytes == pytest.approx((whole.weights_bytes - 2 * end_bytes) / 4 + end_bytes, rel=0.01)
    assert stage.kv_bytes_per_token == whole.kv_bytes_per_token // 4
    assert make_engine(**server, tensor_parallel_size=2, pipeline_parallel_size=4).own_gpu_count == 8
