#pragma once

#include <cstdint>

#include "kernels/fp8.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// A matrix in FP8, whose element (i, j) is codes[i, j] · scales[i]. Copies share their tensors.
struct Fp8 {
  Tensor codes;   // E4M3 [rows, columns], contiguous.
  Tensor scales;  // fp32 [rows] for activations and gradients; a weight has one for all rows: [1].

  bool defined() const { return codes.defined(); }
  Fp8 rows(Tile tile) const {
    return {tile.of(codes), defined() && scales.size(0) == 1 ? scales : tile.of(scales)};
  }
};

// Uninitialised, with a scale for each row.
Fp8 scratch_fp8(std::int64_t rows, std::int64_t columns, at::Device device);

// For a weight with this largest magnitude: the least power of two that holds it, or NaN if it
// isn't finite. Under that, all numbers within 2⁻¹⁴ of the largest keep their 4 significant bits,
// as they would under a scale for each row, and each is exact in bf16.
Tensor fp8_weight_scale(const Tensor& largest);

// Rounds each row to nearest under its own scale, so no row affects another. Its largest number,
// often an outlier whose error would outweigh the rest, becomes the largest code and loses nothing.
// A row that isn't finite gets a scale of NaN. Does nothing if `into` is undefined.
void quantize_rows(const Tensor& source, const Fp8& into);

void dequantize(const Fp8& source, const Tensor& output);

// In scratch memory. FP8 tensor cores read only rows, so the input's gradient needs this.
Fp8 transposed(const Fp8& weight);

// Two factors of the output's type, or undefined: [tokens, any] and [outputs, any].
struct LoraTerm {
  Tensor input;
  Tensor weight;
};

// output = scale · (input · weightᵀ + thin.input · thin.weightᵀ)
void fp8_product(const Tensor& output, const Fp8& input, const Fp8& weight,
                 const LoraTerm& thin = {}, double scale = 1);

// For ops whose kernels write codes too. An undefined matrix is packable, and is left out.
bool packable(const Fp8& matrix);
kernels::Fp8 matrix(const Fp8& matrix);

}  // namespace ftune::ops
