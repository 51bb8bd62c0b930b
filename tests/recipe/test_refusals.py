"""A mistake in a recipe or an override is named with its place and its mend."""

import pytest

from recipe.resolving import refusal

# Four lines, which end inside the dataset section.
LEAST = "model:\n  name: owner/model\ndataset:\n  path: train.jsonl\n"

FILES = [
    (
        LEAST + "optimizer:\n  eps: 1\n  lr: fast",
        'recipe.yaml:7: optimizer.lr is "fast"; expected a number above 0, or auto\n',
    ),
    ("", "recipe.yaml: model.name is missing; give a Hub id or a folder\n"),
    ("- a", "recipe.yaml:1: this is not a recipe"),
    (",", "recipe.yaml:1: not valid YAML"),
    ("[" * 5000, "nested more than 100 deep"),
    ("a: &a " + "x" * 2**20 + "\nb: [" + "*a, " * 99 + "]", "aliases make the recipe too large"),
]

LINES = [
    ("optimizer: {lr: nan}", '5: optimizer.lr is "nan"'),
    ("optimizer: {lr: inf}", '5: optimizer.lr is "inf"'),
    ("optimizer: {lr: 1e999}", '5: optimizer.lr is "1e999"'),
    ("optimizer: {lr: 0}", "expected a number above 0"),
    ("optimizer: {betas: [0.9, 1]}", "expected a list of two numbers from 0 to below 1"),
    ("optimizer: adamw", '5: optimizer is "adamw"; expected indented lines of keys'),
    ("seed: 1.5", '5: seed is "1.5"; expected a whole number from 0 up'),
    ("seed:", "5: seed is empty"),
    ("  limit: 1e12", "expected at most 2147483647"),
    ("device: cuda:x", "expected auto, cpu, cuda or cuda:N"),
    ("  format: csv", "expected auto, text, completion, chat, tokens, sharegpt"),
    ("  system_prompt: {a: b}", 'is {a: "b"}; expected some text, or null'),
    ("  columns: {promt: q}", 'Did you mean "prompt"?'),
    ("  chat_template: chatml", "there is no such file"),
    ("lora: {targets: []}", "expected all, or a list of one or more names"),
    ("  shufle: no", '5: unknown key "dataset.shufle". Did you mean "shuffle"?'),
    ("optimiser: {}", 'Did you mean "optimizer"?'),
    ("  max_seq_length: 9", 'Did you mean "model.max_seq_length"?'),
    ("max_step: 9", 'Did you mean "step_scheduler.max_steps"?'),
    ("lora: {r: 8}", 'Did you mean "lora.rank"?'),
    ("  seed: 1", "It belongs at the top"),
    ("optimizer.lr: 1", "write lr: on an indented line under optimizer:"),
    ("optimizer: {momentum: 1}", "Expected one of name, lr, betas"),
    ("validation_dataset: {limit: 1}", "5: validation_dataset.path is missing"),
    ("validation_dataset: {path: '*.csv'}", "there is no such file"),
    ("validation_dataset: {fraction: 0.1, path: held.jsonl}", "keep one of them"),
    ("lr_scheduler: {warmup_steps: 1, warmup_ratio: 0.1}", "keep one of them"),
    ("lr_scheduler: {min_lr: 1}", "expected at most optimizer.lr, which is 2e-05"),
    ("step_scheduler: {gradient_accumulation_steps: 2}", "needs a number for local_batch_size"),
    (
        "step_scheduler: {global_batch_size: 5, local_batch_size: 2, "
        "gradient_accumulation_steps: 2}",
        "is 4; make them agree",
    ),
    ("  path: held.jsonl", "5: path is given twice, first at recipe.yaml:4"),
    ("lora:\n\trank: 8", "6: not valid YAML"),
    ("lora:\n\trank: 8", "Indent with spaces, not tabs"),
    ("seed:\u00a01\nlora:", "5: there is a no-break space"),
    ("lora:\n\u00a0\u00a0rank: 8", "6: there is a no-break space"),
    ("```", "Remove the lines of backticks"),
    ("---\nseed: 1", "6: a second YAML document"),
    ('  system_prompt: "Be brief\nseed: 1\n', "a quote that opens here"),
    ("  system_prompt: caf\udce9\n", "5: this is not UTF-8 text"),
    ("  chat_template: {{ x }}", "put quotes around text that starts with {"),
    ("  system_prompt: !include a.txt", "5: the tag !include is not supported"),
    ("lora: &self {rank: *self}", "5: this alias is inside the value that it names"),
    ("seed: ${FTUNE_TEST_UNSET}", "5: the variable FTUNE_TEST_UNSET is not set"),
    ("seed: ${env:SEED,1}", "expected ${NAME} or ${NAME:-default}"),
]

WORDS = [
    (["--seed", "-1"], 'command line: seed is "-1"'),
    (["--seed", "--lora"], "command line: --seed has no value"),
    (["--seed=1", "2"], 'command line: "2" belongs to no key'),
    (["--output-dir=a"], 'Did you mean "output_dir"?'),
    (["--lr=1"], 'Did you mean "optimizer.lr"?'),
    (["--lora={rnak: 1}"], 'unknown key "lora.rnak"'),
    (["--optimizer.betas.0=0.5"], "Give optimizer.betas whole"),
    (["--optimizer.betas=[0.5"], "command line: --optimizer.betas: not valid YAML"),
]


@pytest.fixture
def refuse(tmp_path):
    def refuse(text, *words, file="recipe.yaml"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text, errors="surrogateescape")
        return refusal("sft", file, *words, cwd=tmp_path).stderr

    for name in ["train.jsonl", "held.jsonl"]:
        (tmp_path / name).touch()
    return refuse


@pytest.mark.parametrize(("text", "message"), FILES, ids=[message for _, message in FILES])
def test_a_file_is_refused(refuse, text, message):
    assert message in refuse(text)


@pytest.mark.parametrize(("lines", "message"), LINES, ids=[message for _, message in LINES])
def test_a_line_is_refused(refuse, lines, message):
    assert message in refuse(LEAST + lines)


@pytest.mark.parametrize(("words", "message"), WORDS, ids=[message for _, message in WORDS])
def test_an_override_is_refused(refuse, words, message):
    assert message in refuse(LEAST, *words)


def test_lora_is_refused_beside_an_adapter(refuse):
    message = refuse(LEAST + "lora:", "--model.adapter=.")
    assert "recipe.yaml:5: lora can't be used with model.adapter" in message


def test_a_missing_input_is_named_with_both_places_that_were_tried(refuse, tmp_path):
    message = refuse(LEAST, "--dataset.path=no.jsonl", file="sub/recipe.yaml")
    assert f"looked for {tmp_path}/no.jsonl and {tmp_path}/sub/no.jsonl" in message
