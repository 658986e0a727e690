"""Models of published shapes with random weights, and prompts for them. Nothing is downloaded."""

import json
import random
from dataclasses import dataclass
from math import prod

_END, _PAD = "<|endoftext|>", "<|pad|>"
_BFLOAT16_BYTES = 2
_BFLOAT16_ONE = b"\x80\x3f"
_NOISE_ELEMENTS = 1_000_003  # a prime, so that rows differ although the noise repeats


@dataclass(frozen=True)
class Shape:
    """A Qwen2, which every supported release of transformers and vLLM loads."""

    name: str
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    is_tied: bool = True
    prompt_tokens: int = 512
    completion_tokens: int = 256

    @property
    def config(self):
        return {
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": self.is_tied,
            "torch_dtype": "bfloat16",
            "eos_token_id": 0,
            "pad_token_id": 1,
        }

    @property
    def tensors(self):
        hidden, kv_width = self.hidden, self.hidden // self.heads * self.kv_heads
        layer = {
            "self_attn.o_proj.weight": (hidden, hidden),
            "mlp.gate_proj.weight": (self.mlp, hidden),
            "mlp.up_proj.weight": (self.mlp, hidden),
            "mlp.down_proj.weight": (hidden, self.mlp),
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, width in {"q": hidden, "k": kv_width, "v": kv_width}.items():
            layer |= {f"self_attn.{name}_proj.weight": (width, hidden), f"self_attn.{name}_proj.bias": (width,)}
        tensors = {"model.embed_tokens.weight": (self.vocabulary, hidden), "model.norm.weight": (hidden,)}
        for index in range(self.layers):
            tensors |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
        return tensors if self.is_tied else {**tensors, "lm_head.weight": (self.vocabulary, hidden)}


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("tiny", 512, 64, 128, 2, 2, 2, prompt_tokens=16, completion_tokens=8),
        Shape("qwen2.5-0.5b", 151936, 896, 4864, 24, 14, 2),
        Shape("qwen2.5-1.5b", 151936, 1536, 8960, 28, 12, 2),
        Shape("qwen2.5-7b", 152064, 3584, 18944, 28, 28, 4, is_tied=False),
    )
}


def write_description(shape, folder):
    """All but the weights, which is enough to plan. The prompts go to `data/` in it."""
    (folder / "data").mkdir(parents=True, exist_ok=True)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "pad_token": _PAD,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    files = {"config": shape.config, "tokenizer": _byte_tokenizer(), "tokenizer_config": tokenizer_config}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    # A letter is a token. Every other prompt is one short, because the plan is for padded batches.
    letters = random.Random(0)
    prompts = ("".join(letters.choices("abcdefgh", k=shape.prompt_tokens - row % 2)) for row in range(64))
    (folder / "data/train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def write_weights(shape, folder):
    """A real checkpoint, so that loading takes its real path. It is streamed, at the speed of the disk."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, size in shape.tensors.items():
        start, end = end, end + prod(size) * _BFLOAT16_BYTES
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    noise = _noise()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, size in shape.tensors.items():
            block = _BFLOAT16_ONE * prod(size) if "norm" in name else noise
            repeats, rest = divmod(prod(size) * _BFLOAT16_BYTES, len(block))
            file.writelines([*[block] * repeats, block[:rest]])


def _noise():
    """bfloat16 values of either sign between 1/128 and 1/32: the scale of transformers' own initialisation."""
    noise = bytearray(random.Random(0).randbytes(_NOISE_ELEMENTS * _BFLOAT16_BYTES))
    noise[1::2] = noise[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    return noise


def _byte_tokenizer():
    # A byte-level vocabulary spells printable bytes as themselves, and the other 68 as the characters from 256 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    vocabulary = {token: index for index, token in enumerate([_END, _PAD, *alphabet])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in (_END, _PAD)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
