"""vLLM and SGLang. vLLM's words are those of its source from 0.7 to 0.35."""

import re

from grpo_launch.checks.builds import CPU_BUILD
from grpo_launch.checks.devices import NO_GPU_FOR_ENGINE, TENSOR_PARALLEL_INDIVISIBLE
from grpo_launch.checks.hardware import MIG_SLICE
from grpo_launch.checks.kv_cache import KV_CACHE_CRAWLS, KV_CACHE_TOO_SMALL
from grpo_launch.checks.lengths import ENGINE_BATCH_LIMIT, LENGTH_EXCEEDS_CONTEXT, PROMPT_TOO_LONG
from grpo_launch.checks.memory import ENGINE_SHARE_NOT_FREE
from grpo_launch.checks.model import ARCHITECTURE_UNSUPPORTED
from grpo_launch.checks.sleep import SLEEP_EXPANDABLE_SEGMENTS
from grpo_launch.checks.tokenizer import TOKEN_ID_OUT_OF_VOCABULARY
from grpo_launch.explain.rules import SHARED_GPU, SLEEP_CRASHED, STALE_SERVER_GROUP, WEIGHTS_DO_NOT_MATCH
from grpo_launch.explain.signature import Clue, Clues, LogMatch, Role, Signature, figure
from grpo_launch.findings import Finding, Severity
from grpo_launch.run.supervise.server import NO_SERVER, SERVER_DIED, WRONG_SERVER
from grpo_launch.units import plural
from grpo_launch.upstream.vllm import REJECTS_SPARE_ROWS

_SHARE = "vllm_gpu_memory_utilization"
_LENGTH = "vllm_max_model_length"
_TENSOR_PARALLEL = "vllm_tensor_parallel_size"
_LONGER = f"Raise {_LENGTH} to the longest prompt plus max_completion_length, or drop the long prompts."
_SHORTER = f"Set {_LENGTH} to the longest prompt plus max_completion_length, or raise {_SHARE}."
_CRAWLING_TOKENS_PER_SECOND = 5  # a GPU gives hundreds


def _out_of_vocabulary(log_match: LogMatch, clues: Clues) -> Finding:
    ids = re.search(r"Token id (-?[0-9]{1,20})|token_id\(s\) \[([-0-9, ]{1,80})", log_match.text)
    model = figure(clues, Clue.ENGINE_START, r" model='([^']{1,200})'")
    served_as = figure(clues, Clue.ENGINE_START, r"served_model_name=([^,\s]{1,200})")
    what = f"token id {ids[1] or ids[2]}" if ids else "a token id"
    message = f"{what} is outside the vocabulary of {model or 'the model'}, so it came from another tokenizer"
    help = (
        "Tokenize prompts and stop ids with the served model's own tokenizer and chat template, and serve it under "
        "its own name; after adding tokens, resize the embedding."
    )
    release = figure(clues, Clue.ENGINE_START, r"engine \(v([0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4})")
    if served_as and served_as != model:
        message += f": the model is served under the name {served_as}, and clients may use that model's tokens"
    elif ids and ids[1] and (release is None or REJECTS_SPARE_ROWS.covers(release)):
        message += ", or the model sampled a spare row of its embedding and was fed it back"
        help += f" If the id is below config.json's vocab_size, use vllm {REJECTS_SPARE_ROWS.before} or later."
    return TOKEN_ID_OUT_OF_VOCABULARY.found(message, help=help)


def _preempted(log_match: LogMatch, clues: Clues) -> Finding:
    is_sglang = "#retracted_reqs" in log_match.line.whole
    engine, subcommand = ("SGLang", "retracted") if is_sglang else ("vLLM", "preempted")
    tokens = figure(clues, Clue.KV_TOKENS, r"(?:max_total_num_tokens? ?[=:]|KV cache size:) ?([0-9][0-9,]{0,14}[0-9])")
    token_bytes = figure(clues, Clue.KV_TOKEN_BYTES, r"= ([0-9]{1,12}) bytes")
    size = f" of {tokens} tokens" * bool(tokens) + f" ({token_bytes} bytes each)" * bool(token_bytes)
    more = "Raise --mem-fraction-static" if is_sglang else f"Raise {_SHARE} (a server's --gpu-memory-utilization)"
    return KV_CACHE_CRAWLS.found(
        f"{engine}'s KV cache{size} is too small for the batch: {plural(log_match.count, 'line')} of the log "
        f"{'says' if log_match.count == 1 else 'say'} that it {subcommand} requests, to compute them again later",
        help=f"{more}, spread the model over more GPUs, or run fewer or shorter requests at once.",
        keys=[] if is_sglang else [_SHARE],
    )


def _cpu_backend(log_match: LogMatch, clues: Clues) -> Finding:
    speed = figure(clues, Clue.THROUGHPUT, r"generation throughput: ([0-9]{1,9}\.[0-9]{1,3}) tokens/s, Running: [1-9]")
    crawls = speed is not None and float(speed) < _CRAWLING_TOKENS_PER_SECOND and Clue.FINISH not in clues
    return CPU_BUILD.found(
        "vLLM is running on its CPU backend, not on a GPU" + (f", and generates {speed} tokens/s" if speed else ""),
        help="Install the CUDA build (pip uninstall vllm && pip install vllm) and see that `nvidia-smi` shows the GPU "
        "there; `grpo-launch doctor` checks both.",
        severity=Severity.ERROR if crawls else Severity.WARNING,
    )


SIGNATURES = (
    Signature(
        KV_CACHE_TOO_SMALL,
        ("is larger than the maximum number of tokens that can be stored in KV cache",),
        says="vLLM's KV cache holds {held} tokens, but one request may need {length}",
        figures=r"max seq len \((?P<length>\d+)\).*KV cache \((?P<held>\d+)\)",
        help=_SHORTER,
        keys=(_LENGTH, _SHARE),
    ),
    Signature(
        KV_CACHE_TOO_SMALL,
        ("To serve at least one request with the model",),
        says="one request of {length} tokens needs {needed} of KV cache, and vLLM has {held}",
        figures=r"len \((?P<length>\d+)\), \((?P<needed>[\d.]+ Gi?B).*memory \((?P<held>-?[\d.]+ Gi?B)",
        help=_SHORTER,
        keys=(_LENGTH, _SHARE),
    ),
    Signature(
        KV_CACHE_TOO_SMALL,
        ("No available memory for the cache blocks", "not enough GPU memory available to serve even a single"),
        says="vLLM's weights and activations fill its whole share of the GPU, and leave nothing for the KV cache",
        help=f"Raise {_SHARE}, or split the weights with {_TENSOR_PARALLEL}.",
        keys=(_SHARE,),
    ),
    Signature(
        KV_CACHE_TOO_SMALL,
        ("Not enough memory. Please try to increase --mem-fraction-static",),
        help="Raise SGLang's --mem-fraction-static, or spread the model over more GPUs.",
    ),
    Signature(
        ENGINE_SHARE_NOT_FREE,
        ("on startup is less than ",),
        says="vLLM's share of {share} is {wanted} GiB, but only {free} of the GPU's {total} GiB was free as it started",
        figures=r"\((?P<free>[\d.]+)/(?P<total>[\d.]+) GiB\) on startup.*?\((?P<share>[\d.]+), (?P<wanted>[\d.]+) GiB",
        help=f"Lower {_SHARE} to below free over total, or end what else holds that GPU (see `nvidia-smi`).",
        keys=(_SHARE,),
    ),
    Signature(
        ENGINE_SHARE_NOT_FREE,
        ("Error in memory profiling. Initial",),
        help="Another process freed memory on this GPU while vLLM measured it: let it end, then start again.",
    ),
    Signature(KV_CACHE_CRAWLS, ("#retracted_reqs: ",), role=Role.RISK, describe=_preempted),
    Signature(
        KV_CACHE_CRAWLS,
        ("because there is not enough KV cache space", ", Preemptions: "),
        role=Role.RISK,
        describe=_preempted,
    ),
    Signature(
        CPU_BUILD,
        ("Automatically detected platform cpu", "Pin memory is not supported on CPU", "device_config=cpu,"),
        role=Role.RISK,
        describe=_cpu_backend,
    ),
    Signature(
        TOKEN_ID_OUT_OF_VOCABULARY,
        (" is out of vocabulary", "out-of-vocab token id", "following tokens were specified as bad"),
        describe=_out_of_vocabulary,
    ),
    Signature(
        PROMPT_TOO_LONG,
        ("is longer than the maximum model length of",),
        says="a prompt of {prompt} tokens does not fit vLLM's limit of {limit}",
        figures=r"length (?:of )?(?P<prompt>\d+).*maximum model length of (?P<limit>\d+)",
        help=_LONGER,
        keys=(_LENGTH,),
    ),
    Signature(
        PROMPT_TOO_LONG,
        ("maximum context length is ",),
        help="Raise the server's --max-model-len to the longest prompt plus max_completion_length.",
        only_where="Request failed",
    ),
    Signature(
        PROMPT_TOO_LONG,
        ("maximum context length is ",),
        says="a prompt of {prompt} tokens does not fit vLLM's limit of {limit}",
        figures=r"context length is (?P<limit>\d+).*prompt contains (?P<prompt>\d+)",
        help=_LONGER,
        keys=(_LENGTH,),
        only_where="^(?!.*Request failed)",
    ),
    Signature(
        PROMPT_TOO_LONG,
        ("However, the model's context length is only",),
        says="a prompt of {prompt} does not fit vLLM's limit of {limit}",
        figures=r"You passed (?P<prompt>\d+ input \w+).*length is only (?P<limit>\d+)",
        help=_LONGER,
        keys=(_LENGTH,),
    ),
    Signature(
        PROMPT_TOO_LONG,
        (") is too long and exceeds limit of",),
        says="vLLM gave no completion for a prompt of {prompt} tokens, as its limit is {limit}, and went on",
        figures=r"prompt \((?P<prompt>\d+) tokens.*limit of (?P<limit>\d+)",
        help=_LONGER,
        keys=(_LENGTH,),
        role=Role.RISK,
    ),
    Signature(
        LENGTH_EXCEEDS_CONTEXT,
        ("User-specified max_model_len (",),
        says="vLLM was asked for a length of {length} tokens, and the model's context is {context}",
        figures=r"max_model_len \((?P<length>\d+)\).*?derived max_model_len \((?:\w+=)?(?P<context>\d+)",
        help=f"Lower {_LENGTH}, or max_prompt_length plus max_completion_length, to the model's context.",
        keys=(_LENGTH,),
    ),
    Signature(
        ENGINE_BATCH_LIMIT,
        ("must be greater than or equal to max_num_seqs",),
        help="Generate fewer completions at once on each rank: lower steps_per_generation.",
        keys=("steps_per_generation",),
    ),
    Signature(
        ENGINE_BATCH_LIMIT,
        ("is smaller than max_model_len (",),
        help="This engine cannot split a long prompt: upgrade vLLM, or shorten prompt and completion to its batch.",
        keys=("max_completion_length",),
    ),
    Signature(
        TENSOR_PARALLEL_INDIVISIBLE,
        (
            "must be divisible by tensor parallel size",
            ") must divide world size (",
            "is not equal to tensor_model_parallel",
        ),
        help=f"Set {_TENSOR_PARALLEL} to a number that divides both the attention heads and the ranks.",
        keys=(_TENSOR_PARALLEL,),
    ),
    Signature(
        NO_GPU_FOR_ENGINE,
        ("The requested device for vllm (",),
        help="This release of TRL runs vLLM on a GPU of its own: set num_processes to one less than the GPUs.",
        keys=("launch.num_processes", "vllm_device"),
    ),
    Signature(
        SLEEP_EXPANDABLE_SEGMENTS,
        ("Expandable segments are not compatible with memory pool",),
        says="vLLM's sleep mode does not work with the allocator's expandable_segments:True",
        help="Take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF, or turn sleep mode off.",
        keys=("vllm_enable_sleep_mode",),
    ),
    Signature(
        MIG_SLICE,
        ("with base 10: 'MIG-", "with base 10: 'GPU-"),
        says="this vLLM reads CUDA_VISIBLE_DEVICES as numbers, and it holds a UUID",
        help="Name the GPUs by index, or use vllm 0.32 or later.",
    ),
    Signature(ARCHITECTURE_UNSUPPORTED, ("are not supported for now",)),
    Signature(
        WEIGHTS_DO_NOT_MATCH, ("Attempted to load weight (", "loaded_weight.shape[output_dim] == self.org_vocab_size")
    ),
    Signature(
        WEIGHTS_DO_NOT_MATCH,
        ("There is no module or parameter named",),
        help="vLLM knows the weights by other names. Merge an adapter before serving it. If TRL sent them, load the "
        "model with the class that its config names, and use trl 1.21 or later, which sends the checkpoint's names.",
    ),
    Signature(
        SLEEP_CRASHED,
        ("cumem_allocator.cpp", "Memory usage increased after sleeping", "Sleep mode is not supported on current"),
        only_where="^(?!.*out of memory)",
        keys=("vllm_enable_sleep_mode",),
    ),
    Signature(
        NO_SERVER,
        ("The vLLM server can't be reached at",),
        says="no vLLM server answered at {address} within {seconds} seconds",
        figures=r"reached at (?P<address>\S+) after (?P<seconds>[\d.]+)",
        help="Start one on GPUs of its own (grpo-launch does, for a local address), or set vllm_mode: colocate.",
        keys=("vllm_mode",),
    ),
    Signature(
        SERVER_DIED,
        ("Max retries exceeded with url", "Connection aborted.", "Request failed: 50"),
        only_through=r"/vllm_client\.py",
        says="the vLLM server failed, or went away, while the trainer was calling it",
        only_raised=True,
        role=Role.ENDING,
    ),
    Signature(
        WRONG_SERVER,
        ("Request failed: 404", "has no weight-transfer engine", "does not expose its development endpoints"),
    ),
    Signature(SHARED_GPU, ("Attempting to use the same CUDA device", "Duplicate GPU detected")),
    Signature(STALE_SERVER_GROUP, ("Weight update group already initialized",)),
)
