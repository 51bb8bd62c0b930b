"""Parquet files give the examples of the rows that they were made from."""

import json
import os

import pytest

from data.probed_model import chat
from harness import BUILD

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def converter_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", str(BUILD), prepend=os.pathsep)


def save(folder, table, **options):
    parquet.write_table(table, folder / "rows.parquet", **options)
    return folder / "rows.parquet"


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
def test_a_tool_does_not_get_the_parameters_of_other_rows_tools(model, tmp_path, compression):
    tools = [{"name": "fly", "parameters": {"z": 1.5}}, {"name": "land", "parameters": {"b": True}}]
    rows = [{"messages": chat("a 🦜", "b"), "tools": [tool]} for tool in tools * 3]
    path = save(tmp_path, arrow.Table.from_pylist(rows), compression=compression, row_group_size=4)
    assert model.texts(path) == model.texts(rows)
    assert model.examples(path)[-1]["source"] == "rows.parquet:6"


def test_columns_of_any_type_read_as_in_json(model, tmp_path):
    columns = {
        "a": arrow.array(['"x"\n'], arrow.large_string()),
        "b": arrow.array(["y"]).dictionary_encode(),
        "c": arrow.array([[0.1, 2.5]], arrow.list_(arrow.float32(), 2)),
        "d": arrow.array([[("k", 1)]], arrow.map_(arrow.string(), arrow.int8())),
        "e": arrow.array([json.dumps({"z": None})], arrow.json_()),
        "completion": arrow.array([7], arrow.uint16()),
        "digest": arrow.array([b"\xff"]),
    }
    path = save(tmp_path, arrow.table(columns))
    (example,) = model.examples(path, prompt_pattern="{a} {b} {c} {d} {e}")
    assert example["input_ids"] == model.chat_ids(
        chat('"x"\n y [0.1, 2.5] {"k": 1} {"z": null}', "7")
    )


def test_a_file_that_is_cut_short_gets_a_message(model, tmp_path):
    path = save(tmp_path, arrow.table({"text": ["a"]}))
    path.write_bytes(path.read_bytes()[:-5])
    assert "rows.parquet: can't read it as Parquet" in model.refusal(path)
