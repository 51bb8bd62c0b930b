"""Folders with a small tokenizer and each family's processor, and pictures to give them."""

import json

import numpy as np
import transformers
from PIL import Image

from data.small_model import make_model

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
FAMILIES = {
    "qwen3_5": {
        "class": "Qwen2VLImageProcessorPil",
        "settings": HALVES
        | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 8192}},
        "writes": "<|vision_start|><|image_pad|><|vision_end|>",
        "marks": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    },
    "gemma3": {
        "class": "Gemma3ImageProcessorPil",
        "settings": {"size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 4},
        "writes": "<start_of_image>",
        "marks": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    },
    "gemma4": {
        "class": "Gemma4ImageProcessorPil",
        "settings": {"patch_size": 4, "max_soft_tokens": 70},
        "writes": "<|image|>",
        "marks": ["<|image>", "<|image|>", "<image|>"],
    },
    "idefics3": {
        "class": "Idefics3ImageProcessorPil",
        "settings": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "processor": {"image_seq_len": 4},
        "writes": "<image>",
        "marks": ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"],
    },
}
# Like Gemma's it trims each part, and like SmolVLM's it takes nothing but parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% for part in message.content %}{% if part.type == 'image' %}PICTURE"
    "{% elif part.type == 'text' %}{{ part.text | trim }}{% endif %}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def seeing_model(folder, family):
    """A probed model, with transformers' image processor as `images`."""
    own = FAMILIES[family]
    template = TEMPLATE.replace("PICTURE", own["writes"])
    model = make_model(folder, template=template, marks=own["marks"])
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": family, "vision_config": {"patch_size": 4, "image_size": 32}}
    (folder / "config.json").write_text(json.dumps(config))
    model.images = getattr(transformers, own["class"])(**own["settings"])
    model.images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(own.get("processor", {})))
    return model


def noise(height, width, seed=0, channels=3):
    """Every pixel is an edge, where resizers differ most."""
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(levels)
