"""Which modules get adapters. Sources: PEFT's utils/constants.py and tuners_utils.py; TRL's model_config.py."""

from grpo_launch.upstream.releases import VersionRange

# ModelConfig turns a list of one name into text, which PEFT takes for a pattern of a module's whole path.
LONE_TARGET_BECOMES_A_PATTERN = VersionRange("trl", before="1.17")

# The text generators for which PEFT has default targets, with the release from which it has.
DEFAULT_TARGETS_SINCE = {
    **dict.fromkeys(("bloom", "btlm", "chatglm", "codegen", "falcon", "gemma", "gemma2", "gpt2", "gpt_bigcode"), "0"),
    **dict.fromkeys(("gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "mixtral", "mpt", "opt", "phi"), "0"),
    **dict.fromkeys(("qwen2", "stablelm"), "0"),
    **dict.fromkeys(("gemma3_text", "llama4", "qwen3"), "0.16"),
    **dict.fromkeys(("rwkv", "rwkv7"), "0.18"),
    "gemma4": "0.19",
    "nemotron_h": "0.20",
}
