"""How the libraries treat a model family differently from others. The entries are in models/families.py."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    overflows_in_float16: bool = False  # its activations do; vLLM lists these
    bugs: tuple[str, ...] = ()  # by name, the rows of upstream/bugs that only some families meet
    # transformers
    norm_scales_in_fp32: bool = False
    gelu_is_unfused: bool = False  # its tanh approximation is written out in Python
    has_residual_dropout: bool = False
    clamps_experts: bool = False
    images_attend_both_ways: bool = False
    default_tokens: Mapping[str, str] | None = None  # of the tokenizer class of this name, where the files name none
    tokenizer_drops_split_rules: bool = False  # that class builds its own, whatever tokenizer.json says
    # transformers' vision towers
    has_siglip_tower: bool = False
    tower_rotates_in_fp32: bool = False
    tower_splits_images: bool = False  # it is given patches, and attends to each image's in a call of its own
    joins_images: bool = False  # it attends over a whole batch's patches at once, under a mask
    tower_keeps_every_layer: bool = False  # its results, of which the projector then picks one
    checkpoints_a_frozen_tower: bool = False  # gradient checkpointing makes its embeddings require gradients
    # PEFT
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")
    lora_targets_since: str | None = None  # the release from which it has them as a default
    lora_converts_expert_targets: bool = False  # to the stacked experts of transformers 5
    # What its experts' matrices may be called as LoRA's targets, stacked or not.
    expert_modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
    # vLLM
    rotary_tables: int = 1  # a second one serves sliding layers that have a base of their own
    context_includes_rope_factor: bool = False
    second_runner_since: str | None = None  # the release from which it has it, if earlier than others
    profiled_image_tokens: int = 0  # of the largest image, if that can outgrow a batch or all images are alike
    profiled_video_frames: int = 1  # how many such images the largest video is worth
    images_have_one_size: bool = False
