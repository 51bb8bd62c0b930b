"""Tables whose first line is a row like the others."""

import csv
import io

import pytest

from data.test_files import ids, save

TEXTS = [
    "Hi, it's me; call",
    '"Keep calm, he said',
    "Are you there?",
    'It said "go"',
    "Win £5 now!",
]
ROWS = [
    (["ham", "spam"][n % 2], f"{text} {n}"[: len(text) + n // 5 * 3])
    for n, text in enumerate(TEXTS * 2)
]
LEARN = {"columns": {"prompt": "text", "completion": "label"}}
NAMED = LEARN | {"column_names": ["label", "text"]}


def written(rows=ROWS, **style):
    text = io.StringIO()
    csv.writer(text, **style).writerows(rows)
    return text.getvalue()


UNQUOTED = "".join(f"{label}\t{text}\n" for label, text in ROWS)
FILES = {
    "Collection": UNQUOTED,
    "unquoted.txt": UNQUOTED.replace("\n", "\n\n"),
    "utf16.tsv": UNQUOTED.replace("\n", "\r\n").encode("utf-16"),
    "quoted.tsv": written(delimiter="\t"),
    "commas.csv": "\ufeff" + written(),
    "semicolons.csv": written(delimiter=";"),
    "commas.data": written(),
    "blanks.csv": written().replace("am,", "am, ").replace(', "', ',"'),
}


@pytest.fixture
def expected(model):
    return ids(model.examples([{"prompt": text, "completion": label} for label, text in ROWS]))


@pytest.mark.parametrize("name", FILES)
def test_the_cause_is_named_and_with_names_every_row_is_read(model, tmp_path, expected, name):
    file = save(tmp_path / name, FILES[name])
    for settings in [{}, LEARN]:
        refusal = model.refusal(file, **settings)
        assert "has no header" in refusal and "`column_names: [label, text]`" in refusal
    assert ids(model.examples(file, **NAMED)) == expected


def test_a_header_is_never_taken_for_a_row(model, tmp_path, expected):
    swapped = written([("Text", "Label"), *(row[::-1] for row in ROWS)])
    assert ids(model.examples(save(tmp_path / "own.csv", swapped), **NAMED)) == expected
    for header in [("v1", "v2"), ("0", "1"), ("kind", "What did the message say to you?")]:
        file = save(tmp_path / "odd.csv", written([header, *ROWS]))
        assert "say which is which" in model.refusal(file).lower()


def test_a_title_makes_no_header_of_the_first_row(model, tmp_path):
    assert "has no header" in model.refusal(save(tmp_path / "rows.csv", "Inbox\n" + written()))


def test_where_it_cant_be_told_the_key_is_named(model, tmp_path):
    file = save(tmp_path / "words.csv", "cat,chat\ndog,chien\nbird,oiseau\n")
    assert "`column_names`" in model.refusal(file)


def test_a_tab_separated_cell_may_still_span_lines(model, tmp_path):
    rows = [("ham", "def f():\n\treturn 1"), ("spam", "a\nb")]
    examples = model.examples(save(tmp_path / "code.tsv", written(rows, delimiter="\t")), **NAMED)
    assert ids(examples) == ids(model.examples([{"prompt": b, "completion": a} for a, b in rows]))


def test_among_quoted_cells_one_may_look_like_rows(model, tmp_path):
    rows = [("ham", "a\nspam\tb"), ("spam", 'It said "go"')]
    examples = model.examples(save(tmp_path / "rows.tsv", written(rows, delimiter="\t")), **NAMED)
    assert ids(examples) == ids(model.examples([{"prompt": b, "completion": a} for a, b in rows]))


def test_the_names_must_fit(model, tmp_path):
    file = save(tmp_path / "rows.csv", written())
    refusal = model.refusal(file, **LEARN, column_names=["id", "label", "text"])
    assert "column_names has 3 names, but most rows have 2 cells" in refusal
    assert "twice" in model.refusal(file, column_names=["text", "Text"])


def test_text_with_tabs_can_be_plain_text(model, tmp_path):
    assert len(model.examples(save(tmp_path / "lines.txt", UNQUOTED), format="text")) == len(ROWS)
