"""Rows with pictures, as examples."""

import base64
import csv
import io
import json
import os
import subprocess
import sys

import pytest

from data.probed_model import chat
from data.small_model import make_model
from harness import BUILD
from pictures.seeing_models import FAMILIES, noise, processed, seeing_model
from runs import write_rows

BARE = {"type": "image"}
SIZES = [(40, 56), (150, 31), (9, 9)]
GRPO = {"grpo": {"rewards": [{"type": "exact_match", "column": "answer"}]}}


def text(words):
    return {"type": "text", "text": words}


def reply(words):
    return [{"role": "assistant", "content": [text(words)]}]


def asking(*parts, **columns):
    return {"messages": chat([*parts, text("What?")], "yes")} | columns


def png(picture):
    file = io.BytesIO()
    picture.save(file, "png", compress_level=0)
    return file.getvalue()


def as_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def save_parquet(path, rows):
    table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
    pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=8)
    return path


def save_pictures(folder):
    pictures = [noise(*size) for size in SIZES]
    for name, picture in zip("abc", pictures, strict=True):
        picture.save(folder / f"{name}.png")
    return pictures


def probed(folder, family):
    """With the two keys that data_probe reads at the top of its config."""
    model = seeing_model(folder, family)
    config = json.loads((folder / "config.json").read_text())
    config |= {key: config["text_config"][key] for key in ("vocab_size", "eos_token_id")}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = probed(tmp_path_factory.mktemp("model"), "qwen3_5")
    model.pictures = save_pictures(model.folder)
    return model


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(BUILD), prepend=":")  # For ftune-parquet.


def peer_ids(model, messages, pictures):
    return processed(model.processor, messages, pictures)["input_ids"][0].tolist()


def refusal(model, rows, **settings):
    result = model.run("examples", rows, **settings)
    assert result.returncode == 2, result.stderr
    return result.stderr


CONVERSATION = chat("<image> and <image>", "yes", "hello\n<image>", "no")
WITH_THREE = {"messages": CONVERSATION, "images": ["a.png", "b.png", "c.png"]}


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors(tmp_path, family):
    model = probed(tmp_path, family)
    pictures = save_pictures(tmp_path)
    example = model.example(WITH_THREE)
    assert example["input_ids"] == peer_ids(model, CONVERSATION, pictures)
    assert model.targets(example) == ["yes<|end|>", "no<|end|>"]

    tokens = FAMILIES[family]["marks"][:3]
    if family == "idefics3":
        tokens = tokens[:2]
    spelled = " ".join(tokens)
    row = {"messages": chat([text(spelled), BARE, text(spelled)], spelled), "image": "a.png"}
    ids = (example := model.example(row))["input_ids"]
    plain = model.example({"messages": chat("<image>", "a"), "image": "a.png"})["input_ids"]
    for token in model.peer.convert_tokens_to_ids(tokens):
        assert ids.count(token) == plain.count(token)
    assert model.targets(example) == [spelled + "<|end|>"]
    assert model.peer.decode(ids).count(spelled) == 3


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("gemma3", "templates/gemma3.jinja"),
        ("gemma4", "newer-templates/gemma4_v5.jinja"),
        ("qwen3_5", "newer-templates/qwen3_5_nothink.jinja"),
        ("qwen3_5", "newer-templates/qwen3_5_think.jinja"),
    ],
)
def test_a_familys_own_template_gives_the_processors_prompt(samples, tmp_path, family, template):
    model = probed(tmp_path, family)
    pictures = save_pictures(tmp_path)
    model.processor.chat_template = (samples / template).read_text()
    settings = {"chat_template": str(samples / template)}
    system = {"role": "system", "content": "Be brief."}
    messages = [system, *chat([BARE, text(" and "), BARE], "yes", [text("hello\n"), BARE], "no")]
    row = WITH_THREE | {"messages": messages, "answer": "no"}
    (prompt,) = model.lines("grpo", [row], sections=GRPO, **settings)
    written = model.processor.apply_chat_template(messages[:-1], add_generation_prompt=True)
    inputs = model.processor(text=[written], images=[pictures], add_special_tokens=False)
    assert prompt["ids"] == list(inputs["input_ids"][0])

    example = model.example(row, train_on="last_turn", **settings)
    assert [picture["name"] for picture in example["pictures"]] == row["images"]
    (target,) = model.targets(example)
    assert target.startswith("no<")


def test_a_template_may_be_only_in_the_processors_older_file(tmp_path):
    model = probed(tmp_path, "idefics3")
    save_pictures(tmp_path)
    expected = model.example(WITH_THREE)
    (tmp_path / "chat_template.jinja").unlink()
    older = tmp_path / "chat_template.json"
    older.write_text(json.dumps({"chat_template": model.processor.chat_template}))
    assert model.example(WITH_THREE) == expected
    assert model.example(WITH_THREE, chat_template=str(older)) == expected


def test_every_form_gives_the_same_example(model, tmp_path):
    url = as_url((model.folder / "a.png").read_bytes())
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "yes"}]
    files = [
        [
            asking({"type": "image", "path": "a.png"}),
            asking({"type": "image", "image": f"file://{model.folder}/a.png"}),
            asking({"type": "image_url", "image_url": {"url": url}}),
            asking({"type": "input_image", "image_url": url}),
            asking({"type": "image", "text": None, "index": 0}, images=["a.png"]),
            asking(image=" a.png ", images=[]),
            asking(Images=[{"path": "a.png", "bytes": None}]),
            {"messages": chat("<image>What?", "yes"), "images": ["a.png"]},
        ],
        [{"conversations": turns, "image": "a.png"}],
        [
            {"prompt": "What?", "completion": "yes", "image": one}
            for one in (url, url.partition(",")[2])
        ],
        [{"prompt": chat([BARE, text("What?")]), "completion": reply("yes"), "images": ["a.png"]}],
        [{"question": "What?", "answer": "yes", "image": "a.png"}],
        [{"instruction": "<image>What?", "output": "yes", "images": ["a.png"]}],
    ]
    examples = [example for rows in files for example in model.examples(rows)]
    assert examples[0]["pictures"] == [{"name": "a.png", "width": 56, "height": 40, "tokens": 35}]
    examples += model.examples([asking(file_name="a.png")], columns={"images": "file_name"})
    labelled = {"image": "a.png", "label": "yes"}
    examples += model.examples(
        [labelled], prompt_pattern="{image}What?", columns={"completion": "label"}
    )

    table = model.folder / "rows.csv"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["messages", "images"],
                [json.dumps(asking(BARE)["messages"]), '["a.png"]'],
                [json.dumps(asking({"type": "image", "path": "a.png"})["messages"]), ""],
                [json.dumps(asking()["messages"]), "a.png"],
            ]
        )
    examples += model.examples(table)

    stored = {"bytes": png(model.pictures[0]), "path": "gone.png"}
    in_part = chat([{"type": "image", "image": stored}, text("What?")], [text("yes")])
    bare = chat([BARE, text("What?")], [text("yes")])
    for row in [
        {"messages": bare, "images": [stored]},
        {"messages": bare, "image": stored["bytes"]},
        {"messages": in_part},
    ]:
        examples += model.examples(save_parquet(tmp_path / "rows.parquet", [row]))
    expected = peer_ids(model, chat("<image>What?", "yes"), model.pictures[:1])
    assert [example["input_ids"] for example in examples] == [expected] * 22


def test_pairs_and_labelled_replies_show_their_pictures(model, tmp_path):
    question = chat([BARE, text("What?"), BARE])
    images = [{"bytes": png(picture)} for picture in model.pictures[:2]]
    expected = [
        peer_ids(model, chat("<image>What?<image>", answer), model.pictures[:2])
        for answer in ("yes", "no")
    ]
    for objective, rows in [
        ("dpo", [{"prompt": question, "chosen": reply("yes"), "rejected": reply("no")}]),
        ("dpo", [{"chosen": question + reply("yes"), "rejected": question + reply("no")}]),
        ("dpo", [{"prompt": "<image>What?<image>", "chosen": "yes", "rejected": "no"}]),
        (
            "kto",
            [
                {"prompt": question, "completion": reply("yes"), "label": True},
                {"prompt": question, "completion": reply("no"), "label": False},
            ],
        ),
    ]:
        file = save_parquet(tmp_path / "rows.parquet", [row | {"images": images} for row in rows])
        examples = model.examples(file, sections={objective: {"beta": 0.1}})
        assert [example["input_ids"] for example in examples] == expected


def test_rewards_get_parts_and_paths_but_no_bytes(model):
    url = as_url(png(model.pictures[1]))
    own = chat([{"type": "image", "path": "a.png"}, {"type": "image", "url": url}, text("What?")])
    rows = [
        {"prompt": "What?", "image": "a.png", "answer": "<image>"},
        {"prompt": "What?", "images": ["a.png", url], "answer": "b"},
        {"messages": own, "answer": "c"},
    ]
    one, two, parts = (line["row"] for line in model.lines("grpo", rows, sections=GRPO))
    assert one.items() >= (rows[0] | {"prompt": chat([BARE, text("What?")])}).items()
    assert two["images"] == parts["images"] == ["a.png", None]
    assert two["prompt"] == parts["prompt"] == parts["messages"]


def test_a_tag_is_text_where_it_marks_no_picture(model):
    rows = [
        {"messages": chat("<image>", "<image>")},
        {"messages": chat("Draw it.", "<image>"), "image": "a.png"},
        {"messages": chat([BARE, text("<image>")], "<image>"), "image": "a.png"},
    ]
    assert [text.count("<image>") for text in model.texts(rows)] == [2, 1, 2]


def test_a_column_of_text_may_be_called_image(model):
    row = {"image": "debian:12", "completion": "yes"}
    example = model.example(row, prompt_pattern="Is {image} small?")
    assert example["input_ids"] == peer_ids(model, chat("Is debian:12 small?", "yes"), [])


def test_a_picture_is_never_a_target(model):
    example = model.example(asking(image="a.png"), train_on="all")
    assert "<|image_pad|>" in model.text(example)
    assert [target[-6:] for target in model.targets(example)] == [">user\n", "end|>\n"]
    assert "<|vision" not in "".join(model.targets(example))


@pytest.mark.parametrize("too_long", ["truncate", "truncate_left"])
def test_truncation_takes_a_whole_picture_or_none_of_it(model, too_long):
    row = {"messages": chat("hello", "no", "<image>What?", "yes"), "images": ["a.png"]}
    opening, pad, closing = model.peer.convert_tokens_to_ids(FAMILIES["qwen3_5"]["marks"][:3])
    whole = model.example(row)["input_ids"]
    end = whole.index(closing) + 1 if too_long == "truncate" else len(whole) - whole.index(opening)
    for length, counts in [(end, [1, 35, 1]), (end - 1, [0, 0, 0]), (end - 36, [0, 0, 0])]:
        ids = model.example(row, max_seq_length=length, too_long=too_long)["input_ids"]
        assert [ids.count(token) for token in (opening, pad, closing)] == counts
        assert ("cut whole pictures off 1 row" in model.log) == (length < end)


def test_bad_rows_are_named(model):
    whole = png(model.pictures[0])
    (model.folder / "cut.png").write_bytes(whole[: len(whole) // 2])
    noise(1, 201).save(model.folder / "thin.png")
    noise(1, 1).convert("1").resize((8193, 8192)).save(model.folder / "huge.png")
    system = {"role": "system", "content": [BARE]}
    cases = [
        (asking(image="gone.png"), "gone.png can't be read"),
        (asking(image="pictures\\a.png"), "Write / between folders"),
        (asking(image="."), "can't be read"),
        (asking(image="cut.png"), "cut.png is damaged"),
        (asking(image="huge.png"), "huge.png has 8193 × 8192"),
        (asking(image="thin.png"), "thin.png has one side over 200 times"),
        (asking(image="config.json"), "is not a JPEG, PNG or WebP"),
        (asking(image="https://example.invalid/a.png"), "is a URL"),
        (asking(image="data:image/png;base64,!"), "not valid base64"),
        (asking(images="['a.png']"), "images should hold JSON"),
        (asking(images=[None]), "images[0] is null"),
        (asking(image="a.png", images=["b.png"]), "both image and images"),
        (asking(BARE, BARE, images=["a.png"]), "2 places"),
        (asking(BARE), "1 place"),
        (asking(text("<image>"), images=[]), "1 place"),
        (asking(photo="a.png"), 'columns: {images: "photo"}'),
        (asking({"type": "video", "path": "a.mp4"}), '"video"'),
        (asking({"type": "input_audio"}), '"input_audio"'),
        (asking(audios=["a.wav"]), '"audios", and ftune trains on no video or audio'),
        ({"messages": chat("hello", [BARE]), "images": ["a.png"]}, "a reply has a picture"),
        ({"messages": [system, *chat("a", "b")], "image": "a.png"}, "system message has a picture"),
    ]
    for start in range(0, len(cases), 10):  # A message lists ten.
        some = cases[start : start + 10]
        lines = refusal(model, [row for row, _ in some]).splitlines()
        for number, (_, problem) in enumerate(some, 1):
            (line,) = (line for line in lines if line.startswith(f"train.jsonl:{number}: "))
            assert problem in line


def test_no_row_is_learnt_without_its_picture(model, tmp_path):
    caption = {"image": "a.png", "text": "yes"}
    assert "columns: {prompt: image, completion: text}" in refusal(model, [caption])
    example = model.example(caption, columns={"prompt": "image", "completion": "text"})
    assert example["input_ids"] == peer_ids(model, chat("<image>", "yes"), model.pictures[:1])

    blind = "{% for m in messages %}{{ m.content[-1].text or m.content }}<|end|>{% endfor %}"
    for drop in ("error", "drop"):
        message = refusal(model, [asking(image="a.png")], chat_template=blind, unwritten_text=drop)
        assert "doesn't write <|image_pad|>" in message

    llama = make_model(tmp_path / "llama")
    for row in [asking(image="a.png"), asking({"type": "image", "path": "a.png"})]:
        assert "this model takes none" in refusal(llama, [row])


def test_a_picture_is_known_by_its_value_in_any_column(model, tmp_path):
    content = png(model.pictures[0])
    (model.folder / "a shot.png").write_bytes(content)
    url = as_url(content)
    values = ["a.png", "a shot.png", ["a.png"], '["a.png"]', {"path": "a.png"}, url]
    values.append(url.partition(",")[2])
    files = [[asking(screenshot=value) for value in values]]
    for i, stored in enumerate([{"bytes": content, "path": None}, content]):
        row = {"prompt": "What?", "completion": "yes", "screenshot": stored}
        files.append(save_parquet(tmp_path / f"{i}.parquet", [row]))
    expected = peer_ids(model, chat("<image>What?", "yes"), model.pictures[:1])
    for rows, count in zip(files, [len(values), 1, 1], strict=True):
        assert refusal(model, rows).count('`columns: {images: "screenshot"}`') == count
        examples = model.examples(rows, columns={"images": "screenshot"})
        assert [example["input_ids"] for example in examples] == [expected] * count
        examples = model.examples(rows, columns={"unused": "screenshot"})
        assert ["pictures" in example for example in examples] == [False] * count

    row = {"prompt": "What?", "file_name": "not here.JPG"}
    for columns, settings in [
        ({"chosen": "yes", "rejected": "no"}, {"sections": {"dpo": {"beta": 0.1}}}),
        ({"completion": "yes"}, {"prompt_pattern": "{file_name}{prompt}"}),
        ({"completion": "yes"}, {"columns": {"prompt": "file_name"}}),
    ]:
        assert 'picture in "file_name"' in refusal(model, [row | columns], **settings)
    assert 'picture in "file_name"' in model.run("grpo", [row], sections=GRPO).stderr
    for other in ["after", "image_2"]:
        assert "in one column" in refusal(model, [asking(image="a.png", **{other: "b.png"})])
    pair = {"prompt": "What?", "chosen": "yes", "rejected": "no", "chosen_image": "a.png"}
    assert 'picture in "chosen_image"' in refusal(model, [pair], sections={"dpo": {"beta": 0.1}})
    row = asking()
    row["messages"][0]["screenshot"] = "a.png"
    assert 'a message has a picture in "screenshot"' in refusal(model, [row])


def test_a_prompt_beside_a_conversation_with_a_picture_only_repeats_it(model):
    question = chat([{"type": "image", "path": "a.png"}, text("What?")])
    pair = {"chosen": question + reply("yes"), "rejected": question + reply("no")}
    dpo = {"dpo": {"beta": 0.1}}
    expected = model.examples([pair], sections=dpo)
    assert model.examples([pair | {"prompt": "What?"}], sections=dpo) == expected

    row = {"messages": question, "answer": "yes"}
    alone, beside = model.lines("grpo", [row, row | {"prompt": "What?"}], sections=GRPO)
    assert beside["ids"] == alone["ids"]


def test_a_note_on_a_row_is_no_picture(model, tmp_path):
    rows = [
        asking(link="https://example.invalid/File:a.png"),
        asking(comment="It was saved as a.png"),
        asking(changed=["a.png", "a.py"]),
        asking(image="a.png", file_name="a.png"),
        asking(image="a.png", origin="camera/0001.jpg"),
    ]
    assert len(model.examples(rows)) == len(rows)
    assert model.example({"prompt": "a.png", "completion": "b.png"})
    assert make_model(tmp_path / "llama").example({"messages": chat("a", "b"), "scan": "a.png"})


def test_a_picture_that_goes_with_the_history_is_mentioned(model):
    row = {"messages": chat("hello", "yes", "What?", "no"), "image": "a.png"}
    assert "pictures" not in model.example(row, max_seq_length=40, truncate_history=True)
    assert "leaves out a picture" in model.log


def test_a_mistake_in_the_processors_settings_is_no_bad_row(model):
    data = write_rows(model.folder / "mixed.jsonl", [asking(), asking(image="a.png")])
    words = ["0", "--model.processor_args={max_soft_tokens: 70}"]
    result = model.run("totals", data, *words, bad_rows="skip")
    assert result.returncode == 2
    assert "max_soft_tokens" in result.stderr


def test_only_a_pictures_bytes_are_its_fingerprint(model):
    def fingerprint(image):
        return model.lines("totals", [asking(image=image)], "0")[0]["train"]

    file = model.folder / "other.png"
    file.write_bytes((model.folder / "a.png").read_bytes())
    before = fingerprint("a.png")
    assert fingerprint(file.name) == fingerprint(as_url(file.read_bytes())) == before
    noise(40, 56, seed=1).save(file)
    assert fingerprint(file.name) != before


def test_no_cache_hides_a_picture_that_was_mended(model):
    def count(*rows):
        large = asking(note="x" * 2**23)
        return len(model.lines("inspect", [large, *rows], bad_rows="skip"))

    assert count() == count() == 1
    assert "cached" in model.log
    assert count(asking(image="late.png")) == 1
    model.pictures[0].save(model.folder / "late.png")
    assert count(asking(image="late.png")) == 2


def test_rows_that_differ_only_in_their_pictures_can_be_held_out(model):
    rows = [asking(image=as_url(png(noise(40, 56, seed=i)))) for i in range(8)]
    assert len(model.examples(rows, sections={"validation_dataset": {"fraction": 0.25}})) == 6
    assert "duplicate" not in model.log


def test_bytes_in_an_unused_column_count_towards_no_limit(model, tmp_path):
    row = {"prompt": "What?", "answer": "yes", "image": {"bytes": b"\x89PNG" + bytes(2**24)}}
    file = save_parquet(tmp_path / "rows.parquet", [row])
    (prompt,) = model.lines("grpo", file, sections=GRPO, columns={"unused": "image"})
    assert prompt["row"]["image"] == {"bytes": {"binary": True, "picture": True}}


def peak_memory(*command):
    """From a small process, since a child's peak starts at its parent's."""
    script = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(subprocess.check_output([sys.executable, "-c", script, *command]))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_memory_doesnt_grow_with_the_pictures_in_rows(model, tmp_path, kind):
    picture = png(noise(280, 300))

    def peak(count):
        contents = [picture + str(i).encode() for i in range(count)]
        rows = [{"prompt": "What?", "completion": "yes", "image": one} for one in contents]
        if kind == "parquet":
            file = save_parquet(tmp_path / "rows.parquet", rows)
        else:
            rows = [row | {"image": as_url(row["image"])} for row in rows]
            file = write_rows(tmp_path / "rows.jsonl", rows)
        recipe = {"model": {"name": str(model.folder)}, "dataset": {"path": str(file)}}
        recipe["validation_dataset"] = {"fraction": 0.5}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        core = str(min(os.sched_getaffinity(0)))  # Each core has its own pictures in hand.
        return peak_memory(
            "taskset", "-c", core, BUILD / "ftune", "inspect", tmp_path / "recipe.yaml"
        )

    assert peak(140) - peak(20) < 0.25 * 120 * len(picture)


def test_inspect_gives_each_pictures_size_and_tokens(model):
    shown = model.run("show", [WITH_THREE])
    assert "--- a.png: 56 × 40, seen as 1 view of 56 × 40, 35 tokens\n" in shown.stdout
    assert shown.stdout.count("<|image_pad|>") == 3
    assert "3 pictures, with 16 to 76 tokens each" in shown.stderr


def test_a_prompt_beside_a_conversation_of_text_parts_only_repeats_it(model):
    asked = {"role": "user", "content": [{"type": "text", "text": "What?"}]}
    pair = {
        "chosen": [asked, {"role": "assistant", "content": "yes"}],
        "rejected": [asked, {"role": "assistant", "content": "no"}],
    }
    dpo = {"dpo": {"beta": 0.1}}
    alone = model.examples([pair], sections=dpo)
    beside = model.examples([pair | {"prompt": "What?"}], sections=dpo)
    assert [each["input_ids"] for each in beside] == [each["input_ids"] for each in alone]
