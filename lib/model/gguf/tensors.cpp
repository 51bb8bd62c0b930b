#include "model/gguf/tensors.hpp"

#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>

namespace ftune::gguf {
namespace {

using Change = std::function<Tensor(const Tensor&)>;

Tensor indices(std::int64_t count) { return at::arange(count, at::kLong); }

// The order in which each element of a head is followed by the one that it is rotated with.
Tensor rotated_as_neighbours(std::int64_t heads, std::int64_t head_size) {
  return indices(heads * head_size).view({heads, 2, head_size / 2}).transpose(1, 2).flatten();
}

// Value heads that share a key head are neighbours in transformers, and take turns in llama.cpp.
Tensor value_heads_in_turns(const ops::DeltaShape& shape, std::int64_t size) {
  return indices(shape.value_heads * size)
      .view({shape.key_heads, -1, size})
      .transpose(0, 1)
      .flatten();
}

Change in_order(Tensor order) {
  return [order = std::move(order)](const Tensor& weight) {
    return order.defined() ? weight.index_select(0, order) : weight;
  };
}

// One of a feed-forward network's input projections, under llama.cpp's name for it.
struct InputPart {
  std::string name;
  Projection projection;
  Tensor rows;  // Undefined unless the projection has the other's too.
};

std::vector<InputPart> input_parts(const LinearDescription& in, kernels::Activation activation) {
  const Projection& first = in.parts.front();
  if (!kernels::is_gated(activation)) return {{"ffn_up", first}};
  if (in.parts.size() == 2) return {{"ffn_gate", first}, {"ffn_up", in.parts.back()}};
  const Tensor rows = activation == kernels::Activation::clamped_swiglu
                          ? indices(first.outputs).view({-1, 2}).t().contiguous()
                          : indices(first.outputs).view({2, -1});
  return {{"ffn_gate", first, rows[0]}, {"ffn_up", first, rows[1]}};
}

class TensorLister {
 public:
  TensorLister(const Architecture& architecture, const ModelDescription& model,
               const RopeTerms& rope)
      : architecture_(architecture), rope_(&rope) {
    add_matrix("token_embd", {model.embedding + ".weight"});
    if (const auto& per_layer = model.per_layer_embedding) {
      add_matrix("per_layer_token_embd", {per_layer->table + ".weight"});
      add_exact("per_layer_model_proj.weight",
                per_layer->projection.parts.front().module + ".weight");
      add_norm("per_layer_proj_norm", per_layer->norm);
    }
    if (!model.tied) tensors_.matrices.push_back(head_of(model));
    add_norm(architecture.final_norm, model.final_norm);
    for (const auto& [name, factors] : rope.factors)
      add_constant(name + ".weight", at::tensor(at::ArrayRef(factors)));

    for (std::int64_t i = 0; i < std::ssize(model.blocks); ++i) {
      layer_ = i / model.blocks_each_layer;
      prefix_ = fmt::format("blk.{}.", layer_);
      std::visit([this](const auto& block) { add(block); }, model.blocks[i]);
      if (!model.layer_scalars.empty() && (i + 1) % model.blocks_each_layer == 0)
        add_exact("layer_output_scale.weight", model.layer_scalars[layer_]);
    }
  }

  Tensors list() && { return std::move(tensors_); }

 private:
  void add_matrix(const std::string& name, Piece piece) {
    tensors_.matrices.push_back({prefix_ + name + ".weight", {std::move(piece)}});
  }

  void add_exact(const std::string& name, const std::string& weight, const Change& change = {}) {
    tensors_.exact.push_back({prefix_ + name, [=](const WeightReader& read) {
                                return change ? change(read(weight)) : read(weight);
                              }});
  }

  void add_constant(const std::string& name, const Tensor& value) {
    tensors_.exact.push_back({prefix_ + name, [=](const WeightReader& /*read*/) { return value; }});
  }

  void add_norm(std::string_view module, const std::optional<NormDescription>& norm,
                double gain = 1) {
    if (!norm || norm->kind == NormDescription::Kind::none) return;
    const std::string name = fmt::format("{}.weight", module);
    if (norm->kind == NormDescription::Kind::weightless)
      return add_constant(name, at::full({norm->width}, gain, at::kFloat));
    add_exact(name, norm->module + ".weight", [=, offset = norm->offset](const Tensor& weight) {
      return (weight + offset) * gain;
    });
  }

  void add_projection(const std::string& name, const Projection& part, const Tensor& rows = {}) {
    add_matrix(name, {part.module + ".weight", rows});
    if (part.bias) add_exact(name + ".bias", part.module + ".bias", in_order(rows));
  }

  void add_feed_forward(const auto& pair, kernels::Activation activation,
                        const std::string& suffix = "") {
    for (const auto& [name, projection, rows] : input_parts(pair.in, activation))
      add_projection(name + suffix, projection, rows);
    add_projection("ffn_down" + suffix, pair.out.parts.front());
  }

  void add_experts(const std::string& name, const ExpertProjection& all, std::int64_t count,
                   const Projection& part, const Tensor& rows = {}) {
    Matrix& stacked = tensors_.matrices.emplace_back();
    stacked = {.name = prefix_ + name + "_exps.weight", .experts = count};
    for (std::int64_t expert = 0; expert < count; ++expert)
      stacked.pieces.push_back({all.module_of(expert, part) + ".weight", rows});
    if (!all.bias) return;
    add_exact(name + "_exps.bias", all.module + "_bias",
              [=](const Tensor& biases) { return in_order(rows)(biases.t()).t(); });
  }

  void add(const AttentionDescription& block) {
    const AttentionShape& shape = block.shape;
    const std::vector<Projection>& parts = block.in.parts;
    const auto rows_of = [&](std::int64_t heads) {
      return architecture_.rotates_neighbours ? rotated_as_neighbours(heads, shape.head_size)
                                              : Tensor();
    };
    add_norm("attn_norm", block.norm);
    if (parts.size() == 1 && !block.kv_source) {
      add_projection("attn_qkv", parts[0]);
    } else {
      add_projection("attn_q", parts[0], rows_of(shape.heads));
    }
    if (parts.size() > 1) add_projection("attn_k", parts[1], rows_of(shape.kv_heads));
    if (parts.size() > 2) add_projection("attn_v", parts[2]);
    if (parts.size() > 3) add_projection("attn_gate", parts[3]);
    add_projection("attn_output", block.out.parts.front());
    add_norm("attn_q_norm", block.query_norm, rope_->query_gains.at(layer_));
    add_norm("attn_k_norm", block.key_norm);
    add_norm("post_attention_norm", block.branch_norm);
    if (shape.sinks) add_exact("attn_sinks.weight", block.module + ".sinks");
  }

  void add(const MlpDescription& block) {
    add_norm(architecture_.mlp_norm, block.norm);
    add_norm("post_ffw_norm", block.branch_norm);
    if (architecture_.name != "phi3") return add_feed_forward(block, block.activation);
    add_projection("ffn_up", block.in.parts.front());  // With the gate.
    add_projection("ffn_down", block.out.parts.front());
  }

  void add_router(const RouterDescription& router) {
    add_exact("ffn_gate_inp.weight", router.module + ".weight");
    if (router.bias) add_exact("ffn_gate_inp.bias", router.module + ".bias");
    if (router.choice_bias) add_exact("exp_probs_b.bias", *router.choice_bias);
    if (router.own_norm) add_exact("ffn_gate_inp.scale", *router.own_norm);
    if (router.expert_scales) add_exact("ffn_down_exps.scale", *router.expert_scales);
  }

  void add(const ExpertsDescription& block) {
    add_norm(block.beside ? "pre_ffw_norm_2" : architecture_.mlp_norm, block.norm);
    add_router(block.router);
    for (const auto& [name, projection, rows] : input_parts(block.in.each, block.activation))
      add_experts(name, block.in, block.routing.experts, projection, rows);
    add_experts("ffn_down", block.out, block.routing.experts, block.out.each.parts.front());
    if (block.latent) {
      add_projection("ffn_latent_down", block.latent->in.parts.front());
      add_projection("ffn_latent_up", block.latent->out.parts.front());
    }
    if (block.shared) add_feed_forward(*block.shared, block.activation, "_shexp");
    if (block.shared_gate)
      add_exact("ffn_gate_inp_shexp.weight", *block.shared_gate + ".weight",
                [](const Tensor& row) { return row.flatten(); });
    if (const auto& beside = block.beside) {
      add_norm("ffn_norm", beside->mlp.norm);
      add_feed_forward(beside->mlp, beside->mlp.activation);
      add_norm("post_ffw_norm_1", beside->mlp.branch_norm);
      add_norm("post_ffw_norm_2", beside->experts_norm);
      add_norm("post_ffw_norm", beside->sum_norm);
    }
  }

  void add(const MambaDescription& block) {
    const std::string& module = block.module;
    add_norm("attn_norm", block.norm);
    add_projection("ssm_in", block.in.parts.front());
    add_projection("ssm_out", block.out.parts.front());
    add_exact("ssm_conv1d.weight", module + ".conv1d.weight",
              [](const Tensor& filter) { return filter.squeeze(1); });
    if (block.filter_bias) {
      add_exact("ssm_conv1d.bias", module + ".conv1d.bias");
    } else {
      add_constant("ssm_conv1d.bias", at::full({block.shape.channels()}, 0, at::kFloat));
    }
    add_exact("ssm_dt.bias", module + ".dt_bias");
    add_exact("ssm_a", module + ".A_log", [](const Tensor& a) { return -a.exp().unsqueeze(1); });
    add_exact("ssm_d", module + ".D", [](const Tensor& d) { return d.unsqueeze(1); });
    add_exact(
        "ssm_norm.weight", module + ".norm.weight",
        [groups = block.shape.groups](const Tensor& norm) { return norm.view({groups, -1}); });
  }

  void add(const DeltaNetDescription& block) {
    const ops::DeltaShape& shape = block.shape;
    const std::string& module = block.module;
    const Tensor heads = value_heads_in_turns(shape, 1);
    const Tensor values = value_heads_in_turns(shape, shape.value_size);
    const std::int64_t before_values = shape.channels() - shape.outputs();
    const Tensor channels = at::cat({indices(before_values), values + before_values});
    add_norm("attn_norm", block.norm);
    add_projection("attn_gate", block.in.parts[0], values);
    add_projection("attn_qkv", block.in.parts[1], channels);
    add_projection("ssm_beta", block.in.parts[2], heads);
    add_projection("ssm_alpha", block.in.parts[3], heads);
    add_matrix("ssm_out",
               {.weight = block.out.parts.front().module + ".weight", .columns = values});
    add_exact("ssm_conv1d.weight", module + ".conv1d.weight",
              [=](const Tensor& filter) { return in_order(channels)(filter.squeeze(1)); });
    add_exact("ssm_dt.bias", module + ".dt_bias", in_order(heads));
    add_exact("ssm_a", module + ".A_log",
              [=](const Tensor& a) { return -in_order(heads)(a).exp(); });
    add_exact("ssm_norm.weight", module + ".norm.weight");
  }

  void add(const ShortConvolutionDescription& block) {
    add_norm("attn_norm", block.norm);
    add_projection("shortconv.in_proj", block.in.parts.front());
    add_projection("shortconv.out_proj", block.out.parts.front());
    add_exact("shortconv.conv.weight", block.module + ".conv.weight",
              [](const Tensor& filter) { return filter.squeeze(1); });
  }

  void add(const PerLayerInputDescription& block) {
    add_projection("inp_gate", block.in.parts.front());
    add_projection("proj", block.out.parts.front());
    add_norm("post_norm", block.branch_norm);
  }

  Architecture architecture_;
  const RopeTerms* rope_;
  std::int64_t layer_ = 0;
  std::string prefix_;  // Of the names in that layer.
  Tensors tensors_;
};

}  // namespace

Matrix head_of(const ModelDescription& model) {
  return {"output.weight", {Piece{model.head + ".weight"}}};
}

Tensors tensors_of(const Architecture& architecture, const ModelDescription& model,
                   const RopeTerms& rope) {
  return TensorLister(architecture, model, rope).list();
}

}  // namespace ftune::gguf
