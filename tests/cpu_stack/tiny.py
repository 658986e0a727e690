"""A random two-layer Llama with a real byte-level chat tokenizer, a dataset and a reward. Nothing is downloaded."""

import json

PAD, START, END = SPECIAL_TOKENS = ("<|pad|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(SPECIAL_TOKENS) + 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that vLLM's CPU attention takes
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "pad_token_id": SPECIAL_TOKENS.index(PAD),
    "bos_token_id": SPECIAL_TOKENS.index(START),
    "eos_token_id": SPECIAL_TOKENS.index(END),
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "chat_template": CHAT_TEMPLATE,
    "eos_token": END,
    "pad_token": PAD,
    "model_input_names": ["input_ids", "attention_mask"],
}
PROMPT_TOKENS = 33  # of every row of the dataset, with the chat template applied
IN_SYNC_LOGP_DIFFERENCE = 0.02  # between engine and trainer: bf16 rounding gives 0.005, weights one step old 0.8

# It differs between random completions, so advantages and gradients are not zero.
REWARDS = """\
def letter_share(completions, **columns):
    texts = [completion if isinstance(completion, str) else completion[0]["content"] for completion in completions]
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]
"""


def write_model(folder):
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    for name, content in [("config", CONFIG), ("tokenizer", tokenizer()), ("tokenizer_config", TOKENIZER_CONFIG)]:
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    save_file(_weights(), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_dataset(folder, rows=32):
    folder.mkdir(parents=True, exist_ok=True)
    prompts = ([{"role": "user", "content": f"What is {row % 10} + {row // 10 % 10}?"}] for row in range(rows))
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return folder


def tokenizer():
    """Written as JSON, which every release of tokenizers reads, unlike its Python API."""
    # A byte-level vocabulary spells printable bytes as themselves, and the other 68 as the characters from 256 on.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *alphabet])}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in SPECIAL_TOKENS],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _weights():
    import numpy

    vocabulary, hidden, inner = CONFIG["vocab_size"], CONFIG["hidden_size"], CONFIG["intermediate_size"]
    layer = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"},
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    for index in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    # Wide enough for attention to shape the output, so that a wrong kernel shows in the log-probabilities.
    random = numpy.random.default_rng(0)
    return {
        f"{name}.weight": (random.normal(0, 0.1, shape) if len(shape) == 2 else numpy.ones(shape)).astype("float32")
        for name, shape in shapes.items()
    }
