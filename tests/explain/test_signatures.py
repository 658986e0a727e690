# ruff: noqa: E501 - upstream's messages stand whole, one to a line
import pytest

from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.explain import gpu_overflow
from grpo_launch.explain.signatures import SIGNATURES
from grpo_launch.findings import Severity
from grpo_launch.units import GIB
from tests.explain.logs import FINISH, OVERFLOW, STEP, errors, explained, torchrun_ends, traceback

# Upstream's words, the code that they mean, and a figure of theirs that the message must keep.
RAISED = [
    (OVERFLOW, "out-of-memory", "4.50 GiB"),
    ("ValueError: The model's max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (9120).", "kv-cache-too-small", "holds 9120"),
    ("ValueError: To serve at least one request with the model's max seq len (40960), (4.38 GiB KV cache is needed, which is larger than the available KV cache memory (1.20 GiB).", "kv-cache-too-small", "has 1.20 GiB"),
    ("ValueError: No available memory for the cache blocks.", "kv-cache-too-small", "nothing"),
    ("ValueError: Free memory on device cuda:0 (20.1/79.19 GiB) on startup is less than desired GPU memory utilization (0.9, 71.27 GiB).", "engine-share-not-free", "only 20.1"),
    ("ValueError: The decoder prompt (length 1300) is longer than the maximum model length of 1024.", "prompt-too-long", "1300 tokens"),
    ("ValueError: Prompt length of 1300 is longer than the maximum model length of 1024.", "prompt-too-long", "limit of 1024"),
    ("ValueError: User-specified max_model_len (9000) is greater than the derived max_model_len (8192)", "length-exceeds-context", "9000"),
    ("vllm.exceptions.VLLMValidationError: This model's maximum context length is 10 tokens. However, your prompt contains 33 input tokens", "prompt-too-long", "33 tokens does not fit"),
    ("Exception: Request failed: 400, This model's maximum context length is 10 tokens.", "prompt-too-long", "10 tokens"),
    ("ValueError: Token id 151700 is out of vocabulary", "token-id-out-of-vocabulary", "151700"),
    ("ValueError: Total number of attention heads (14) must be divisible by tensor parallel size (4).", "tensor-parallel-indivisible", "14"),
    ("ValueError: invalid literal for int() with base 10: 'MIG-4f2c'", "mig-slice", "UUID"),
    ("ValueError: Model architectures ['NovelForCausalLM'] are not supported for now.", "architecture-unsupported", "Novel"),
    ("ConnectionError: The vLLM server can't be reached at 0.0.0.0:8000 after 240.0 seconds.", "server-does-not-answer", "0.0.0.0:8000"),
    ("ValueError: generation_batch_size (28) must be divisible by num_generations (8).", "batch-not-divisible", "28"),
    ("ValueError: The global train batch size (3 x 2) must be evenly divisible by the number of generations per prompt (4).", "batch-not-divisible", "3 x 2"),
    ("ValueError: The global eval batch size (2 * 3) must be divisible by num_generations (8).", "eval-batch-not-divisible", "2 * 3"),
    ("TypeError: GRPOConfig.__init__() got an unexpected keyword argument 'vllm_device'", "unknown-key", "vllm_device"),
    ("AssertionError: no_sync context manager is incompatible with gradient partitioning logic", "deepspeed-no-sync", "no_sync"),
    ("KeyError: 'prompt'", "prompt-column-missing", "prompt"),
    ("IndexError: index out of range in self", "tokenizer-exceeds-embedding", "token id"),
    ("ModuleNotFoundError: No module named 'peft'", "missing-package", "peft"),
    ("ModuleNotFoundError: No module named 'vllm.worker'", "unsupported-versions", "vllm.worker"),
    ("ImportError: cannot import name 'GuidedDecodingParams' from 'vllm.sampling_params'", "unsupported-versions", "Guided"),
    ("ImportError: /env/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN3c105ErrorC2", "flash-attn-abi", "_ZN3c10"),
    ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "gpu-too-old", "Ampere"),
    ("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).", "driver-too-old", "12040"),
    ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "gpu-not-in-build", "kernel image"),
    ("RuntimeError: CUDA error: invalid device ordinal", "not-enough-gpus", "not there"),
    ("RuntimeError: Error building extension 'cpu_adam'", "offload-compiler", "cpu_adam"),
    ("OSError: [Errno 28] No space left on device", "disk-too-small", "No space"),
    ("RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598", "disk-too-small", "full disk"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000 bytes.", "host-memory", "8000000000"),
    ("torch.distributed.DistNetworkError: The server socket has failed to listen. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE", "port-in-use", "port 29500"),
    ("torch.distributed.DistNetworkError: The client socket has timed out after 600000ms while trying to connect to (node1, 29500).", "rendezvous-failed", "node1"),
    ("RuntimeError: probability tensor contains either `inf`, `nan` or element < 0", "diverged", "nan"),
    ("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.5\nncclSystemError: System call failed", "nccl-failure", "2.27.5"),
    ("ValueError: Your setup doesn't support bf16/gpu. You need to assign use_cpu if you want to train the model on CPU.", "not-enough-gpus", "bf16"),
    ("RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.", "idle-vision-tower", "no gradient"),
    ("RuntimeError: 'weight' must be 2-D", "weights-left-sharded", "sharded"),
    ("ValueError: Attempting to unscale FP16 gradients.", "float16-gradients", "FP16"),
    ("RuntimeError: aten.add_.Tensor: got mixed torch.Tensor and DTensor", "fsdp-unsupported", "DTensor"),
    ("RuntimeError: CUDA Error: invalid argument at /workspace/csrc/cumem_allocator.cpp:187", "sleep-crashed", "invalid argument"),
    ("RuntimeError: CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62", "out-of-memory", "ran out"),
    ("ValueError: Target modules {'c_attn'} not found in the base model.", "adapter-targets", "c_attn"),
    ("ValueError: You cannot perform fine-tuning on purely quantized models.", "quantized-policy", "quantized"),
    ("ValueError: `m` is quantized (fp8), but the weight sync sends unquantized weights, which a quantized engine can't load.", "quantized-policy", "fp8"),
    ("ValueError: There is no module or parameter named 'base_model' in Qwen2ForCausalLM", "weights-do-not-match", "base_model"),
    ("TypeError: EngineArgs.__init__() got an unexpected keyword argument 'device'", "unsupported-versions", "device"),
    ("ValueError: DeepSpeed Zero-3 is not compatible with passing a `device_map`.", "loading-argument", "device_map"),
    ("AssertionError: Either train_batch_size or train_micro_batch_size_per_gpu needs to be provided", "bad-launch-setting", "train_batch_size"),
    ("ValueError: You passed 1300 input tokens and requested 0 output tokens. However, the model's context length is only 1024 tokens", "prompt-too-long", "1300 input tokens does not fit"),
    ("ValueError: The checkpoint has model type `qwen3` but Transformers does not recognize this architecture.", "model-too-new", "qwen3"),
    ("ImportError: libcudart.so.12: cannot open shared object file: No such file or directory", "missing-package", "libcudart"),
    ("ValueError: The reward function 'f' returned 3 rewards, but 8 were expected (one per prompt-completion pair).", "bad-rewards", "3 rewards"),
    ("KeyboardInterrupt", "killed", "Ctrl-C"),
]  # fmt: skip
PRINTED = [
    ("[rank2]:[E102 ProcessGroupNCCL.cpp:616] [Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=1800000) ran for 1800042 milliseconds", "collective-timeout", "rank 2 waited 1800000 ms"),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.", "host-memory", "RAM"),
    ("run.sh: line 4: 4242 Killed                  python train.py", "host-memory", "SIGKILL"),
    ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T10:00:00 DUE TO TIME LIMIT ***", "killed", "time limit"),
    ("n1:7:9 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes", "shm-too-small", "9637892"),
    ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "shared-gpu", "rank 1"),
    ("grpo.py: error: argument --dtype: invalid choice: 'bf16'", "bad-value", "bf16"),
    ("/env/bin/python3.11: can't open file '/home/me/trian.py': [Errno 2] No such file or directory", "unreadable-input", "trian.py"),
    ("subprocess.CalledProcessError: Command '['python', 'x.py']' died with <Signals.SIGSEGV: 11>.", "native-crash", "signal 11"),
    ("terminate called after throwing an instance of 'std::bad_alloc'", "host-memory", "RAM"),
    ("Fatal Python error: Segmentation fault", "native-crash", "Segmentation"),
]  # fmt: skip
ENGINE_START = "INFO [core.py:58] Initializing a V1 LLM engine (v0.9.1) with config: model='m', served_model_name=other, device_config=cuda:2\n"
SPAWNED = "$ accelerate launch train.py\nWARNING We must use the `spawn` multiprocessing start method.\n"


@pytest.mark.parametrize(("exception", "code", "figure"), RAISED, ids=[case[1] for case in RAISED])
def test_a_known_exception_is_the_only_error_with_or_without_its_traceback(exception, code, figure):
    for log in (STEP + traceback(exception, "train", prefix="[rank1]: ") + torchrun_ends(), exception):
        [finding] = explained(log)
        assert (finding.code, finding.severity) == (code, Severity.ERROR)
        assert figure in finding.message


@pytest.mark.parametrize(("line", "code", "figure"), PRINTED, ids=[case[1] for case in PRINTED])
def test_a_known_line_is_the_only_error(line, code, figure):
    [finding] = explained(f"{STEP}{line}\n{torchrun_ends(-6)}")
    assert (finding.code, finding.severity, finding.place.line) == (code, Severity.ERROR, 2)
    assert figure in finding.message


def test_a_phrase_that_is_searched_for_is_long_enough_to_be_filtered():
    searched = [keyword for signature in SIGNATURES if not signature.only_raised for keyword in signature.keywords]
    assert [keyword for keyword in searched if len(keyword) < 15] == ["Killed", "SyntaxError: "]


@pytest.mark.parametrize(
    ("functions", "phase", "advice"),
    [
        (("training_step", "backward"), Phase.BACKWARD, "Halve per_device_train_batch_size"),
        (("step", "_init_group"), Phase.OPTIMIZER_STEP, "a smaller batch will not help"),
        (("_generate", "sync_weights", "wake_up"), Phase.WEIGHT_SYNC, "Lower vllm_gpu_memory_utilization"),
        (("other",), None, "zero3"),
    ],
)
def test_the_advice_for_memory_follows_the_phase(tmp_path, functions, phase, advice):
    (tmp_path / "log").write_text(traceback(OVERFLOW, *functions))
    overflow, [finding] = gpu_overflow(tmp_path / "log"), explained(traceback(OVERFLOW, *functions))
    assert (overflow.gpu, overflow.phase, overflow.needed_bytes) == (1, phase, 74.5 * GIB)
    assert overflow.capacity_bytes == int(79.19 * GIB)
    assert advice in finding.help
    assert "other processes held 8.69 GiB" in finding.notes[0]


@pytest.mark.parametrize(
    ("exception", "function", "argument"),
    [
        (OVERFLOW, "execute_model", "gpu_memory_utilization"),
        (OVERFLOW, "load_model", "tensor_parallel_size"),
        ("ValueError: User-specified max_model_len (9000) is greater", "verify", "max_model_len"),
    ],
)
def test_a_servers_failure_gets_advice_for_the_server(exception, function, argument):
    log = "(APIServer pid=4) INFO starting\n"
    [finding] = explained(log + traceback(exception, function, prefix="(EngineCore pid=5) ERROR ", package="vllm"))
    assert finding.keys == (f"launch.server.{argument}",)
    assert f"--{argument.replace('_', '-')}" in finding.help
    assert "batch" not in finding.help
    assert "launch.server" not in explained(log + traceback(exception, function, prefix="[rank0]: "))[0].help


def test_the_lines_of_a_pydantic_error_are_one_exception():
    error = (
        "pydantic_core.ValidationError: 1 validation error for CacheConfig\nblock_size\n  Input is odd [type=x]\nFor"
    )
    [finding] = explained(traceback(error))
    assert finding.message.endswith("CacheConfig block_size Input is odd [type=x]")


def test_a_profile_that_saw_no_weights_is_named_as_the_cause():
    profile = "INFO model weights take {}GiB; the rest of the memory reserved for KV Cache is 63.35GiB.\n"
    failure = traceback(OVERFLOW, "_allocate_kv_cache")
    assert "profiled the wrong GPU" in explained(profile.format("0.00") + failure)[0].message
    assert "profiled the wrong GPU" not in explained(profile.format("14.25") + failure)[0].message


@pytest.mark.parametrize(
    ("exception", "functions", "package", "code"),
    [
        ("TypeError: f() missing 1 required positional argument: 'answer'", ["_calculate_rewards"], "trl", "reward-column-missing"),
        ("TypeError: f() missing 1 required positional argument: 'answer'", ["_calculate_rewards", "f"], "trl", "unknown-failure"),
        ("NotImplementedError: Cannot copy out of meta tensor; no data!", ["load_model"], "vllm", "zero3-engine-init"),
        ("NotImplementedError: Cannot copy out of meta tensor; no data!", ["to"], "torch", "unknown-failure"),
        ("Exception: Request failed: 500, Internal Server Error", ["generate"], "trl/vllm_client.py", "server-died"),
        ("ValueError: zip() argument 2 is longer than argument 1", ["step", "_update_lr"], "torch", "scheduler-loses-a-group"),
        ("RuntimeError: Expected to mark a variable ready only once.", ["backward"], "torch", "adapter-checkpointing"),
        ("ValueError: warmup_num_steps must be a positive integer, got auto", ["prepare_deepspeed", "__init__"], "trl", "frozen-model-optimizer"),
        ("ValueError: `zero_optimization.sub_group_size` not found in kwargs. Please specify", ["fill_match"], "accelerate", "bad-launch-setting"),
        ("TypeError: get_cosine_schedule_with_warmup() got an unexpected keyword argument 'min_lr'", ["get_scheduler"], "transformers", "rejected-settings"),
        ("AttributeError: no _module_classes_to_ignore", ["prepare_fsdp", "__init__"], "trl", "fsdp-unsupported"),
        ("TypeError: '>' not supported between instances of 'str' and 'int'", ["prepare_deepspeed", "__init__"], "trl", "frozen-model-optimizer"),
        ("TypeError: '>' not supported between instances of 'str' and 'int'", ["reward"], "trl", "unknown-failure"),
        ("TypeError: string indices must be integers", ["think_format_reward"], "trl/rewards", "reward-needs-messages"),
        ("TypeError: Unexpected keyword argument 'max_new_tokens'", ["generate"], "trl", "generation-argument"),
        ("Exception: Request failed: 500, Internal Server Error", ["ask"], "judge", "unknown-failure"),
    ],
)  # fmt: skip
def test_common_words_count_only_in_the_right_frames(exception, functions, package, code):
    assert errors(traceback(exception, *functions, package=package)) == [code]


def test_a_log_that_stops_as_a_spawned_engine_starts_under_torchrun_is_a_hang():
    assert errors(SPAWNED + ENGINE_START) == ["engine-start-hang"]
    assert errors(SPAWNED + ENGINE_START + traceback("KeyboardInterrupt"))[0] == "engine-start-hang"
    assert errors(SPAWNED + ENGINE_START + "INFO Starting to load model m...\n") == []
    assert errors(SPAWNED.partition("\n")[2] + ENGINE_START) == []


def test_a_foreign_token_points_at_the_name_that_the_model_is_served_under():
    assert "under the name other" in explained(ENGINE_START + "Token id 9 is out of vocabulary")[0].message


def test_retractions_are_a_warning_and_not_an_overflow():
    line = "INFO GPU 0: decode out of memory happened, #retracted_reqs: 2, #new_token_ratio: 0.4 -> 0.5\n"
    [finding] = explained("INFO max_total_num_tokens=9000, context_len=4096\n" + line * 40)
    assert (finding.code, finding.severity) == ("kv-cache-crawls", Severity.WARNING)
    assert "9000 tokens" in finding.message
    assert "40 lines" in finding.message


def test_the_cpu_backend_is_an_error_only_where_it_crawls():
    log = "INFO Automatically detected platform cpu.\nINFO Avg generation throughput: 0.3 tokens/s, Running: 2 reqs\n"
    assert errors(log) == ["cpu-build"]
    assert errors(log + STEP + FINISH) == []


def test_a_gradient_that_is_not_finite_matters_only_in_the_last_step():
    overflowed = STEP.replace("0.4", "nan")
    assert [finding.code for finding in explained(STEP + overflowed + FINISH)] == ["diverged"]
    assert explained(overflowed + STEP + FINISH) == []


def test_a_run_that_finished_without_a_step_is_an_error():
    log = "There seems not to be a single sample in your epoch_iterator, stopping training at step 0!\n" + FINISH
    assert errors(log) == ["dataset-smaller-than-batch"]


def test_whatever_a_config_raises_itself_is_a_rejected_setting():
    def raised_in_the_config(exception, *functions):
        return errors(traceback(exception, *functions).replace("x.py", "grpo_config.py"))

    assert raised_in_the_config("ValueError: a rule of a later release", "__post_init__") == ["rejected-settings"]
    assert raised_in_the_config("ValueError: something else", "__post_init__", "load") == ["unknown-failure"]
    assert raised_in_the_config("ValueError: GRPO requires at least 2 generations", "__post_init__") == [
        "too-few-generations"
    ]


@pytest.mark.parametrize(("release", "may_be_sampled"), [("0.8.5", True), ("0.10.2", False)])
def test_an_old_engine_also_rejects_ids_that_the_model_sampled(release, may_be_sampled):
    log = f"INFO Initializing a V1 LLM engine (v{release}) with config: model='m'\nToken id 151779 is out of vocabulary"
    assert ("spare row" in explained(log)[0].message) is may_be_sampled


def test_a_prompt_that_the_old_engine_passed_over_is_reported_though_the_run_finished():
    log = "WARNING scheduler.py:949] Input prompt (5000 tokens) is too long and exceeds limit of 4096\n"
    assert "5000 tokens" in explained(log + STEP + FINISH)[0].message


def test_a_log_that_stops_as_vllm_joins_its_gpus_points_at_their_link():
    joining = "INFO [pynccl.py:69] vLLM is using nccl==2.21.5\n"
    assert [(each.code, each.severity) for each in explained(joining)] == [("peer-to-peer-broken", Severity.WARNING)]
    assert explained(joining + STEP + FINISH) == []
