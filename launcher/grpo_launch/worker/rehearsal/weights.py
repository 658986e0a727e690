"""Gives a model its full size from its config alone, and keeps its hollow weights from ever being saved."""

import functools
import threading
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from grpo_launch.worker.rehearsal.attribution import NotRehearsedError
from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors, is_hollow
from grpo_launch.worker.rehearsal.reporter import Reporter
from grpo_launch.worker.wrapping import around, do_nothing

_HEADER = b'{"__metadata__":{"format":"pt"}}'
EMPTY_CHECKPOINT = len(_HEADER).to_bytes(8, "little") + _HEADER


def install(reporter: Reporter, tensors: HollowTensors) -> None:
    def hollow(function: Any, *args: Any, **kwargs: Any) -> Any:
        with tensors.hollowing(everything=True):
            return function(*args, **kwargs)

    def skip_saving(*_args: Any, **_kwargs: Any) -> None:
        reporter.skip("the script's own saving of weights", "they are hollow")
        reporter.note_made_up_values()  # it may go on to read them back

    def save_unless_hollow(save: Any, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        leaves += [weight for each in leaves if isinstance(each, torch.nn.Module) for weight in each.parameters()]
        has_hollow = any(torch.is_tensor(each) and tensors.holds(each) for each in leaves)
        return (skip_saving if has_hollow else save)(*args, **kwargs)

    def patch_models(modeling: Any) -> None:
        _load_no_weights(reporter, tensors, modeling)
        _construct_hollow(tensors, modeling.PreTrainedModel)
        around(modeling.PreTrainedModel, "resize_token_embeddings")(hollow)
        modeling.PreTrainedModel.save_pretrained = modeling.PreTrainedModel.push_to_hub = skip_saving

    def patch_adapted_models(module: Any) -> None:
        module.PeftModel.save_pretrained = module.PeftModel.push_to_hub = skip_saving

    @around(torch.nn.functional, "embedding")  # every model begins with one
    def _(embed: Any, input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        if tensors.holds(weight):
            reporter.note_made_up_values()
            if not is_hollow(weight):
                raise NotRehearsedError("a model without weights runs only in the main thread")
        return embed(input, weight, *args, **kwargs)

    around(torch, "save")(save_unless_hollow)
    reporter.patch("safetensors.torch", lambda module: around(module, "save_file")(save_unless_hollow))
    reporter.patch("transformers.modeling_utils", patch_models)
    reporter.patch("transformers.quantizers.auto", functools.partial(_ignore_quantized_checkpoints, reporter))
    # Not `peft` itself: where it is what first imports torch, it is still empty now.
    reporter.patch("peft.tuners.tuners_utils", lambda module: around(module.BaseTuner, "inject_adapter")(hollow))
    reporter.patch("peft.peft_model", patch_adapted_models)


def _load_no_weights(reporter: Reporter, tensors: HollowTensors, modeling: Any) -> None:
    """transformers makes the weights that it finds missing."""
    checkpoint = reporter.folder / "empty.safetensors"
    checkpoint.write_bytes(EMPTY_CHECKPOINT)
    around(modeling, "_get_resolved_checkpoint_files")(lambda *_, **__: ([str(checkpoint)], None))
    modeling.PreTrainedModel._initialize_weights = do_nothing  # slow, and it fails on weights that ZeRO-3 sharded
    modeling.log_state_dict_report = do_nothing  # every weight would be listed as missing
    modeling.logger.addFilter(lambda record: "absent from the checkpoint" not in record.getMessage())
    load = modeling.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def load_hollow(cls: type, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            raise NotRehearsedError("a model without weights is built only in the main thread")
        kwargs.pop("device_map", None)
        quantization = [kwargs.pop(key, None) for key in ("quantization_config", "load_in_4bit", "load_in_8bit")]
        if any(quantization):
            _skip_quantization(reporter)
        if "/" in str(kwargs.get("attn_implementation")):  # a flash attention from the Hub
            kwargs["attn_implementation"] = "flash_attention_2"
        with tensors.hollowing(everything=True):
            return load(cls, *args, **kwargs)

    modeling.PreTrainedModel.from_pretrained = classmethod(load_hollow)


def _construct_hollow(tensors: HollowTensors, model: Any) -> None:
    """For a model that is built from a config. Its layers are made between these two calls."""

    @around(model, "__init__")
    def _(construct: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        self._hollowed_before, tensors.hollows_everything = tensors.hollows_everything, True

    @around(model, "post_init")
    def _(finish: Any, self: Any) -> None:
        finish(self)
        tensors.hollows_everything = vars(self).pop("_hollowed_before", tensors.hollows_everything)


def _ignore_quantized_checkpoints(reporter: Reporter, quantizers: Any) -> None:
    quantizers.AutoHfQuantizer.supports_quant_method = staticmethod(lambda _config: _skip_quantization(reporter))


def _skip_quantization(reporter: Reporter) -> None:
    reporter.skip("quantization", "the model was built unquantized", changes_memory=True)
