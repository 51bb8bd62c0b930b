// Where Mamba's stages find things: chunks among the keys, channels among the padded columns, and
// the numbers that they leave for each other.
#pragma once

#include "kernels/device.cuh"
#include "kernels/mamba/stages.hpp"

namespace ftune::kernels::scan {

inline constexpr int kChunk = kMambaChunk;
inline constexpr int kSlice = kMambaSlice;

// Row r of a tile is row `first + r` of a matrix, if it is from `from` up to `to`. The others are
// read as zeros and are not written.
struct Window {
  int first;
  int from;
  int to;

  __device__ bool has(int row) const { return row >= from && row < to; }
};

// Chunks are counted from their segment's first key, so no other segment can change their sums.
struct Chunk {
  int first;  // Its first key.
  int start;  // Its segment's keys,
  int end;
  int own;     // the first of them that isn't the parent's,
  int to_row;  // and what makes rows of those.

  __device__ int count() const { return min(end - first, kChunk); }
  __device__ bool is_first() const { return first == start; }
  __device__ bool is_last() const { return first + kChunk >= end; }
  __device__ Window keys() const { return {first, 0, count()}; }
  __device__ Window rows() const { return {first + to_row, own - first, count()}; }
  __device__ Chunk after(int chunks) const {
    return {first + chunks * kChunk, start, end, own, to_row};
  }
};

__device__ inline Chunk first_chunk(const Mamba& job, int segment) {
  const int start = job.key_starts[segment];
  const int end = job.key_starts[segment + 1];
  const int to_row = job.row_starts[segment + 1] - end;
  return {start, start, end, job.row_starts[segment] - to_row, to_row};
}

// Segment s numbers its chunks from key_starts[s] / kChunk + s on. That needs no list, and leaves
// at most one number to each segment whose chunk has a count of 0 or less.
constexpr int chunk_numbers(const Mamba& job) {
  return static_cast<int>(job.convolved.rows / kChunk) + job.segments;
}

__device__ inline Chunk find_chunk(const Mamba& job, int number) {
  const auto first_number = [&](int segment) { return job.key_starts[segment] / kChunk + segment; };
  int low = 0;
  for (int high = job.segments; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_number(middle) <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return first_chunk(job, low).after(number - first_number(low));
}

__device__ inline int64_t row_of(const Mamba& job, int key) {
  return job.sources != nullptr ? job.sources[key] : key;
}

// These give −1 for padding.
__device__ inline int unpadded(int column, int size, int padded_size) {
  const int within = column % padded_size;
  return within < size ? column / padded_size * size + within : -1;
}

__device__ inline int channel_in(const MambaSizes& sizes, int column) {
  if (column < sizes.padded_outputs())
    return unpadded(column, sizes.head_size, sizes.head_slices() * kSlice);
  const int shared =
      unpadded(column - sizes.padded_outputs(), sizes.state_size, sizes.padded_state);
  return shared < 0 ? -1 : sizes.outputs() + shared;
}

__device__ inline int column_of_b(const MambaSizes& sizes, int group) {
  return sizes.padded_outputs() + group * sizes.padded_state;
}

__device__ inline int column_of_c(const MambaSizes& sizes, int group) {
  return column_of_b(sizes, sizes.groups + group);
}

// A decay is cᵢ of mamba.cu, as an exponent of 2.
enum StepNumber { kStep, kDecay };

__device__ inline float* step_at(const Mamba& job, int which, int head, int key) {
  return job.steps + (which * job.sizes.heads + head) * job.convolved.rows + key;
}

// What gradients.cu leaves for steps.cu. Each pair of tokens j ≤ i has a share in the gradient of
// log Δⱼ, and the same share in the gradient of the decay of each token after j up to i.
enum Term {
  kAsLater,    // For i: the shares of all j < i.
  kWithin,     // For j, without the factor Δⱼ: those of all i > j in its chunk,
  kOnward,     // of all i in later chunks,
  kOwn,        // and of i = j.
  kSkipped,    // dyᵢ · xᵢ
  kStraddling  // S · dS, for the pairs on both sides of the chunk, in parts at its first keys.
};
static_assert(kStraddling + 1 == kMambaTerms);
inline constexpr int kStraddlingParts = 4;

__device__ inline float* term_at(const MambaBackward& job, Term term, int head, int key) {
  return job.terms + (term * job.sizes.heads + head) * job.convolved.rows + key;
}

template <typename T>
__device__ float weight_at(const void* weights, int index) {
  return static_cast<float>(static_cast<const T*>(weights)[index]);
}

}  // namespace ftune::kernels::scan
