#include "model/merge.hpp"

#include <map>
#include <string>

#include <ATen/ops/empty.h>

namespace ftune {

std::vector<OutputTensor> merged_weights(const Model& model, at::ScalarType type) {
  std::map<std::string, Tensor> adapters;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_lora()) adapters[parameter.name] = parameter.value;
  }
  const double scale = lora_scale(model.tuning.lora.value());

  std::vector<OutputTensor> weights;
  const auto add = [&](const std::string& name, at::IntArrayRef shape,
                       std::function<Tensor()> base) {
    const std::string module = name.substr(0, name.rfind('.'));
    const Tensor a = shape.size() == 2 ? adapters[module + ".lora_A.weight"] : Tensor();
    const Tensor b = shape.size() == 2 ? adapters[module + ".lora_B.weight"] : Tensor();
    const auto compute = [=, base = std::move(base)] {
      if (!a.defined()) return base().to(type);
      return base().to(at::kFloat).addmm(b.to(at::kFloat), a.to(at::kFloat), 1, scale).to(type);
    };
    weights.push_back({name, at::empty(shape, at::dtype(type).device(at::kMeta)), compute});
  };
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.is_lora())
      add(parameter.name, parameter.value.sizes(), [=] { return parameter.value; });
  }
  for (const PackedWeight& packed : model.packed) {
    const std::vector shape{packed.weight.rows, packed.weight.columns};
    add(packed.name, shape, [=, options = model.embedding.value.options()] {
      Tensor unpacked = at::empty(shape, options);
      ops::dequantize(packed.weight, unpacked);
      return unpacked;
    });
  }
  return weights;
}

}  // namespace ftune
