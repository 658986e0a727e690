"""Stands in for vLLM, installed or not, and for TRL's client. A real server would be sent hollow weights."""

import functools
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from grpo_launch.worker.rehearsal.attribution import NotRehearsedError
from grpo_launch.worker.rehearsal.completions import Writer
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.wrapping import do_nothing


class _MissingError(NotRehearsedError, AttributeError):
    pass


class _Record:
    """Any of vLLM's classes that only hold what they are given."""

    def __init__(self, *_args: Any, **fields: Any) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> Any:
        raise _MissingError(f"the stand-in for vLLM has no {name}")


def install(reporter: Reporter, writer: Writer) -> None:
    engine = type("LLM", (_Engine,), {"_reporter": reporter, "_writer": writer})
    sys.meta_path.insert(0, _Package({"LLM": engine, "__version__": "0"}))
    reporter.patch("trl.import_utils", lambda module: setattr(module, "is_vllm_available", lambda *_, **__: True))
    reporter.patch("trl.generation.vllm_generation", lambda m: setattr(m.VLLMGeneration, "sync_weights", do_nothing))
    for module in ("trl.extras.vllm_client", "trl.generation.vllm_client"):
        reporter.patch(module, functools.partial(_replace_the_client, reporter, writer))
    reporter.patch("trl.generation.async_vllm_client", _forbid_clients)


class _Package:
    """Imports `vllm` and anything below it."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def find_spec(self, name: str, *_args: object) -> Any:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] == "vllm" else None

    def create_module(self, _spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        def any_class(name: str) -> type:
            if name.startswith("__"):
                raise _MissingError(name)
            return _Record

        vars(module).update(self._names, __getattr__=any_class)


class _Engine(_Record):
    _reporter: Reporter
    _writer: Writer
    sleep = wake_up = reset_prefix_cache = collective_rpc = do_nothing

    def __init__(self, *_args: Any, max_model_len: int | None = None, **_options: Any) -> None:
        self._reporter.skip("vLLM and the weight sync", "completions were written in its place")
        self.llm_engine = _Record(model_config=_Record(max_model_len=max_model_len or sys.maxsize))

    def generate(self, prompts: Any, sampling_params: Any = None, *_args: Any, **_options: Any) -> list[Any]:
        prompts = [prompts] if isinstance(prompts, str | dict) else prompts
        each, max_tokens = getattr(sampling_params, "n", 1), getattr(sampling_params, "max_tokens", None)
        outputs = [self._output(tokens) for tokens in self._writer.write(len(prompts) * each, max_tokens)]
        return [
            _Record(prompt_token_ids=_prompt_tokens(self._writer, prompt), outputs=outputs[i * each : (i + 1) * each])
            for i, prompt in enumerate(prompts)
        ]

    def _output(self, tokens: list[int]) -> _Record:
        sampled = _Record(logprob=0.0, rank=1)
        return _Record(
            token_ids=tokens,
            text=self._writer.decode(tokens),
            logprobs=[{token: sampled} for token in tokens],
            sampling_mask=_Record(token_ids=[[token] for token in tokens]),
        )


def _prompt_tokens(writer: Writer, prompt: Any, images: Any = None) -> list[int]:
    if isinstance(prompt, dict):
        images = prompt.get("multi_modal_data", {}).get("image")
        prompt = prompt.get("prompt_token_ids") or prompt["prompt"]
    return writer.encode(prompt, images) if isinstance(prompt, str) else list(prompt)


def _replace_the_client(reporter: Reporter, writer: Writer, module: Any) -> None:
    real = module.VLLMClient
    # What `generate` returns grew from a list of completions, by log-probabilities, and then by several to a token.
    returns_a_dict = "logprobs" in inspect.getsource(real.generate)
    nests_logprobs = "logprobs" in inspect.signature(real.generate).parameters

    class Client(_Record):
        init_communicator = close_communicator = check_server = reset_prefix_cache = do_nothing
        _check_weight_transfer = update_named_param = update_named_params = update_model_params = do_nothing

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(real).bind(*args, **kwargs)
            given.apply_defaults()
            url = given.arguments.get("base_url")
            _forbid_connections_to(urlsplit(url).port if url else given.arguments["server_port"])
            reporter.skip("the vLLM server and the weight sync", "completions were written in its place")

        def get_server_info(self) -> dict[str, Any]:
            model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
            return {"model_config": model, "lora_config": None}

        def image_features(self, images: list[Any]) -> list[None]:
            return [None] * len(images)

        def generate(self, prompts: list[Any], *_args: Any, n: int = 1, **options: Any) -> Any:
            completions = writer.write(len(prompts) * n, options.get("max_tokens"))
            if not returns_a_dict:
                return completions
            images = options.get("images") or [None] * len(prompts)
            return {
                "prompt_ids": [_prompt_tokens(writer, *pair) for pair in zip(prompts, images, strict=True)],
                "completion_ids": completions,
                "logprobs": [[[0.0] if nests_logprobs else 0.0 for _ in tokens] for tokens in completions],
            }

    module.VLLMClient = Client


def _forbid_connections_to(server_port: int | None) -> None:
    """A rollout_func may ask the server by itself."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and arguments[1][1:2] == (server_port,):
            raise NotRehearsedError("a rehearsal never contacts the vLLM server")

    sys.addaudithook(check)


def _forbid_clients(module: Any) -> None:
    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise NotRehearsedError("a rehearsal never contacts the vLLM server")

    for _, client in inspect.getmembers(module, inspect.isclass):
        if client.__module__ == module.__name__:
            client.__init__ = refuse  # type: ignore[method-assign]
