// Where a scan's chunks lie among the keys.
#pragma once

#include "kernels/device.cuh"
#include "kernels/recurrent.hpp"

namespace ftune::kernels::scan {

inline constexpr int kChunk = kScanChunk;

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

__device__ inline Chunk first_chunk(const Recurrent& job, int segment) {
  const int start = job.key_starts[segment];
  const int end = job.key_starts[segment + 1];
  const int to_row = job.row_starts[segment + 1] - end;
  return {start, start, end, job.row_starts[segment] - to_row, to_row};
}

// Segment s numbers its chunks from key_starts[s] / kChunk + s on. That needs no list, and leaves
// at most one number to each segment whose chunk has a count of 0 or less.
constexpr int chunk_numbers(const Recurrent& job) {
  return static_cast<int>(job.convolved.rows / kChunk) + job.segments;
}

// `holds` is true of the first segment, and of none after one that it is false of.
template <typename Condition>
__device__ int last_segment_with(const Recurrent& job, Condition holds) {
  int low = 0;
  for (int high = job.segments; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (holds(middle)) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

__device__ inline Chunk find_chunk(const Recurrent& job, int number) {
  const auto first_number = [&](int segment) { return job.key_starts[segment] / kChunk + segment; };
  const int own =
      last_segment_with(job, [&](int segment) { return first_number(segment) <= number; });
  return first_chunk(job, own).after(number - first_number(own));
}

__device__ inline int64_t row_of(const Recurrent& job, int key) {
  return job.sources != nullptr ? job.sources[key] : key;
}

}  // namespace ftune::kernels::scan
