"""The files of a workload with pictures: a Qwen3.5 with its vision tower, and rows of JPEGs."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rows import Row
from workloads import Workload

PIXELS_A_TOKEN = 32**2
MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
END = "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}" + "".join(MARKS.values()) + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}" + END + "{% endfor %}"
)
TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def write_model(workload: Workload, folder: Path) -> None:
    """All but its weights. Its tokenizer has a token for each letter."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens([*MARKS.values(), END, "<|video_pad|>", "<|endoftext|>"])
    letters.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": workload.shape.config(),
        "vision_config": TOWER | {"out_hidden_size": workload.shape.hidden_size},
        "tie_word_embeddings": workload.shape.tie_word_embeddings,
    }
    files = {
        "config": config | {key: letters.token_to_id(mark) for key, mark in MARKS.items()},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END,
            "pad_token": "<|endoftext|>",
        },
        "preprocessor_config": PROCESSOR,
        "video_preprocessor_config": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def picture_rows(workload: Workload, folder: Path) -> list[Row]:
    """Each has a picture of its own, of smoothed noise. Half of the text is the reply."""
    side = workload.picture_side
    half = (workload.length - side**2 // PIXELS_A_TOKEN) // 2
    # The marks around the picture and the ends of the turns count as text.
    question, reply = "q" * (half - 3), "r" * (half - 1)
    draw = np.random.default_rng(0)
    rows = []
    for number in range(workload.rows * workload.steps):
        path = folder / f"{number}.jpg"
        coarse = Image.fromarray(draw.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        coarse.resize((side, side)).save(path, quality=90)
        asked = [{"type": "image", "path": str(path)}, {"type": "text", "text": question}]
        answered = [{"type": "text", "text": reply}]
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        rows.append({"messages": turns})
    return rows
