"""Checkpoints in the layouts that Trainer and DeepSpeed write, without torch."""

import json
import zipfile


def write_weights(path):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [2048], "data_offsets": [0, 2048]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(2048))


def write_torch_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(512))


def write_checkpoint(output_dir, step, strategy="ddp", ranks=1):
    """`strategy=None` saves only the model."""
    folder = output_dir / f"checkpoint-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "model.safetensors")
    shards = [f"global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
    optimizer_files = {
        None: [],
        "ddp": ["optimizer.pt", "scheduler.pt"],
        "fsdp2": ["optimizer.bin", "scheduler.pt"],
        "zero2": [*shards, f"global_step{step}/mp_rank_00_model_states.pt"],
        "zero3": [*shards, f"global_step{step}/zero_pp_rank_0_mp_rank_00_model_states.pt"],
    }[strategy]
    random_states = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    for name in [*optimizer_files, *random_states] if strategy else []:
        write_torch_file(folder / name)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
