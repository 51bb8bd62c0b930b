"""Tables whose first line is a row like the others."""

import csv
import io

import pytest
import yaml

from data.test_files import ids, save
from runs import ftune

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


def sentence(n):
    return f"this is what was said in message {n}"


def init(model, file, status=0):
    done = ftune("init", "--model", model.folder, "--data", file, "--device=cpu", status=status)
    return done.stderr if status else yaml.safe_load(done.stdout)["dataset"]


def test_init_asks_whether_questions_are_a_header(model, tmp_path):
    asked, answered = "What did the customer ask?", "What did our agent answer?"
    rows = [(sentence(n), sentence(-n)) for n in range(30)]
    file = save(tmp_path / "forms.csv", written([(asked, answered), *rows]))
    assert "may be a row or a header" in init(model, file, status=2)
    assert len(model.examples(file, columns={"prompt": asked, "completion": answered})) == 30


def test_init_asks_whether_a_rare_label_starts_a_row(model, tmp_path):
    file = save(tmp_path / "rare.csv", written([("neutral", sentence(0)), *ROWS]))
    assert "may be a row or a header" in init(model, file, status=2)
    assert len(model.examples(file, **NAMED)) == len(ROWS) + 1


@pytest.mark.parametrize("header", [("v1", "v2"), ("0", "1"), ("label", "What did it say to you?")])
def test_names_make_no_row_of_another_header(model, tmp_path, header):
    file = save(tmp_path / "headed.csv", written([header, *ROWS]))
    assert "looks like one" in model.refusal(file, **NAMED)
    validation = {"validation_dataset": {"path": str(file)}}
    bare = save(tmp_path / "bare.csv", written())
    assert "headed.csv" in model.refusal(bare, sections=validation, **NAMED)


def test_a_label_may_be_the_name_of_a_column(model, tmp_path):
    rows = [(["text", "image"][n % 2], sentence(n)) for n in range(10)]
    file = save(tmp_path / "kinds.csv", written(rows))
    assert "has no header" in model.refusal(file)
    assert init(model, file)["column_names"] == ["label", "text"]
    assert len(model.examples(file, **NAMED)) == 10


def test_init_sees_a_row_among_many_classes(model, tmp_path):
    rows = [(f"intent_{n % 150}", sentence(n)) for n in range(450)]
    file = save(tmp_path / "many.csv", written(rows))
    assert init(model, file)["column_names"] == ["completion", "prompt"]
