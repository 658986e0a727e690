"""Lets what asks for a GPU go on without one. Where that takes a substitute, the report says so."""

import functools
import os
import sys
from typing import Any

import torch

from grpo_launch.protocol.rehearsal import Request
from grpo_launch.upstream.trainers import TRAINERS
from grpo_launch.worker.rehearsal import attribution
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.wrapping import around, do_nothing

_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")


def install(reporter: Reporter, request: Request) -> None:
    if os.environ.pop("FSDP_OFFLOAD_PARAMS", "").lower() == "true":
        reporter.skip("FSDP's offload", "the states stayed with the model", changes_memory=True)
    _stay_on_the_cpu()
    _answer_the_script(reporter, request.ranks)
    torch.backends.cuda.enable_flash_sdp(request.attends_with_flash)
    for trainer in TRAINERS if request.attends_with_cudnn else ():
        reporter.patch(trainer.config_module, functools.partial(_pad_as_for_cudnn, trainer.config_name))
    reporter.patch("transformers.training_args", _allow_a_gpus_number_formats)
    reporter.patch("accelerate.utils.deepspeed", functools.partial(_compile_no_optimizer, reporter))


def replace_kernels(reporter: Reporter, trainer: Any, config: Any) -> None:
    if config.optim not in _PLAIN_OPTIMIZERS:
        name = getattr(config.optim, "value", config.optim)
        reporter.skip(f"the optimizer {name}", "AdamW stood in for it", changes_memory=True)
        config.optim, config.optim_args = "adamw_torch", None
    for key in ("use_liger_kernel", "use_liger_loss", "torch_compile"):
        if getattr(config, key, False):
            reporter.skip(key, "its kernels need a GPU", changes_memory=True)
            vars(config)[key] = vars(trainer)[key] = False  # TRL may have copied it already


def _stay_on_the_cpu() -> None:
    def on_cpu(value: Any) -> Any:
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def move(to: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return to(self, *map(on_cpu, args), **{key: on_cpu(value) for key, value in kwargs.items()})

    around(torch.Tensor, "to")(move)
    around(torch.nn.Module, "to")(move)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = torch.cuda.synchronize = do_nothing


def _answer_the_script(reporter: Reporter, ranks: int) -> None:
    """Libraries still hear that there is no GPU."""

    def answer(name: str, value: object) -> None:
        @around(torch.cuda, name)
        def _(ask: Any, *args: Any, **kwargs: Any) -> Any:
            if not attribution.is_users(sys._getframe(2).f_code.co_filename):
                return ask(*args, **kwargs)
            if name == "is_available":
                reporter.skip("what the script does only on a GPU", "torch.cuda.is_available() was False")
            return value

    for name, value in {"is_available": False, "device_count": ranks, "is_bf16_supported": True}.items():
        answer(name, value)


def _allow_a_gpus_number_formats(training_args: Any) -> None:
    training_args.is_torch_bf16_gpu_available = training_args.is_torch_tf32_available = lambda: True


def _pad_as_for_cudnn(config_name: str, module: Any) -> None:
    """Without such a GPU the config drops "auto". Left in, the trainer resolves it."""

    @around(getattr(module, config_name), "__post_init__")
    def _(finish: Any, config: Any) -> None:
        is_automatic = getattr(config, "pad_to_multiple_of", None) == "auto"
        finish(config)
        if is_automatic:
            config.pad_to_multiple_of = "auto"


def _compile_no_optimizer(reporter: Reporter, module: Any) -> None:
    """DeepSpeed builds its own Adam on first use. And here the host's memory cannot be told from the GPU's."""

    @around(module.HfDeepSpeedConfig, "__init__")
    def _(construct: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        for key in ("offload_optimizer", "offload_param"):
            if self.get_value(f"zero_optimization.{key}.device") in ("cpu", "nvme"):
                reporter.skip("DeepSpeed's offload", "the states stayed with the model", changes_memory=True)
                self.config["zero_optimization"][key] = {"device": "none"}
        if self.get_value("optimizer.type", "").lower() in ("adam", "adamw"):
            self.config["optimizer"].setdefault("params", {})["torch_adam"] = True
        self.set_stage_and_offload()
