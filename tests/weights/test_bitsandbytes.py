"""4-bit weights against bitsandbytes: reading what it writes, and quantizing as it does."""

import itertools
import subprocess

import pytest
import torch
from bitsandbytes import functional
from safetensors.torch import load_file, save_file

from harness import probe
from peer import save_random_model
from peer_bitsandbytes import save_four_bit


def run_probe(folder, tensors):
    files = [folder / "input.safetensors", folder / "output.safetensors"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, files[0])
    done = subprocess.run([probe("bitsandbytes"), *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return load_file(files[1])


def draw(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)


def quantize(source, **options):
    defaults = {"quant_type": "nf4", "compress_statistics": True}
    return functional.quantize_4bit(source, **defaults | options)


def as_stored(name, source, codes, state):
    companions = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {name: codes, f"{name}.source": source} | companions


def scales_of(state):
    if not state.nested:
        return state.absmax
    return functional.dequantize_blockwise(state.absmax, state.state2) + state.offset


def weights_of(codes, state):
    """By the format's formula: bitsandbytes' own CPU kernel needs rows of whole blocks."""
    pairs = codes.view(torch.uint8).flatten().long()
    count = state.shape.numel()
    shares = state.code[torch.stack([pairs >> 4, pairs & 15], 1).flatten()[:count]]
    return (shares * scales_of(state).repeat_interleave(state.blocksize)[:count]).view(state.shape)


def test_every_layout_reads_as_bitsandbytes_wrote_it(tmp_path):
    labels = [torch.uint8, torch.int8, torch.bfloat16, torch.float32]
    layouts = [((33, 577), 64, torch.uint8), ((3, 4096), 4096, torch.uint8)]
    layouts += [((40, 512), block, label) for block in (32, 64, 256) for label in labels]
    tensors, written = {}, {}
    for kind, nested, (shape, block, label) in itertools.product(
        ["nf4", "fp4"], [False, True], layouts
    ):
        name, source = f"w{len(written)}", draw(*shape)
        written[name] = quantize(
            source,
            quant_type=kind,
            compress_statistics=nested,
            blocksize=block,
            quant_storage=label,
        )
        tensors |= as_stored(name, source, *written[name])

    ours = run_probe(tmp_path, tensors)
    for name, (codes, state) in written.items():
        assert torch.equal(ours[f"{name}.weights"], weights_of(codes, state))
        assert ours[f"{name}.tensors"] == (6 if state.nested else 4)
        if state.shape[1] % state.blocksize == 0:
            theirs = functional.dequantize_4bit(codes, state)
            torch.testing.assert_close(ours[f"{name}.weights"], theirs, rtol=0, atol=1e-7)


def check_quantizing(folder, sources):
    ours = run_probe(folder, {f"{name}.source": source for name, source in sources.items()})
    for name, source in sources.items():
        codes, state = quantize(source)
        assert torch.equal(ours[f"{name}.codes"], codes.flatten())
        parts = [codes, state.code, state.absmax, state.offset]
        parts += [state.state2.absmax, state.state2.code]
        assert ours[f"{name}.planned_bytes"] == sum(part.nbytes for part in parts)

        # bitsandbytes works these out in fp32, and so is a rounding or two off.
        close = {"rtol": 1e-6, "atol": 0}
        torch.testing.assert_close(ours[f"{name}.scale_table"], state.state2.code, **close)
        torch.testing.assert_close(ours[f"{name}.offset"], state.offset, **close)
        torch.testing.assert_close(ours[f"{name}.group_maxima"], state.state2.absmax, **close)

        # Its CPU kernel rounds a share to 16 bits before it looks for the nearest entry. So where
        # the codes of the scales differ, ours must be the nearer, and by no more than that.
        centred = quantize(source, compress_statistics=False)[1].absmax - state.offset
        shares = centred / state.state2.absmax.repeat_interleave(256)[: len(centred)]
        our_miss, their_miss = (
            (state.state2.code[scales.long()] - shares).abs()
            for scales in (ours[f"{name}.scales"], state.absmax)
        )
        assert -1e-6 < (their_miss - our_miss).min() <= (their_miss - our_miss).max() < 2**-14
        assert (ours[f"{name}.scales"] == state.absmax).float().mean() > 0.98


def test_quantizing_gives_bitsandbytes_codes(tmp_path):
    sources = {
        "two_tiles": draw(4201, 1031, dtype=torch.bfloat16),
        "fp16": draw(33, 577, dtype=torch.float16),
        "fp32": draw(64, 512),
        "zero_rows": draw(64, 512) * (torch.arange(64) % 7 > 0)[:, None],
    }
    check_quantizing(tmp_path, sources)


def test_quantizing_real_weights_gives_bitsandbytes_codes(tmp_path, smollm):
    weights = load_file(smollm / "model.safetensors")
    check_quantizing(tmp_path, {n: w for n, w in weights.items() if ".11." in n and w.dim() == 2})


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_transformers_checkpoints_are_read_tensor_by_tensor(tmp_path, kind, nested):
    model = save_random_model(tmp_path / "model")
    saved = save_four_bit(model, tmp_path / "saved", kind, nested, skip=["model.layers.1.mlp"])
    sources = {n: w for n, w in load_file(model / "model.safetensors").items() if "_proj" in n}
    tensors = load_file(saved / "model.safetensors")
    ours = run_probe(tmp_path, tensors | {f"{n}.source": w for n, w in sources.items()})
    for name, source in sources.items():
        if "layers.1.mlp" in name:
            assert ours[f"{name}.tensors"] == 1
        else:
            expected = weights_of(*quantize(source, quant_type=kind, compress_statistics=nested))
            assert torch.equal(ours[f"{name}.weights"], expected)
