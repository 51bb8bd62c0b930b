#pragma once

#include <memory>
#include <vector>

#include "model/block.hpp"
#include "model/builder.hpp"
#include "model/description.hpp"
#include "ops/loss.hpp"
#include "ops/norm.hpp"
#include "plan/plan.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// A description made of tensors. It has no forward pass of its own: lib/engine runs it.
struct Model {
  // The weights are left uninitialised; see model/loading.hpp. On the meta device they take no
  // memory, which is enough for `footprint`. Throws InputError if the tuning names a module that
  // the model doesn't have.
  Model(ModelDescription described, Tuning tuned, at::TensorOptions options);

  at::Device device() const { return embedding.value.device(); }
  Footprint footprint() const;

  ModelDescription description;
  Tuning tuning;

  Parameter embedding;
  std::vector<std::unique_ptr<const Block>> blocks;
  ops::Norm final_norm;
  ops::OutputLayer head;

  std::vector<Parameter> parameters;  // A tied weight is listed once, as the embedding.
};

}  // namespace ftune
