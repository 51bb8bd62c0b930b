// The step for each kind of description, and what those steps share.
#pragma once

#include <string>

#include "model/vision/steps.hpp"
#include "ops/rows.hpp"

namespace ftune::vision {

// ../steps.cpp
StepPointer step_for(const Residual& residual, Builder& builder);
StepPointer step_for(const Parallel& parallel, Builder& builder);

// products.cpp
StepPointer step_for(const LinearDescription& linear, Builder& builder);
StepPointer step_for(const Product& product, Builder& builder);

// row_wise.cpp
StepPointer step_for(const LayerNorm& norm, Builder& builder);
StepPointer step_for(const NormDescription& norm, Builder& builder);
StepPointer step_for(const Gelu& gelu, Builder& builder);
StepPointer step_for(const GatedGelu& gelu, Builder& builder);
StepPointer step_for(const Clamp& clamp, Builder& builder);
StepPointer step_for(const Standardize& standardize, Builder& builder);

// spatial.cpp
StepPointer step_for(const Positions& table, Builder& builder);
StepPointer step_for(const Merge& merge, Builder& builder);

// self_attention.cpp
StepPointer step_for(const SelfAttention& shape, Builder& builder);

inline Parameter add_weight(const std::string& module, const std::string& name,
                            Parameter::Role role, at::IntArrayRef shape, Builder& builder) {
  return builder.add({.name = module + "." + name,
                      .role = role,
                      .tuned = builder.tuning().tunes(module),
                      .value = builder.empty(shape),
                      .neutral = role == Parameter::Role::norm ? 1.0 : 0.0});
}

inline Tensor new_rows(const Tensor& like, std::int64_t width) {
  return scratch({like.size(0), width}, like.options());
}

inline Tensor copy_of(const Tensor& matrix) {
  Tensor copy = scratch_like(matrix);
  ops::copy_rows(copy, matrix);
  return copy;
}

}  // namespace ftune::vision
