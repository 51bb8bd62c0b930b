"""Pictures that a data set on the Hub names."""

import json

import pytest

from data.test_files import hub  # noqa: F401
from hub.mock_hub import LISTING, REPOSITORY
from pictures.seeing_models import noise
from pictures.test_picture_rows import asking, png, probed, refusal

PICTURE = png(noise(40, 56))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return probed(tmp_path_factory.mktemp("model"), "qwen3_5")


def naming(*names):
    return "".join(json.dumps(asking(image=name)) + "\n" for name in names).encode()


def test_only_the_pictures_that_rows_name_are_downloaded(model, hub, monkeypatch):  # noqa: F811
    wanted = {"data/a b#.png": PICTURE, "pictures/b.png": png(noise(9, 9))}
    rows = naming("a b#.png", "../pictures/b.png", "a b#.png", "gone.png")
    hub.publish(wanted | {"data/train.jsonl": rows, "data/other.png": PICTURE})
    assert "train.jsonl:4: owner/model/data/gone.png" in refusal(model, REPOSITORY)
    examples = model.examples(REPOSITORY, bad_rows="skip")
    assert [example["pictures"][0]["width"] for example in examples] == [56, 9, 56]
    asked = {seen.name for seen in hub.seen}
    assert asked == {LISTING, "data/train.jsonl", "data/gone.png", *wanted}

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.seen.clear()
    assert model.examples(REPOSITORY, bad_rows="skip") == examples
    assert not hub.seen


def test_a_data_set_names_no_file_outside_itself(model, hub, tmp_path):  # noqa: F811
    outside = tmp_path / "private.png"
    outside.write_bytes(PICTURE)
    names = ["../" * 5 + outside.name, str(outside), f"file://{outside}", "link.png"]
    names += [f"folder/{outside.name}"]
    commit = hub.publish({"train.jsonl": naming(*names)})
    snapshot = tmp_path / "hf/hub/datasets--owner--model/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "link.png").symlink_to(outside)
    (snapshot / "folder").symlink_to(tmp_path)
    assert all((snapshot / name.removeprefix("file://")).samefile(outside) for name in names)
    assert refusal(model, REPOSITORY).count("can't name a file outside itself") == len(names)
    assert {seen.name for seen in hub.seen} == {LISTING, "train.jsonl"}


def test_a_folder_of_pictures_is_not_learnt_as_its_metadata_alone(model, hub):  # noqa: F811
    rows = json.dumps(asking(file_name="a b.png")).encode()
    hub.publish({"train/metadata.jsonl": rows, "train/a b.png": PICTURE})
    assert '`columns: {images: "file_name"}`' in refusal(model, REPOSITORY)
    (example,) = model.examples(REPOSITORY, columns={"images": "file_name"})
    assert example["pictures"][0]["width"] == 56
