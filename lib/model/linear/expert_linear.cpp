#include "model/linear/expert_linear.hpp"

#include <algorithm>
#include <span>

#include "ops/gradient_sum.hpp"
#include "ops/rows.hpp"
#include "support/error.hpp"

namespace ftune {

ExpertLinear::ExpertLinear(const ExpertProjection& description, std::int64_t experts,
                           const std::string& adapter, Builder& builder)
    : options_(builder.options()),
      experts_(experts),
      own_(builder.own_experts(experts)),
      inputs_(description.each.inputs) {
  for (const Projection& part : description.each.parts) outputs_ += part.outputs;
  builder.for_experts([&] { add_weights(description, builder); });
  if (description.bias)
    biases_ =
        builder.add_loose(description.module + "_bias", Parameter::Role::bias, {experts, outputs_});
  if (builder.tuning().adapts(description.module))
    add_adapters(adapter, builder.tuning().size(description.module), builder);
}

void ExpertLinear::add_weights(const ExpertProjection& description, Builder& builder) {
  const auto for_parts = [&](std::int64_t first, std::int64_t end, const auto& visit) {
    for (std::int64_t expert = first; expert < end; ++expert) {
      for (const Projection& part : description.each.parts)
        visit(description.module_of(expert, part), part.outputs);
    }
  };
  const bool tuned = !builder.tuning().lora;
  const auto add_absent = [&](const std::string& module, std::int64_t outputs) {
    builder.add_absent(module + ".weight", {outputs, inputs_}, tuned);
  };

  std::int64_t rows = 0;
  std::vector<ops::FourBit> all_packed;
  for_parts(
      own_.first, own_.first + own_.rows, [&](const std::string& module, std::int64_t outputs) {
        parts_.push_back({{{rows, outputs}, builder.add_packed(module, outputs, inputs_)}, module});
        if (const auto& packed = parts_.back().packed) all_packed.push_back(*packed);
        rows += outputs;
      });
  if (all_packed.empty()) {
    matrices_ = builder.empty_weights({own_.rows, outputs_, inputs_}, tuned);
    if (tuned) gradients_ = builder.gradient_sum(matrices_.sizes());
  }
  if (all_packed.size() == parts_.size())
    packed_ = std::make_shared<const ops::PackedParts>(ops::PackedParts{std::move(all_packed)});

  // All ranks list their parameters in one order.
  for_parts(0, own_.first, add_absent);
  for (Part& part : parts_) {
    if (part.packed) continue;
    const auto own = [&](const Tensor& all) {
      return all.defined() ? part.outputs.of(all.flatten(0, 1)) : all;
    };
    part.dense = matrices_.defined() ? own(matrices_)
                                     : builder.empty_weights({part.outputs.rows, inputs_}, tuned);
    builder.add({.name = part.module + ".weight",
                 .tuned = tuned,
                 .value = part.dense,
                 .gradient = own(gradients_.values),
                 .stands_alone = false,
                 .additions = gradients_.additions});
  }
  for_parts(own_.first + own_.rows, experts_, add_absent);
}

void ExpertLinear::add_adapters(const std::string& adapter, peft::LoraSize size, Builder& builder) {
  const LoraRecipe& lora = builder.tuning().lora.value();
  if (lora.dropout > 0) {
    throw InputError(
        "lora.dropout is {}, but PEFT can't load experts' adapters that have any. Set it to 0, or "
        "leave the experts out of lora.targets",
        lora.dropout);
  }
  lora_scale_ = size.scale();
  border_ = round_up(size.rank, kernels::kPack);
  a_ = builder.add({adapter + ".lora_A.weight", Parameter::Role::lora_a, /*tuned=*/true,
                    builder.empty({experts_ * size.rank, inputs_})});
  b_ = builder.add({adapter + ".lora_B.weight", Parameter::Role::lora_b, /*tuned=*/true,
                    builder.empty({outputs_, size.rank * experts_})});
  const Tensor a = each_a(a_.value);
  const Tensor b = each_b(b_.value);
  for (const Part& part : parts_) {
    const std::int64_t expert = part.outputs.first / outputs_;
    const Tile outputs{part.outputs.first % outputs_, part.outputs.rows};
    builder.add_update(part.module, {a[expert], outputs.of(b[expert]), lora_scale_});
  }
}

Tensor ExpertLinear::padded(const Tensor& factors, std::int64_t rank_dimension) const {
  std::vector<std::int64_t> shape = factors.sizes().vec();
  const std::int64_t rank = std::exchange(shape[rank_dimension], border_);
  if (rank == border_ && factors.is_contiguous()) return factors;
  Tensor copy = scratch(shape, options_);
  if (rank < border_) copy.zero_();
  copy.narrow(rank_dimension, 0, rank).copy_(factors);
  return copy;
}

Tensor ExpertLinear::fetch_b() const {
  const Tensor b = each_b(b_.value);
  if (b.size(2) < border_ || options_.dtype() == at::kFloat || own_.rows % kernels::kPack != 0)
    return padded(b, 2);
  Tensor copy = scratch_like(b);
  ops::copy_transposed(copy.flatten(1), b.flatten(1).t());
  return copy;
}

Tensor ExpertLinear::unpack(Tile experts) const {
  const Tensor rows = scratch({experts.rows * outputs_, inputs_}, options_);
  const std::int64_t each = std::ssize(parts_) / own_.rows;
  const Tile parts{experts.first * each, experts.rows * each};
  if (packed_) {
    ops::dequantize(std::span(packed_->list).subspan(parts.first, parts.rows), rows);
    return rows.view({-1, outputs_, inputs_});
  }
  for (const Part& part : std::span(parts_).subspan(parts.first, parts.rows)) {
    part.unpack_into(
        rows.narrow(0, part.outputs.first - experts.first * outputs_, part.outputs.rows));
  }
  return rows.view({-1, outputs_, inputs_});
}

void ExpertLinear::multiply(const Tensor& output, const Tensor& ends, const Tensor& input,
                            bool transposed, const ops::GroupedTerm& adapted, double scale) const {
  // All experts' four-bit weights at once would take gigabytes.
  constexpr std::int64_t kMostWeights = 1 << 27;
  const std::int64_t at_once = std::clamp<std::int64_t>(kMostWeights / outputs_ / inputs_, 1, 16);
  for_each_tile(own_.rows, matrices_.defined() ? own_.rows : at_once, [&](Tile some) {
    const Tensor matrices = matrices_.defined() ? matrices_ : unpack(some);
    ops::grouped_matmul(output, ends,
                        {.term = {input, transposed ? matrices.mT() : matrices},
                         .added = {adapted.left, some.of(adapted.right)},
                         .scale = scale,
                         .first = some.first,
                         .biases = transposed ? some.of(own_.of(biases_.value)) : Tensor()});
  });
}

void ExpertLinear::project_down(const Tensor& input, const Tensor& ends,
                                const Tensor& low_rank) const {
  if (border_ == 0) return;
  ops::grouped_matmul(low_rank, ends, {.term = {input, fetch_a().mT()}, .scale = lora_scale_});
}

void ExpertLinear::forward(const Tensor& input, const Tensor& ends, const Tensor& low_rank,
                           const Tensor& output, double output_scale) const {
  project_down(input, ends, low_rank);
  multiply(output, ends, input, /*transposed=*/true,
           {low_rank, border_ > 0 ? fetch_b().mT() : Tensor()}, output_scale);
}

std::optional<ops::SkinnyLayer> ExpertLinear::skinny(double output_scale) const {
  ops::SkinnyLayer layer{
      .weights = {matrices_, {}, packed_}, .biases = own_.of(biases_.value), .scale = output_scale};
  const Tile ranks{0, border_ > 0 ? a_.value.size(0) / experts_ : 0};
  for (const Part& part : std::span(parts_).first(parts_.size() / own_.rows))
    layer.parts.push_back({part.outputs.rows, ranks, lora_scale_});
  if (!ops::has_skinny_kernel(layer, options_.dtype().toScalarType())) return std::nullopt;
  if (border_ > 0) {
    layer.a = each_a(a_.value);
    layer.b = fetch_b();
  }
  return layer;
}

Tensor ExpertLinear::backward_input(const Tensor& gradient, const Tensor& ends,
                                    const Tensor& input_gradient) const {
  ops::GroupedTerm adapted;
  if (border_ > 0) {
    adapted = {scratch({gradient.size(0), border_}, options_), fetch_a()};
    ops::grouped_matmul(adapted.left, ends, {.term = {gradient, fetch_b()}, .scale = lora_scale_});
  }
  multiply(input_gradient, ends, gradient, /*transposed=*/false, adapted);
  return adapted.left;
}

void ExpertLinear::backward_weights(const Sides& gradient, const Sides& input,
                                    const Tensor& ends) const {
  if (gradients_.values.defined()) {
    ops::add_computed(gradients_, [&](const Tensor& sums) {
      ops::add_grouped_outer(sums, ends, gradient.full, input.full);
    });
  }
  if (biases_.gradient.defined()) ops::add_run_sums(own_.of(biases_.gradient), ends, gradient.full);
  if (border_ == 0) return;
  ops::add_grouped_outer(each_a(a_.gradient), ends, gradient.low_rank, input.full);
  ops::add_grouped_outer(each_b(b_.gradient), ends, gradient.full, input.low_rank);
}

void ExpertLinear::add_bias_dots(const Tensor& rows, const Tensor& ends, const Tensor& dots) const {
  if (biases_.value.defined()) ops::add_run_dots(dots, ends, rows, own_.of(biases_.value));
}

}  // namespace ftune
