"""Runs of each objective on pictures, and what transformers makes of their rows."""

import torch
from PIL import Image
from safetensors.torch import load_file

from data.probed_model import chat
from pictures.seeing_models import MODELS, noise, processed, seeing_model
from runs import Run

# The first two are of one size, so prompts that differ only in them have equal ids.
PICTURES = {"a.png": (40, 56, 0), "b.png": (40, 56, 1), "c.png": (64, 32, 2), "d.png": (32, 32, 3)}
QUESTIONS = [
    ("<image>What?", ["a.png"]),
    ("<image>What?", ["b.png"]),
    ("And with none?", []),
    ("Is<image>like<image>?", ["c.png", "d.png"]),
]
GROUP = 4
REWARD = """
def low_ids(completion_ids, log_extra, **columns):
    log_extra("ids", completion_ids)
    return [sum(id < 150 for id in ids) / len(ids) for ids in completion_ids]
"""


class Seeing:
    """A small model of one family, in `folder`."""

    def __init__(self, folder, family, **sizes):
        self.folder, self.family = folder, family
        self.processor = seeing_model(folder, family, **sizes).processor
        self.placeholder = self.processor.tokenizer.convert_tokens_to_ids(
            MODELS[family]["marks"][1]
        )
        # TRL would count what follows the end of a reply's turn.
        self.processor.chat_template = self.processor.chat_template.replace("<|end|>\n", "<|end|>")
        # Older torchvision lacks SmolVLM's Lanczos filter, and transformers then takes this one.
        self.processor.image_processor.resample = Image.Resampling.BICUBIC
        self.processor.save_pretrained(folder)

    def run(self, method, folder, rows=None, /, *, trains_tower=False, **sections):
        """With LoRA, in fp32. Unless `sections` differ, it has three steps of all rows."""
        rows = rows or rows_for(method)
        targets = ["q_proj", "up_proj", *([MODELS[self.family]["tower"]] if trains_tower else [])]
        defaults = {
            "model": {"precision": "fp32"},
            "dataset": {"shuffle": False},
            "lora": {"rank": 4, "targets": targets},
            "optimizer": {"lr": 3e-3},
            "step_scheduler": {
                "global_batch_size": len(rows) * (GROUP if method == "grpo" else 1),
                "local_batch_size": 3,
                "max_steps": 3,
                "ckpt_every_steps": 1,
            },
        }
        if method == "grpo":
            reward = {"type": "python", "file": str(folder / "reward.py"), "function": "low_ids"}
            defaults["grpo"] = {"num_generations": GROUP, "max_completion_length": 10, "beta": 0.5}
            defaults["grpo"]["rewards"] = [reward]
        merged = {name: keys | sections.get(name, {}) for name, keys in defaults.items()}
        run = Run(folder, self.folder, rows, **sections | merged)
        run.method = method
        (folder / "reward.py").write_text(REWARD)
        save_pictures(folder)
        return run

    def inputs(self, messages, names, **options):
        return processed(self.processor, messages, [picture(name) for name in names], **options)

    def prompt(self, messages, names):
        return self.inputs(messages, names, add_generation_prompt=True)

    def reply_ids(self, text):
        return self.processor.tokenizer.encode(text + "<|end|>", add_special_tokens=False)

    def log_probabilities(self, model, prompt, completion):
        """transformers takes every placeholder for a picture's, so its tables alone are shown the
        completion's own ids."""
        given, start = dict(prompt), prompt["input_ids"].shape[1]
        own = torch.tensor([completion])
        given["input_ids"] = torch.cat([prompt["input_ids"], torch.zeros_like(own)], 1)
        for key in given.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            given[key] = torch.cat([given[key], torch.full_like(own, key == "attention_mask")], 1)

        def restore(_, arguments):
            if arguments[0].shape == given["input_ids"].shape:
                return torch.cat([arguments[0][:, :start], own], 1)
            return None

        hook = model.get_input_embeddings().register_forward_pre_hook(restore)
        logits = model(**given).logits[0, start - 1 : -1]
        hook.remove()
        return logits.log_softmax(-1).gather(1, own.T)[:, 0]


def picture(name):
    """Each has a colour of its own, which outlasts a tower's averaging."""
    grain = noise(*PICTURES[name])
    colour = ["red", "blue", "yellow", "black"][list(PICTURES).index(name)]
    return Image.blend(grain, Image.new("RGB", grain.size, colour), 0.6)


def save_pictures(folder):
    for name in PICTURES:
        picture(name).save(folder / name)


def rows_for(method):
    def reply(text):
        return [{"role": "assistant", "content": text}]

    rows = []
    for number, (text, names) in enumerate(QUESTIONS):
        good, bad = reply("yes " * number + "yes"), reply("no, hello there"[: 15 - 3 * number])
        columns = {
            "sft": {"completion": good},
            "dpo": {"chosen": good, "rejected": bad},
            "kto": {"completion": bad if number == 2 else good, "label": number != 2},
            "grpo": {},
        }[method]
        rows.append({"prompt": chat(text), "images": names} | columns)
    return rows


def reference_scores(run):
    scores = load_file(run.checkpoint(1) / "reference.safetensors")
    (name,) = (name for name in scores if name.startswith("log_probabilities"))
    return scores[name].tolist()


def gradient_norm(model, loss):
    loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return torch.cat(gradients).norm().item()
