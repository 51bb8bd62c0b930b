#include "model/io/merge.hpp"

#include <string>

#include <ATen/ops/empty.h>

#include "ops/token_rows.hpp"

namespace ftune {

bool stays_tied(const Model& model) { return model.description.tied && !model.head.adapter; }

std::vector<OutputTensor> merged_weights(const Model& model, std::optional<at::ScalarType> type) {
  ops::place_rows(model.embedding.value, model.embedding_rows);
  ops::place_rows(model.head.weight, model.head.rows);
  std::vector<OutputTensor> weights;
  const auto add = [&](const std::string& name, at::IntArrayRef shape,
                       std::function<Tensor()> base) {
    const Update update = model.updates.contains(name) ? model.updates.at(name) : Update();
    const auto compute = [=, base = std::move(base)] {
      const auto& [a, b, scale] = update;
      Tensor sum = base();
      if (a.defined()) sum = sum.to(at::kFloat).addmm(b.to(at::kFloat), a.to(at::kFloat), 1, scale);
      return type ? sum.to(*type) : sum;
    };
    const auto described = at::dtype(type.value_or(at::kFloat)).device(at::kMeta);
    weights.push_back({name, at::empty(shape, described), compute});
  };
  for (const Parameter& parameter : model.parameters) {
    if (parameter.role == Parameter::Role::constant) {
      weights.push_back(
          {parameter.name, parameter.stored_as_scalar ? parameter.value[0] : parameter.value});
    } else if (!parameter.is_of_adapter()) {
      add(parameter.name, parameter.value.sizes(), [=, fp8_scale = model.fp8_scale(parameter)] {
        return fp8_scale.defined() ? parameter.value.to(at::kFloat) * fp8_scale : parameter.value;
      });
    }
  }
  if (model.description.tied && !stays_tied(model)) {
    const Tensor& table = model.embedding.value;
    add(model.description.head + ".weight", table.sizes(), [=] { return table; });
  }
  for (const PackedWeight& packed : model.packed) {
    const std::vector shape{packed.weight.rows, packed.weight.columns};
    add(packed.name, shape, [=, options = model.embedding.value.options()] {
      Tensor unpacked = at::empty(shape, options.device(packed.weight.codes.device()));
      ops::dequantize(packed.weight, unpacked);
      return unpacked;
    });
  }
  return weights;
}

}  // namespace ftune
