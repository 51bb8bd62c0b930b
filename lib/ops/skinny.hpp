// Skinny GEMM: a whole linear layer for the few rows of a decoding step, straight from its weights
// as they are stored. The letters are those of model/linear/linear.hpp.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/four_bit.hpp"
#include "ops/gate.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// With more rows than this, weights that need no unpacking are better off with a large product.
inline constexpr std::int64_t kFewRows = 64;

struct PackedParts {
  std::vector<FourBit> list;  // By run, and then by part.
  // For the kernel, from its first call on.
  mutable Tensor addresses;
  mutable bool have_one_table = false;
};

// One of the two.
struct SkinnyWeights {
  Tensor matrices;   // [runs, outputs, inputs]
  Tensor fp8_scale;  // If those are codes.
  std::shared_ptr<const PackedParts> packed;
};

// Some neighbouring outputs, and which of A's rows and B's columns are their adapter's.
struct SkinnyPart {
  std::int64_t outputs = 0;
  Tile ranks;
  double lora_scale = 0;
};

struct SkinnyLayer {
  std::vector<SkinnyPart> parts;
  SkinnyWeights weights;
  Tensor a;       // [runs, ranks, inputs]. Optional, with the next.
  Tensor b;       // [runs, outputs, those ranks in whole packs]: zero outside each part's own.
  Tensor biases;  // [runs, outputs]. Optional.
  double scale = 1;
};

struct SkinnyInput {
  Tensor values;  // [rows, inputs]
  Fp8 codes;      // Of those, for weights in FP8.
  Tensor ends;    // As in ops/grouped.hpp. Without it, there is one run.
};

bool has_skinny_kernel(const SkinnyLayer& layer, at::ScalarType type);
// Whether the layer's two parts are the gate and up of this activation.
bool can_gate(const SkinnyLayer& layer, Activation activation);

// output = scale · (x·Wᵀ + u·Bᵀ + bias), and then ops::gate of that, if there is a `gate`. Beside
// an input in fp16, the output may be in fp32.
void skinny_matmul(const Tensor& output, const SkinnyInput& input, const SkinnyLayer& layer,
                   std::optional<Activation> gate = {});

}  // namespace ftune::ops
