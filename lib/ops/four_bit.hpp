#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "tensor/tensor.hpp"

namespace ftune::ops {

// A matrix in four bits, as bitsandbytes lays it out. Element i, counted along the rows, is
// table[code i] · scale(i / block_size), so a block may cross rows. Copies share their tensors.
struct FourBit {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t block_size = 0;  // A power of two, from 32.

  Tensor codes;   // uint8 [⌈elements / 2⌉], with even elements in the high halves.
  Tensor table;   // fp32 [16]
  Tensor scales;  // [blocks], in fp32 unless they are nested.

  // Nested scales are uint8 codes: scale(j) = scale_table[scales[j]] · group_maxima[j / 256] +
  // offset. With plain scales these three are undefined.
  Tensor group_maxima;  // fp32 [⌈blocks / 256⌉]
  Tensor scale_table;   // fp32 [256]
  Tensor offset;        // An fp32 scalar.

  bool nested() const { return group_maxima.defined(); }
  std::int64_t bytes() const;
};

enum class Scales { plain, nested };

// Uninitialised, its tables too.
FourBit empty_four_bit(std::int64_t rows, std::int64_t columns, std::int64_t block_size,
                       Scales scales, at::Device device);

// What `quantize` fills: NF4 in blocks of 64, with nested scales ("double quantization").
FourBit empty_nf4(std::int64_t rows, std::int64_t columns, at::Device device);

// Asks for the source a few MiB at a time, in bf16, fp16 or fp32 and on any device. Until it
// returns it also holds 4 bytes for each block. A weight that isn't finite turns all into NaN.
void quantize(const FourBit& into, const std::function<Tensor(Tile)>& rows_of_source);

// Writes the matrices one below the other. `output` is in bf16, fp16 or fp32, and may be a slice of
// a wider matrix.
void dequantize(std::span<const FourBit> weights, const Tensor& output);
inline void dequantize(const FourBit& weight, const Tensor& output) {
  dequantize(std::span(&weight, 1), output);
}

}  // namespace ftune::ops
