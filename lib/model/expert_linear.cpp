#include "model/expert_linear.hpp"

#include <algorithm>
#include <span>

#include <fmt/format.h>

#include "support/error.hpp"

namespace ftune {

ExpertLinear::ExpertLinear(const ExpertProjection& description, std::int64_t experts,
                           const std::string& adapter, Builder& builder)
    : options_(builder.options()), experts_(experts), inputs_(description.each.inputs) {
  const std::string_view parent =
      std::string_view(description.module).substr(0, description.module.rfind('.'));
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    outputs_ = 0;
    for (const Projection& part : description.each.parts) {
      const std::string module = fmt::format("{}.{}.{}", parent, expert, part.module);
      parts_.push_back({module,
                        expert,
                        {outputs_, part.outputs},
                        builder.add_packed(module, part.outputs, inputs_)});
      outputs_ += part.outputs;
    }
  }

  const bool tuned = !builder.tuning().lora;
  if (std::ranges::none_of(parts_, [](const Part& part) { return part.packed.has_value(); })) {
    matrices_ = builder.empty({experts, outputs_, inputs_});
    if (tuned) gradients_ = builder.gradient(matrices_.sizes());
  }
  for (Part& part : parts_) {
    if (part.packed) continue;
    const auto own = [&](const Tensor& all) {
      return all.defined() ? part.outputs.of(all[part.expert]) : all;
    };
    part.dense = matrices_.defined() ? own(matrices_) : builder.empty({part.outputs.rows, inputs_});
    builder.add({.name = part.module + ".weight",
                 .tuned = tuned,
                 .value = part.dense,
                 .gradient = own(gradients_),
                 .stands_alone = false});
  }
  if (builder.tuning().adapts(description.module)) add_adapters(adapter, builder);
}

void ExpertLinear::add_adapters(const std::string& adapter, Builder& builder) {
  const LoraRecipe& lora = builder.tuning().lora.value();
  if (lora.dropout > 0) {
    throw InputError(
        "lora.dropout is {}, but PEFT can't load experts' adapters that have any. Set it to 0, or "
        "leave the experts out of lora.targets",
        lora.dropout);
  }
  lora_scale_ = lora_scale(lora);
  a_ = builder.add({adapter + ".lora_A.weight", Parameter::Role::lora_a, /*tuned=*/true,
                    builder.empty({experts_ * lora.rank, inputs_})});
  b_ = builder.add({adapter + ".lora_B.weight", Parameter::Role::lora_b, /*tuned=*/true,
                    builder.empty({outputs_, lora.rank * experts_})});
  const Tensor a = each_a(a_.value);
  const Tensor b = each_b(b_.value);
  for (const Part& part : parts_)
    builder.add_update(part.module, {a[part.expert], part.outputs.of(b[part.expert])});
}

void ExpertLinear::for_each_run(
    const std::function<void(const Tensor&, std::int64_t)>& visit) const {
  constexpr std::int64_t kUnpackedAtOnce = 8;
  if (matrices_.defined()) {
    visit(matrices_, 0);
    return;
  }
  const std::int64_t each = std::ssize(parts_) / experts_;
  for_each_tile(experts_, kUnpackedAtOnce, [&](Tile run) {
    const Tensor matrices = scratch({run.rows, outputs_, inputs_}, options_);
    for (const Part& part : std::span(parts_).subspan(run.first * each, run.rows * each)) {
      const Tensor rows = part.outputs.of(matrices[part.expert - run.first]);
      if (part.packed) {
        ops::dequantize(*part.packed, rows);
      } else {
        rows.copy_(part.dense);
      }
    }
    visit(matrices, run.first);
  });
}

ExpertLinear::Trace ExpertLinear::apply(const Tensor& input, const ops::Route& route) const {
  Trace trace{.input = input, .output = scratch({input.size(0), outputs_}, options_)};
  for_each_run([&](const Tensor& matrices, std::int64_t first) {
    ops::grouped_matmul(trace.output, input, matrices.mT(), route, {}, first);
  });
  if (!a_.value.defined()) return trace;
  const Tensor a = each_a(a_.value);
  trace.low_rank = scratch({input.size(0), a.size(1)}, options_);
  ops::grouped_matmul(trace.low_rank, input, a.mT(), route, {.scale = lora_scale_});
  ops::grouped_matmul(trace.output, trace.low_rank, each_b(b_.value).mT(), route, {.keep = 1});
  return trace;
}

Tensor ExpertLinear::pull_back(const Trace& trace, const Tensor& gradient,
                               const ops::Route& route) const {
  Tensor input_gradient = scratch_like(trace.input);
  for_each_run([&](const Tensor& matrices, std::int64_t first) {
    ops::grouped_matmul(input_gradient, gradient, matrices, route, {}, first);
  });
  if (gradients_.defined()) ops::add_grouped_outer(gradients_, gradient, trace.input, route);
  if (!a_.value.defined()) return input_gradient;

  const Tensor low_rank_gradient = scratch_like(trace.low_rank);
  ops::grouped_matmul(low_rank_gradient, gradient, each_b(b_.value), route, {.scale = lora_scale_});
  ops::grouped_matmul(input_gradient, low_rank_gradient, each_a(a_.value), route, {.keep = 1});
  ops::add_grouped_outer(each_a(a_.gradient), low_rank_gradient, trace.input, route);
  ops::add_grouped_outer(each_b(b_.gradient), gradient, trace.low_rank, route);
  return input_gradient;
}

}  // namespace ftune
