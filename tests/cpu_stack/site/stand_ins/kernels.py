"""The kernels that vLLM's CPU runner calls, in plain torch, under the names and arguments of `vllm._cpu_ops`.

They cover what GRPO asks of a dense decoder: no speculative decoding, logit bias, prompt log-probabilities or
quantized cache. A kernel that is not here fails by name when it is called.

`idx_mapping` leads from a row of the batch to the request's row in the runner's state, and `query_start_loc` says
where each row's tokens begin in the flattened batch.
"""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention


def _spans(query_start_loc):
    return itertools.pairwise(query_start_loc.tolist())


def _requests(idx_mapping, query_start_loc):
    for request, (start, end) in zip(idx_mapping.tolist(), _spans(query_start_loc), strict=False):  # may be padded
        yield request, start, end


def gather_block_table_cpu(block_table, output, idx_mapping, num_blocks, num_reqs_padded):
    for row, request in enumerate(idx_mapping.tolist()):
        output[row, : num_blocks[request]] = block_table[request, : num_blocks[request]]


def compute_slot_mapping_cpu(
    block_table, slot_mapping, idx_mapping, query_start_loc, positions, block_size, mapping_enabled, pad_slot_id
):
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        for request, start, end in _requests(idx_mapping, query_start_loc):
            blocks = block_table[request, positions[start:end] // block_size].long()
            slot_mapping[start:end] = blocks * block_size + positions[start:end] % block_size


def prepare_prefill_inputs_cpu(
    input_ids, next_prefill_tokens, idx_mapping, query_start_loc, all_token_ids, prefill_len, num_computed_tokens
):
    for request, start, end in _requests(idx_mapping, query_start_loc):
        done = int(num_computed_tokens[request])
        if done < prefill_len[request]:
            input_ids[start:end] = all_token_ids[request, done : done + end - start]


def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens):
    seq_lens.zero_()
    for row, (request, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        done = int(num_computed_tokens[request])
        seq_lens[row] = done + end - start
        pos[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last_sampled_tokens, query_start_loc, seq_lens, prefill_len, drafts, starts, num_logits, _
):
    rows = len(idx_mapping)
    assert num_logits == rows, "no speculative decoding"
    last_positions = query_start_loc[1 : rows + 1].long() - 1
    decoding = seq_lens[:rows] > prefill_len[idx_mapping]
    input_ids[last_positions[decoding]] = last_sampled_tokens[idx_mapping[decoding], 0].to(input_ids.dtype)
    return last_positions


def post_update_cpu(
    idx_mapping,
    num_computed_tokens,
    last_sampled_tokens,
    output_bin_counts,
    sampled_tokens,
    num_sampled,
    num_rejected,
    query_start_loc,
    all_token_ids,
    total_len,
):
    assert output_bin_counts is None, "the CPU runner counts penalties from all_token_ids"
    for row, (request, start, end) in enumerate(_requests(idx_mapping, query_start_loc)):
        if request < 0:
            continue
        if num_sampled[row]:  # none while a prompt is still being read
            last_sampled_tokens[request] = all_token_ids[request, total_len[request]] = int(sampled_tokens[row, 0])
            total_len[request] += 1
        num_computed_tokens[request] += end - start - num_rejected[row]


def gumbel_sample_cpu(logits, idx_mapping, temperature, seeds, positions, apply_temperature, is_drafting, use_fp64):
    scores = logits.to(torch.float64, copy=True)
    for row, request in enumerate(idx_mapping.tolist()):
        if temperature[request] > 0:
            # Noise that depends on the request and position alone, so that tensor-parallel ranks agree.
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            if apply_temperature:
                scores[row] /= temperature[request]
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=generator).log()
    return scores.argmax(dim=-1)


def apply_logit_bias_cpu(
    logits, idx_mapping, _positions, allowed, _allowed_ids, counts, ids, biases, _least, stops, *_
):
    for row, request in enumerate(idx_mapping.tolist()):
        assert not allowed[request]
        assert not stops[request]
        logits[row, ids[request, : counts[request]].long()] += biases[request, : counts[request]].to(logits.dtype)


def cpu_attn_get_scheduler_metadata(**_shapes):
    return torch.empty(0)  # only divides the work between the compiled kernel's threads


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, isa, **_quantization):
    """Each cache is [blocks, kv_heads, block_size, head_dim]."""
    tokens = (slot_mapping >= 0).nonzero().flatten()
    block_size = key_cache.shape[2]
    blocks, offsets = slot_mapping[tokens] // block_size, slot_mapping[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **variant
):
    assert variant["causal"]
    assert (variant["sliding_window"], variant["alibi_slopes"], variant["s_aux"]) == (-1, None, None)
    assert not variant["softcap"]
    block_size = key_cache.shape[2]
    for row, ((start, end), length) in enumerate(zip(_spans(query_start_loc), seq_lens.tolist(), strict=False)):
        blocks = block_table[row, : -(-length // block_size)].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        queries = query[start:end].transpose(0, 1)
        attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = attended.transpose(0, 1).reshape(output[start:end].shape)


KERNELS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
    apply_logit_bias_cpu,
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
)
