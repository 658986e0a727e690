"""The tiny tokenizer with each vision family's markers and processor, a tiny Gemma 3, and datasets of images."""

import importlib
import io
import json
import sys
from unittest import mock

from PIL import Image

from tests.cpu_stack import tiny

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = (
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *("<|image|>", "<|image_start|>", "<|image_end|>", "<|patch|>", "<|tile_x_separator|>", "<|tile_y_separator|>"),
    *("\n" * count for count in range(1, 5)),  # as in Gemma's vocabulary, where an image's merge with the text's
)
IDS = {marker: tiny.CONFIG["vocab_size"] + index for index, marker in enumerate(MARKERS)}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def _qwen(name, **image):
    ids = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    return {
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": {"processor_class": f"{name}Processor"},
        "image": {"image_processor_type": "Qwen2VLImageProcessor", **image},
        "config": {f"{role}_token_id": IDS[marker] for role, marker in ids.items()},
    }


# The sizes are those of the published models.
_QWEN3 = _qwen("Qwen3VL", patch_size=16, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
PROCESSORS = {
    "qwen2_vl": _qwen("Qwen2VL", min_pixels=3136, max_pixels=12845056),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", min_pixels=3136, max_pixels=12845056),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": {
        "placeholder": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 256},
        "image": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
        "tokenizer": {"extra_special_tokens": GEMMA_TOKENS},
        "config": {f"{role}_index": IDS[marker] for role, marker in GEMMA_TOKENS.items()},
    },
    "mistral3": {
        "placeholder": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
        "image": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 1540}},
        "config": {"image_token_index": IDS["[IMG]"]},
    },
    "llama4": {
        "placeholder": "<|image|>",
        "processor": {"processor_class": "Llama4Processor", "patch_size": 14},
        "image": {"image_processor_type": "Llama4ImageProcessor", "max_patches": 16},
        "config": {"image_token_index": IDS["<|patch|>"]},
    },
}


def write_processor(folder, config, processor=(), image=()):
    """Everything but the weights. `processor` and `image` change the published settings."""
    family = PROCESSORS[config["model_type"]]
    tokenizer = tiny.tokenizer()
    flags = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [{**flags, "id": number, "content": marker} for marker, number in IDS.items()]
    tokenizer["model"]["vocab"] |= IDS
    token_ids = {key: value for key, value in tiny.CONFIG.items() if key.endswith("_token_id")}
    files = {
        "config": {**config, **token_ids, **family["config"]},
        "tokenizer": tokenizer,
        "tokenizer_config": {**tiny.TOKENIZER_CONFIG, **family.get("tokenizer", {})},
        "processor_config": {**family["processor"], **dict(processor)},
        "preprocessor_config": {**family["image"], **dict(image)},
        "chat_template": {"chat_template": TEMPLATE.replace("IMAGE", family["placeholder"])},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def load_processor(folder):
    """The real one. torchvision does not load beside this torch, so it has Pillow's image processor and no video's."""
    from transformers import AutoImageProcessor, AutoTokenizer, ProcessorMixin

    settings, image, template = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("processor_config", "preprocessor_config", "chat_template")
    )
    name = settings.pop("processor_class")
    package = {"Qwen2VLProcessor": "qwen2_vl", "Qwen2_5_VLProcessor": "qwen2_5_vl", "Qwen3VLProcessor": "qwen3_vl"}.get(
        name, name.removesuffix("Processor").lower()
    )
    module = _import_without_torchvision(f"transformers.models.{package}.processing_{package}")
    images = _tiler(image) if package == "llama4" else AutoImageProcessor.from_pretrained(folder)
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(module, name)(images, AutoTokenizer.from_pretrained(folder), **settings, **template)


def _import_without_torchvision(name):
    """For a module that names it, but does not call it on our way."""
    importlib.import_module("transformers.image_processing_backends")  # which must find it missing
    absent = ("torchvision", "torchvision.transforms.v2")
    sys.modules.update(dict.fromkeys(absent, mock.Mock()))
    try:
        return importlib.import_module(name)
    finally:
        for each in absent:
            del sys.modules[each]


def _tiler(settings):
    """Llama 4 has no processor for Pillow. Its own code picks the grid here, and the tiles are left blank."""
    import torch
    from transformers import BatchFeature
    from transformers.image_processing_backends import PilBackend

    real = _import_without_torchvision("transformers.models.llama4.image_processing_llama4")

    class Tiler(PilBackend):
        valid_kwargs, size, resize_to_max_canvas = (
            real.Llama4ImageProcessorKwargs,
            real.Llama4ImageProcessor.size,
            False,
        )

        def _preprocess(self, images, size, max_patches, resize_to_max_canvas, **_):
            canvases = torch.tensor(real.find_supported_resolutions(max_patches, size))
            grids = [
                real.get_best_fit(image.shape[-2:], canvases, resize_to_max_canvas) // size.height for image in images
            ]
            tiles = sum(int(grid.prod()) + (int(grid.prod()) > 1) for grid in grids)
            return BatchFeature(
                {"pixel_values": torch.empty(tiles, 3, size.height, size.width), "aspect_ratios": grids}
            )

    return Tiler(**settings)


def write_model(folder):
    """A random Gemma 3 that makes 16 tokens of an image: the one vision family that loads without torchvision."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**sizes, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
    config = {
        "model_type": "gemma3",
        "text_config": {**text, "vocab_size": max(IDS.values()) + 1, "layer_types": ["full_attention"] * 2},
        "vision_config": {**sizes, "image_size": 56, "patch_size": 7, "vision_use_head": False},
        "mm_tokens_per_image": 16,
    }
    write_processor(folder, config, {"image_seq_length": 16}, {"size": {"height": 56, "width": 56}})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at zero
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")  # vLLM takes only the names of the published checkpoints
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in weights.items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def encoded(size, format="PNG", **options):
    """As `datasets` stores an image."""
    file = io.BytesIO()
    Image.new("L", size, 200).save(file, format, **options)
    return {"bytes": file.getvalue(), "path": None}


def write_dataset(folder, rows):
    """Rows with a `prompt`, and `images` or an `image` that are encoded."""
    import datasets

    dataset = datasets.Dataset.from_list(rows)
    for name, feature in (("image", datasets.Image()), ("images", datasets.List(datasets.Image()))):
        if name in dataset.column_names:
            dataset = dataset.cast_column(name, feature)
    folder.mkdir(parents=True, exist_ok=True)
    dataset.to_parquet(folder / "train.parquet")
    return folder
