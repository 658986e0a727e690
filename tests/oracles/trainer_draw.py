"""Settings drawn at random. A seed that was never used tests what the formulas predict, not what they were built on."""

from dataclasses import replace
from random import Random

from packaging.version import Version

from grpo_launch.upstream import trl
from grpo_launch.upstream.keys import keys_for
from tests.model_configs import make_model
from tests.oracles.trainer_settings import LORA, LORA_EVERYWHERE, batch, sharded
from tests.oracles.trainer_trace import AMPERE_KERNELS, TURING_KERNELS, Setting

# With the first transformers that has each.
MODELS = {
    **dict.fromkeys(["qwen2.5-0.5b", "qwen2.5-1.5b", "qwen2.5-3b", "qwen2.5-7b", "smollm2-135m", "phi-4"], "4.46"),
    **dict.fromkeys(["llama-3.2-1b", "llama-3.1-8b", "llama-2-7b", "mistral-7b", "gemma-2-2b"], "4.46"),
    **dict.fromkeys(["granite-3.3-8b", "qwen3-0.6b", "qwen3-1.7b", "qwen3-4b", "qwen3-8b", "gemma-3-1b"], "4.51"),
    **dict.fromkeys(["qwen3-30b-a3b", "mixtral-8x7b", "gemma-3-4b", "qwen2.5-vl-7b", "qwen3.5-2b"], "5.3"),
}
TEXT_MODELS = {name: since for name, since in MODELS.items() if not make_model(name).has_vision}  # need no processor
VISION_MODELS = dict.fromkeys(
    ["qwen2-vl-7b", "qwen2.5-vl-3b", "qwen3-vl-2b", "qwen3.5-2b", "gemma-3-4b", "ministral-3-3b"], "5.3"
)
IMAGES = [((448, 448),), ((640, 480),), ((896, 896),), ((1280, 720),), ((500, 300), (300, 700)), ((320, 240),) * 3]
SCRIPTS_WITH_TOOLS = ["recipes/train_with_tools.py", "recipes/train_in_an_environment.py"]
SCRIPT_WITH_IMAGES = "tests/oracles/train_with_images.py"
ADAPTERS = [
    LORA | {"lora_target_modules": ["q_proj", "v_proj"]},
    LORA_EVERYWHERE | {"lora_r": 64, "lora_dropout": 0.0},
    LORA | {"lora_target_modules": "all-linear", "lora_r": 32},
]
# Each key's values. A repeated one is drawn more often, and None leaves the key unset.
VALUES = {
    "dtype": ["bfloat16"] * 3 + ["float32"],
    "bf16": [True] * 7 + [False],
    "attn_implementation": [None] * 3 + ["flash_attention_2"] * 2 + ["eager"],
    "gradient_checkpointing": [True, True, False],
    "beta": [0.0, 0.04],
    "temperature": [None, 0.7],
    "num_iterations": [None] * 4 + [2],
    "importance_sampling_level": [None] * 4 + ["sequence"],
    "top_entropy_quantile": [None] * 7 + [0.2],
    "cast_lm_head_to_fp32": [None] * 9 + [True],
    "optim": [None] * 4 + ["adamw_torch", "adafactor"],
}
STRATEGIES = [None] * 4 + ["ddp", "zero1", "zero2", "zero3", "zero3", "fsdp2"]
MOST_TOKENS = 8192  # of a micro-batch's completions: hollow tensors are never touched, but each has to be reservable


def draw(seed, count, stack, models=MODELS):
    random = Random(f"{seed} {stack.label('trl')}")
    return [_setting(random, stack, models) for _ in range(count)]


def draw_with_images(seed, count, stack):
    random = Random(f"{seed} {stack.label('trl')} images")
    settings = []
    for _ in range(count):
        setting, images = _setting(random, stack, VISION_MODELS), random.choice(IMAGES)
        summary = f"{images=} {setting.summary}"
        settings.append(replace(setting, summary=summary, images=images, rehearsed_script=SCRIPT_WITH_IMAGES))
    return settings


def draw_with_tools(seed, count, stack):
    random = Random(f"{seed} {stack.label('trl')} tools")
    settings = []
    for _ in range(count):
        setting, script = _setting(random, stack, TEXT_MODELS), random.choice(SCRIPTS_WITH_TOOLS)
        keys = setting.keys | {"max_tool_calling_iterations": random.choice([1, 4, 16])}
        settings.append(replace(setting, summary=f"{script} {setting.summary}", keys=keys, rehearsed_script=script))
    return settings


def _setting(random, stack, models):
    keys = keys_for(stack)
    model = random.choice([name for name, since in models.items() if stack.versions["transformers"] >= Version(since)])
    choices = {**VALUES, "loss_type": sorted(keys["loss_type"].choices) if "loss_type" in keys else [None]}
    drawn = {name: random.choice(values) for name, values in choices.items()}
    drawn = {name: value for name, value in drawn.items() if value is not None and (name in keys or name == "dtype")}
    if drawn.get("attn_implementation") == "flash_attention_2" and stack.versions["transformers"] < Version("4.55"):
        del drawn["attn_implementation"]  # the stand-in has no way in
    drawn |= random.choice([{}] * len(ADAPTERS) + ADAPTERS)

    sequences, accumulation = random.choice([1, 2, 4, 8]), random.choice([1, 2, 4])
    if sequences == 1 and (accumulation == 1 or not stack.has(trl.GENERATION_SPANS_ACCUMULATION)):
        sequences = 2  # a generation holds whole groups
    tokens = min(random.choice([256, 512, 1024, 2048, 4096]), MOST_TOKENS // sequences)
    drawn |= batch(sequences, tokens, accumulation)
    if strategy := random.choice(STRATEGIES):
        drawn |= sharded(strategy, random.choice([2, 4, 8]))
    reward_model = "qwen2.5-0.5b" if random.random() < 0.1 else None
    summary = " ".join(f"{name}={value}" for name, value in drawn.items())
    drawn |= {"max_prompt_length": 1024, "max_steps": 1 + drawn.get("num_iterations", 1)}  # the last step generates
    prompt_tokens = random.choice([64, 200, 512, 1000])
    has_vision = make_model(model).has_vision  # TRL's own script would want its image processor
    is_obeyed = stack.has(trl.SCRIPT_FORWARDS_MODEL_ARGUMENTS)
    users_script = not is_obeyed or random.random() < 0.5 or has_vision
    kernels = random.choice([AMPERE_KERNELS] * 5 + [TURING_KERNELS])
    if kernels is TURING_KERNELS and drawn["bf16"]:  # which has no bfloat16. A scaler needs float32 gradients
        drawn |= {"bf16": False, "fp16": True, "dtype": "float16" if drawn.get("use_peft") else "float32"}
        summary += f" as dtype={drawn['dtype']} fp16=True"
    return Setting(
        model,
        f"{prompt_tokens=} {reward_model=} {summary}",
        drawn,
        prompt_tokens,
        reward_model,
        users_script=users_script,
        trainer=stack.trainer,
        kernels=kernels,
    )
