#include "model/linear.hpp"

#include <algorithm>
#include <cmath>

#include "ops/matmul.hpp"
#include "ops/noise.hpp"

namespace ftune {

Linear::Linear(const LinearDescription& description, Builder& builder)
    : inputs_(description.inputs), scale_(description.scale) {
  using Role = Parameter::Role;
  const Tuning& tuning = builder.tuning();
  if (tuning.lora) {
    rank_ = tuning.lora->rank;
    const auto rank = static_cast<double>(rank_);
    lora_scale_ = tuning.lora->alpha / (tuning.lora->rslora ? std::sqrt(rank) : rank);
    dropout_ = tuning.lora->dropout;
  }
  for (const Projection& part : description.parts) {
    outputs_ += part.outputs;
    if (tuning.adapts(part.module)) border_ += rank_;
  }
  border_ = round_up(border_, ops::row_alignment(builder.options()));

  matrix_ = builder.empty({outputs_ + border_, inputs_ + border_});
  if (border_ > 0) {
    all_a().zero_();
    all_b().zero_();
    a_gradient_ = builder.gradient({border_, inputs_});
  }
  if (std::ranges::any_of(description.parts, &Projection::bias)) {
    biases_ = builder.empty({outputs_}).zero_();
  }

  std::int64_t first_output = 0;
  std::int64_t first_rank = 0;
  for (const Projection& projection : description.parts) {
    const std::string& module = projection.module;
    const auto own_outputs = [&](const Tensor& all) {
      return all.narrow(0, first_output, projection.outputs);
    };
    const auto own_ranks = [&](const Tensor& all, int dimension) {
      return all.defined() ? all.narrow(dimension, first_rank, rank_) : all;
    };
    const bool tuned = tuning.tunes(module);
    Part part{first_output,
              builder.add({module + ".weight", Role::matrix, tuned, own_outputs(weights())})};
    if (projection.bias) {
      part.bias = builder.add({module + ".bias", Role::bias, tuned, own_outputs(biases_)});
    }
    if (tuning.adapts(module)) {
      part.adapter = {.first_rank = first_rank,
                      .dropout_key = RandomKey().with(module),
                      .a = builder.add({.name = module + ".lora_A.weight",
                                        .role = Role::lora_a,
                                        .tuned = true,
                                        .value = own_ranks(all_a(), 0),
                                        .gradient = own_ranks(a_gradient_, 0)}),
                      .b = builder.add({.name = module + ".lora_B.weight",
                                        .role = Role::lora_b,
                                        .tuned = true,
                                        .value = own_ranks(own_outputs(all_b()), 1)})};
      first_rank += rank_;
    }
    first_output += projection.outputs;
    parts_.push_back(std::move(part));
  }
}

Tensor Linear::drop(const Adapter& adapter, const Tensor& input, const Pass& pass) const {
  return ops::dropout(input, pass.batch.row_keys, adapter.dropout_key, dropout_);
}

// Each adapter drops other elements, as in PEFT, so with dropout they can't share a product.
void Linear::project_down(const Tensor& low_rank, const Tensor& input, const Pass& pass) const {
  if (!drops(pass)) {
    ops::matmul(low_rank, input, all_a().t(), {.scale = lora_scale_});
    return;
  }
  low_rank.zero_();
  for (const Part& part : parts_) {
    if (!part.adapter) continue;
    ops::matmul(ranks_of(*part.adapter, low_rank), drop(*part.adapter, input, pass),
                part.adapter->a.value.t(), {.scale = lora_scale_});
  }
}

Linear::Product Linear::forward(const Activations& input, const Pass& pass) const {
  const Tensor x = input.values();
  Product product{.output = x.new_empty({x.size(0), outputs_})};
  if (biases_.defined()) product.output.copy_(biases_);
  const ops::Blend onto_bias{.scale = scale_, .keep = biases_.defined() ? scale_ : 0};

  if (input.has_margin(border_)) {
    if (border_ > 0) {
      project_down(input.margin(border_), x, pass);
      product.low_rank = input.margin(border_).clone(at::MemoryFormat::Contiguous);
    }
    ops::matmul(product.output, input.with_margin(border_), matrix_.narrow(0, 0, outputs_).t(),
                onto_bias);
  } else {
    product.low_rank = x.new_empty({x.size(0), border_});
    project_down(product.low_rank, x, pass);
    ops::matmul(product.output, x, weights().t(), onto_bias);
    ops::matmul(product.output, product.low_rank, all_b().t(), {.scale = scale_, .keep = 1});
  }
  return product;
}

Tensor Linear::backward_input(const Activations& gradient, const Pass& pass) const {
  const Tensor dy = gradient.values();
  const Tensor du = gradient.margin(border_);
  Tensor dx = dy.new_empty({dy.size(0), inputs_});
  if (border_ > 0) ops::matmul(du, dy, all_b(), {.scale = lora_scale_});
  if (!drops(pass)) {
    ops::matmul(dx, gradient.with_margin(border_), matrix_.narrow(1, 0, inputs_),
                {.scale = scale_});
    return dx;
  }
  ops::matmul(dx, dy, weights(), {.scale = scale_});
  const Tensor undropped = dx.new_empty(dx.sizes());
  for (const Part& part : parts_) {
    if (!part.adapter) continue;
    ops::matmul(undropped, ranks_of(*part.adapter, du), part.adapter->a.value, {.scale = scale_});
    dx.add_(drop(*part.adapter, undropped, pass));
  }
  return dx;
}

void Linear::backward_weights(const Activations& gradient, const Tensor& input,
                              const Tensor& low_rank, const Pass& pass) const {
  const auto accumulate = [&](const Tensor& sum, const Tensor& by_output, const Tensor& by_input) {
    ops::matmul(sum, by_output.t(), by_input, {.scale = scale_, .keep = 1});
  };
  const Tensor du = gradient.margin(border_);
  if (border_ > 0 && !drops(pass)) accumulate(a_gradient_, du, input);

  for (const Part& part : parts_) {
    const Tensor dy = part.columns_of(gradient.values());
    if (part.weight.gradient.defined()) accumulate(part.weight.gradient, dy, input);
    if (part.bias.gradient.defined()) {
      part.bias.gradient.add_(dy.sum(0, /*keepdim=*/false, at::kFloat), scale_);
    }
    if (!part.adapter) continue;
    const Adapter& adapter = *part.adapter;
    accumulate(adapter.b.gradient, dy, ranks_of(adapter, low_rank));
    if (drops(pass))
      accumulate(adapter.a.gradient, ranks_of(adapter, du), drop(adapter, input, pass));
  }
}

}  // namespace ftune
