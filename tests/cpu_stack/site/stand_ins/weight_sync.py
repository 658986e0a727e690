"""Server mode's weight transfer, carried by the store of vLLM's own rendezvous instead of NCCL.

The store takes values of up to 8 MB, which no tensor of the tiny model comes near.
"""

import torch


class Communicator:
    def __init__(self, master_address, master_port, rank, world_size, device):
        from vllm.distributed.utils import StatelessProcessGroup

        self.group = StatelessProcessGroup.create(master_address, master_port, rank, world_size)

    def destroy(self):
        pass


def send_weights(iterator, group, src, post_iter_func, **_buffers):
    for item in iterator:
        group.group.broadcast_obj(post_iter_func(item).detach().contiguous().view(torch.uint8).numpy(), src)


def receive_weights(iterator, group, src, post_unpack_func, **_buffers):
    post_unpack_func(
        [
            (name, torch.from_numpy(group.group.broadcast_obj(None, src)).view(dtype).reshape(shape))
            for name, (shape, dtype) in iterator
        ]
    )
