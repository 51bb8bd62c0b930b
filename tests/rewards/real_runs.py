"""Rewards within runs of ftune itself."""

import json
import sys
import textwrap

from tokenizers import AddedToken, Tokenizer, decoders, models

import letters
from runs import Run

# A command that notes each of its starts, with its arguments, and gives no group equal scores.
JUDGE = """
    import json, pathlib, sys
    with pathlib.Path(__file__).with_name("starts.jsonl").open("a") as starts:
        print(json.dumps(sys.argv[1:]), file=starts)
    for line in sys.stdin:
        count = len(json.loads(line)["completions"])
        print(json.dumps({"rewards": list(range(count))}), flush=True)
"""


def write_judge(folder, source=JUDGE):
    folder.mkdir(exist_ok=True)
    (folder / "judge.py").write_text(textwrap.dedent(source))
    return folder / "judge.py"


def starts(folder):
    file = folder / "starts.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def command(*words):
    return {"type": "command", "run": [sys.executable, *map(str, words)]}


def short_run(folder, *rewards, **sections):
    """Of one step."""
    model = letters.save_model(folder / "model", num_hidden_layers=1)
    steps = {"global_batch_size": 2, "max_steps": 1}
    grpo = {"num_generations": 2, "max_completion_length": 2, "rewards": list(rewards)}
    return letters.run(folder, model, step_scheduler=steps, grpo=grpo, **sections)


def parrot(folder, reward, answers, replies):
    """A step with a row for each answer, on a model whose every token is one of the replies."""
    model = letters.save_model(
        folder / "model", vocab_size=len(replies) + 2, eos_token_id=0, num_hidden_layers=1
    )
    tokenizer = Tokenizer(models.BPE({"</s>": 0, "?": 1}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens([AddedToken(reply, normalized=False) for reply in replies])
    tokenizer.save(str(model / "tokenizer.json"))
    names = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(names))
    group = 10 * (len(replies) + 2)  # Enough to draw every reply.
    return Run(
        folder,
        model,
        [{"prompt": "?" * (i + 1), "answer": answer} for i, answer in enumerate(answers)],
        model={"random_weights": True},
        step_scheduler={"global_batch_size": group * len(answers), "max_steps": 1},
        grpo={
            "num_generations": group,
            "max_completion_length": 1,
            "temperature": 100,
            "rewards": [reward],
        },
    )


def scores(folder, reward, answers, replies):
    """For each answer, the score of each reply."""
    lines = letters.completions(parrot(folder, reward, answers, replies).train())
    found = {(len(line["prompt"]) - 1, line["completion"]): line["reward"] for line in lines}
    return [[found[row, reply] for reply in replies] for row in range(len(answers))]
