"""Each family's loss and gradients on pictures, against transformers on small random models."""

import functools
import re
from hashlib import sha256
from itertools import product

import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import peer
from data.probed_model import chat
from pictures.seeing_models import FAMILIES, MODELS, noise, processed, seeing_model
from runs import DEVICES, Run, ftune, read_rows
from stages import mtp_peer
from stages.test_dropout import SEED, SHARE, derive, draws

PICTURES = {"wide.png": noise(40, 72), "tall.png": noise(56, 32, seed=1)}
ROWS = [
    {"messages": chat("<image>What?", "yes"), "images": ["wide.png"]},
    {"messages": chat("What?", "no")},
    {
        "messages": chat("This<image>or", "hello", "<image>that?", "no"),
        "images": ["tall.png", "wide.png"],
    },
]
# Adam's first moments are then the last gradients.
FORGETFUL = {"lr": 3e-3, "betas": [0, 0], "max_grad_norm": 0}
PROJECTORS = {
    "gemma3": "multi_modal_projector",
    "gemma4": "embed_vision",
    "gemma4_small": "embed_vision",
    "idefics3": "connector",
}


def both_halves(family):
    """The tower and the projector. Qwen's lies within its tower."""
    return [MODELS[family]["tower"], *([PROJECTORS[family]] if family in PROJECTORS else [])]


def sections_for(family, method):
    both = both_halves(family)
    # Gemma 3's projector has no linear layer.
    adapted = ["all", *(both[:1] if family == "gemma3" else both)]
    return {
        "frozen": {"lora": {"rank": 4}},
        "lora": {"lora": {"rank": 4, "targets": adapted}},
        "also_train": {"lora": {"rank": 4, "targets": ["o_proj"], "also_train": both}},
        "text_weights": {},
        "all_weights": {"model": {"unfreeze": both}},
    }[method]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: seeing_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))


def two_steps(folder, model, rows=ROWS, /, **sections):
    """After the first, no adapter's B is zero."""
    steps = {"global_batch_size": len(rows), "max_steps": 2, "ckpt_every_steps": 1}
    sections["model"] = {"precision": "fp32"} | sections.get("model", {})
    defaults = {"optimizer": FORGETFUL, "step_scheduler": steps, "dataset": {"shuffle": False}}
    run = Run(folder, model.folder, rows, **defaults | sections)
    for name, picture in PICTURES.items():
        picture.save(folder / name)
    return run


def last_gradients(run):
    state = load_file(run.checkpoint(run.saved_steps()[-1]) / "optimizer.safetensors")
    return {name[5:]: mean.float() for name, mean in state.items() if name.startswith("mean/")}


def inputs_of(run, model):
    """The processor's, with the run's choice of targets."""
    examples = read_rows(ftune("inspect", run.recipe, "--json").stdout)
    for row, example in zip(read_rows(run.data.read_text()), examples, strict=True):
        pictures = [PICTURES[name] for name in row.get("images", [])]
        given = processed(model.processor, row["messages"], pictures)
        assert given["input_ids"][0].tolist() == example["input_ids"]
        yield dict(given, labels=torch.tensor([example["labels"]]))


def loss_and_gradients(reference, batches):
    batches = list(batches)
    counts = [(batch["labels"][0, 1:] != -100).sum() for batch in batches]
    losses = [reference(**batch, use_cache=False).loss for batch in batches]
    loss = sum(each * count for each, count in zip(losses, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item(), {
        re.sub(r"^base_model\.model\.|\.(modules_to_save\.)?default", "", name): weight.grad.float()
        for name, weight in reference.named_parameters()
        if weight.grad is not None
    }


def errors(found, expected):
    """Relative. Softmax takes no notice of a key's bias, whose gradient is only rounding."""
    return {
        name: float((found[name].flatten() - exact.flatten()).norm() / exact.norm())
        for name, exact in expected.items()
        if name in found and exact.any() and not name.endswith("k_proj.bias")
    }


def is_in_tower(family, name):
    return any(f".{root}." in name for root in both_halves(family))


def after_one_step(run, model):
    if (run.checkpoint(1) / "adapter_config.json").exists():
        return peer.load(model.folder, run.checkpoint(1), trainable=True)
    return peer.load(run.checkpoint(1))


def assert_second_step_agrees(run, model, reference=None):
    """Returns the names of the weights that each side has gradients of."""
    reference = reference or after_one_step(run, model)
    loss, expected = loss_and_gradients(reference, inputs_of(run, model))
    found = last_gradients(run)
    assert run.metrics("loss")[1] == pytest.approx(loss, rel=1e-4)
    # Routed experts are laid out otherwise, and so are compared all together.
    names = {name for name in found if ".experts." not in name}
    assert names <= expected.keys()
    of_experts = [
        sum(
            float(gradient.square().sum()) for name, gradient in side.items() if ".experts." in name
        )
        for side in (found, expected)
    ]
    assert of_experts[0] == pytest.approx(of_experts[1], rel=2e-4)
    off = errors({name: found[name] for name in names}, expected)
    assert {name: error for name, error in off.items() if not error < 1e-4} == {}
    return names, {name for name in expected if ".experts." not in name}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *product(MODELS, ["frozen", "lora", "also_train", "all_weights"]),
        *product(["qwen3_vl", "gemma4_small"], ["text_weights"]),
    ],
)
def test_the_loss_and_each_gradient_are_those_of_transformers(family, method, models, tmp_path):
    model = models(family)
    run = two_steps(tmp_path, model, **sections_for(family, method)).train()
    trained, theirs = assert_second_step_agrees(run, model)
    if method == "text_weights":
        theirs = {name for name in theirs if not is_in_tower(family, name)}
    assert trained == theirs
    is_frozen = method in ("frozen", "text_weights")
    assert any(is_in_tower(family, name) for name in trained) != is_frozen


@pytest.mark.parametrize(
    ("family", "names", "reached"),
    [
        ("qwen3_vl", ["visual.merger"], r"visual\.merger\."),
        ("qwen3_vl", ["visual.deepstack_merger_list.0"], r"deepstack_merger_list\.0\."),
        ("qwen3_5", ["visual.blocks.[12].attn.qkv"], r"blocks\.[12]\.attn\.qkv\."),
        ("gemma3", ["vision_tower.*.v_proj"], r"vision_tower\..*\.v_proj\."),
        ("gemma4_small", ["vision_tower.*.up_proj"], r"vision_tower\..*\.up_proj\.linear\."),
    ],
)
def test_a_name_reaches_only_its_part_of_the_tower(family, names, reached, models, tmp_path):
    model = models(family)
    run = two_steps(tmp_path, model, lora={"rank": 4, "targets": names}).train()
    trained, theirs = assert_second_step_agrees(run, model)
    assert trained == theirs
    assert all(re.search(reached, name) for name in trained)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", {"use_bidirectional_attention": None}),
        ("gemma4", {"sliding_window": 128}),
        ("gemma4_small", {"use_bidirectional_attention": "vision"}),
        ("gemma3", {"sliding_window": 128}),
    ],
)
def test_attention_within_a_picture_follows_the_config(family, text, tmp_path):
    model = seeing_model(tmp_path / "model", family, text=text)
    run = two_steps(tmp_path, model, **sections_for(family, "lora")).train()
    assert_second_step_agrees(run, model)


def test_a_tile_may_have_spare_pixels_and_any_number_of_patches(tmp_path, monkeypatch):
    """SmolVLM2 2.2B has 27 patches of 14 pixels on a side of 384, and 3 of them to a token."""
    tiles = {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 110}}
    own = {"settings": tiles, "processor": {"image_seq_len": 81}}
    own["config"] = MODELS["idefics3"]["config"] | {"scale_factor": 3}
    monkeypatch.setitem(MODELS, "idefics3", MODELS["idefics3"] | own)
    model = seeing_model(tmp_path / "model", "idefics3", vision={"image_size": 110})
    run = two_steps(tmp_path, model, **sections_for("idefics3", "also_train")).train()
    assert_second_step_agrees(run, model)


class PatchDropout(torch.nn.Module):
    """See stages/test_dropout.py. A patch's mask follows the step and its picture's file."""

    def __init__(self, module, file):
        super().__init__()
        self.key = derive(0, module)
        self.view = derive(SEED, "dropout", 2, sha256(file.read_bytes()).hexdigest(), 0)

    def forward(self, x):
        drawn = [list(draws(derive(self.view, i) ^ self.key, x.shape[1])) for i in range(len(x))]
        return x * (torch.tensor(drawn) >= SHARE * 2**15) / (1 - SHARE)


def test_dropout_in_the_tower_is_that_of_peft_under_the_same_masks(models, tmp_path):
    model = models("qwen3_vl")
    lora = {"rank": 4, "targets": ["visual"], "dropout": SHARE}
    run = two_steps(tmp_path, model, ROWS[:2], seed=SEED, lora=lora).train()
    reference = after_one_step(run, model)
    for name, module in reference.get_base_model().named_modules():
        if isinstance(module, LoraLayer):
            module.lora_dropout["default"] = PatchDropout(name, tmp_path / "wide.png")
    assert_second_step_agrees(run, model, reference)


def test_an_mtp_module_takes_the_decoders_positions(tmp_path):
    model = seeing_model(tmp_path / "model", "qwen3_5", text={"mtp_num_hidden_layers": 1})
    kind = mtp_peer.QWEN | {"renamed": mtp_peer.QWEN_MOE["renamed"]}
    layers = seeing_model(tmp_path / "layers", "qwen3_5", text=kind["layers"]).folder
    weights = mtp_peer.add_module(model.folder, layers, kind)
    run = two_steps(tmp_path, model, ROWS[2:], mtp={"depth": 1}).train()

    reference, seen = peer.load(model.folder), {}
    reference.get_decoder().register_forward_hook(
        lambda _, __, given, output: seen.update(given, hidden=output.last_hidden_state),
        with_kwargs=True,
    )
    (batch,) = inputs_of(run, model)
    reference(**batch)
    module = mtp_peer.load_module(weights, layers, kind)
    embedding_norm, hidden_norm, projection = map(module.get_submodule, kind["fusion"])
    both = [embedding_norm(seen["inputs_embeds"].roll(-1, 1)), hidden_norm(seen["hidden"])]
    hidden = module(
        inputs_embeds=projection(torch.cat(both, -1)), position_ids=seen["position_ids"]
    )
    logits = reference.lm_head(hidden.last_hidden_state[0, :-2])
    expected = cross_entropy(logits, batch["labels"][0, 2:]).item()
    assert run.metrics("mtp_loss")[0] == pytest.approx(expected, rel=1e-5)


def gradients_in(precision, folder, model, family, device):
    """At the weights of `model`, which the run leaves as they are."""
    run = two_steps(
        folder,
        model,
        device=device,
        model={"precision": precision, "unfreeze": both_halves(family)},
        optimizer=FORGETFUL | {"lr": 1e-30, "state_precision": "fp32"},
    )
    steps = 8 if precision == "fp16" else 1  # For the loss scale to settle.
    run.train(f"--step_scheduler.max_steps={steps}", f"--step_scheduler.ckpt_every_steps={steps}")
    return run, last_gradients(run)


def rounded(model, type_, planted=None):
    """Gives the model weights that `type_` holds exactly, some of them times a factor."""
    weights = load_file(model.folder / "model.safetensors")
    for name, weight in weights.items():
        factor = next((by for end, by in (planted or {}).items() if name.endswith(end)), 1)
        weight.copy_((weight * factor).to(type_))
    save_file(weights, model.folder / "model.safetensors", {"format": "pt"})
    return model


def typical(off, family):
    """The root mean square of the errors in the tower."""
    own = torch.tensor([error for name, error in off.items() if is_in_tower(family, name)])
    return own.square().mean().sqrt().item()


# With experts, rounding would choose between close ones.
DENSE = [*(name for name in FAMILIES if name != "gemma4"), "gemma4_small"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", DENSE)
def test_bf16_rounds_no_worse_than_in_transformers(family, device, tmp_path):
    model = rounded(seeing_model(tmp_path / "model", family), torch.bfloat16)
    run, found = gradients_in("bf16", tmp_path, model, family, device)
    batches = list(inputs_of(run, model))
    _, exact = loss_and_gradients(peer.load(model.folder), batches)
    narrow = peer.AutoModelForImageTextToText.from_pretrained(model.folder, dtype=torch.bfloat16)
    _, theirs = loss_and_gradients(narrow, batches)
    # Each is one draw of the rounding.
    assert typical(errors(found, exact), family) < 1.25 * typical(errors(theirs, exact), family)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_fp16_keeps_the_gradients_that_a_wide_stream_shrinks(family, device, tmp_path):
    planted = {"down_proj.weight": 2**17, "up_proj.weight": 2**4, "embed_tokens.weight": 2**-8}
    model = rounded(seeing_model(tmp_path / "model", family), torch.float16, planted)
    run, found = gradients_in("fp16", tmp_path, model, family, device)
    assert not run.metrics("skipped")[-1]
    _, exact = loss_and_gradients(peer.load(model.folder), inputs_of(run, model))
    assert {name: error for name, error in errors(found, exact).items() if not error < 0.03} == {}
