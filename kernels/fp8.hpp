#pragma once

#include <cstdint>

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Codes move in packs of this many, so widths must be multiples of it.
inline constexpr int kFp8Pack = 16;

inline constexpr float kLargestCode = 448;
// No scale is made for numbers smaller than this, so that it and its inverse are normal.
inline constexpr float kLeastLargest = 0x1p-100F;

// A row-major matrix in E4M3. An optional one is left out by leaving `codes` null.
struct Fp8 {
  std::uint8_t* codes = nullptr;
  float* scales = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;
  std::int64_t scale_stride = 0;  // 1 if each row has its own, and 0 if they share one.
};

void quantize_rows(const Matrix& source, const Fp8& into, Stream stream);
void dequantize(const Fp8& source, const Matrix& into, Stream stream);
// Of the codes alone.
void transpose(const Fp8& source, const Fp8& into, Stream stream);

// output = scale · (input · weightᵀ + thin_input · thin_weightᵀ). The weight has one scale. The
// thin factors are optional, and of the output's type, which is bf16 or fp16.
struct Fp8Product {
  Fp8 input;
  Fp8 weight;
  Matrix thin_input;
  Matrix thin_weight;
  float scale;
  Matrix output;
};
void fp8_product_on_hopper(const Fp8Product& job, Stream stream);

// On any card. It reads all weights for each 32 rows of the input.
void fp8_product_of_few(const Fp8Product& job, int capability, Stream stream);

}  // namespace ftune::kernels
