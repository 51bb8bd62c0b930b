"""A damaged file of weights is refused, with its name and the tensor's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from peer import save_random_model
from peer_bitsandbytes import save_four_bit
from runs import Run

STATE = ".quant_state.bitsandbytes__nf4"
WEIGHT = "model.layers.0.self_attn.k_proj.weight"  # [32, 64]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return save_four_bit(save_random_model(folder / "dense", **sizes), folder / "four_bit")


@pytest.fixture
def file(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model") / "model.safetensors"


def refusal(file):
    run = Run(file.parent.parent, file.parent, [{"input_ids": [1, 2, 3]}], lora={})
    assert f"{file}: " in run.train(status=2).log
    return run.log


def entry(shape, offsets=(0, 8)):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


BAD_SHAPES = [[2.5], [1e300], [-1, -2], [True, 2], 2]
HEADERS = [
    *[({"a": entry(shape)}, "the shape of a is not a list of sizes") for shape in BAD_SHAPES],
    ({"a": entry([2], [0.5, 8])}, "the data_offsets of a is not a list of sizes"),
    ({"a": entry([2], [0, 8, 9])}, "no start and end"),
    ({"a": entry([3])}, "a has 8 bytes, which is not [3] of F32"),
    ({"a": entry([0, 2**62, 4], [0, 0])}, "too large"),
    ([entry([2])], "not a JSON object"),
    ({"a": entry([2]), "b": entry([1], [4, 8])}, "a and b overlap"),
]


@pytest.mark.parametrize(("header", "reason"), HEADERS, ids=[reason for _, reason in HEADERS])
def test_a_header_that_does_not_describe_the_data_is_refused(file, header, reason):
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    assert reason in refusal(file)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_file_that_is_cut_short_is_refused(file, size):
    file.write_bytes(file.read_bytes()[:size])
    assert str(file) in refusal(file)


def shorten(stored):
    return stored[:-1]


def state_with(**changes):
    def change(stored):
        text = json.dumps(json.loads(bytes(stored.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


DAMAGES = [
    ("", shorten, " has 1023 bytes"),
    (".absmax", shorten, ".absmax has 31 values"),
    (".absmax", torch.Tensor.float, ".absmax has 32 values of type Float"),
    (".quant_map", shorten, ".quant_map has 15 values"),
    (".nested_absmax", shorten, ".nested_absmax has 0 values"),
    (".nested_quant_map", None, ".nested_quant_map. Check"),
    (STATE, shorten, f"{STATE} is damaged"),
    (STATE, state_with(shape="wide"), f"{STATE} is damaged"),
    (STATE, state_with(shape=[64, 32]), " has the shape [64, 32]"),
    (STATE, state_with(blocksize=0), f"{STATE}: blocksize is 0"),
    (STATE, state_with(blocksize=-64), f"{STATE}: blocksize is -64"),
    (STATE, state_with(blocksize=128), ".absmax has 32 values"),
    (STATE, state_with(nested_blocksize=64), f"{STATE}: nested_blocksize is 64"),
]


@pytest.mark.parametrize(("suffix", "damage", "words"), DAMAGES, ids=[each[2] for each in DAMAGES])
def test_a_damaged_four_bit_tensor_is_refused_by_name(file, suffix, damage, words):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = tensors.pop(WEIGHT + suffix)
    save_file(tensors | ({WEIGHT + suffix: damage(stored)} if damage else {}), file)
    assert WEIGHT + words in refusal(file)
