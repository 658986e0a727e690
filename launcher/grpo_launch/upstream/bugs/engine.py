"""Bugs in how TRL starts vLLM, calls it and sends it weights."""

from grpo_launch.findings import Workaround
from grpo_launch.upstream.bugs.bug import Bug, Effect, Run, Trace, shared, trl
from grpo_launch.upstream.constraints import corrects_sampling, mapping_of
from grpo_launch.upstream.releases import VersionRange
from grpo_launch.upstream.trainers import TRAINER_FILE
from grpo_launch.upstream.trl import COLOCATED_ENGINE_MISSES_TEMPLATE_KWARGS

_SLEEP = "vllm_enable_sleep_mode"


def _may_have_chats(run: Run) -> bool:
    return run.has_chats is not False


def _sleeps(run: Run) -> bool:
    return bool(run.engine == "colocate" and run.value(_SLEEP))


def _is_vllms_own_model(run: Run) -> bool:
    return bool(run.value("vllm_model_impl") != "transformers" and (run.engine != "server" or run.starts_the_server))


def _generates_within_a_step(run: Run) -> bool:
    return run.steps_between_generations < run.accumulation_steps


def _server_rejects_chats(since: str, before: str, source: str) -> Bug:
    return Bug(
        f"server-rejects-chats-{since}",
        (trl(since, before),),
        Effect.CRASH,
        "a vLLM server and prompts that are chats",
        "passes an empty list of tools, which its own client rejects",
        source,
        when=lambda run: run.engine == "server" and _may_have_chats(run),
        surely=lambda run: run.has_chats,
        keys=("vllm_mode", "use_vllm"),
        trace=Trace("Tool calling is not yet implemented in VLLMClient"),
        is_in_generation=True,
        avoid={"vllm_mode": "colocate"},
    )


BUGS = (
    Bug(
        "sync-sends-adapter-names",
        (trl(None, "0.15"),),
        Effect.CRASH,
        "adapters and vLLM",
        "sends vLLM the weights under PEFT's names",
        "#2818",
        when=lambda run: run.engine and run.uses_peft,
        keys=("use_peft", "use_vllm"),
    ),
    Bug(
        "sync-unmerges-too-early",
        (trl("0.15", "0.15.1"),),
        Effect.WRONG,
        "adapters and vLLM",
        "takes the adapters out again before vLLM copies the weights, so rollouts come from the untrained model",
        "_move_model_to_vllm",
        when=lambda run: run.engine and run.uses_peft,
        keys=("use_peft", "use_vllm"),
    ),
    Bug(
        "sync-sends-empty-shards",
        (trl("0.15", "0.16"),),
        Effect.CRASH,
        "vLLM, ZeRO-3 and ds3_gather_for_generation off",
        "sends vLLM the weights without gathering them",
        "_move_model_to_vllm",
        when=lambda run: run.engine and run.strategy == "zero3" and run.value("ds3_gather_for_generation") is False,
        keys=("ds3_gather_for_generation",),
        avoid={"ds3_gather_for_generation": True},
    ),
    Bug(
        "server-cannot-serialize-a-dtype",
        (trl("0.17", "0.19.1"), VersionRange("vllm", since="0.9")),
        Effect.CRASH,
        "a vLLM server",
        "sends the server's workers a dtype that vLLM will not serialize, and hangs at the first weight sync",
        "#3690",
        when=lambda run: (
            run.engine == "server"
            and run.env.get("VLLM_ALLOW_INSECURE_SERIALIZATION") != "1"
            and run.env.get("VLLM_USE_V1") != "0"
        ),
        surely=lambda run: run.starts_the_server,
        keys=("vllm_mode", "use_vllm"),
        trace=Trace("<class 'torch.dtype'> is not serializable", is_raised=False),
    ),
    Bug(
        "lone-engine-lacks-a-rank",
        (trl("0.18", "0.20"),),
        Effect.CRASH,
        "a colocated engine in a lone process",
        "starts vLLM without RANK and the other variables that it reads",
        "__init__",
        when=lambda run: run.engine == "colocate" and not run.has_rank_variables,
        keys=("vllm_mode",),
        trace=Trace("KeyError: 'RANK'", "/vllm/"),
        workaround=Workaround("RANK and the like are set as vLLM starts", patch="lone-rank-variables"),
    ),
    Bug(
        "colocate-needs-generation-kwargs",
        (trl("0.19", "0.19.1"),),
        Effect.CRASH,
        "a colocated engine and no generation_kwargs",
        "reads None as a mapping at the first generation",
        "#3634",
        when=lambda run: run.engine == "colocate" and run.value("generation_kwargs") is None,
        keys=("generation_kwargs", "vllm_mode"),
        trace=Trace("'NoneType' object is not iterable", rf"{TRAINER_FILE} _generate_and_score_completions$"),
        avoid={"generation_kwargs": {}},
        avoiding_is_safe=True,
    ),
    Bug(
        "engine-loses-special-tokens",
        (trl("0.19", "0.19.1"),),
        Effect.WRONG,
        "vLLM, prompts that are chats and a max_prompt_length",
        "strips the chat template's special tokens from what vLLM is given",
        "#3698",
        when=lambda run: run.engine and _may_have_chats(run) and run.value("max_prompt_length") is not None,
        surely=lambda run: run.has_chats,
        keys=("max_prompt_length", "use_vllm"),
    ),
    Bug(
        "server-returns-raw-logprobs",
        (trl("0.24", "0.27.1"),),
        Effect.WRONG,
        "a vLLM server, its importance sampling correction and a temperature other than 1",
        "compares log-probabilities at two temperatures, which scales down or masks completions",
        "#4873",
        when=lambda run: run.engine == "server" and corrects_sampling(run.value) and run.number("temperature", 1) != 1,
        surely=lambda run: "sequence" in str(run.value("vllm_importance_sampling_mode")),  # there the bias compounds
        keys=("temperature", "vllm_importance_sampling_correction", "vllm_mode"),
        avoid={"vllm_importance_sampling_correction": False},
        code="importance-ratio-bias",
    ),
    Bug(
        "colocate-ignores-template-kwargs",
        (COLOCATED_ENGINE_MISSES_TEMPLATE_KWARGS,),
        Effect.WRONG,
        "a colocated engine and chat_template_kwargs",
        "renders the prompts without them",
        "_generate_single_turn",
        when=lambda run: run.engine == "colocate" and run.value("chat_template_kwargs") and _may_have_chats(run),
        keys=("chat_template_kwargs", "vllm_mode"),
    ),
    Bug(
        "sleep-skips-a-sync",
        (shared("0.25", "0.28"),),
        Effect.WRONG,
        "sleep mode and several generations in a step",
        "generates without the trained weights after the first generation of each step",
        "_generate_single_turn",
        when=lambda run: _sleeps(run) and _generates_within_a_step(run),
        keys=(_SLEEP,),
        avoid={_SLEEP: False},
        avoiding_is_safe=True,
        code="sleep-stale-weights",
    ),
    Bug(
        "sleep-skips-a-sync-to-evaluate",
        (shared("0.25", "0.28"),),
        Effect.WRONG,
        "sleep mode and evaluation",
        "generates without the trained weights during and after each evaluation",
        "_generate_single_turn",
        when=lambda run: _sleeps(run) and run.evaluates and not _generates_within_a_step(run),
        keys=(_SLEEP,),
        avoid={_SLEEP: False},
        avoiding_is_safe=True,
        code="sleep-stale-weights",
    ),
    Bug(
        "sleep-reloads-the-checkpoint",
        (shared("0.28", "1.10"),),
        Effect.WRONG,
        "sleep mode",
        "generates without the trained weights at every step",
        "VLLMGeneration.generate",
        when=_sleeps,
        keys=(_SLEEP,),
        avoid={_SLEEP: False},
        avoiding_is_safe=True,
        code="sleep-stale-weights",
    ),
    _server_rejects_chats("0.26", "0.26.1", "#4663"),
    _server_rejects_chats("0.28", "0.29", "#5155"),
    Bug(
        "structured-outputs-stay-a-mapping",
        (shared("0.27", "0.29"),),
        Effect.CRASH,
        "a colocated engine and structured_outputs in generation_kwargs",
        "gives vLLM a mapping where it needs StructuredOutputsParams",
        "#5155",
        when=lambda run: (
            run.engine == "colocate"
            and isinstance(mapping_of(run.value, "generation_kwargs").get("structured_outputs"), dict)
        ),
        keys=("generation_kwargs",),
    ),
    Bug(
        "nan-logprob-becomes-none",
        (trl("0.28", "1.11"),),
        Effect.CRASH,
        "a log-probability from vLLM that is NaN",
        "turns it into None, and fails to make a tensor of that",
        "_generate_and_score_completions",
        trace=Trace("Could not infer dtype of NoneType", rf"{TRAINER_FILE} (?:_generate_and_score_\w+|<listcomp>)$"),
    ),
    Bug(
        "colocate-distrusts-remote-code",
        (shared("0.18", "1.8"),),
        Effect.CRASH,
        "a colocated engine and a model with code of its own",
        "does not pass trust_remote_code on to vLLM",
        "VLLMGeneration._init_vllm",
        when=lambda run: run.engine == "colocate" and run.value("trust_remote_code") and "auto_map" in run.model_config,
        surely=lambda run: False,  # transformers or vLLM may have the model's code too
        keys=("trust_remote_code", "vllm_mode"),
        trace=Trace("trust_remote_code=True", r"/trl/.*/vllm/"),
        avoid={"vllm_mode": "server"},
    ),
    Bug(
        "adapters-race-with-tensor-parallel",
        (shared("0.18", "1.7.1"),),
        Effect.CRASH,
        "adapters and a tensor-parallel colocated engine",
        "can hang in generation",
        "#6139",
        when=lambda run: run.engine == "colocate" and run.uses_peft and run.number("vllm_tensor_parallel_size", 1) > 1,
        surely=lambda run: False,
        keys=("vllm_tensor_parallel_size", "use_peft"),
        avoid={"vllm_tensor_parallel_size": 1},
        code="adapter-deadlock",
    ),
    Bug(
        "sync-misnames-mixtrals-experts",
        (shared(None, "1.21"), VersionRange("transformers", since="5.0")),
        Effect.CRASH,
        "vLLM and Mixtral",
        "sends the experts under transformers' new names, which vLLM's model lacks",
        "#8877",
        when=lambda run: (
            run.engine and "sync-misnames-mixtrals-experts" in run.family_bugs and _is_vllms_own_model(run)
        ),
        keys=("use_vllm",),
        trace=Trace("There is no module or parameter named", matching=r"\.mlp\b.* in Mixtral"),
    ),
    Bug(
        "sync-sends-fused-experts",
        (shared(None, "1.21"), VersionRange("transformers", since="5.0"), VersionRange("vllm", before="0.25")),
        Effect.WRONG,
        "vLLM and a Qwen3 mixture of experts",
        "sends each layer's experts as one tensor, which vLLM passes over, or in older releases rejects",
        "#8877",
        when=lambda run: run.engine and "sync-sends-fused-experts" in run.family_bugs and _is_vllms_own_model(run),
        surely=lambda run: not run.uses_peft,  # adapters may leave the experts alone
        keys=("use_vllm",),
        trace=Trace(".mlp.experts.gate_up_proj'", r" load_weights$", matching="^KeyError"),
    ),
    Bug(
        "sync-skips-the-experts-layout",
        (shared("0.18", "1.21"),),
        Effect.WRONG,
        "a colocated engine and a mixture of experts on a B200 or B300",
        "overwrites the experts that vLLM rearranged for FlashInfer's kernel, if it chose that one",
        "sync_weights",
        when=lambda run: run.engine == "colocate" and run.has_experts and run.is_on_a_b200,
        surely=lambda run: False,
        keys=("vllm_mode",),
    ),
    Bug(
        "sync-leaves-buffers-out",
        (shared(None, "1.21"), VersionRange("vllm", since="0.35")),
        Effect.CRASH,
        "a vLLM server that reloads directly, and a model that saves buffers",
        "sends only the parameters, and the server rejects the update",
        "#8786",
        trace=Trace("direct reload: the update did not load", is_raised=False),
    ),
    Bug(
        "sync-keeps-image-embeddings",
        (shared("0.20", "1.21"),),
        Effect.BIAS,
        "vLLM, a vision tower that is trained and an image that recurs",
        "lets vLLM reuse the image's embedding from before the update",
        "sync_weights",
    ),
)
