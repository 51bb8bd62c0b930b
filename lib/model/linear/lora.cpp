#include "model/linear/lora.hpp"

#include <algorithm>
#include <utility>

#include "ops/matmul.hpp"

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

ops::Dropout dropout_of(const Tuning& tuning) {
  if (!tuning.lora) return {};
  return {tuning.lora->dropout, RandomKey(), {}, tuning.lora->format_1_dropout};
}

}  // namespace

std::int64_t Lora::border_for(const LinearDescription& linear, const Builder& builder) {
  return round_up(ranks_of(linear, builder.tuning()), ops::row_alignment(builder.options()));
}

Lora::Lora(const LinearDescription& linear, Border border, Builder& builder)
    : border_(std::move(border)),
      ranks_(ranks_of(linear, builder.tuning())),
      output_scale_(linear.scale),
      dropout_(dropout_of(builder.tuning())),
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

ops::Dropout Lora::dropout(const Adapter& adapter, const Pass& pass) const {
  if (!drops(pass)) return {};
  return {dropout_.probability, adapter.dropout_key, pass.tile.of(pass.row_keys),
          dropout_.format_1};
}

Tensor Lora::padded_columns(Tile ranks, const Tensor& matrix) const {
  if (!matrix.defined()) return {};
  const bool last = ranks.first + ranks.rows == ranks_;
  return matrix.narrow(1, ranks.first, last ? matrix.size(1) - ranks.first : ranks.rows);
}

ops::SkinnyLayer Lora::only_a() const {
  return {
      .parts = {{margin()}}, .weights = {border_.a.unsqueeze(0)}, .scale = common_scale_.value()};
}

std::vector<ops::LowRank> Lora::through_a(const Activations& input, const Tensor& low_rank,
                                          const Pass& pass) const {
  const auto job = [&](Tile ranks, double scale, const ops::Dropout& mask) {
    return ops::LowRank{
        .wide = input.values(),
        .across = {ranks.of(border_.a).t(), padded_columns(ranks, input.margin(margin())), scale,
                   padded_columns(ranks, low_rank)},
        .dropout = mask};
  };
  if (common_scale_ && !drops(pass)) return {job({0, ranks_}, *common_scale_, {})};
  std::vector<ops::LowRank> jobs;
  jobs.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_)
    jobs.push_back(job(adapter.ranks, adapter.scale, dropout(adapter, pass)));
  return jobs;
}

void Lora::project_down(const Activations& input, const Tensor& low_rank, const Pass& pass) const {
  if (margin() == 0) return;
  const Tensor u = input.margin(margin());
  if (!pass.decodes() || !common_scale_) {
    ops::low_rank(through_a(input, pass.decodes() ? Tensor() : low_rank, pass));
  } else if (ops::has_skinny_kernel(only_a(), u.scalar_type())) {
    ops::skinny_matmul(u, {input.values()}, only_a());
  } else {
    ops::matmul(u, input.values(), border_.a.t(), {.scale = *common_scale_});
  }
}

std::vector<ops::LowRank> Lora::through_b(const Activations& gradient,
                                          const Tensor& low_rank) const {
  const Tensor du = gradient.margin(margin());
  std::vector<ops::LowRank> jobs;
  jobs.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_) {
    jobs.push_back({adapter.outputs.columns_of(gradient.values()),
                    {adapter.b.value, padded_columns(adapter.ranks, du), adapter.scale},
                    {adapter.ranks.columns_of(low_rank), adapter.b.gradient, output_scale_}});
  }
  return jobs;
}

std::vector<ops::LowRank> Lora::into_a(const Activations& gradient, const Tensor& input,
                                       const Pass& pass) const {
  const Tensor du = gradient.margin(ranks_);
  const auto job = [&](Tile ranks, const ops::Dropout& mask) {
    return ops::LowRank{.wide = input,
                        .down = {ranks.columns_of(du), ranks.of(a_gradient_).t(), output_scale_},
                        .dropout = mask};
  };
  if (!drops(pass)) return {job({0, ranks_}, {})};
  std::vector<ops::LowRank> jobs;
  jobs.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_)
    jobs.push_back(job(adapter.ranks, dropout(adapter, pass)));
  return jobs;
}

void Lora::backward_a(const Activations& gradient, const Tensor& input, const Pass& pass) const {
  if (margin() > 0) ops::low_rank(into_a(gradient, input, pass));
}

void Lora::add_dropped(const Activations& gradient, const Tensor& dx, const Pass& pass) const {
  std::vector<ops::DroppedTerm> terms;
  terms.reserve(adapters_.size());
  for (const Adapter& adapter : adapters_) {
    terms.push_back({adapter.ranks.columns_of(gradient.margin(ranks_)), adapter.a.value.t(),
                     dropout(adapter, pass)});
  }
  ops::add_dropped(dx, terms, output_scale_);
}

}  // namespace ftune
