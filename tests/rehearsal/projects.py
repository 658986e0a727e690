"""The scripts that are rehearsed. A line that a report has to name ends with a comment."""

from tests.model_configs import make_config
from tests.rehearsal.scenes import FSDP2, Scene, zero

FAULTY_REWARDS = Scene(
    """
    rows[300]["answer"] = None
    rows[123]["prompt"][0]["content"] += " Take your time."

    def no_return(completions, **_):
        [1.0 for _ in completions]
    def lowers_messages(completions, **_):
        return [len(each.lower()) for each in completions]  # lowers
    def searches_messages(completions, **_):
        return [float("<answer>" in each) for each in completions]
    def divides_by_length(completions, **_):
        return [1 / len(each[0]["content"]) for each in completions]  # divides
    def strips_the_answer(completions, answer, **_):
        return [float(a.strip() in c[0]["content"]) for c, a in zip(completions, answer)]  # strips
    def trips_on_one_row(completions, answer, **_):
        return [len(c[0]["content"]) / (a != "351") for c, a in zip(completions, answer)]  # trips
    def wants_a_column(completions, solution, **_):
        return [1.0 for _ in completions]
    def one_for_all(completions, **_):
        return [1.0]
    def not_a_number(completions, **_):
        return [torch.tensor([]).mean().item() for _ in completions]
    def never_applies(completions, **_):
        return [None for _ in completions]
    def always_zero(completions, **_):
        return [0.0 for _ in completions]
    def trips_on_the_users(completions, **_):
        return [{"XYZZY": {}}.get(each[0]["content"], {0: len(each[0]["content"])})[0] for each in completions]  # trips
    def leaks(completions, **_):
        raise ValueError("hf_" + "a" * 34)

    make(rewards=[
        no_return, lowers_messages, searches_messages, divides_by_length, strips_the_answer, wants_a_column,
        one_for_all, not_a_number, never_applies, always_zero, trips_on_the_users, leaks, correct, trips_on_one_row,
    ], max_completion_length=48).train()
    """,
    request={"completions": ("XYZZY",)},
)

# All of it would work on a GPU.
UNUSUAL_BUT_HEALTHY = Scene(
    """
    import functools, numpy, os, pathlib
    from concurrent.futures import ThreadPoolExecutor

    judge = transformers.AutoModelForCausalLM.from_pretrained("model", device_map="cuda").to("cuda")
    table = torch.arange(100_000.0)

    def lengths(completions):
        return [len(each[0]["content"]) for each in completions]
    def own_tensors(completions, **_):
        assert (table * 2)[-1] == 199_998
        return torch.tensor(lengths(completions))
    def asks_a_judge(completions, **_):
        return [1 / judge.generate(torch.tensor([[5]]))[0, -1].item() for _ in completions]
    def needs_a_gpu(completions, **_):
        return torch.zeros(len(completions), device="cuda")
    def needs_a_key(completions, **_):
        return [len(os.environ["JUDGE_OF_THIS_TEST"]) for _ in completions]
    def counts_on_the_batch(completions, **_):
        return numpy.array(lengths(completions)).reshape(2, 4).ravel()
    def logs_beside_the_checkpoints(completions, **_):
        pathlib.Path("out/completions.txt").write_text(str(completions))
        return lengths(completions)
    def judges_in_a_thread(completions, **_):
        return [1 / ThreadPoolExecutor().submit(judge, torch.tensor([[5]])).result().logits.sum() for _ in completions]
    def checks_the_type(completions, **_):
        return (len(each[0]["content"] if type(each) is list else each.lower()) for each in completions)
    def scaled(completions, trainer_state, by, **_):
        return [by * each / trainer_state.max_steps for each in lengths(completions)]

    class Upload(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            pathlib.Path("uploaded").touch()
        on_train_end = on_save

    model = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="flash_attention_2",
        torch_dtype=torch.bfloat16)
    model.resize_token_embeddings(1024)
    model.save_pretrained("saved")
    torch.save(model.state_dict(), "saved.pt")
    trainer = make(
        model.cuda(),
        [own_tensors, asks_a_judge, needs_a_gpu, needs_a_key, counts_on_the_batch, checks_the_type,
         logs_beside_the_checkpoints, judges_in_a_thread,
         functools.update_wrapper(functools.partial(scaled, by=8 // torch.cuda.device_count()), scaled)],
        given={"eval_dataset": Dataset.from_list(rows), "callbacks": [Upload()]},
        gradient_accumulation_steps=2, optim="paged_adamw_8bit", tf32=True, push_to_hub=True, report_to="tensorboard",
        eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True, log_completions=True,
    )
    try:
        trainer.train(resume_from_checkpoint=True)
    finally:
        pathlib.Path("uploaded").touch()
    """
)

TOOLS_AND_AN_ENVIRONMENT = Scene(
    '''
    import pathlib

    def look_up(key: str) -> str:
        """Looks a key up.

        Args:
            key: The key.
        """
        return databse[key]  # misspelt

    class Counter:
        def reset(self, answer, **_):
            self.count, self.goal = 0, int(answer)  # resets
        def add(self, amount: int) -> int:
            """Adds to the count.

            Args:
                amount: How much.
            """
            self.count += amount
            return self.count

    def counted(environments, **_):
        return [each.count for each in environments]

    rows[200]["answer"] = "1.5"
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.chat_template = (pathlib.Path(trl.__path__[0]) / "chat_templates/qwen3.jinja").read_text()
    given = {"processing_class": tokenizer, "tools": [look_up], "environment_factory": Counter}
    make(rewards=counted, given=given, use_vllm=True, vllm_mode="colocate").train()
    '''
)

ROLLOUT = """
    import socket

    def rollout(prompts, trainer):
        ids = [trainer.processing_class.encode(each[0]["content"]) for each in prompts]
        _, completions, logprobs, *_ = trainer.vllm_generation.generate(ids, None, 4)
        logprobs = [[each[0] for each in row] for row in logprobs]
        turns = list(map(len, completions))
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": logprobs, "turns": turns}

    async def turns(turns, **_):
        return turns
    def asks_the_server(**_):
        socket.create_connection(("127.0.0.1", PORT))

    make(rewards=[turns, asks_the_server], given={"rollout_func": rollout}, use_vllm=True, vllm_mode="server",
         vllm_server_host="127.0.0.1", vllm_server_port=PORT).train()
"""

TOO_MANY_ROLLOUTS = Scene(
    """
    def rollout(prompts, trainer):  # repeats
        ids = [[5]] * len(prompts) * trainer.num_generations
        return {"prompt_ids": ids, "completion_ids": ids, "logprobs": [[0.0]] * len(ids)}

    make(rewards=lambda completions, **_: [0.0] * len(completions), given={"rollout_func": rollout}).train()
    """
)

FROZEN_ADAPTER = Scene(
    """
    import peft, safetensors.torch

    peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM").save_pretrained("adapter")
    safetensors.torch.save_file({}, "adapter/adapter_model.safetensors")
    make(peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("model"), "adapter"),
         beta=0.1).train()
    """
)

UNKNOWN_BEST_METRIC = Scene(
    """
    make(name="RLOO", given={"eval_dataset": Dataset.from_list(rows)}, eval_strategy="steps", eval_steps=50,
         metric_for_best_model="accuracy").train()
    """,
    request={"ranks": 2},
)

WRONG_IMPORT = Scene("from trl import NoSuchTrainer  # imports")

LORA = """
    import peft
    lora = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")}
"""
MOE = make_config("qwen3-30b-a3b", num_hidden_layers=2, num_experts=16)
HYBRID = make_config("qwen3-next-80b", num_hidden_layers=4, num_experts=16)

MOE_UNDER_ZERO3 = Scene(
    'make(use_vllm=True, vllm_mode="server", gradient_accumulation_steps=8, beta=0.1).train()',
    MOE,
    {"ranks": 8},
    deepspeed=zero(3),
)
MOE_IN_FLOAT32 = Scene('make(model_init_kwargs={"dtype": "float32"}).train()', MOE)
HYBRID_UNDER_FSDP2 = Scene("make().train()", HYBRID, {"ranks": 8}, fsdp=FSDP2)
# Gemma 2 gives flash attention a soft cap.
OVERFLOWS_UNDER_ZERO1 = Scene(
    """
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    DeepSpeedZeroOptimizer.has_overflow = lambda *_, **__: True  # as it may, by what a hollow tensor happens to hold
    make(model_init_kwargs={"dtype": "bfloat16", "attn_implementation": "flash_attention_2"}).train()
    """,
    make_config("gemma-2-2b", num_hidden_layers=1),
    {"ranks": 2},
    deepspeed=zero(1) | {"bf16": {"enabled": True, "check_grad_overflow": True}},
)
PADDED = Scene("print('multiple', make().pad_to_multiple_of)", request={"attends_with_cudnn": True})
LORA_UNDER_ZERO2 = Scene(
    LORA + '    make(given=lora, use_vllm=True, vllm_mode="colocate", vllm_tensor_parallel_size=2).train()',
    make_config("qwen3-8b", num_hidden_layers=2),
    {"ranks": 8},
    deepspeed=zero(2, offload_optimizer={"device": "cpu"}),
)


def shallow_gemma(layers):
    config = make_config("gemma-3-4b", image_token_index=261, boi_token_index=259, eoi_token_index=260)
    return config | {part: config[part] | {"num_hidden_layers": layers} for part in ("text_config", "vision_config")}


VISION = Scene(
    """
    from PIL import Image

    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_tokens(["<boi>", "<eoi>", "<image>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"})
    parts = "{% for part in message.content %}{{ part.text if part.type == 'text' else '<boi>' }}{% endfor %}"
    template = tokenizer.chat_template.replace("{{ message.content }}", parts)
    images = transformers.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template)
    data = Dataset.from_list([row | {"image": Image.new("RGB", (32, 32))} for row in rows[:8]])
    make(given={"processing_class": processor, "train_dataset": data}, num_generations=2,
         per_device_train_batch_size=2).train()
    """,
    shallow_gemma(layers=1),
)
