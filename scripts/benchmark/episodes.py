"""Times episodes with tools beside single turns, on one GPU, in the shape of Qwen3-4B.

The weights are random, but for one large number in each embedding by which a token names the next:
every turn is 128 tokens that end in a call. The timed step has equal rewards, so it is nothing but
its rollout. Prompts have 512 tokens.
"""

import argparse
import json
import os
import random
import re
import string
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from workloads import QWEN3_4B, Shape

TINY = Shape("qwen3", 1, 256, 256, 32, 512, False, num_attention_heads=2, num_key_value_heads=1)
GROUP, TURNS, TURN, PROMPT = 8, 4, 128, 512
CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
START, END = "<|im_start|>", "<|im_end|>"
# The last token of a prompt says whether the turn is to be of a random length.
CUES = {False: "y", True: "?"}
# Around a result it has 15 tokens, about as many as Qwen3's.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role[0] }}result{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>repl{{ cue }}{% endif %}"""
TOOLS = """
import asyncio, random

async def wait() -> str:
    "Waits."
    await asyncio.sleep({delay} * random.random())
    return "ok"

def flat(completions, **rest):
    return [0] * len(completions)
"""


@dataclass(frozen=True)
class Workload:
    episodes: int = 32
    has_tools: bool = True
    delay: float = 0  # The longest, in seconds.
    is_varied: bool = False  # Then a turn has 2 to 254 tokens, and so 128 on average.


WORKLOADS = {
    "single-turn": Workload(has_tools=False),
    "instant": Workload(),
    "delays": Workload(episodes=256, delay=1),
    "delays-varied": Workload(episodes=256, delay=1, is_varied=True),
}


def layer_shapes(config: dict[str, int]) -> dict[str, list[int]]:
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_norm": [head],
        "self_attn.k_norm": [head],
        "self_attn.q_proj": [queries, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, queries],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }


def save_tokenizer(folder: Path, tokens: list[str]) -> None:
    """END is no stop token of its own, so only a call ends a turn."""
    tokenizer = {
        "added_tokens": [
            {"id": tokens.index(text), "content": text, "special": True, "normalized": False}
            | dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
            for text in (START, END)
        ],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    names = {"tokenizer_class": "TokenizersBackend", "eos_token": START}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def noise(shape: list[int]) -> torch.Tensor:
    """A matrix repeats its first rows, which saves time. A vector is a norm's."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    rows = (0.02 * torch.randn(1024, shape[1])).bfloat16()
    return rows[torch.arange(shape[0]) % len(rows)]


def save_model(folder: Path, shape: Shape) -> None:
    """A turn counts down through filler tokens to the call."""
    torch.manual_seed(0)
    chain = [*(f"<{i}>" for i in range(2 * TURN - 4)), CALL, END]
    tokens = [*string.printable, START, *chain]
    save_tokenizer(folder, tokens)
    config = replace(shape, tie_word_embeddings=False).config()
    (folder / "config.json").write_text(json.dumps(config))

    end = tokens.index(END)
    first = end + 1 - len(chain)
    follows = [
        ([tokens.index(CUES[False]), end], [end + 1 - TURN]),
        ([tokens.index(CUES[True])], list(range(first, end))),
        *(([token], [token + 1]) for token in range(first, end)),
    ]
    embedding, head = (noise([shape.vocab_size, shape.hidden_size]) for _ in range(2))
    for column, (before, after) in enumerate(follows):
        embedding[before, column], head[after, column] = 1e4, 4
    ends = {"model.embed_tokens": embedding, "lm_head": head}
    shards = [ends | {"model.norm": noise([shape.hidden_size])}]
    layer = {name: noise(each) for name, each in layer_shapes(config).items()}
    for number in range(shape.num_hidden_layers):
        shards.append({f"model.layers.{number}.{name}": each for name, each in layer.items()})
    places: dict[str, str] = {}
    for number, shard in enumerate(shards):
        weights = {f"{name}.weight": each for name, each in shard.items()}
        save_file(weights, folder / f"model-{number}.safetensors")
        places |= dict.fromkeys(weights, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def measure(program: Path, model: str, device: str, work: Workload) -> tuple[float, float]:
    """Returns the sampled tokens a second, and the percentage of time spent waiting for tools."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tools.py").write_text(TOOLS.format(delay=work.delay))
        draw = random.Random(0)
        texts = ("".join(draw.choices(string.ascii_letters, k=PROMPT - 15)) for _ in range(64))
        (folder / "train.jsonl").write_text("".join(f'{{"prompt": "{text}"}}\n' for text in texts))
        grpo = {
            "num_generations": GROUP,
            "max_completion_length": TURNS * TURN,
            "rewards": [{"type": "python", "file": "tools.py", "function": "flat"}],
        }
        if work.has_tools:
            room = TURNS * (TURN * (1 + work.is_varied) + 20)
            tools = [{"file": "tools.py", "function": "wait"}]
            grpo |= {"tools": tools, "max_turns": TURNS, "max_completion_length": room}
        recipe = {
            "output_dir": str(folder / "run"),
            "device": device,
            "model": {"name": model},
            "lora": {"rank": 16},
            "dataset": {"path": "train.jsonl", "template_args": {"cue": CUES[work.is_varied]}},
            "grpo": grpo,
            "step_scheduler": {
                "global_batch_size": work.episodes,
                "max_steps": 1 if work.delay else 2,
                "log_every_steps": 1,
            },
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "FTUNE_PYTHON": sys.executable}
        done = subprocess.run(
            [program, "grpo", folder / "recipe.yaml"],
            capture_output=True,
            text=True,
            env=environment,
            check=False,
        )
        if done.returncode != 0:
            sys.exit(done.stderr)
        timed = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    is_whole = work.is_varied or timed["completion_length"] == TURNS * TURN
    if not is_whole or (
        work.has_tools and (timed["turns"], timed["tool_error_share"]) != (TURNS, 0)
    ):
        sys.exit(f"error: the timed step's episodes were not as planned: {timed}")
    waited = re.search(rf"step {timed['step']}: .* waited for tools (\d+)%", done.stderr)
    seconds = timed["tokens"] / timed["tokens_per_s"]
    return work.episodes * timed["completion_length"] / seconds, float(waited[1]) if waited else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    parser.add_argument(
        "--tiny", action="store_true", help="8 episodes of a small model, on the CPU"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    shape, device = (TINY, "cpu") if options.tiny else (QWEN3_4B, "cuda")
    print(f"{'':15}{'tokens/s':>9}{'of single turns':>17}{'waiting':>9}", flush=True)
    singles = {}
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), shape)
        for name in options.names or WORKLOADS:
            work = replace(WORKLOADS[name], episodes=GROUP) if options.tiny else WORKLOADS[name]
            speed, waited = measure(options.ftune, model, device, work)
            if not work.has_tools:
                singles[work.episodes] = speed
            ratio = f"{speed / singles[work.episodes]:.2f}" if work.episodes in singles else ""
            print(f"{name:15}{speed:9,.0f}{ratio:>17}{waited:8.0f}%", flush=True)


if __name__ == "__main__":
    main()
