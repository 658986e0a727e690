"""What CUDA, torch's allocator and NCCL take besides the tensors. It needs torch alone: `training` or `nccl RANKS`."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from . import FOLDER_VARIABLE, report

# Uneven, as completions are: that is what splinters the allocator's blocks.
_STEP_TOKENS = (384, 512, 296, 640, 450, 700, 333, 768)
_ROOMY_BYTES = 20 * 2**30


def outside_torch_bytes():
    """Other processes included."""
    torch.cuda.synchronize()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return total_bytes - free_bytes - torch.cuda.memory_reserved()


def measure_training(device, dtype, sequences, vocabulary=151_936, hidden=896, layers=24):
    """Training steps with checkpointing, on a plain transformer of about Qwen2.5-0.5B's size."""
    torch.zeros(1, device=device)
    report(bare_context_bytes=outside_torch_bytes())
    placed = {"device": device, "dtype": dtype}
    embedding = nn.Embedding(vocabulary, hidden, **placed)
    nn.init.normal_(embedding.weight, std=0.02)
    blocks = [
        nn.TransformerEncoderLayer(hidden, hidden // 64, 8 * hidden, 0.0, batch_first=True, norm_first=True, **placed)
        for _ in range(layers)
    ]
    optimizer = torch.optim.AdamW(nn.ModuleList([embedding, *blocks]).parameters(), lr=1e-6)
    for tokens in _STEP_TOKENS:
        ids = torch.randint(vocabulary, (sequences, tokens), device=device)
        states = embedding(ids)
        for block in blocks:
            states = checkpoint(block, states, use_reentrant=False)
        nn.functional.cross_entropy((states @ embedding.weight.T).flatten(0, 1).float(), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    report(
        context_bytes=outside_torch_bytes(),
        tensor_peak_bytes=torch.cuda.max_memory_allocated(),
        reserved_peak_bytes=torch.cuda.max_memory_reserved(),
    )


def measure_collectives(device, backend, rank, ranks, shard_elements=2**24):
    """One communicator, after each kind of call that data parallel and ZeRO make: NCCL connects lazily."""
    shard, whole = torch.zeros(shard_elements, device=device), torch.zeros(ranks * shard_elements, device=device)
    before_bytes = outside_torch_bytes()
    store = Path(os.environ[FOLDER_VARIABLE], "rendezvous").as_uri()
    distributed.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)
    distributed.broadcast(whole, 0)
    distributed.all_reduce(whole)
    distributed.all_reduce(shard[:1])  # a small message takes another algorithm
    distributed.all_gather_into_tensor(whole, shard)
    distributed.reduce_scatter_tensor(shard, whole)
    if rank == 0:
        report(nccl_bytes=outside_torch_bytes() - before_bytes)
    distributed.all_reduce(shard)  # nobody leaves before the reading
    torch.cuda.synchronize()
    distributed.destroy_process_group()


def _nccl_rank(rank, ranks):
    torch.cuda.set_device(rank)
    measure_collectives(f"cuda:{rank}", "nccl", rank, ranks)


def main(what, ranks=1):
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no GPU")
    if what == "nccl":
        torch.multiprocessing.spawn(_nccl_rank, (int(ranks),), nprocs=int(ranks))
        return
    report(gpu=torch.cuda.get_device_name(), cuda=torch.version.cuda)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float32
    measure_training("cuda", dtype, sequences=4 if torch.cuda.mem_get_info()[0] > _ROOMY_BYTES else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
