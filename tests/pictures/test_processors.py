"""Ids, positions and patches, against what AutoProcessor gives for the same folder."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

import peer
from data.probed_model import chat
from pictures.picture_files import every_kind, opened
from pictures.probing import lines, patches, run
from pictures.seeing_models import FAMILIES, HALVES, noise, processed, seeing_model

SIZES = [
    (1, 1),
    (5, 7),
    (36, 44),
    (32, 32),
    (97, 211),
    (300, 130),
    (900, 8),
    (5, 900),
    (1201, 1603),
]
# The published models' settings, in the two files that they had before transformers 5.
PUBLISHED = {
    "qwen3_vl": (
        {"vision_config": {"patch_size": 16}},
        HALVES
        | {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16}
        | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "max_pixels": None},
    ),
    "gemma3": (
        {"vision_config": {"patch_size": 14, "image_size": 896}},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}}
        | {"do_pan_and_scan": None, "do_convert_rgb": None, "resample": 2},
    ),
    "gemma4": (
        {"vision_config": {"patch_size": 16}},
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280},
    ),
    "smolvlm": (  # At 2.2B, whose tiles are 27 patches and 6 pixels wide.
        {"vision_config": {"patch_size": 14, "image_size": 384}, "scale_factor": 3},
        {"image_processor_type": "SmolVLMImageProcessor", "resample": 1}
        | {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}},
    ),
}


def published(folder, family, **changes):
    config, settings = PUBLISHED[family]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": family}))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | changes))
    return folder


def every_size(folder, sizes):
    """Noise, and black and white blocks, at whose edges filters overshoot."""
    paths = []
    for height, width in sizes:
        y, x = np.ogrid[:height, :width]
        blocks = Image.fromarray((y // 3 + x // 11) % 2 == 1)
        for name, picture in [("noise", noise(height, width)), ("blocks", blocks)]:
            paths.append(folder / f"{name}_{height}_{width}.png")
            picture.convert("RGB").save(paths[-1], compress_level=0)
    return paths


def patches_and_grids(given, patch):
    values = given["pixel_values"].numpy()
    if "image_grid_thw" in given:
        return values, given["image_grid_thw"][:, 1:].tolist()
    if "image_position_ids" in given:
        places = given["image_position_ids"][0].numpy()
        places = places[places[:, 0] >= 0]
        columns, rows = places.max(0) + 1
        assert places.tolist() == [[x, y] for y in range(rows) for x in range(columns)]
        return values[0, : len(places)], [[rows, columns]]
    side = values.shape[-1] // patch
    tiles = values[..., : side * patch, : side * patch].reshape(-1, 3, side, patch, side, patch)
    return tiles.transpose(0, 2, 4, 1, 3, 5), [[side, side]] * len(tiles)


def assert_the_processors_patches(folder, images, paths, processor_args=None):
    patch = json.loads((folder / "config.json").read_text())["vision_config"]["patch_size"]
    for path, (ours, grids) in zip(paths, patches(folder, paths, processor_args), strict=True):
        theirs, their_grids = patches_and_grids(images(opened(path), return_tensors="pt"), patch)
        assert grids == their_grids, path.name
        # The levels are equal. One level is at least 0.0039.
        assert np.abs(ours - theirs.ravel()).max() < 1e-6, path.name


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    model = seeing_model(tmp_path_factory.mktemp(request.param), request.param)
    model.processor = transformers.AutoProcessor.from_pretrained(model.folder)
    model.paths = every_kind(model.folder) + every_size(model.folder, SIZES)
    return model


def test_patches_are_the_processors(model):
    assert_the_processors_patches(model.folder, model.processor.image_processor, model.paths)


def test_ids_are_the_processors(model):
    messages = chat("Look: <image>What?", "yes")
    rows = [{"messages": messages, "images": [path.name]} for path in model.paths]
    examples = model.lines("inspect", rows)
    for path, ours in zip(model.paths, examples, strict=True):
        theirs = processed(model.processor, messages, [opened(path)])
        assert ours["input_ids"] == theirs["input_ids"][0].tolist(), path.name


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_qwens_positions_are_those_of_transformers(tmp_path, family):
    model = seeing_model(tmp_path, family)
    paths = every_size(tmp_path, SIZES)[::2]
    messages = chat("<image><image>and<image>", "yes", "Now: " + "<image>, " * 6, "no")
    given = processed(model.processor, messages, [opened(path) for path in paths])
    ids = given["input_ids"]
    theirs, _ = peer.load(tmp_path).model.get_rope_index(
        ids, given["mm_token_type_ids"], given["image_grid_thw"]
    )
    firsts = np.flatnonzero(ids[0] == model.processor.vision_start_token_id) + 1
    places = [word for pair in zip(firsts, paths, strict=True) for word in pair]
    assert lines("positions", tmp_path, ids.numel(), *places) == [theirs.flatten().tolist()]


@pytest.mark.parametrize(
    ("family", "processor_args"),
    [
        *[(family, {}) for family in PUBLISHED],
        ("qwen3_vl", {"max_pixels": 200_000, "min_pixels": 1024}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("smolvlm", {"size": {"longest_edge": 700}}),
        ("smolvlm", {"do_image_splitting": False}),
    ],
    ids=str,
)
def test_published_settings_give_the_processors_patches(tmp_path, family, processor_args):
    folder = published(tmp_path, family)
    images = transformers.AutoImageProcessor.from_pretrained(folder, **processor_args)
    paths = every_size(tmp_path, [(60, 23), (850, 1111)])
    assert_the_processors_patches(folder, images, paths, processor_args)


@pytest.mark.parametrize(
    ("family", "changes", "processor_args", "words"),
    [
        ("qwen3_vl", {"merge_size": 0}, {}, "preprocessor_config.json: merge_size is 0; expected"),
        ("qwen3_vl", {"image_std": [1, 0, 1]}, {}, "image_std is [1,0,1]; expected positive"),
        ("qwen3_vl", {}, {"max_pixels": "many"}, 'model.processor_args.max_pixels is "many"'),
        ("qwen3_vl", {"max_pixels": 9999}, {"size": {"longest_edge": 5}}, "has size.longest_edge"),
        ("gemma3", {"do_pan_and_scan": True}, {}, "doesn't pan and scan"),
        ("gemma3", {}, {"max_pixels": 9999}, "has max_pixels, but this model's pictures have a"),
        ("gemma4", {}, {"max_soft_tokens": 100}, "expected 70, 140, 280, 560 or 1120"),
        ("smolvlm", {}, {"size": 512}, "settings are size.longest_edge, do_image_splitting"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, family, changes, processor_args, words):
    result = run("patches", published(tmp_path, family, **changes), json.dumps(processor_args))
    assert result.returncode == 2
    assert words in result.stderr


def test_a_missing_or_damaged_file_is_named(tmp_path):
    file = published(tmp_path, "gemma3") / "preprocessor_config.json"
    file.write_text("[]")
    assert f"{file} is not a JSON object" in run("patches", tmp_path, "{}").stderr
    file.unlink()
    assert "has no preprocessor_config.json" in run("patches", tmp_path, "{}").stderr
