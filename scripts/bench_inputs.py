"""The recipes, prompts and logs that scripts/bench.py works on. All are made from a seed."""

import json
import math
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import yaml

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = {
    "model_name_or_path": MODEL,
    "dtype": "bfloat16",
    "reward_funcs": ["think_format_reward"],
    "output_dir": "out",
    "report_to": "none",
}
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "gradient_accumulation_steps": 8, "max_completion_length": 2048}

_SYSTEM_PROMPT = "You are a careful assistant. Think step by step between <think> and </think>, then give the answer."
_MEDIAN_WORDS, _MOST_WORDS = 80, 600
_SHARE_OF_NUMBERS = 0.05

_LOG_STEP = """\
 {percent}%|#####     | {step}/9000 [1:02:03<2:03:04,  3.21s/it]\r\
[rank{rank}]:[W101 12:00:00.{step} ProcessGroupNCCL.cpp:4561] Warning: using GPU {rank} to perform barrier
\x1b[1;36m(EngineCore_DP0 pid={step})\x1b[0;0m INFO 01-01 12:00:00 [block_pool.py:292] Successfully reset prefix cache
INFO 01-01 12:00:01 [loggers.py:123] Engine 000: Avg generation throughput: {step}.5 tokens/s, Running: 64 reqs
{{'loss': 0.0{step}, 'grad_norm': 0.{step}, 'learning_rate': 1e-06, 'reward': 0.{percent}, 'epoch': 0.{percent}}}
"""
_LOG_END = """\
[rank3]: Traceback (most recent call last):
[rank3]:   File "/site-packages/transformers/trainer.py", line 3749, in training_step
[rank3]:     self.accelerator.backward(loss, **kwargs)
[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.27 GiB. GPU 3 has a total capacity of \
79.10 GiB of which 2.11 GiB is free.
"""


def write_recipe(path: Path, **keys: Any) -> str:
    path.write_text(yaml.safe_dump({**RECIPE, **keys}))
    return str(path)


def write_prompts(folder: Path, count: int) -> str:
    """Chats of a hundred words or so, and some of 600. No two are alike, and their numbers keep changing."""
    if not folder.exists():
        folder.mkdir()
        dice = random.Random(0)
        english = [word for text in topics.values() for word in text.split() if any(map(str.isalpha, word))]
        with (folder / "train.jsonl").open("w") as file:
            for _ in range(count):
                length = min(_MOST_WORDS, math.ceil(dice.lognormvariate(math.log(_MEDIAN_WORDS), 0.6)))
                start = dice.randrange(len(english) - length)
                words = english[start : start + length]
                for position in dice.sample(range(length), math.ceil(length * _SHARE_OF_NUMBERS)):
                    words[position] = str(dice.randrange(10 ** dice.randint(1, 6)))
                chat = [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": " ".join(words)}]
                print(json.dumps({"prompt": chat, "solution": "42"}), file=file)
    return str(folder)


def write_log(path: Path, size_bytes: int) -> str:
    """Eight ranks' bars, warnings and metrics, and at the very end the failure."""
    steps = (_LOG_STEP.format(step=step, percent=step // 90, rank=step % 8) for step in range(9000))
    block = "".join(steps).encode()
    with path.open("wb") as file:
        for _ in range(math.ceil(size_bytes / len(block))):
            file.write(block)
        file.write(_LOG_END.encode())
    return str(path)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
