#include "model/linear/lora.hpp"

#include <algorithm>
#include <utility>

#include "ops/matmul.hpp"
#include "ops/noise.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

bool is_adapted(const Projection& part, const Tuning& tuning) {
  return part.adaptable && tuning.adapts(part.module);
}

std::int64_t ranks_of(const LinearDescription& linear, const Tuning& tuning) {
  std::int64_t ranks = 0;
  for (const Projection& part : linear.parts) {
    if (is_adapted(part, tuning)) ranks += tuning.size(part.module).rank;
  }
  return ranks;
}

}  // namespace

std::int64_t Lora::border_for(const LinearDescription& linear, const Builder& builder) {
  return round_up(ranks_of(linear, builder.tuning()), ops::row_alignment(builder.options()));
}

Lora::Lora(const LinearDescription& linear, Border border, Builder& builder)
    : border_(std::move(border)),
      ranks_(ranks_of(linear, builder.tuning())),
      output_scale_(linear.scale),
      dropout_(builder.tuning().lora ? builder.tuning().lora->dropout : 0),
      a_gradient_(ranks_ > 0 ? builder.gradient({ranks_, linear.inputs}) : Tensor()) {}

void Lora::add(const Projection& part, Tile outputs, Builder& builder) {
  if (!is_adapted(part, builder.tuning())) return;
  const peft::LoraSize size = builder.tuning().size(part.module);
  const Tile before = adapters_.empty() ? Tile() : adapters_.back().ranks;
  const Tile ranks{before.first + before.rows, size.rank};
  const bool alike = adapters_.empty() || common_scale_ == size.scale();
  common_scale_ = alike ? std::optional(size.scale()) : std::nullopt;

  const Parameter a = builder.add({.name = part.module + ".lora_A.weight",
                                   .role = Parameter::Role::lora_a,
                                   .tuned = true,
                                   .value = ranks.of(border_.a),
                                   .gradient = ranks.of(a_gradient_)});
  const Parameter b = builder.add({.name = part.module + ".lora_B.weight",
                                   .role = Parameter::Role::lora_b,
                                   .tuned = true,
                                   .value = ranks.columns_of(outputs.of(border_.b))});
  builder.add_update(part.module, {a.value, b.value, size.scale()});
  adapters_.push_back({outputs, ranks, size.scale(), RandomKey().with(part.module), a, b});
}

void Lora::add_to(ops::SkinnyLayer& layer) const {
  if (ranks_ == 0) return;
  layer.a = border_.a.narrow(0, 0, ranks_).unsqueeze(0);
  layer.b = border_.b.unsqueeze(0);
  for (std::int64_t first = 0; ops::SkinnyPart& part : layer.parts) {
    const auto own =
        std::ranges::find(adapters_, first, [](const Adapter& one) { return one.outputs.first; });
    if (own != adapters_.end()) part = {part.outputs, own->ranks, own->scale};
    first += part.outputs;
  }
}

Tensor Lora::new_low_rank(const Pass& pass) const {
  if (margin() == 0) return {};
  return scratch({pass.tile.rows, round_up(ranks_, kernels::kPack)}, border_.a.options());
}

Tensor Lora::drop(const Adapter& adapter, const Tensor& input, const Pass& pass) const {
  return ops::dropout(input, pass.tile.of(pass.batch.row_keys), adapter.dropout_key, dropout_);
}

ops::SkinnyLayer Lora::only_a() const {
  return {
      .parts = {{margin()}}, .weights = {border_.a.unsqueeze(0)}, .scale = common_scale_.value()};
}

void Lora::project_down(const Activations& input, const Tensor& low_rank, const Pass& pass) const {
  if (margin() == 0) return;
  const Tensor u = input.margin(margin());
  if (pass.decodes() && common_scale_ && ops::has_skinny_kernel(only_a(), u.scalar_type())) {
    ops::skinny_matmul(u, {input.values()}, only_a());
  } else if (!drops(pass) && common_scale_) {
    ops::matmul(u, input.values(), border_.a.t(), {.scale = *common_scale_});
  } else {
    // Each adapter has its own scale, or drops other elements, so they can't share a product.
    u.zero_();
    for (const Adapter& adapter : adapters_) {
      ops::matmul(adapter.ranks.columns_of(u),
                  drops(pass) ? drop(adapter, input.values(), pass) : input.values(),
                  adapter.a.value.t(), {.scale = adapter.scale});
    }
  }
  if (!pass.decodes()) keep(input, low_rank);
}

void Lora::keep(const Activations& input, const Tensor& low_rank) {
  if (low_rank.defined()) ops::copy_rows(low_rank, input.margin(low_rank.size(1)));
}

std::vector<ops::LowRank> Lora::through_b(const Activations& gradient,
                                          const Tensor& low_rank) const {
  std::vector<ops::LowRank> products;
  const Tensor du = gradient.margin(margin());
  for (const Adapter& adapter : adapters_) {
    const auto& [first, rank] = adapter.ranks;
    const Tile padded{first, first + rank == ranks_ ? margin() - first : rank};
    products.push_back({adapter.outputs.columns_of(gradient.values()),
                        {adapter.b.value, padded.columns_of(du), adapter.scale},
                        {adapter.ranks.columns_of(low_rank), adapter.b.gradient, output_scale_}});
  }
  return products;
}

void Lora::backward_a(const Activations& gradient, const Tensor& input, const Pass& pass) const {
  if (margin() == 0) return;
  const Tensor du = gradient.margin(ranks_);
  const ops::Blend added{.scale = output_scale_, .keep = 1};
  if (!drops(pass)) {
    ops::matmul(a_gradient_, du.t(), input, added);
    return;
  }
  for (const Adapter& adapter : adapters_) {
    ops::matmul(adapter.a.gradient, adapter.ranks.columns_of(du).t(), drop(adapter, input, pass),
                added);
  }
}

void Lora::add_dropped(const Activations& gradient, const Tensor& dx, const Pass& pass) const {
  const Tensor du = gradient.margin(margin());
  const Tensor undropped = scratch_like(dx);
  for (const Adapter& adapter : adapters_) {
    ops::matmul(undropped, adapter.ranks.columns_of(du), adapter.a.value, {.scale = output_scale_});
    dx.add_(drop(adapter, undropped, pass));
  }
}

ops::LowRankProduct Lora::through_a(const Activations& input) const {
  return {border_.a.narrow(0, 0, ranks_).t(), input.margin(margin()), common_scale_.value()};
}

ops::LowRankGradient Lora::into_a(const Activations& gradient) const {
  return {gradient.margin(ranks_), a_gradient_.t(), output_scale_};
}

}  // namespace ftune
