"""Sharding, precision and adapters, in the words of torch, accelerate, DeepSpeed and PEFT."""

from grpo_launch.checks.adapter_targets import ADAPTER_ON_HEAD, ADAPTER_TARGETS, ADAPTER_UNTIES_EMBEDDINGS
from grpo_launch.checks.adapters import ADAPTER_CHECKPOINTING, SCHEDULER_LOSES_A_GROUP
from grpo_launch.checks.deepspeed_file import DEEPSPEED_DISAGREES, FROZEN_MODEL_OPTIMIZER
from grpo_launch.checks.engine_start import ZERO3_ENGINE_INIT
from grpo_launch.checks.fsdp import FSDP_UNSUPPORTED
from grpo_launch.checks.launch_files import ACCELERATE_CONFLICT
from grpo_launch.checks.nested_keys import LOADING_ARGUMENT
from grpo_launch.checks.quantization import QUANTIZED_POLICY
from grpo_launch.checks.strategy import DEEPSPEED_NO_SYNC, FLOAT16_GRADIENTS, IDLE_VISION_TOWER
from grpo_launch.config.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.explain.rules import TRAINER_SEES_SEVERAL_GPUS, WEIGHTS_LEFT_SHARDED
from grpo_launch.explain.signature import Signature
from grpo_launch.learning.rules import DIVERGED

SIGNATURES = (
    Signature(
        DEEPSPEED_DISAGREES,
        ("Please correct the following DeepSpeed config values", "Check batch related parameters"),
        help='Write "auto" for the batch, accumulation, clipping and precision in the DeepSpeed file.',
    ),
    Signature(
        ACCELERATE_CONFLICT,
        ("When using `deepspeed_config_file`, the following",),
        help="Remove those keys, mixed_precision among them, from the accelerate file.",
    ),
    Signature(
        DEEPSPEED_NO_SYNC,
        ("no_sync context manager is incompatible",),
        help="Upgrade transformers and accelerate, or go back to deepspeed 0.15.4.",
    ),
    Signature(
        ZERO3_ENGINE_INIT,
        ("Cannot copy out of meta tensor",),
        only_through="/vllm/",
        says="vLLM built its copy of the model under the trainer's ZeRO-3 settings, and got tensors without data",
        help="Start it through grpo-launch, which works around this; or use server mode, FSDP2 or vllm 0.34.",
        only_raised=True,
    ),
    Signature(
        ADAPTER_CHECKPOINTING,
        ("does not require grad and does not have a grad_fn",),
        help="With LoRA, set gradient_checkpointing_kwargs: {use_reentrant: false}; otherwise no weight is trainable.",
        keys=("gradient_checkpointing_kwargs",),
    ),
    Signature(
        ADAPTER_CHECKPOINTING,
        ("Recomputed values for the following tensors have different metadata",),
        help="With LoRA under ZeRO-3, set gradient_checkpointing_kwargs: {use_reentrant: true}.",
        keys=("gradient_checkpointing_kwargs",),
    ),
    Signature(
        ADAPTER_ON_HEAD,
        ("a PEFT adapter to `lm_head`", " carries a PEFT adapter"),
        help="Take lm_head out of lora_target_modules.",
        keys=("lora_target_modules",),
    ),
    Signature(
        QUANTIZED_POLICY,
        ("vLLM does not support in-flight 8-bit",),
        help="Load the policy in 4 or 16 bits.",
        keys=("load_in_8bit",),
    ),
    Signature(
        QUANTIZED_POLICY,
        ("which a quantized engine can't load",),
        help="Train from the model's 16-bit checkpoint, and serve that one.",
        keys=("model_name_or_path",),
    ),
    Signature(
        QUANTIZED_POLICY,
        ("cannot perform fine-tuning on purely quantized",),
        help="Set use_peft: true, or train from a 16-bit checkpoint.",
        keys=("use_peft",),
    ),
    Signature(TRAINER_SEES_SEVERAL_GPUS, ("does not support `nn.DataParallel`", "in replica 0 on device 0")),
    Signature(
        TRAINER_SEES_SEVERAL_GPUS,
        ("Expected all tensors to be on the same device",),
        only_where=r"cuda:\d+.*cuda:\d+",
        only_raised=True,
    ),
    Signature(DIVERGED, ("probability tensor contains either", "Current loss scale already at minimum")),
    Signature(DIVERGED, ("left NaN or infinity in the weights",)),  # in our own words
    Signature(
        ADAPTER_TARGETS,
        ("Please specify `target_modules`", " not found in the base model"),
        keys=("lora_target_modules",),
        only_raised=True,
    ),
    Signature(
        ADAPTER_CHECKPOINTING,
        ("Expected to mark a variable ready only once",),
        help="With LoRA under plain data parallel, set gradient_checkpointing_kwargs: {use_reentrant: false}.",
        keys=("gradient_checkpointing_kwargs",),
    ),
    Signature(
        SCHEDULER_LOSES_A_GROUP,
        ("zip() argument 2 is longer than argument 1",),
        only_through=r" _update_lr$",
        help="Use launch.strategy: fsdp2 or ddp, transformers 5.1 or later, or a torch before 2.10.",
        only_raised=True,
    ),
    Signature(ADAPTER_UNTIES_EMBEDDINGS, ("trains them as separate copies",), keys=("lora_modules_to_save",)),
    Signature(
        FLOAT16_GRADIENTS,
        ("Attempting to unscale FP16 gradients",),
        help="Load the model in float32, use bf16, or use launch.strategy: zero2, which keeps float32 master weights.",
        keys=("fp16", "dtype"),
    ),
    Signature(
        IDLE_VISION_TOWER,
        ("Expected to have finished reduction in the prior",),
        says="some weights got no gradient, as a vision tower's do on text, and plain data parallel waited for them",
        help="Set ddp_find_unused_parameters: true, with use_reentrant: false; or freeze those weights.",
        keys=("ddp_find_unused_parameters",),
    ),
    Signature(
        FSDP_UNSUPPORTED,
        ("got mixed torch.Tensor and DTensor",),
        help="The optimizer, or the code in the traceback, does not know FSDP2: use AdamW, or launch.strategy: zero3.",
        keys=("launch.strategy",),
    ),
    Signature(
        FROZEN_MODEL_OPTIMIZER,
        ("CPUAdam param is on", "not supported between instances of 'str' and 'int'", ", got auto"),
        only_through=r"/trl/\S+ _?prepare_deepspeed ",
        only_raised=True,
    ),
    Signature(
        WEIGHTS_LEFT_SHARDED, ("'weight' must be 2-D",), says="a model was called with its weights still sharded"
    ),
    Signature(
        LOADING_ARGUMENT,
        ("Zero-3 is not compatible with", "can't train a model that has been loaded with `device_map"),
        help="Load the model without device_map: each rank gets a GPU of its own.",
        keys=("model_init_kwargs",),
    ),
    Signature(
        BAD_LAUNCH_SETTING,
        (
            " for DeepSpeedZero",
            "Either train_batch_size or",
            "` not found in kwargs. Please specify",
            "ZeRO-Offload with a client provided optimizer",
        ),
        help="Change what the message names in the DeepSpeed JSON.",
        only_raised=True,
    ),
)
