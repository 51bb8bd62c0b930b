"""Rows with pictures, as examples."""

import base64
import json

import pytest
import transformers

from data.probed_model import chat
from pictures.seeing_models import FAMILIES, noise, seeing_model

BARE = {"type": "image"}
PROCESSORS = {
    "qwen3_5": transformers.Qwen3VLProcessor,
    "gemma3": transformers.Gemma3Processor,
    "gemma4": transformers.Gemma4Processor,
    "idefics3": transformers.Idefics3Processor,
}


def text(words):
    return {"type": "text", "text": words}


def asking(*parts, **columns):
    return {"messages": chat([*parts, text("What?")], "yes")} | columns


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
    noise(40, 56).save(tmp_path / "a.png")
    return seeing_model(tmp_path, "qwen3_5")


def refusal(model, rows, **settings):
    result = model.run("examples", rows, **settings)
    assert result.returncode != 0
    return result.stderr


def expansions(model, family, pictures):
    """What the processor writes for each. It is made without its video and audio halves, which
    need torchvision."""
    processor = object.__new__(PROCESSORS[family])
    opening, placeholder, closing, *_ = FAMILIES[family]["marks"]
    vars(processor).update(
        image_processor=model.images,
        image_token=placeholder,
        boi_token=opening,
        eoi_token=closing,
        fake_image_token=opening,
        global_image_tag=closing,
        image_seq_len=4,
        full_image_sequence=f"\n\n{opening}{placeholder * 4}{closing}\n\n",
    )
    options = {"return_row_col_info": True} if family == "idefics3" else {}
    given = model.images([pictures], return_tensors="np", **options)
    return [processor.replace_image_token(given, i) for i in range(len(pictures))]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_processors(tmp_path, family):
    model = seeing_model(tmp_path, family)
    pictures = [noise(40, 56), noise(150, 31), noise(9, 9)]
    for i, picture in enumerate(pictures):
        picture.save(tmp_path / f"{i}.png")
    messages = chat(
        [BARE, text(" and "), BARE], [text("yes")], [text("hello\n"), BARE], [text("no")]
    )
    example = model.example({"messages": messages, "images": ["0.png", "1.png", "2.png"]})

    mark = "<|image_pad|>" if family == "qwen3_5" else FAMILIES[family]["writes"]
    first, *rest = model.peer.apply_chat_template(messages, tokenize=False).split(mark)
    pairs = zip(expansions(model, family, pictures), rest, strict=True)
    whole = first + "".join(tokens + after for tokens, after in pairs)
    assert example["input_ids"] == model.peer.encode(whole, add_special_tokens=False)
    assert model.targets(example) == ["yes<|end|>", "no<|end|>"]


def test_every_form_gives_the_same_example(model):
    data = base64.b64encode((model.folder / "a.png").read_bytes()).decode()
    rows = [
        asking({"type": "image", "path": "a.png"}),
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}),
        asking(BARE, images=["a.png"]),
        asking(image="a.png"),
        {"messages": chat("<image>What?", "yes"), "images": ["a.png"]},
    ]
    first, *others = model.examples(rows)
    assert first["pictures"] == [{"name": "a.png", "width": 56, "height": 40, "tokens": 35}]
    assert [example["input_ids"] for example in others] == [first["input_ids"]] * 4


def test_a_picture_is_never_a_target(model):
    example = model.example(asking(image="a.png"), train_on="all")
    assert "<|image_pad|>" in model.text(example)
    assert "<|image_pad|>" not in "".join(model.targets(example))


@pytest.mark.parametrize("too_long", ["truncate", "truncate_left"])
def test_truncation_takes_a_whole_picture_or_none_of_it(model, too_long):
    row = {"messages": chat("hello", "no", "<image>What?", "yes"), "images": ["a.png"]}
    example = model.example(row, max_seq_length=40, too_long=too_long)
    assert "pictures" not in example
    assert "vision" not in model.text(example)
    assert "<|image_pad|>" not in model.text(example)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (asking(image="b.png"), "b.png can't be read"),
        (asking(image="config.json"), "is not a JPEG, PNG or WebP"),
        (asking(image="https://example.invalid/a.png"), "is a URL"),
        (asking(BARE, BARE, images=["a.png"]), "2 places"),
        (asking(BARE), "1 place"),
        (asking({"type": "video", "path": "a.mp4"}), '"video"'),
        (asking(audio="a.wav"), '"audio"'),
        (asking(text("<|image_pad|>"), image="a.png"), "the text spells"),
        ({"messages": chat("hello", "<image>"), "images": ["a.png"]}, "a reply has a picture"),
    ],
)
def test_a_bad_row_is_named(model, row, problem):
    message = refusal(model, [asking(image="a.png"), row])
    assert "train.jsonl:2" in message
    assert problem in message


def test_a_data_set_from_the_hub_names_only_its_own_files(model):
    snapshot = model.folder / "datasets--a--b" / "snapshots" / "c0ffee"
    (snapshot / "data").mkdir(parents=True)
    (snapshot / "own.png").symlink_to(model.folder / "a.png")
    rows = snapshot / "data" / "train.jsonl"
    rows.write_text(json.dumps(asking(image="../own.png")))
    assert model.examples(rows)[0]["pictures"]
    outside = model.folder / "a.png"
    for name in ["../../../../a.png", str(outside), f"file://{outside}"]:
        rows.write_text(json.dumps(asking(image=name)))
        assert "outside itself" in refusal(model, rows)


def test_only_a_pictures_bytes_are_its_fingerprint(model):
    def fingerprint(name):
        return model.lines("totals", [asking(image=name)], "0")[0]["train"]

    before = fingerprint("a.png")
    (model.folder / "a.png").rename(model.folder / "b.png")
    assert fingerprint("b.png") == before
    noise(40, 56, seed=1).save(model.folder / "b.png")
    assert fingerprint("b.png") != before


def test_rows_that_differ_only_in_their_pictures_can_be_held_out(model):
    for i in range(8):
        noise(40, 56, seed=i).save(model.folder / f"{i}.png")
    rows = [asking(image=f"{i}.png") for i in range(8)]
    assert len(model.examples(rows, sections={"validation_dataset": {"fraction": 0.25}})) == 6
    assert "duplicate" not in model.log
