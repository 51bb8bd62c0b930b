// Where a model's weights go in a GGUF file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "model/description.hpp"
#include "model/gguf/architecture.hpp"
#include "model/gguf/rope.hpp"
#include "tensor/tensor.hpp"

namespace ftune::gguf {

// Some rows of one of the model's matrices. It can be read in either direction.
struct Piece {
  std::string weight;
  Tensor rows;     // int64: which ones, in order. Undefined for all, as they are.
  Tensor columns;  // The same.
};

// A tensor that may be quantized: its pieces, one below another.
struct Matrix {
  std::string name;
  std::vector<Piece> pieces;
  std::int64_t experts = 0;  // If there are any, each piece is one expert's.
};

// Gives one of the model's weights by its name, in fp32 on the CPU.
using WeightReader = std::function<Tensor(const std::string&)>;

// A small tensor that is always in fp32.
struct ExactTensor {
  std::string name;
  std::function<Tensor(const WeightReader&)> compute;
};

struct Tensors {
  std::vector<Matrix> matrices;
  std::vector<ExactTensor> exact;
};

Matrix head_of(const ModelDescription& model);

// The head is among them unless `model` is tied.
Tensors tensors_of(const Architecture& architecture, const ModelDescription& model,
                   const RopeTerms& rope);

}  // namespace ftune::gguf
