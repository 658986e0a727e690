"""What vLLM needs besides weights and pool: the peak of its profiling run, CUDA graphs, and memory outside torch."""

from dataclasses import dataclass

from grpo_launch.facts.model import Model, Role
from grpo_launch.memory import constants
from grpo_launch.memory.engine_setup import Setup
from grpo_launch.memory.engine_weights import padded_vocab
from grpo_launch.stack import vllm
from grpo_launch.stack.releases import Stack

_FLOAT32 = 4
_MULTIPROCESSORS = 132  # an H100's
_GEMMA_IMAGE_TOKENS = 256
_QWEN_LARGEST_IMAGE_TOKENS = 16384  # its processor's max_pixels


@dataclass(frozen=True)
class Overheads:
    profiled_bytes: int  # the activation peak that vLLM measures and takes off its share, with a cold compile cache
    running_bytes: int  # the activation peak of a real step
    workspace_bytes: int  # the part of both that is never freed
    graph_bytes: int
    non_torch_bytes: int


def overheads_of(model: Model, setup: Setup, stack: Stack) -> Overheads:
    experts = _expert_bytes(model, setup)
    workspace = experts if stack.has(vllm.EXPERT_WORKSPACE_STAYS) else 0
    forward = max(_forward_bytes(model, setup, experts - workspace), _encoder_bytes(model, setup))
    sampling = _sampling_bytes(model, setup, stack, with_parameters=True)
    skips_sampling = setup.uses_second_runner and not stack.has(vllm.SECOND_RUNNER_PROFILES_SAMPLING)
    profiled_sampling = _sampling_bytes(model, setup, stack, with_parameters=False) if skips_sampling else sampling
    return Overheads(
        profiled_bytes=workspace + max(forward, profiled_sampling, _compile_bytes(model, setup, stack)),
        running_bytes=workspace + max(forward, sampling),
        workspace_bytes=workspace,
        graph_bytes=_graph_bytes(model, setup, stack),
        non_torch_bytes=_non_torch_bytes(setup, stack),
    )


def _hidden_bytes(model: Model, setup: Setup) -> int:
    return setup.batched_tokens * model.hidden_size * setup.dtype_bytes


def _forward_bytes(model: Model, setup: Setup, expert_bytes: int) -> int:
    """At an MLP's down projection: gate, up and their product, beside the embeddings, residual, input and output."""
    width = max(
        (tensor.shape[1] for tensor in model.tensors if _is_down_projection(tensor.name, tensor.role)), default=0
    )
    if not width and not model.experts:
        width = model.intermediate_size
    mlp = 3 * setup.batched_tokens * width * setup.dtype_bytes // setup.tensor_parallel
    all_reduce = setup.tensor_parallel > 1
    return max(mlp, expert_bytes) + (4 + all_reduce) * _hidden_bytes(model, setup)


def _is_down_projection(name: str, role: Role) -> bool:
    return role is Role.MLP and name.endswith("down_proj.weight")


def _expert_bytes(model: Model, setup: Setup) -> int:
    """The fused kernels' two workspaces, with a row for each token's visit to an expert."""
    if model.quantization == "mxfp4":  # its kernels keep none
        return 0
    width = model.expert_intermediate_size // setup.tensor_parallel
    row_elements = max(2 * width, model.hidden_size) + max(width, model.hidden_size)
    return setup.batched_tokens * model.experts_per_token * row_elements * setup.dtype_bytes


def _encoder_bytes(model: Model, setup: Setup) -> int:
    """vLLM profiles a vision tower on a batch of the largest images, even if none will ever be sent."""
    blocks = [tensor for tensor in model.tensors if tensor.role is Role.VISION and len(tensor.shape) == 2]
    if not blocks:
        return 0
    depth = max(tensor.count for tensor in blocks)
    mlp = [tensor for tensor in blocks if tensor.count == depth and (".mlp." in tensor.name or "feed" in tensor.name)]
    if not mlp:
        return 0
    width, inner = sorted(mlp[0].shape)
    tokens, patches_per_token = setup.batched_tokens, 2 * 2
    if model.model_type.startswith("qwen"):
        tokens = max(tokens, _QWEN_LARGEST_IMAGE_TOKENS)
    elif model.model_type == "gemma3":
        patches = (model.vision_config["image_size"] // model.vision_config["patch_size"]) ** 2
        patches_per_token = patches // _GEMMA_IMAGE_TOKENS
    # As in the decoder, but not compiled: the norm's output and the attention's are still there.
    patch_elements = len(mlp) * inner // setup.tensor_parallel + 6 * width
    return tokens * patches_per_token * patch_elements * setup.dtype_bytes


def _sampling_bytes(model: Model, setup: Setup, stack: Stack, *, with_parameters: bool) -> int:
    """One row of logits for each of max_num_seqs, whole on every GPU, beside the batch's hidden states."""
    per_logit = setup.dtype_bytes
    if not with_parameters:
        per_logit *= 3 if setup.tensor_parallel > 1 else 1  # gathered, then put in order
    else:
        per_logit += _FLOAT32 if setup.dtype_bytes != _FLOAT32 else 0
        if stack.has(vllm.SAMPLES_WITHOUT_SORTING):
            per_logit += _FLOAT32 * (2 + setup.returns_processed_logprobs)  # probabilities and their noise
        else:
            per_logit += constants.SORT_BYTES_PER_LOGIT
    logits = setup.sequences * padded_vocab(model) * per_logit
    return (
        logits
        + _top_k_bytes(model, setup, stack) * with_parameters
        + _hidden_bytes(model, setup)
        + constants.CUBLAS_WORKSPACE_BYTES
    )


def _top_k_bytes(model: Model, setup: Setup, stack: Stack) -> int:
    """The Triton kernel's scratch: a row for each multiprocessor in use."""
    return (
        min(setup.sequences, _MULTIPROCESSORS) * model.vocab_size * _FLOAT32
        if stack.has(vllm.SAMPLES_WITHOUT_SORTING)
        else 0
    )


def _compile_bytes(model: Model, setup: Setup, stack: Stack) -> int:
    # A multimodal model looks its embeddings up outside the compiled graph.
    if setup.is_eager or model.has_vision or not stack.has(vllm.COMPILE_COPIES_THE_EMBEDDING):
        return 0
    embedding = padded_vocab(model) * model.hidden_size * setup.dtype_bytes // setup.tensor_parallel
    return embedding + 2 * _hidden_bytes(model, setup)


def _graph_bytes(model: Model, setup: Setup, stack: Stack) -> int:
    if setup.is_eager:
        return 0
    if setup.is_v0:
        graphs = _graph_count(min(setup.sequences, vllm.LARGEST_GRAPH_TOKENS), stack)
    else:
        follows = stack.has(vllm.GRAPH_SIZES_FOLLOW_SEQUENCES)
        largest = min(2 * setup.sequences, vllm.LARGEST_GRAPH_TOKENS) if follows else vllm.LARGEST_GRAPH_TOKENS
        graphs = _graph_count(largest, stack)
        if stack.has(vllm.CAPTURES_WHOLE_DECODE_GRAPHS):
            graphs += _graph_count(min(largest, setup.sequences), stack)
    layer_bytes = constants.SECOND_RUNNER_GRAPH_LAYER_BYTES if setup.uses_second_runner else constants.GRAPH_LAYER_BYTES
    blocks = len(model.layers) + sum(layer.has_experts for layer in model.layers) / 2  # routing adds kernels
    return int(graphs * blocks * layer_bytes)


def _graph_count(largest_tokens: int, stack: Stack) -> int:
    """Batches of 1, 2 and 4 tokens, then every 8; later releases step by 16 above 256."""
    sparse_tokens = max(0, largest_tokens - 256) if stack.has(vllm.SPARSER_LARGE_GRAPHS) else 0
    return min(3, largest_tokens.bit_length()) + (largest_tokens - sparse_tokens) // 8 + sparse_tokens // 16


def _non_torch_bytes(setup: Setup, stack: Stack) -> int:
    is_larger = stack.has(vllm.LARGER_NON_TORCH)
    alone = constants.ENGINE_LARGER_NON_TORCH_BYTES if is_larger else constants.ENGINE_NON_TORCH_BYTES
    if setup.tensor_parallel == 1:
        return alone
    if not setup.has_nvlink:
        return alone + constants.ENGINE_PCIE_COMMUNICATOR_BYTES
    is_larger = stack.has(vllm.LARGER_COMMUNICATORS)
    return alone + (constants.ENGINE_LARGER_COMMUNICATOR_BYTES if is_larger else constants.ENGINE_COMMUNICATOR_BYTES)
