#include "stages/setup.hpp"

#include <utility>

#include "tensor/device.hpp"

namespace ftune {

Setup::Setup(Recipe given, at::ScalarType type, ModelSource model, Purpose purpose,
             std::time_t date)
    : recipe(std::move(given)),
      source(std::move(model)),
      outline(outline_model(source, type, purpose)),
      started(date),
      data(load_datasets(recipe, source.text(started))),
      schedule(recipe, data.train.size()) {
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::fp32}) {
    if (scalar_type(precision) == type) recipe.model.precision = precision;
  }
}

}  // namespace ftune
