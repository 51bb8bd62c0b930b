"""A tokenizer's file that is broken or unsupported is refused, with the place in it."""

import pytest

import letters
from runs import Run, ftune

SMALL = r"""{
  "added_tokens": [{"id": 7, "content": "<s>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": " ?\\S+"}, "behavior": "Isolated"},
    {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
  "post_processor": {"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"<s>": {"ids": [7]}}},
  "decoder": {"type": "ByteLevel"},
  "model": {"type": "BPE", "dropout": null,
    "vocab": {"a": 0, "e": 1, "Ġ": 2, "Ã": 3, "©": 4, "aa": 5, "Ġa": 6},
    "merges": ["a a", ["Ġ", "a"]]}
}"""

# The first of a text in that file, what it becomes, and the message.
CHANGES = [
    ('"NFC"}', '"NFC"', "not valid JSON"),
    ("{", '{"version": "2.0",', 'version is "2.0"'),
    ('"NFC"', '"Precompiled"', 'normalizer.type is "Precompiled", which is not'),
    ('"NFC"', "3", "normalizer.type is 3; expected a string"),
    ('"Split"', '"Whitespace"', 'pretokenizers[0].type is "Whitespace"'),
    ("pretokenizers", "steps", "pre_tokenizer.pretokenizers is missing"),
    ("Isolated", "Apart", 'behavior is "Apart"'),
    (r"\\S+", r"\\b", r"without \b"),
    (r"\\S+", "[a-z&&b]", "without &&"),
    (r"\\S+", "a{1,3}+", "without {1,3}+"),
    (r"\\S+", "(?m:.)", "without (?m"),
    (r"\\S+", "(a", "missing closing parenthesis"),
    ("TemplateProcessing", "BertProcessing", 'post_processor.type is "BertProcessing"'),
    ("[7]", "[8]", "ids[0] is outside the vocabulary"),
    (', {"Sequence": {"id": "A"}}', "", "holds the text once"),
    ('{"type": "ByteLevel"}', '{"type": "CTC"}', 'decoder.type is "CTC"'),
    ("BPE", "Unigram", 'model.type is "Unigram"'),
    ("null", "0.1", "model.dropout is 0.1"),
    ("null", 'null, "end_of_word_suffix": "</w>"', "model.end_of_word_suffix is"),
    ("null", 'null, "unk_token": "?"', 'model.unk_token "?" is not in model.vocab'),
    ('"e": 1', '"e": -1', "model.vocab.e is not a token id"),
    ('"e": 1', '"e": 0', 'model.vocab.e has the id of "a"'),
    ('"e": 1', '"e": 99999999999', "model.vocab.e is 99999999999"),
    ("vocab", "words", "model.vocab holds no tokens"),
    ("a a", "a e", 'model.merges needs "ae" at index 0'),
    ('["Ġ", "a"]', '["Ġ"]', "model.merges[1] is not a pair"),
]


@pytest.fixture
def model(tmp_path):
    folder = letters.save_model(tmp_path / "model")
    (folder / "tokenizer.json").write_text(SMALL)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return folder


def refusal(model, text="aa a"):
    return ftune("inspect", Run(model.parent, model, [{"text": text}]).recipe, status=2).stderr


@pytest.mark.parametrize(("old", "new", "message"), CHANGES, ids=[each[2] for each in CHANGES])
def test_a_change_is_refused(model, old, new, message):
    (model / "tokenizer.json").write_text(SMALL.replace(old, new, 1))
    log = refusal(model)
    assert "tokenizer.json:" in log and message in log


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"eos_token": 2}', "tokenizer_config.json: eos_token is 2"),
        ('{"split_special_tokens": true}', "split_special_tokens is true"),
    ],
)
def test_its_config_is_checked_too(model, config, message):
    (model / "tokenizer_config.json").write_text(config)
    assert message in refusal(model)


def test_a_missing_file_is_named(model):
    (model / "tokenizer.json").unlink()
    assert "tokenizer.json" in refusal(model)


def test_a_pattern_that_backtracks_without_end_is_stopped(model):
    (model / "tokenizer.json").write_text(SMALL.replace(r"\\S+", r"(a|aa)+\\d"))
    assert "gave up" in refusal(model, "a" * 200)
