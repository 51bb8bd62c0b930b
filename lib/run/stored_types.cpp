#include "run/stored_types.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <string>

#include "weights/bitsandbytes.hpp"

namespace ftune {
namespace {

bool holds(at::ScalarType type, at::ScalarType stored) {
  return type == stored || type == at::kFloat;
}

// Whether the model's value is the stored one, but for rounding.
bool is_untouched(const Parameter& parameter, const Model& model, const ModelSource& source) {
  if ((parameter.tuned && model.tuning.lora) || model.updates.contains(parameter.name) ||
      model.fp8_scale(parameter).defined())
    return false;
  // A layer's experts may be stored as one tensor, and then need one type.
  if (!model.packed.empty() && parameter.name.find(".experts.") != std::string::npos) return false;
  const bool is_table = parameter.name == model.description.embedding + ".weight" ||
                        parameter.name == model.description.head + ".weight";
  const bool has_own_tables = source.first_adapter && !source.first_adapter->tables.empty();
  return !is_table || (model.tuning.tokens.empty() && !has_own_tables && !source.resized);
}

}  // namespace

void keep_stored_types(std::vector<OutputTensor>& weights, const Model& model,
                       const ModelSource& source, Unrounded which) {
  if (source.random_weights) return;
  const auto files = std::make_shared<const TensorFiles>(source.base_weights());
  std::map<std::string, const Parameter*> plain;  // Neither in FP8 nor in four bits.
  std::map<at::ScalarType, std::int64_t> elements;
  for (const Parameter& parameter : model.parameters) {
    if (!files->contains(parameter.name) || is_four_bit(*files, parameter.name)) continue;
    const Tensor stored = files->meta_tensor(parameter.name);
    if (!stored.is_floating_point() || stored.element_size() == 1) continue;
    plain[parameter.name] = &parameter;
    elements[stored.scalar_type()] += stored.numel();
  }
  if (plain.empty()) return;
  const at::ScalarType usual =
      std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
  const bool keeps_all = which == Unrounded::all && model.tuning.lora;

  for (OutputTensor& weight : weights) {
    const auto found = plain.find(weight.name);
    if (found == plain.end() || !is_untouched(*found->second, model, source)) continue;
    const Tensor stored = files->meta_tensor(weight.name);
    const at::ScalarType type = stored.scalar_type();
    const bool is_exact =
        holds(found->second->value.scalar_type(), type) && holds(weight.tensor.scalar_type(), type);
    if (is_exact || (!keeps_all && type == usual)) continue;
    weight.tensor = stored;
    weight.compute = [files, name = weight.name] { return files->view(name); };
  }
}

}  // namespace ftune
