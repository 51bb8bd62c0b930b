#pragma once

#include "kernels/low_rank/slab.cuh"

namespace ftune::kernels {

// Ends a product with the sums of four neighbouring ranks, of `padded` in all. Every `padded`th
// column after each gets its zero too.
template <typename T>
__device__ void write_product(const LowRank& plane, int row, int first, int padded, float4 sums) {
  const float four[]{sums.x, sums.y, sums.z, sums.w};
  const auto write = [&](const Matrix& matrix) {
    for (int column = first; column < matrix.columns; column += padded) {
      alignas(8) T values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = column + i < plane.rank ? plane.product_scale * four[i] : 0.0F;
      T* const to = element<T>(matrix, row, column);
      if (column + 4 <= matrix.columns && reinterpret_cast<std::uintptr_t>(to) % 8 == 0) {
        *reinterpret_cast<uint2*>(to) = *reinterpret_cast<const uint2*>(values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i < matrix.columns) to[i] = values[i];
      }
    }
  };
  write(plane.product);
  write(plane.copy);
}

// Of `count` times four neighbours, which lie `stride` floats apart.
__device__ inline float4 sum_of(const float* partials, int count, int64_t stride) {
  float4 sum{};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float4 part = *reinterpret_cast<const float4*>(partials + i * stride);
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  return sum;
}

// Partial sums of products are [parts, tokens, rank], and those of gradients [slices, rank, width].
// A band has a slice for each thread block that took some of it. By rows, there are no bands.
struct Partials {
  int rank;          // Padded.
  int part_columns;  // Of the wide matrix, in each part.
};
void add_partials(const LowRankJob& job, Partials partials, Stream stream);

}  // namespace ftune::kernels
