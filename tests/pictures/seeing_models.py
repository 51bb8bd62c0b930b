"""Small random models that see, each with its family's whole processor, and pictures for them."""

import numpy as np
import transformers
from PIL import Image

import peer
from data.probed_model import Model
from data.small_model import make_model

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = {
    "class": "Qwen2VLImageProcessor",
    "settings": HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 8192}},
    "processor_class": "Qwen3VLProcessor",
    "other_parts": {"video_processor": "Qwen3VLVideoProcessor"},
    "writes": "<|vision_start|><|image_pad|><|vision_end|>",
    "marks": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "ids": ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"],
    "tower": "visual",
    "vision": TOWER
    | {"depth": 3, "num_heads": 2, "num_position_embeddings": 36, "out_hidden_size": 64},
}
QWEN3_VL = QWEN | {"vision": QWEN["vision"] | {"deepstack_visual_indexes": [0, 1]}}
# `marks` are the tokens that open a picture, stand for it and close it, then others that the
# processor needs. `ids` are their keys in config.json, and `names` theirs in the tokenizer.
FAMILIES = {
    "qwen3_5": QWEN | {"text": peer.QWEN3_5},
    "qwen3_vl": QWEN3_VL | {"text": peer.QWEN3_VL | {"num_hidden_layers": 3}},
    "gemma3": {
        "class": "Gemma3ImageProcessor",
        "settings": {"size": {"height": 32, "width": 32}},
        "processor_class": "Gemma3Processor",
        "processor": {"image_seq_length": 16},
        "writes": "<start_of_image>",
        "marks": ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "ids": ["boi_token_index", "image_token_index", "eoi_token_index"],
        "names": ["boi_token", "image_token", "eoi_token"],
        "tower": "vision_tower",
        "text": peer.GEMMA3 | {"final_logit_softcapping": None},
        "vision": TOWER | LAYERS | {"image_size": 32, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 16},
    },
    "gemma4": {
        "class": "Gemma4ImageProcessor",
        "settings": {"patch_size": 4, "max_soft_tokens": 70},
        "processor_class": "Gemma4Processor",
        "other_parts": {
            "video_processor": "Gemma4VideoProcessor",
            "feature_extractor": "Gemma4AudioFeatureExtractor",
        },
        "writes": "<|image|>",
        "marks": ["<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio>", "<audio|>"],
        "ids": ["boi_token_id", "image_token_id", "eoi_token_id", "video_token_id"],
        "names": ["boi_token", "image_token", "eoi_token", "video_token", "boa_token", "eoa_token"],
        "tower": "vision_tower",
        "text": peer.GEMMA4_MOE | {"use_bidirectional_attention": "vision"},
        "vision": TOWER
        | LAYERS
        | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
        | {"standardize": True},
    },
    "idefics3": {  # SmolVLM
        "class": "Idefics3ImageProcessor",
        "backend": "Pil",  # Before 0.27, torchvision has no Lanczos filter.
        "settings": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
        "processor_class": "Idefics3Processor",
        "processor": {"image_seq_len": 4},
        "writes": "<image>",
        "marks": ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"],
        "ids": [None, "image_token_id"],
        "tower": "vision_model",
        "text": {"model_type": "llama"},
        "vision": TOWER | LAYERS | {"image_size": 32},
        "config": {"scale_factor": 4, "pad_token_id": None},
    },
}
# Models with one of those processors, and other layers.
VARIANTS = {
    "qwen3_5_moe": QWEN | {"text": peer.QWEN3_5_MOE},
    "qwen3_vl_moe": QWEN3_VL | {"text": FAMILIES["qwen3_vl"]["text"] | peer.QWEN3_VL_MOE},
    "gemma4_small": FAMILIES["gemma4"]
    | {
        "model_type": "gemma4",
        "text": peer.GEMMA4_SMALL,
        "vision": FAMILIES["gemma4"]["vision"]
        | {"standardize": False, "use_clipped_linears": True},
    },
}
MODELS = FAMILIES | VARIANTS
# Like Gemma's it trims each part, and like SmolVLM's it takes nothing but parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% for part in message.content %}{% if part.type == 'image' %}PICTURE"
    "{% elif part.type == 'text' %}{{ part.text | trim }}{% endif %}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def seeing_model(folder, family, text=None, vision=None):
    """A probed model with weights. `processor` is transformers', and `images` its image processor.

    `text` and `vision` change keys of the two configs.
    """
    own = MODELS[family]
    template = TEMPLATE.replace("PICTURE", own["writes"])
    make_model(folder, template=template, marks=[*own["marks"], "<pad>"])
    names = dict(zip(own.get("names", []), own["marks"], strict=False))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    parts = {
        name: getattr(transformers, kind)() for name, kind in own.get("other_parts", {}).items()
    }
    images = getattr(transformers, own["class"] + own.get("backend", ""))
    processor = getattr(transformers, own["processor_class"])(
        image_processor=images(**own["settings"]),
        tokenizer=tokenizer,
        chat_template=template,
        **parts | own.get("processor", {}),
    )
    processor.save_pretrained(folder)

    model = Model(folder, ["<|end|>"])
    model.processor, model.images = processor, processor.image_processor
    ids = tokenizer.convert_tokens_to_ids
    tokens = {"bos_token_id": 0, "eos_token_id": [1, ids("<|end|>")], "pad_token_id": ids("<pad>")}
    tokens["vocab_size"] = len(tokenizer)
    if "vocab_size_per_layer_input" in own["text"]:
        tokens["vocab_size_per_layer_input"] = len(tokenizer)
    peer.save_random_model(
        folder,
        own.get("model_type", family),
        text_config=peer.SIZES | own["text"] | tokens | (text or {}),
        vision_config=own["vision"] | (vision or {}),
        **{key: ids(mark) for key, mark in zip(own["ids"], own["marks"], strict=False) if key},
        **own.get("config", {}),
    )
    return model


def processed(processor, messages, pictures, **options):
    """transformers' inputs for a conversation whose text has `<image>` for each picture."""

    def parts(text):
        first, *others = text.split("<image>")
        yield from [{"type": "text", "text": first}] if first else []
        for words in others:
            yield {"type": "image"}
            yield from [{"type": "text", "text": words}] if words else []

    turns = [message | {"content": list(parts(message["content"]))} for message in messages]
    text = processor.apply_chat_template(turns, tokenize=False, **options)
    images = [pictures] if pictures else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


def noise(height, width, seed=0, channels=3):
    """Every pixel is an edge, where resizers differ most."""
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(levels)
