"""Every kind of file, however it was saved, gives the examples of clean JSONL."""

import csv
import gzip
import io
import json
import random
import shutil

import pytest

from data import probed_model
from harness import BUILD
from hub.mock_hub import LISTING, REPOSITORY, MockHub

ROWS = [
    {"prompt": 'Say "hi", twice; please', "completion": "hi\nhi 🦜"},
    {"prompt": "1\t+ 1 ]}\\", "completion": "2"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("prompt", "completion"), **style):
    text = io.StringIO()
    csv.writer(text, **style).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def ids(examples):
    return [(example["input_ids"], example["labels"]) for example in examples]


def sources(model, path, **settings):
    return [example["source"] for example in model.examples(path, **settings)]


FILES = {
    "array.json": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS)[:-1] + ",\n]",
    "wrapped.json": json.dumps({"version": "1", "data": ROWS, "more": [1]}, indent=1),
    "spread.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "jsonl.txt": JSONL,
    "no-ending": JSONL,
    "utf16.jsonl": JSONL.encode("utf-16"),
    "big-endian.jsonl": ("\ufeff" + JSONL).encode("utf-16-be"),
    "joined.jsonl.gz": b"".join(gzip.compress(line.encode()) for line in JSONL.splitlines(True)),
    "plain.csv": table(),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL).rstrip(),
    "semicolons.csv": "\ufeffsep=;\r\n" + table(delimiter=";") + ";\r\n\r\n",
    "titled.csv": "Export of 2024,\n\n" + table(header=[" Prompt", "COMPLETION"]),
    "crlf.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "indexed.csv": table([{"": i} | row for i, row in enumerate(ROWS)], ["", *ROWS[0]]),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "spreadsheet.txt": table(delimiter="\t").encode("utf-16"),
}


def test_each_kind_of_file_reads_like_jsonl(model, tmp_path):
    clean = ids(model.examples(ROWS))
    for name, content in FILES.items():
        assert ids(model.examples(save(tmp_path / name, content))) == clean, name


def test_random_tables_and_arrays_read_as_python_wrote_them(model, tmp_path):
    draw = random.Random(0)

    def cell():
        return "".join(draw.choices([*'ab ,;|\t\n"\\[]{}é', '""'], k=draw.randint(0, 9))) + "a"

    rows = [{"prompt": cell(), "completion": cell()} for _ in range(300)]
    clean = ids(model.examples(rows))
    for separator in ",;\t|":
        assert (
            ids(model.examples(save(tmp_path / "t.csv", table(rows, delimiter=separator)))) == clean
        )
    assert ids(model.examples(save(tmp_path / "t.json", json.dumps(rows)))) == clean


def test_plain_text_has_an_example_a_line(model, tmp_path):
    path = save(tmp_path / "book.txt", "\ufeff[1] one, two\r\n\r\n  text\n")
    assert model.texts(path) == ["<s>⟦[1] one, two</s>⟧", "<s>⟦  text</s>⟧"]
    assert "reading book.txt as plain text, an example a line" in model.log


def test_a_source_names_the_line_on_which_its_row_starts(model, tmp_path):
    for name, places in [
        ("titled.csv", ["4", "6"]),
        ("indented.json", ["2", "6"]),
        ("array.json", ["1[0]", "1[1]"]),
    ]:
        found = sources(model, save(tmp_path / name, FILES[name]))
        assert found == [f"{name}:{place}" for place in places]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion\na,b,c\n", "a.csv:2: the row has 3 cells, and the header 2"),
        ("a.csv", "prompt,completion\na,b\nc,\n", "a.csv:3: completion is empty"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "a.csv:3: a quote opens a cell"),
        ("a.csv", b"prompt,completion\na,caf\xe9\n", "a.csv:2: byte 6 of the row, 0xE9, is not"),
        ("a.csv", "text,text\na,b\n", 'a.csv:1: two columns are called "text"'),
        ("a.csv", "ask,kind\nwhat,text\na,b\n", 'a.csv:2: the row has "ask", "kind"; expected'),
        ("a.csv", "", "has no rows"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', "a.json:2: not valid JSON: a bracket"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "a.json:2: not valid JSON: expected a comma"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "a.json:2: not valid JSON: there is text"),
        ("a.json", '[{"text": "a"}', "ends before the array is closed"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cut short"),
        ("a.csv", "prompt,completion\na,\n", "a.csv:2: completion is empty"),
        ("a.json", '```json\n[{"text": "a"},\n1]\n```', "Remove the lines of backticks"),
        ("a.dat", "some words", "End its name in .csv"),
    ],
)
def test_what_is_broken_or_ambiguous_gets_a_message(model, tmp_path, name, content, message):
    assert message in model.refusal(save(tmp_path / name, content))


def test_a_row_past_a_limit_is_refused(model):
    assert "the limit is 16" in model.refusal([{"text": "a" * 2**24}])
    assert "nested more than 100" in model.refusal(
        [{"text": "a", "b": json.loads("[" * 100 + "]" * 100)}]
    )
    assert "more than 10000 keys" in model.refusal([dict.fromkeys(map(str, range(10_001)), 0)])


def test_a_glob_takes_its_files_in_order(model, tmp_path):
    for name in ["b.jsonl", "a.jsonl", ".hidden.jsonl", "deep/er/c.jsonl"]:
        save(tmp_path / "data" / name, '{"text": "a"}')
    assert sources(model, "data/*.jsonl") == ["a.jsonl:1", "b.jsonl:1"]
    assert sources(model, "data/**/[bc].jsonl") == ["b.jsonl:1", "c.jsonl:1"]


def test_a_folder_gives_the_files_of_one_split(model, tmp_path):
    names = ["en/train-00000-of-00002.jsonl", "en/train-00001-of-00002.jsonl", "en/my_dev.json"]
    names += ["en/train_sft-00000-of-00001.jsonl", "fr/part.jsonl", "fr/dataset_info.json"]
    for name in [*names, "fr/notes.txt"]:
        save(tmp_path / "data" / name, '{"text": "a"}')
    assert "Set subset to one of them: en, fr" in model.refusal("data")
    assert sources(model, "data", subset="en") == [f"{name[3:]}:1" for name in names[:2]]
    assert sources(model, "data/en", split="validation") == ["my_dev.json:1"]
    assert sources(model, "data/fr", split="validation") == ["part.jsonl:1"]
    assert "it has train, train_sft, validation" in model.refusal("data/en", split="test")


CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [z.jsonl, "shards/**/part-*"]}
  - {split: dev, path: train.jsonl}
- {config_name: de, data_files: "*_de.jsonl"}
- {config_name: fr, data_dir: test-fr}
---
# Questions
"""
CARD_FILES = ["z.jsonl", "train.jsonl", "a_de.jsonl", "b_de.jsonl", ".c_de.jsonl"]
CARD_FILES += ["shards/part-1.jsonl", "shards/x/y/part-2.jsonl", "shards/__old/part-3.jsonl"]
CARD_FILES += ["test-fr/fr_train.jsonl", "test-fr/fr_test.jsonl"]


def test_a_readmes_configs_decide_subsets_and_splits(model, tmp_path):
    for name in CARD_FILES:
        save(tmp_path / "data" / name, '{"text": "a"}')
    save(tmp_path / "data/README.md", CARD)
    assert sources(model, "data") == ["z.jsonl:1", "part-1.jsonl:1", "part-2.jsonl:1"]
    assert sources(model, "data", split="validation") == ["train.jsonl:1"]
    assert sources(model, "data", subset="de") == ["a_de.jsonl:1", "b_de.jsonl:1"]
    assert sources(model, "data", subset="fr") == ["fr_train.jsonl:1"]
    assert 'no subset "it"; it has en, de, fr' in model.refusal("data", subset="it")
    assert 'no split "test"; it has train, dev' in model.refusal("data", split="test")

    save(tmp_path / "data/README.md", CARD.replace("z.jsonl", "gone-*"))
    assert sources(model, "data") == ["part-1.jsonl:1", "part-2.jsonl:1"]

    for old, new, problem in [
        ('z.jsonl, "shards', '"gone', 'no data file matches "gone/**/part-*"'),
        ("default: true", "", "Set subset to one of them: en, de, fr"),
        ("z.jsonl", "gone.jsonl", 'no data file matches "gone.jsonl"'),
        ("path: train.jsonl", "paths: train.jsonl", "can't read its configs"),
    ]:
        save(tmp_path / "data/README.md", CARD.replace(old, new))
        assert problem in model.refusal("data")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(kind="datasets") as hub:
        for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


def test_a_hub_data_set_is_fetched_by_subset_and_split(model, hub, tmp_path, monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    content = JSONL.encode()
    wanted = "main/test.jsonl"
    hub.publish(dict.fromkeys([wanted, "main/train.jsonl", "b/test.csv", "../test.jsonl"], content))
    settings = {"subset": "main", "split": "test"}
    clean = ids(model.examples(ROWS))
    assert ids(model.examples(REPOSITORY, **settings)) == clean
    assert {seen.name for seen in hub.seen} == {LISTING, wanted}
    assert try_to_load_from_cache(REPOSITORY, wanted, tmp_path / "hf/hub", repo_type="dataset")
    assert "no such data set" in model.refusal("owner/other")
    assert "check dataset.revision" in model.refusal(REPOSITORY, revision="v9")

    hub.faults[LISTING].append((503, {}))
    assert ids(model.examples(REPOSITORY, **settings)) == clean
    assert "using the cached copy" in model.log
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.seen.clear()
    assert ids(model.examples(REPOSITORY, **settings)) == clean
    assert "Unset HF_HUB_OFFLINE" in model.refusal(REPOSITORY, subset="main")
    assert not hub.seen


def test_a_hub_data_set_follows_its_readme_through_every_page_of_its_files(model, hub, monkeypatch):
    hub.page_size = 3
    hub.publish(dict.fromkeys(CARD_FILES, b'{"text": "a"}') | {"README.md": CARD.encode()})
    expected = ["z.jsonl:1", "part-1.jsonl:1", "part-2.jsonl:1"]
    assert sources(model, REPOSITORY) == expected
    assert "train.jsonl" not in {seen.name for seen in hub.seen}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert sources(model, REPOSITORY) == expected


def test_a_hub_data_set_in_parquet_is_refused_before_its_download_if_it_cannot_be_read(
    model, hub, monkeypatch, tmp_path
):
    (tmp_path / "alone").mkdir()
    shutil.copy(BUILD / "ftune", tmp_path / "alone")
    monkeypatch.setattr(probed_model, "BUILD", tmp_path / "alone")
    monkeypatch.setenv("PATH", "")
    hub.publish({"data/train-00000-of-00001.parquet": b"PAR1"})
    assert "to_json" in model.refusal(REPOSITORY)
    assert {seen.name for seen in hub.seen} == {LISTING}
