"""With the same masks, LoRA's dropout is PEFT's. The masks are stated again here, since a
checkpoint resumes as the same run only while they stay as they are."""

import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

import peer
from runs import Run, token_rows

ROWS = token_rows(3, peer.VOCABULARY)
SHARE = 0.25
SEED = 42


def scramble(bits):
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def derive(key, *parts):
    for part in parts:
        for counter in [len(part), *part.encode()] if isinstance(part, str) else [part]:
            key = scramble(key ^ scramble((counter + 1) * 0x9E3779B97F4A7C15 % 2**64))
    return key


def draws(key, width):
    for pack in range(width // 8):
        left, right = (key + pack) % 2**32, key >> 32
        for turn in range(7):
            high, low = divmod(left * 0xD256D193, 2**32)
            left, right = high ^ right, low
            if turn >= 3:
                yield from (left % 2**15, (left >> 16) % 2**15)


class Dropout(torch.nn.Module):
    def __init__(self, module, place):
        super().__init__()
        self.key, self.place = derive(0, module), place

    def forward(self, x):
        _, length, width = x.shape
        example = derive(SEED, "dropout", *self.place)
        drawn = [list(draws(derive(example, i) ^ self.key, width)) for i in range(length)]
        return x * (torch.tensor(drawn) >= SHARE * 2**15) / (1 - SHARE)


def test_losses_and_gradients_are_those_of_peft_under_the_same_masks(model, tmp_path):
    config = LoraConfig(
        r=5, target_modules="all-linear", lora_dropout=SHARE, init_lora_weights=False
    )
    expected = get_peft_model(peer.load(model), config)
    expected.save_pretrained(tmp_path / "adapter")

    place, places = [], itertools.product([1, 2, 3], range(len(ROWS)))

    def go_to_next_example(*_):
        place[:] = next(places)

    expected.register_forward_pre_hook(go_to_next_example)
    for name, module in expected.get_base_model().named_modules():
        if isinstance(module, LoraLayer):
            module.lora_dropout["default"] = Dropout(name, place)
    losses, norms = peer.train(expected, [ROWS] * 3, 1e-2)

    run = Run(
        tmp_path,
        model,
        ROWS,
        seed=SEED,
        model={"adapter": str(tmp_path / "adapter")},
        dataset={"shuffle": False},
        optimizer={"lr": 1e-2},
        step_scheduler={"max_steps": 3},
    ).train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
