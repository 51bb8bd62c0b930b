"""Times GRPO's rollouts on one GPU, with random weights, beside vLLM with the same kind of adapter.

The timed step has equal rewards, so it is nothing but its rollout, with the prompts' time included.
The step before it trains on one group, which gives the gap between sampler and trainer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from card import Card, NoCard
from grpo import GIB, GROUP, TINY, Bench
from workloads import QWEN3_4B, QWEN3_5_4B, USUAL_TARGETS, Shape, qwen3_30b

REWARD = f"""
def noise(completion_ids, trainer_state, **rest):
    first = trainer_state.global_step == 0
    return [i if first and i < {GROUP} else 0 for i in range(len(completion_ids))]
"""


@dataclass(frozen=True)
class Rollouts:
    """`prompts` of `prompt_length` tokens, with a group of completions for each."""

    shape: Shape = QWEN3_4B
    prompts: int = 4
    prompt_length: int = 512
    length: int = 512
    mean_length: int | None = None  # Then any token may be the last, and `length` is the limit.
    rank: int = 16
    targets: tuple[str, ...] = ()
    quantization: str = "none"
    budget_gib: int | None = None
    has_peer: bool = False


WORKLOADS = {
    "1x8": Rollouts(prompts=1, has_peer=True),
    "4x8": Rollouts(has_peer=True),
    "32x8": Rollouts(prompts=32, has_peer=True),
    "4x8-long": Rollouts(length=2048, has_peer=True),
    "4x8-nf4": Rollouts(quantization="nf4"),
    "4x8-fp8": Rollouts(quantization="fp8"),
    "32x8-nf4": Rollouts(prompts=32, quantization="nf4"),
    "4x8-rank-128": Rollouts(rank=128),
    "varied-22gib": Rollouts(prompts=16, length=2048, mean_length=600, budget_gib=22),
    "qwen3-30b-nf4": Rollouts(qwen3_30b(), quantization="nf4"),
    "qwen3.5-4b": Rollouts(QWEN3_5_4B, targets=USUAL_TARGETS, has_peer=True),
}
ON_THE_CPU = replace(
    WORKLOADS["varied-22gib"],
    shape=TINY,
    prompts=2,
    prompt_length=20,
    length=24,
    mean_length=8,
    budget_gib=None,
)


def time_ftune(program: Path, card: Card | None, work: Rollouts) -> tuple[float, float]:
    """Returns the completions' tokens a second, and the gap."""
    completions = work.prompts * GROUP
    lora = {"rank": work.rank} | ({"targets": work.targets} if work.targets else {})
    recipe = {
        "model": {"precision": "bf16", "quantization": work.quantization, "max_seq_length": 4096},
        "lora": lora,
        "grpo": {"num_generations": GROUP, "max_completion_length": work.length},
        "step_scheduler": {"global_batch_size": completions, "max_steps": 2},
        "memory": {"budget": f"{work.budget_gib}GiB" if work.budget_gib else "auto"},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = Bench(program, folder, card).prepare(
            work.shape, work.prompt_length, 2 * work.prompts, REWARD
        )
        if work.mean_length:
            stops = list(range(60, work.shape.vocab_size, work.mean_length))
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        with (card or NoCard()).leaving_free(work.budget_gib and work.budget_gib * GIB):
            command: list[str | Path] = [program, "grpo", folder / "recipe.yaml", *words]
            subprocess.run(
                command, stdout=sys.stderr, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True
            )
        first, timed = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    if timed["flat_group_share"] != 1 or (
        timed["completion_length"] != work.length and not work.mean_length
    ):
        sys.exit(f"error: the timed step trained, or its completions were short: {timed}")
    seconds = timed["tokens"] / timed["tokens_per_s"]
    return completions * timed["completion_length"] / seconds, first["logprob_gap"]


def time_vllm(works: dict[str, Rollouts]) -> dict[str, float]:
    """It is slow to start, so it takes all workloads of a model at once."""
    speeds: dict[str, float] = {}
    for family in dict.fromkeys(work.shape.model_type for work in works.values()):
        own = {name: work for name, work in works.items() if work.shape.model_type == family}
        jobs = [
            asdict(work) | {"config": work.shape.config(), "group": GROUP} for work in own.values()
        ]
        with tempfile.NamedTemporaryFile("r") as result:
            script = Path(__file__).with_name("rollouts_peer.py")
            subprocess.run(
                [sys.executable, script, json.dumps(jobs), result.name],
                stdout=sys.stderr,
                check=True,
            )
            speeds |= zip(own, json.load(result), strict=True)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}; tiny runs on the CPU")
    parser.add_argument("--peer", choices=["vllm", "none"], default="vllm")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    known = WORKLOADS | {"tiny": ON_THE_CPU}
    if unknown := set(options.names) - known.keys():
        parser.error(f"there is no workload {min(unknown)}")
    works = {name: known[name] for name in options.names or WORKLOADS}
    try:
        card = None if options.names == ["tiny"] else Card()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: the benchmark needs a GPU: {error}")

    peers = {name: work for name, work in works.items() if work.has_peer and options.peer == "vllm"}
    theirs = time_vllm(peers)
    print(f"{(card or NoCard()).name()}; completion tokens a second")
    print(f"{'':15}{'ftune':>8}{'gap':>8}{'vLLM':>8}{'ratio':>7}", flush=True)
    for name, work in works.items():
        speed, gap = time_ftune(options.ftune, card, work)
        beside = f"{theirs[name]:8,.0f}{speed / theirs[name]:7.2f}" if name in theirs else ""
        print(f"{name:15}{speed:8,.0f}{gap:8.3f}{beside}", flush=True)


if __name__ == "__main__":
    main()
