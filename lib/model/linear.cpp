#include "model/linear.hpp"

#include <algorithm>

#include "ops/four_bit_product.hpp"
#include "ops/matmul.hpp"
#include "ops/noise.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

using Role = Parameter::Role;

Tensor columns(const Tensor& matrix, Tile tile) { return matrix.narrow(1, tile.first, tile.rows); }

// `ready` if it is defined.
ops::Fp8 codes_of(const Tensor& values, const ops::Fp8& ready) {
  if (ready.defined()) return ready;
  ops::Fp8 quantized = ops::scratch_fp8(values.size(0), values.size(1), values.device());
  ops::quantize_rows(values, quantized);
  return quantized;
}

}  // namespace

Linear::Linear(const LinearDescription& description, Builder& builder)
    : options_(builder.options()),
      inputs_(description.inputs),
      scale_(description.scale),
      fp8_(builder.add_fp8(description)) {
  const Tuning& tuning = builder.tuning();
  if (tuning.lora) dropout_ = tuning.lora->dropout;
  const auto adapts = [&](const Projection& part) {
    return part.adaptable && tuning.adapts(part.module);
  };
  for (const Projection& part : description.parts) {
    parts_.push_back({{outputs_, part.outputs}});
    if (!tuning.lora || !tuning.tunes(part.module))
      parts_.back().packed = builder.add_packed(part.module, part.outputs, inputs_);
    outputs_ += part.outputs;
    if (!adapts(part)) continue;
    const peft::LoraSize size = tuning.size(part.module);
    const bool alike = ranks_ == 0 || lora_scale_ == size.scale();
    lora_scale_ = alike ? std::optional(size.scale()) : std::nullopt;
    ranks_ += size.rank;
  }
  border_ = round_up(ranks_, ops::row_alignment(options_));
  const auto is_packed = [](const Part& part) { return part.packed.has_value(); };
  allocate(builder, /*dense=*/!fp8_.defined() && std::ranges::none_of(parts_, is_packed));
  if (std::ranges::any_of(description.parts, &Projection::bias)) {
    biases_ = builder.empty({outputs_}).zero_();
  }

  Tile ranks;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    const Tile outputs = part.outputs;
    const std::string& module = description.parts[i].module;
    const bool tuned = tuning.tunes(module);
    if (fp8_.defined()) {
      builder.add({module + ".weight", Role::matrix, /*tuned=*/false, outputs.of(fp8_.codes)});
    } else if (!part.packed) {
      const Tensor value = matrix_.defined() ? outputs.of(weights_in(matrix_))
                                             : builder.empty({outputs.rows, inputs_});
      part.weight = builder.add({module + ".weight", Role::matrix, tuned, value});
    }
    if (description.parts[i].bias)
      part.bias = builder.add({module + ".bias", Role::bias, tuned, outputs.of(biases_)});
    if (adapts(description.parts[i])) {
      ranks = {ranks.first + ranks.rows, tuning.size(module).rank};
      const Adapter& adapter = part.adapter.emplace(add_adapter(module, outputs, ranks, builder));
      builder.add_update(module, {adapter.a.value, adapter.b.value, adapter.scale});
    }
  }
}

void Linear::allocate(Builder& builder, bool dense) {
  if (dense) matrix_ = builder.empty({outputs_ + border_, inputs_ + border_});
  if (border_ == 0) return;
  a_ = (dense ? a_in(matrix_) : builder.empty({border_, inputs_})).zero_();
  b_ = (dense ? b_in(matrix_) : builder.empty({outputs_, border_})).zero_();
  a_gradient_ = builder.gradient({ranks_, inputs_});
}

Linear::Adapter Linear::add_adapter(const std::string& module, Tile outputs, Tile ranks,
                                    Builder& builder) const {
  return {.ranks = ranks,
          .scale = builder.tuning().size(module).scale(),
          .dropout_key = RandomKey().with(module),
          .a = builder.add({.name = module + ".lora_A.weight",
                            .role = Role::lora_a,
                            .tuned = true,
                            .value = ranks.of(a_),
                            .gradient = ranks.of(a_gradient_)}),
          .b = builder.add({.name = module + ".lora_B.weight",
                            .role = Role::lora_b,
                            .tuned = true,
                            .value = columns(outputs.of(b_), ranks)})};
}

bool Linear::decodes_packed() const {
  return options_.dtype() != at::kFloat &&
         std::ranges::all_of(parts_, [](const Part& part) { return part.packed.has_value(); });
}

Tensor Linear::fetch(const Pass& pass) const {
  if (matrix_.defined()) return matrix_;
  if (fp8_.defined() || (pass.decodes() && decodes_packed())) return {};
  Tensor matrix = scratch({outputs_ + border_, inputs_ + border_}, options_);
  for (const Part& part : parts_) {
    const Tensor rows = part.outputs.of(weights_in(matrix));
    if (part.packed) {
      ops::dequantize(*part.packed, rows);
    } else {
      rows.copy_(part.weight.value);
    }
  }
  if (border_ > 0) {
    ops::copy_rows(a_in(matrix), a_);
    ops::copy_rows(b_in(matrix), b_);
  }
  return matrix;
}

Tensor Linear::drop(const Adapter& adapter, const Tensor& input, const Pass& pass) const {
  return ops::dropout(input, pass.tile.of(pass.batch.row_keys), adapter.dropout_key, dropout_);
}

void Linear::project_down(const Activations& input, const Tensor& low_rank,
                          const Pass& pass) const {
  if (border_ == 0) return;
  const Tensor u = input.margin(border_);
  if (!drops(pass) && lora_scale_) {
    ops::matmul(u, input.values(), a_.t(), {.scale = *lora_scale_});
  } else {
    // Each adapter has its own scale, or drops other elements, so they can't share a product.
    u.zero_();
    for (const Part& part : parts_) {
      if (!part.adapter) continue;
      ops::matmul(columns(u, part.adapter->ranks),
                  drops(pass) ? drop(*part.adapter, input.values(), pass) : input.values(),
                  part.adapter->a.value.t(), {.scale = part.adapter->scale});
    }
  }
  if (!pass.decodes()) keep_low_rank(input, low_rank);
}

void Linear::keep_low_rank(const Activations& input, const Tensor& low_rank) const {
  if (low_rank.defined()) ops::copy_rows(low_rank, input.margin(low_rank.size(1)));
}

ops::Fp8 Linear::new_quantized(std::int64_t width, const Pass& pass) const {
  return fp8_.defined() ? ops::scratch_fp8(pass.tile.rows, width, options_.device()) : ops::Fp8();
}

void Linear::forward_in_fp8(const Activations& input, const ops::Fp8& quantized,
                            const Tensor& output) const {
  const ops::Thin border = border_ > 0 ? ops::Thin{input.margin(border_), b_} : ops::Thin();
  ops::fp8_product(output, codes_of(input.values(), quantized), fp8_, border, scale_);
  if (biases_.defined()) output.add_(biases_, scale_);
}

void Linear::multiply(const Tensor& matrix, const Activations& input, const Tensor& output,
                      const ops::Fp8& quantized) const {
  if (fp8_.defined()) {
    forward_in_fp8(input, quantized, output);
    return;
  }
  if (biases_.defined()) output.copy_(biases_);
  const ops::Blend blend{.scale = scale_, .keep = biases_.defined() ? scale_ : 0};
  if (matrix.defined()) {
    ops::matmul(output, input.with_margin(border_), matrix.narrow(0, 0, outputs_).t(), blend);
    return;
  }
  std::vector<ops::FourBit> packed;
  for (const Part& part : parts_) {
    if (part.packed) packed.push_back(*part.packed);
  }
  ops::four_bit_product(output, input.with_margin(border_), packed, b_, blend);
}

void Linear::forward(const Tensor& matrix, const Activations& input, const Tensor& output,
                     const Tensor& low_rank, const Pass& pass, const ops::Fp8& quantized) const {
  project_down(input, low_rank, pass);
  multiply(matrix, input, output, quantized);
}

std::vector<ops::LowRank> Linear::through_b(const Activations& gradient,
                                            const Tensor& low_rank) const {
  std::vector<ops::LowRank> adapters;
  const Tensor dy = gradient.values();
  const Tensor du = gradient.margin(border_);
  for (const Part& part : parts_) {
    if (!part.adapter) continue;
    const auto& [first, rank] = part.adapter->ranks;
    const Parameter& b = part.adapter->b;
    const std::int64_t padding = first + rank == ranks_ ? border_ - ranks_ : 0;
    adapters.push_back({columns(dy, part.outputs),
                        {b.value, columns(du, {first, rank + padding}), part.adapter->scale},
                        {columns(low_rank, {first, rank}), b.gradient, scale_}});
  }
  return adapters;
}

void Linear::multiply_back_in_fp8(const Tensor& dx, const Activations& gradient,
                                  const ops::Fp8& quantized, std::int64_t border) const {
  const ops::Fp8 dy = codes_of(gradient.values(), quantized);
  ops::Thin thin;
  if (border > 0)
    thin = {gradient.margin(border), scratch({inputs_, border}, options_).copy_(a_.t())};
  ops::fp8_product(dx, dy, ops::transposed(fp8_), thin, scale_);
}

void Linear::multiply_back(const Tensor& matrix, const Activations& gradient, const Tensor& dx,
                           const Pass& pass, const ops::Fp8& quantized) const {
  const std::int64_t border = drops(pass) ? 0 : border_;
  if (fp8_.defined()) {
    multiply_back_in_fp8(dx, gradient, quantized, border);
  } else {
    ops::matmul(dx, gradient.with_margin(border),
                matrix.narrow(0, 0, outputs_ + border).narrow(1, 0, inputs_), {.scale = scale_});
  }
  if (!drops(pass)) return;
  const Tensor du = gradient.margin(border_);
  const Tensor undropped = scratch_like(dx);
  for (const Part& part : parts_) {
    if (!part.adapter) continue;
    ops::matmul(undropped, columns(du, part.adapter->ranks), part.adapter->a.value,
                {.scale = scale_});
    dx.add_(drop(*part.adapter, undropped, pass));
  }
}

Tensor Linear::backward_input(const Tensor& matrix, const Activations& gradient,
                              const Tensor& low_rank, const Pass& pass) const {
  ops::low_rank(through_b(gradient, low_rank));
  Tensor dx = new_input_gradient(pass);
  multiply_back(matrix, gradient, dx, pass);
  return dx;
}

void Linear::backward_weights(const Activations& gradient, const Tensor& input,
                              const Pass& pass) const {
  const auto accumulate = [&](const Tensor& sum, const Tensor& by_output, const Tensor& by_input) {
    ops::matmul(sum, by_output.t(), by_input, {.scale = scale_, .keep = 1});
  };
  const Tensor du = gradient.margin(ranks_);
  if (border_ > 0 && !drops(pass)) accumulate(a_gradient_, du, input);

  for (const Part& part : parts_) {
    const auto dy = [&] { return columns(gradient.values(), part.outputs); };
    if (part.weight.gradient.defined()) accumulate(part.weight.gradient, dy(), input);
    if (part.bias.gradient.defined()) {
      part.bias.gradient.add_(dy().sum(0, /*keepdim=*/false, at::kFloat), scale_);
    }
    if (part.adapter && drops(pass)) {
      accumulate(part.adapter->a.gradient, columns(du, part.adapter->ranks),
                 drop(*part.adapter, input, pass));
    }
  }
}

bool Linear::is_plain_lora(const Pass& pass) const {
  return !fp8_.defined() && !drops(pass) && lora_scale_ &&
         std::ranges::all_of(parts_, [](const Part& part) {
           return part.adapter && !part.weight.tuned && !part.bias.tuned;
         });
}

ops::Across Linear::through_a(const Activations& input) const {
  return {a_.narrow(0, 0, ranks_).t(), input.margin(border_), lora_scale_.value()};
}

ops::Down Linear::into_a(const Activations& gradient) const {
  return {gradient.margin(ranks_), a_gradient_.t(), scale_};
}

}  // namespace ftune
