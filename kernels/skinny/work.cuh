// How a skinny product's work is dealt out, and where its partial sums lie.
#pragma once

#include "kernels/overlap.cuh"
#include "kernels/skinny.hpp"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels::skinny {

inline constexpr int kTileOutputs = SkinnyTiling::kTileOutputs;
inline constexpr int kTileStrips = kTileOutputs / kStripRows;
inline constexpr int kEight = 8;  // The rows of input in one mma.sync.

constexpr int ceiling(int amount, int unit) { return SkinnyTiling::ceiling(amount, unit); }

constexpr int step_columns(WeightFormat format) { return format == WeightFormat::dense ? 64 : 128; }

// Neighbouring rows of the input, all of one run.
struct alignas(16) Chunk {
  int run;
  int first;
  int rows;
};

// The product with the weights, or that with the adapters' A. Its steps are numbered by chunk, by
// tile and then along the inner dimension, and each thread block takes an equal share of them.
struct Term {
  Matrices input;
  Matrices weights;
  const PackedPart* packed;
  int parts;
  int outputs[kMostSkinnyParts];
  int tiles;  // For each chunk.
  int steps;  // For each tile.
  int blocks;
  float4* partials;

  __device__ int share(int chunks) const { return ceiling(chunks * tiles * steps, blocks); }
};

struct Work {
  Term base;
  Term adapter;
  int rows;
  int inputs;
  int chunk_rows;
  // With runs, only the device knows the chunks. The list starts with their count, as its `rows`.
  Chunk* list;

  __device__ int chunks() const {
    return list != nullptr ? listed(0).rows : ceiling(rows, chunk_rows);
  }
  __device__ Chunk chunk(int index) const {
    if (list != nullptr) return listed(1 + index);
    return {0, index * chunk_rows, min(chunk_rows, rows - index * chunk_rows)};
  }

  __device__ Chunk listed(int index) const {
    const int4 words = __ldcg(reinterpret_cast<const int4*>(list + index));
    return {words.x, words.y, words.z};
  }

  // With runs, nothing can start before the list is made, and finish.cu counts on that.
  __device__ void begin() const {
    if (list != nullptr) await_earlier_kernels();
    admit_next_kernel();
  }

  // This lane's sums of a strip of outputs and eight rows, as mma.sync leaves them. From one tile
  // or thread block to the next, the sum of their numbers grows, so it can number the results.
  __device__ float4* partial(const Term& term, int tile, int block, int strip, int eight) const {
    const int strips = (tile + block) * kTileStrips + strip;
    return term.partials + (int64_t{strips} * (chunk_rows / kEight) + eight) * kWarp + lane_index();
  }
};

// A tile's outputs, and its chunk.
struct Tile {
  __device__ Tile(const Work& work, const Term& term, int number)
      : number(number),
        chunk(work.chunk(number / term.tiles)),
        first(number % term.tiles * kTileOutputs) {
    for (; first >= term.outputs[part]; ++part) {
      first -= ceiling(term.outputs[part], kTileOutputs) * kTileOutputs;
      part_start += term.outputs[part];
    }
    outputs = min(kTileOutputs, term.outputs[part] - first);
  }

  __device__ const PackedPart& packed(const Term& term) const {
    return term.packed[chunk.run * term.parts + part];
  }

  int number;
  Chunk chunk;
  int part = 0;
  int part_start = 0;
  int first;  // In the part.
  int outputs;
};

// A thread block's steps. The first thread blocks have the adapters', and the rest the weights'.
struct Share {
  __device__ Share(const Work& work, const Term& term, int block)
      : work(work), term(term), block(block) {
    const int chunks = work.chunks();
    first = block * term.share(chunks);
    end = min(first + term.share(chunks), chunks * term.tiles * term.steps);
  }

  // Calls `visit(tile, first_step, end_step)` for its part of each tile.
  template <typename Visit>
  __device__ void for_tiles(Visit visit) const {
    for (int number = first / term.steps; max(first, number * term.steps) < end; ++number) {
      const int skipped = number * term.steps;
      visit(Tile(work, term, number), max(0, first - skipped), min(term.steps, end - skipped));
    }
  }

  // Each of the first warps has a strip.
  template <int kRows>
  __device__ void write(const Tile& tile, const Strip<kRows>& sums) const {
    const int strip = threadIdx.x / kWarp;
    if (strip * kStripRows >= tile.outputs) return;
    float4* const partials = work.partial(term, tile.number, block, strip, 0);
#pragma unroll
    for (int eight = 0; eight < kRows / kEight; ++eight) {
      const float* const own = sums.values + 4 * eight;
      if (eight * kEight < tile.chunk.rows)
        partials[eight * kWarp] = {own[0], own[1], own[2], own[3]};
    }
  }

  const Work& work;
  const Term& term;
  int block;
  int first;
  int end;
};

template <typename T>
__device__ const T* row_of(const Matrices& matrices, int run, int row) {
  return reinterpret_cast<const T*>(static_cast<const char*>(matrices.data) +
                                    run * matrices.run_stride + row * matrices.stride);
}

// Calls `start<Card, T>()` for the kernels that this card takes.
template <typename Start>
void on_card(Type type, int capability, Start start) {
  if (type == Type::bf16) {
    start.template operator()<Ampere, __nv_bfloat16>();
  } else if (capability >= Ampere::kCapability) {
    start.template operator()<Ampere, __half>();
  } else {
    start.template operator()<Turing, __half>();
  }
}

// Calls `start<kFormat, kRows>()` with the job's format and the rows of its chunks.
template <typename Start>
void for_shape(const SkinnyMatmul& job, const Work& work, Start start) {
  const auto for_rows = [&]<WeightFormat kFormat> {
    if (work.chunk_rows == 8) return start.template operator()<kFormat, 8>();
    if (work.chunk_rows == 32) return start.template operator()<kFormat, 32>();
    if constexpr (kFormat == WeightFormat::four_bit) {
      if (work.chunk_rows == 128) return start.template operator()<kFormat, 128>();
    }
    start.template operator()<kFormat, 64>();
  };
  if (job.format == WeightFormat::dense) return for_rows.template operator()<WeightFormat::dense>();
  if (job.format == WeightFormat::fp8) return for_rows.template operator()<WeightFormat::fp8>();
  for_rows.template operator()<WeightFormat::four_bit>();
}

// Gives the terms their thread blocks, no more than `each_sm` for an SM, and room for their sums.
unsigned deal(const SkinnyMatmul& job, Work& work, int each_sm);

// Each deals the work, and starts the products.
void multiply(const SkinnyMatmul& job, Work& work, int capability, Stream stream);
void multiply_on_hopper(const SkinnyMatmul& job, Work& work, Stream stream);
void finish(const SkinnyMatmul& job, const Work& work, int capability, Stream stream);

}  // namespace ftune::kernels::skinny
