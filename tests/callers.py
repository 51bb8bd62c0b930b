"""A tiny model that calls tools at random: each token chooses the next, and context only nudges."""

import json
import math
import re
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from runs import Run

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|<SPECIAL_\d+>|</?s>")

OPEN, CLOSE, END, BRACES = "<tool_call>", "</tool_call>", "<|im_end|>", "}}\n"
DOUBLE, STEP, ABSENT = (
    f'\n{{"name": "{name}", "arguments": {{"n": ' for name in ["double", "step", "absent"]
)
DIGITS = dict.fromkeys("123", 1)

TOOLS = '''
def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    if n == 3:
        raise ValueError("3 isn't allowed")
    return 2 * n


def judge(completions, completion_ids, log_extra, **rest):
    log_extra("ids", completion_ids)
    return [len(each) + each[-1]["content"].count("x") for each in completions]
'''

PLAIN_WALK = '''
class Walk:
    def reset(self, **row):
        self.place = 0
        pass  # Reset.

    def step(self, n: int) -> int:
        """Walks on.

        Args:
            n: How far.
        """
        pass  # Step.
        self.place += n
        return self.place

    def get_reward(self):
        return self.place
'''


def save_tokenizer(folder, template, pieces=()):
    """A token for each byte, for each of `pieces`, and for what looks special in the template."""
    folder.mkdir(exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(template)}))
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    eos = END if END in template else "</s>"
    names = {"eos_token": eos, "bos_token": "<s>", "pad_token": "<s>"}
    config = names | {"tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def save_model(folder, calls):
    """`calls` has the odds of each beginning of a call. It has Qwen2.5's template."""
    odds = {
        None: {OPEN: 3, "It is ": 1},
        "It is ": {"x": 1, "y": 1},
        "x": {END: 2, "x": 1},
        "y": {END: 1},
        OPEN: calls,
        **dict.fromkeys(calls, DIGITS),
        **{digit: {BRACES: 1} for digit in DIGITS},
        BRACES: {CLOSE: 1},
        CLOSE: {END: 4, OPEN: 1},
    }
    pieces = [piece for piece in odds if piece and len(piece) > 1]
    tokenizer = save_tokenizer(folder, (TRL_TEMPLATES / "qwen2_5.jinja").read_text(), pieces)
    width, size = 64, tokenizer.get_vocab_size()
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 4096,
        "eos_token_id": tokenizer.token_to_id(END),
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data.zero_()
    embedding[:, 0] += 8
    for state, (piece, choices) in enumerate(odds.items()):
        if piece:
            embedding[tokenizer.token_to_id(piece), [0, state]] += torch.tensor([-8, 8])
        for choice, weight in choices.items():
            head[tokenizer.token_to_id(choice), state] = (24 + math.log(weight)) / 8
    model.save_pretrained(folder)
    return folder


def run(folder, model, /, source=TOOLS, rows=None, **sections):
    """Sections add to the defaults, key by key. `source` is in tools.py."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tools.py").write_text(source)
    defaults = {
        "step_scheduler": {"global_batch_size": 12, "max_steps": 2},
        "optimizer": {"lr": 1e-3},
        "grpo": {
            "num_generations": 4,
            "max_completion_length": 250,
            "max_turns": 3,
            "tools": [{"file": "tools.py", "function": "double"}],
            "rewards": [{"type": "python", "file": "tools.py", "function": "judge"}],
        },
    }
    merged = {name: keys | sections.get(name, {}) for name, keys in defaults.items()}
    asked = [
        {"prompt": [{"role": "user", "content": "Go" + "!" * i}], "start": i} for i in range(12)
    ]
    return Run(folder, model, rows or asked, **sections | merged)


def exchanges(lines):
    """Each call's name and arguments, and its result. Turns with a malformed call are left out."""
    for line in lines:
        for i, message in enumerate(line["messages"]):
            if "<tool_call>" not in message["content"]:
                calls = [call["function"] for call in message.get("tool_calls", [])]
                for call, result in zip(calls, line["messages"][i + 1 :], strict=False):
                    yield call["name"], call["arguments"]["n"], result["content"]
