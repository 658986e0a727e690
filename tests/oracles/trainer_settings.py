"""The settings that the trainer's trace covers. Where activations are the subject, they outweigh the model's states."""

from grpo_launch.upstream.trainers import RLOO
from tests.oracles.trainer_trace import Setting

FLOAT32 = {"dtype": "float32"}
REFERENCE = {"beta": 0.04}
NO_CHECKPOINTING = {"gradient_checkpointing": False}
EAGER = {"attn_implementation": "eager"}
FLASH = {"attn_implementation": "flash_attention_2"}
LORA = {"use_peft": True}
LORA_EVERYWHERE = {
    **LORA,
    "lora_target_modules": [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]],
}
UNCUT = {"max_prompt_length": 1024}
LLAMA = "llama-3.2-1b"


def batch(sequences, tokens=1024, accumulation=1):
    return {
        "per_device_train_batch_size": sequences,
        "max_completion_length": tokens,
        "gradient_accumulation_steps": accumulation,
    }


def sharded(strategy, ranks=8):
    return {"launch": {"strategy": strategy, "num_processes": ranks}}


def loaded(dtype="bfloat16", attention="sdpa"):
    """The only way in which TRL 0.24's script can be told."""
    return {"model_init_kwargs": {"dtype": dtype, "attn_implementation": attention}}


FUSED_HEAD = [
    Setting("qwen2.5-0.5b", "tied, accumulating", batch(4, accumulation=2)),
    Setting(LLAMA, "float32, reference model", batch(4, accumulation=2) | FLOAT32 | REFERENCE),
    Setting(LLAMA, "no checkpointing", batch(8) | NO_CHECKPOINTING),
    Setting(LLAMA, "float32, no checkpointing", batch(8) | FLOAT32 | NO_CHECKPOINTING),
    Setting(LLAMA, "16 x 4096 tokens, reference model", batch(16, 4096) | REFERENCE),
    Setting(LLAMA, "foreach Adam", batch(4) | {"optim": "adamw_torch"}),
    Setting(LLAMA, "LoRA, default targets", batch(8, 2048) | LORA),
    Setting(LLAMA, "LoRA everywhere, float32", batch(4) | LORA_EVERYWHERE | FLOAT32 | NO_CHECKPOINTING),
    Setting(LLAMA, "DoRA", batch(4) | LORA | NO_CHECKPOINTING | {"use_dora": True}),
    Setting(LLAMA, "LoRA, eager attention", batch(4, 2048) | LORA | EAGER | REFERENCE),
    Setting(LLAMA, "LoRA, flash attention", batch(4) | LORA | FLASH | NO_CHECKPOINTING),
    Setting(LLAMA, "LoRA, generate", batch(8, 4, accumulation=4) | LORA, 1024, generates=True),
    Setting("qwen3-0.6b", "query and key norms", batch(8) | NO_CHECKPOINTING),
    Setting("gemma-3-1b", "one KV head", batch(8) | NO_CHECKPOINTING),
    Setting("gemma-2-2b", "soft caps, so eager attention", batch(4) | NO_CHECKPOINTING),
    Setting("gpt2", "LayerNorm, float32", batch(8, 512) | FLOAT32 | NO_CHECKPOINTING),
    Setting("deepseek-v2-lite", "latent attention, experts", batch(8) | NO_CHECKPOINTING),
    Setting("gpt-oss-20b", "LoRA, attention sinks", batch(8) | LORA | {"lora_target_modules": ["q_proj", "v_proj"]}),
    Setting(LLAMA, "DDP on 2", batch(4) | sharded("ddp", 2)),
    Setting(LLAMA, "ZeRO-1 on 8", batch(4, accumulation=2) | sharded("zero1")),
    Setting(LLAMA, "ZeRO-2 on 2, foreach Adam", batch(2, 64) | {"optim": "adamw_torch"} | sharded("zero2", 2)),
    Setting(LLAMA, "ZeRO-2 on 8", batch(4, accumulation=2) | sharded("zero2")),
    Setting(LLAMA, "ZeRO-3 on 8", batch(4) | sharded("zero3")),
    Setting(LLAMA, "FSDP2 on 8", batch(4, accumulation=2) | sharded("fsdp2")),
    Setting(LLAMA, "FSDP2 on 8, reference model", batch(2, 512) | REFERENCE | sharded("fsdp2")),
    Setting(
        LLAMA,
        "RLOO, LoRA, ZeRO-3 on 4",
        batch(4) | LORA | NO_CHECKPOINTING | {"beta": 0.0} | sharded("zero3", 4),
        trainer=RLOO,
    ),
]

FULL_LOGITS = [
    Setting(LLAMA, "dtype ignored, reference model", batch(4) | REFERENCE),
    Setting(LLAMA, "2 x 4096 tokens", batch(2, 4096) | loaded()),
    Setting(LLAMA, "16-bit logits", batch(4) | loaded() | {"bf16": False}),
    Setting(LLAMA, "LoRA", batch(8) | loaded() | LORA),
    Setting(
        LLAMA, "LoRA, reward model", batch(16, 32, accumulation=3) | loaded() | LORA | UNCUT, 1024, reward_model=LLAMA
    ),
    Setting(LLAMA, "ZeRO-2 on 8", batch(4) | loaded() | sharded("zero2")),
]
