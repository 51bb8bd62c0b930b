"""Models with an MTP module, which transformers lacks: here it is a second model of its layers."""

import json
from types import SimpleNamespace

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

import peer

NEMOTRON = {
    "family": "nemotron_h",
    "layers": {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
    "config": {"num_nextn_predict_layers": 1, "mtp_layers_block_type": ["attention", "moe"]},
    "renamed": {
        "backbone.layers.": "mtp.layers.",
        "backbone.norm_f": "mtp.layers.1.final_layernorm",
    },
    "fusion": ["layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj"],
}
QWEN = {
    "family": "qwen3_5_text",
    "layers": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "config": {"mtp_num_hidden_layers": 1},
    "renamed": {"model.layers.": "mtp.layers.", "model.norm": "mtp.norm"},
    "fusion": ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"],
}
QWEN_MOE = QWEN | {
    "family": "qwen3_5_moe",
    "layers": {"text_config": peer.SIZES | peer.QWEN3_5_MOE | QWEN["layers"]},
    "renamed": {
        "model.language_model.layers.": "mtp.layers.",
        "model.language_model.norm": "mtp.norm",
    },
}
KINDS = {"nemotron_h": NEMOTRON, "qwen3_5": QWEN, "qwen3_5_moe": QWEN_MOE}


def save_model(folder, kind):
    """The model, as it is published, is `folder / "model"`."""
    model = peer.save_random_model(folder / "model", kind["family"])
    layers = peer.save_random_model(folder / "layers", kind["family"], **kind["layers"])
    add_module(model, layers, kind)
    return model


def add_module(model, layers, kind):
    """Returns all the weights."""
    weights = load_file(model / "model.safetensors")
    for name, tensor in load_file(layers / "model.safetensors").items():
        for old, new in kind["renamed"].items():
            if name.startswith(old):  # Rolled, since both models are drawn from one seed.
                weights[name.replace(old, new)] = tensor.roll(1, -1)
    width = peer.SIZES["hidden_size"]
    embedding_norm, hidden_norm, projection = kind["fusion"]
    weights[f"mtp.{embedding_norm}.weight"] = torch.rand(width) + 0.5
    weights[f"mtp.{hidden_norm}.weight"] = torch.rand(width) + 0.5
    weights[f"mtp.{projection}.weight"] = torch.randn(width, 2 * width) / 10
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config).update(kind["config"])
    (model / "config.json").write_text(json.dumps(config))
    return weights


def with_stacked_experts(weights):
    """Qwen3.6 stores the module's experts so, and Qwen3.5 one by one."""
    experts, count = "mtp.layers.0.mlp.experts", peer.QWEN3_5_MOE["num_experts"]
    gate, up, down = (
        torch.stack([weights.pop(f"{experts}.{i}.{name}_proj.weight") for i in range(count)])
        for name in ["gate", "up", "down"]
    )
    stacks = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    return weights | {f"{experts}.{name}": stack for name, stack in stacks.items()}


def load_module(weights, layers_folder, kind):
    """Puts the module's tensors in place of those in `layers_folder`, and loads that."""
    file = layers_folder / "model.safetensors"
    own = load_file(file)
    for name in own:
        for old, new in kind["renamed"].items():
            if name.startswith(old):
                own[name] = weights[name.replace(old, new)]
    save_file(own, file, metadata={"format": "pt"})
    module = peer.load(layers_folder).get_decoder()
    module.get_input_embeddings().requires_grad_(False)
    norm = type(getattr(module, "norm", None) or module.norm_f)
    for name in kind["fusion"]:
        weight = weights[f"mtp.{name}.weight"]
        eps = getattr(module.config, "rms_norm_eps", None) or module.config.layer_norm_epsilon
        if weight.dim() == 1:
            part = norm(len(weight), eps=eps)
        else:
            part = torch.nn.Linear(*reversed(weight.shape), bias=False)
        part.load_state_dict({"weight": weight})
        module.set_submodule(name, part)
    return module


def load(folder, layers_folder, kind, depth, weight, adapter=None):
    """Its loss is NeMo Automodel's: each depth's sum is divided by the row's count of targets."""
    model = peer.load(folder)
    model.mtp = load_module(load_file(folder / "model.safetensors"), layers_folder, kind)

    def forward(input_ids, labels, **_):
        def summed_loss(hidden, ahead):
            logits = model.lm_head(hidden[0, : -1 - ahead])
            return cross_entropy(logits, labels[0, 1 + ahead :], reduction="sum")

        embedding_norm, hidden_norm, projection = map(model.mtp.get_submodule, kind["fusion"])
        hidden = model.get_decoder()(input_ids=input_ids, use_cache=False).last_hidden_state
        loss = summed_loss(hidden, 0)
        for ahead in range(1, depth + 1):
            embedded = model.get_input_embeddings()(input_ids.roll(-ahead))
            joined = projection(torch.cat([embedding_norm(embedded), hidden_norm(hidden)], -1))
            hidden = model.mtp(inputs_embeds=joined, use_cache=False).last_hidden_state
            loss = loss + weight / depth * summed_loss(hidden, ahead)
        return SimpleNamespace(loss=loss / (labels[0, 1:] != -100).sum())

    model.forward = forward
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
