"""Several sources in one data set."""

import json

import pytest

from data.probed_model import chat
from data.small_model import PLAIN_TEMPLATE
from data.test_files import ids, save
from runs import ftune, read_rows, write_rows


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "a").mkdir()
    chats = write_rows(
        tmp_path / "a/rows.jsonl", [{"messages": chat(f"q{n}", "yes")} for n in range(10)]
    )
    texts = write_rows(tmp_path / "rows.jsonl", [{"text": f"line {n}"} for n in range(10)])
    table = save(tmp_path / "faq.csv", "body,reply\n" + "".join(f"b{n},no\n" for n in range(20)))
    return [
        {"path": str(chats), "system_prompt": "Be brief."},
        {"path": str(texts), "limit": 4},
        {"path": str(table), "columns": {"prompt": "body", "completion": "reply"}},
    ]


def run(model, command, sources, *words, status=0, **sections):
    recipe = model.folder / "mixed.yaml"
    settings = {"model": {"name": str(model.folder)}, "dataset": {"sources": sources}}
    recipe.write_text(json.dumps(settings | sections))
    return ftune(command, recipe, *words, status=status)


def test_each_source_is_read_as_it_would_be_alone(model, sources):
    alone = []
    for source in sources:
        settings = {key: value for key, value in source.items() if key != "path"}
        alone += model.lines("inspect", source["path"], **settings)
    mixed = read_rows(run(model, "inspect", sources, "--json").stdout)
    assert ids(mixed) == ids(alone)
    assert len({example["source"] for example in mixed}) == 34


def test_weights_set_the_length_of_an_epoch(model, sources):
    weighted = [source | {"weight": w} for source, w in zip(sources, [2, 1, 0.5], strict=True)]
    done = run(model, "plan", weighted, "--json", "--step_scheduler.global_batch_size=1")
    assert json.loads(done.stdout)["steps"] == 20 + 4 + 10
    assert "sources[2]: 20 examples with a weight of 0.5, so 10 of an epoch's 34" in done.stderr


def test_a_held_out_row_is_trained_on_through_no_source(model, sources):
    table = sources[2]
    both = [table | {"weight": 3}, table | {"prompt_pattern": "Say {body}"}]
    sides = [
        read_rows(
            run(
                model, "inspect", both, "--json", *side, validation_dataset={"fraction": 0.25}
            ).stdout
        )
        for side in [[], ["--validation"]]
    ]
    kept, held_out = ({example["source"] for example in side} for side in sides)
    assert (len(kept), len(held_out), len(kept | held_out), len(sides[1])) == (15, 5, 20, 10)


def sides_of(model, sources, *words):
    """The line numbers of the rows that are kept, and of those that are held out."""
    words = ["--json", "--validation_dataset.fraction=0.25", *words]
    return [
        {
            example["source"].split(":")[-1]
            for example in read_rows(run(model, "inspect", sources, *words, *side).stdout)
        }
        for side in [[], ["--validation"]]
    ]


def test_a_copy_of_a_held_out_row_is_held_out_however_it_is_worded(model, sources, tmp_path):
    table = sources[2]
    header, *lines = (tmp_path / "faq.csv").read_text().splitlines()
    copy = save(
        tmp_path / "copy.csv",
        f"id,{header}\n" + "".join(f"{n},{line}\n" for n, line in enumerate(lines)),
    )
    kept, held_out = sides_of(model, [table, table | {"path": str(copy), "system_prompt": "Hi"}])
    assert (len(kept), len(held_out), len(kept | held_out)) == (15, 5, 20)


def test_wording_and_tokens_leave_the_held_out_rows_as_they_are(model, sources):
    table = sources[2]
    dated = "{{ strftime_now('%d %b %Y') }}" + PLAIN_TEMPLATE
    expected = sides_of(model, [table])
    for change in [
        {"system_prompt": "Hi"},
        {"prompt_pattern": "Say {body}"},
        {"chat_template": dated},
    ]:
        assert sides_of(model, [table | change]) == expected
    assert sides_of(model, [table], "--model.add_tokens=b1") == expected


def test_plain_text_has_no_say_in_how_a_validation_file_is_worded(model, sources, tmp_path):
    rows = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "hello", "completion": "yes"}])
    worded = {"path": str(rows), "system_prompt": "Be brief.", "prompt_pattern": "Q: {prompt}"}

    def examples(sources, *words):
        return ids(read_rows(run(model, "inspect", sources, "--json", *words).stdout))

    for source in [worded, sources[1] | {"limit": 10}]:
        validation = ["--validation", "--validation_dataset.path", source["path"]]
        assert examples([worded, sources[1]], *validation) == examples([source])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": 0}, "dataset.sources[2].weight is"),
        ({"wieght": 2}, 'Did you mean "weight"'),
        ({"columns": {"prompt": "none", "completion": "reply"}}, "dataset.sources[2].bad_rows"),
        ({"chat_template": PLAIN_TEMPLATE}, "another chat template"),
        ({"format": "prompt"}, "no reply to learn from"),
    ],
)
def test_a_mistake_names_its_source(model, sources, change, message):
    sources[2] |= change
    assert message in run(model, "inspect", sources, status=2).stderr
