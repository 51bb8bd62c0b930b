#include "model/builder.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "weights/peft.hpp"

namespace ftune {
namespace {

bool listed(const std::vector<std::string>& names, std::string_view module) {
  return std::ranges::any_of(
      names, [&](const std::string& name) { return peft::names_module(name, module); });
}

}  // namespace

bool Tuning::tunes(std::string_view module) const {
  return !lora || listed(lora->also_train, module);
}

bool Tuning::adapts(std::string_view module) const {
  return lora && !tunes(module) && (lora->targets.empty() || listed(lora->targets, module));
}

double lora_scale(const LoraRecipe& lora) {
  const auto rank = static_cast<double>(lora.rank);
  return lora.alpha / (lora.rslora ? std::sqrt(rank) : rank);
}

Tensor Builder::empty(at::IntArrayRef shape) const { return at::empty(shape, options_); }

Tensor Builder::gradient(at::IntArrayRef shape) const {
  return tuning_.training ? at::zeros(shape, options_.dtype(at::kFloat)) : Tensor();
}

Parameter Builder::add(Parameter parameter) {
  const Tensor& value = parameter.value;
  if (parameter.tuned && !parameter.gradient.defined())
    parameter.gradient = gradient(value.sizes());
  // An adapter is exported from its masters, so it has them even when it isn't being trained.
  if (parameter.gradient.defined() || parameter.is_lora()) {
    const bool will_do = value.scalar_type() == at::kFloat && value.is_contiguous();
    parameter.master = will_do ? value : value.new_empty(value.sizes(), at::kFloat);
  }
  return parameters_.emplace_back(std::move(parameter));
}

std::optional<ops::FourBit> Builder::add_packed(const Projection& projection, std::int64_t inputs) {
  if (!packer_ || (tuning_.lora && tuning_.tunes(projection.module))) return std::nullopt;
  const std::string name = projection.module + ".weight";
  std::optional<ops::FourBit> weight = packer_(name, projection.outputs, inputs);
  if (weight) packed_.push_back({name, *weight});
  return weight;
}

ops::Norm Builder::add_norm(const NormDescription& norm) {
  const Parameter weight = add({.name = norm.module + ".weight",
                                .role = Parameter::Role::norm,
                                .tuned = tuning_.tunes(norm.module),
                                .value = empty({norm.width})});
  return {weight.value, weight.gradient, norm.epsilon};
}

}  // namespace ftune
