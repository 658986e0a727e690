"""What vLLM needs besides weights and pool: the peak of its profiling run, CUDA graphs, and memory outside torch."""

from dataclasses import dataclass

from grpo_launch.estimate.memory import constants
from grpo_launch.estimate.memory.engine.setup import Setup
from grpo_launch.estimate.memory.engine.weights import padded_vocab
from grpo_launch.facts.model import Mixer, Model, Role
from grpo_launch.upstream import vllm
from grpo_launch.upstream.releases import Stack

_FLOAT32 = 4
_MULTIPROCESSORS = 132  # an H100's
_PATCHES_PER_TOKEN = 2 * 2


@dataclass(frozen=True)
class Overheads:
    profiled_bytes: int  # the activation peak that vLLM measures and takes off its share, with a cold compile cache
    compile_bytes: int  # the part of that which a warm cache spares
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
    warm = max(forward, profiled_sampling)
    compile_bytes = max(0, _compile_bytes(model, setup, stack) - warm)
    return Overheads(
        profiled_bytes=workspace + warm + compile_bytes,
        compile_bytes=compile_bytes,
        running_bytes=workspace + max(forward, sampling),
        workspace_bytes=workspace,
        graph_bytes=_graph_bytes(model, setup, stack),
        non_torch_bytes=_non_torch_bytes(setup, stack),
    )


def _hidden_bytes(model: Model, setup: Setup) -> int:
    return setup.batched_tokens * model.hidden_size * setup.dtype_bytes


def _forward_bytes(model: Model, setup: Setup, expert_bytes: int) -> int:
    """A layer's widest moment, beside the embeddings, the residual, and its input and output."""
    widths = [tensor.shape[-1] for tensor in model.tensors if tensor.is_linear and "down_proj" in tensor.name]
    width = max(widths, default=0 if model.experts else model.intermediate_size)
    mlp = 3 * setup.batched_tokens * width * setup.dtype_bytes // setup.tensor_parallel  # gate, up and their product
    all_reduce = setup.tensor_parallel > 1
    states = 3 if setup.is_v0 else 4  # uncompiled, the embeddings become the residual in place
    return max(mlp, expert_bytes, _latent_bytes(model, setup)) + (states + all_reduce) * _hidden_bytes(model, setup)


def _latent_bytes(model: Model, setup: Setup) -> int:
    """MLA's prefill expands a chunk of cached latents into keys and values."""
    if Mixer.LATENT not in model.layers_by_mixer:
        return 0
    tokens = min(max(8 * setup.max_model_len, 4 * setup.sequences * setup.block_tokens), vllm.LATENT_CHUNK_TOKENS)
    head_elements = int(model.config["qk_nope_head_dim"] + model.config["v_head_dim"])
    return tokens * model.attention_heads * head_elements * setup.dtype_bytes // setup.tensor_parallel


def _expert_bytes(model: Model, setup: Setup) -> int:
    """The fused kernels' two workspaces, with a row for each token's visit to an expert."""
    if model.quantization == "mxfp4":  # its kernels keep none
        return 0
    width = model.expert_intermediate_size // setup.tensor_parallel
    row_elements = max(2 * width, model.hidden_size) + max(width, model.hidden_size)
    return setup.batched_tokens * model.experts_per_token * row_elements * setup.dtype_bytes


def _encoder_bytes(model: Model, setup: Setup) -> int:
    """vLLM profiles a vision tower on its largest input, even if no image will ever be sent."""
    matrices = [tensor for tensor in model.tensors if tensor.role is Role.VISION and len(tensor.shape) == 2]
    depth = max((tensor.count for tensor in matrices), default=0)
    mlp = [each for each in matrices if each.count == depth and (".mlp." in each.name or "feed_forward" in each.name)]
    if not mlp:
        return 0
    width, inner = sorted(mlp[0].shape)
    # As in the decoder, but not compiled, so the pixels and the outputs of the norm and of attention are still there.
    patch_elements = len(mlp) * inner // setup.tensor_parallel + 7 * width
    return _encoder_patches(model, setup) * patch_elements * setup.dtype_bytes


def _encoder_patches(model: Model, setup: Setup) -> int:
    item_tokens = model.family.profiled_image_tokens
    if model.family.images_have_one_size:
        patches = int(model.vision_config["image_size"] // model.vision_config["patch_size"]) ** 2
        return max(1, setup.batched_tokens // item_tokens) * patches
    if item_tokens:  # a video of such frames, as long as max_model_len allows
        item_tokens *= min(max(1, setup.max_model_len // item_tokens), model.family.profiled_video_frames)
    return max(setup.batched_tokens, item_tokens) * _PATCHES_PER_TOKEN


def _sampling_bytes(model: Model, setup: Setup, stack: Stack, *, with_parameters: bool) -> int:
    """One row of logits for each of max_num_seqs, whole on every GPU, beside the batch's hidden states."""
    rows, vocab = setup.sequences, padded_vocab(model)
    logits = rows * vocab * setup.dtype_bytes
    float32_logits = rows * vocab * _FLOAT32
    upcast = float32_logits if setup.dtype_bytes != _FLOAT32 else 0
    if not with_parameters:
        working = logits if setup.tensor_parallel > 1 else 0  # gathered, then put in order
    elif stack.has(vllm.SAMPLES_WITHOUT_SORTING):
        top_k_scratch = min(rows, _MULTIPROCESSORS) * vocab * _FLOAT32
        probabilities_and_noise = 2 * float32_logits
        working = upcast + top_k_scratch + probabilities_and_noise + float32_logits * setup.returns_processed_logprobs
    else:
        working = upcast + rows * vocab * constants.SORT_BYTES_PER_LOGIT
    return logits + working + _hidden_bytes(model, setup) + constants.CUBLAS_WORKSPACE_BYTES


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
    blocks = len(model.layers) + model.expert_layers / 2  # routing adds kernels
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
