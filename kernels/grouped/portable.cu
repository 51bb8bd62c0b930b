// Grouped products by mma.sync, for every card from Turing on. tiles.cuh says how they are cut.
//
// Four warps share a tile, 32 rows each, and pass its factors through shared memory; from Ampere
// on, the next step's arrive during this one's products. The tensor cores bound a wide product, and
// reading its wide factor bounds a low-rank one.
#include "kernels/code_path.hpp"
#include "kernels/grouped/tiles.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kStrips = 2;
constexpr int kThreads = kTileRows / (kStrips * kStripRows) * kWarp;
constexpr int kWideTile = 128;

// One step of a factor. It is stored as [inner, kExtent] if kInnerDown, and else the other way.
template <typename Card, typename T, int kExtent, bool kInnerDown>
struct Factor {
  SharedTile<Card, T, kInnerDown ? kInnerStep : kExtent, kInnerDown ? kExtent : kInnerStep> tile;

  __device__ void fetch(Matrix matrix, Rows rows, int column) {
    matrix.data = element<T>(matrix, 0, column);
    tile.template fetch<kThreads>(matrix, rows, 0, static_cast<int>(matrix.columns) - column);
  }

  // 16 × 16 of it. The two operands of a product want their quarters in opposite orders.
  template <bool kLeft>
  __device__ Operand<16> read(int outer, int inner) const {
    const int lane = lane_index();
    constexpr bool kDownFirst = kLeft != kInnerDown;
    return tile.template read<kInnerDown>(kInnerDown ? inner : outer, kInnerDown ? outer : inner,
                                          kDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8,
                                          kDownFirst ? lane / 16 : lane / 8 % 2);
  }
};

template <typename Card, typename T, int kColumns, bool kLeftDown, bool kRightDown>
struct Product {
  struct Stage {
    Factor<Card, T, kTileRows, kLeftDown> left;
    Factor<Card, T, kColumns, kRightDown> right;
  };

  Strip<kColumns> sums[kStrips] = {};

  __device__ static int first_row(int strip) {
    return (threadIdx.x / kWarp * kStrips + strip) * kStripRows;
  }

  // `fetch(stage, step)` starts a step's copies. Only the first `rows` rows are wanted.
  template <typename Fetch>
  __device__ void run(int steps, int rows, Fetch fetch) {
    extern __shared__ uint4 memory[];
    auto* const stages = reinterpret_cast<Stage*>(memory);
    for (int step = 1 - Card::kStages; step < steps; ++step) {
      Card::await_copies();
      __syncthreads();
      const int ahead = step + Card::kStages - 1;
      if (ahead < steps) fetch(stages[ahead % Card::kStages], ahead);
      if constexpr (Card::kStages == 1) __syncthreads();
      if (step >= 0 && first_row(0) < rows) add(stages[step % Card::kStages]);
    }
  }

 private:
  __device__ void add(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < kInnerStep; k += 16) {
      const Operand<16> left[kStrips]{stage.left.template read<true>(first_row(0), k),
                                      stage.left.template read<true>(first_row(1), k)};
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        const Operand<16> right = stage.right.template read<false>(n, k);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          float* const into = sums[strip].values + n / 2;
          Card::template multiply_add<T>(into, left[strip].words, right.words);
          Card::template multiply_add<T>(into + 4, left[strip].words, right.words + 2);
        }
      }
    }
  }
};

template <typename Card, typename T, int kColumns, bool kTransposed>
__global__ void __launch_bounds__(kThreads)
    grouped_matmul_kernel(const __grid_constant__ GroupedMatmul job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    for_own_tiles<kColumns>(job, [&](const GroupedTile& tile) {
      Product<Card, T, kColumns, false, !kTransposed> product;
      product.run(InnerStep::count(job), tile.rows.count, [&](auto& stage, int number) {
        const InnerStep step(job, number);
        const GroupedMatmul::Term& term = job.terms[step.term];
        stage.left.fetch(term.left, tile.rows, step.inner.first);
        stage.right.fetch(term.right, step.rows_of_right<kTransposed>(job, tile),
                          kTransposed ? step.inner.first : tile.column);
      });
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        store_sums<T>(job, tile, product.first_row(strip), product.sums[strip]);
      }
    });
  } else {
    __trap();
  }
}

// A thread block takes one tile of one run's sums, and all the run's rows.
template <typename Card, typename T, int kColumns>
__global__ void __launch_bounds__(kThreads)
    grouped_outer_kernel(const __grid_constant__ GroupedOuter job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    const Rows rows = rows_of_run(job.runs, blockIdx.z);
    if (rows.count == 0) return;
    const int top = blockIdx.x * kTileRows;
    const int side = blockIdx.y * kColumns;
    const int height = static_cast<int>(job.left.columns) - top;
    const int width = static_cast<int>(job.right.columns) - side;
    Product<Card, T, kColumns, true, true> product;
    product.run(divide_up(rows.count, kInnerStep), height, [&](auto& stage, int step) {
      stage.left.fetch(job.left, rows.after(step * kInnerStep), top);
      stage.right.fetch(job.right, rows.after(step * kInnerStep), side);
    });

    float* const corner =
        job.sums + blockIdx.z * job.strides[0] + top * job.strides[1] + side * job.strides[2];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto for_own_sums = [&](auto visit) {
        product.sums[strip].update([&](float value, int i) {
          const int row = product.first_row(strip) + strip_row(half_of(i));
          const int column = first_column() + column_of(i);
          if (row >= height || column >= width) return value;
          return visit(corner[row * job.strides[1] + column * job.strides[2]], value);
        });
      };
      // All loads come first, since a store in between would make them wait for each other.
      for_own_sums([](float& stored, float value) { return stored + value; });
      for_own_sums([](float& stored, float value) { return stored = value; });
    }
  } else {
    __trap();
  }
}

// Calls `body<Card, T, kColumns>()` for a product that is `columns` wide.
template <typename Body>
void with_shape(Type type, int capability, int64_t columns, Body body) {
  const auto with_width = [&]<typename Card, typename T>(Card /*card*/, T /*type*/) {
    if (columns <= kNarrowTile) return body.template operator()<Card, T, kNarrowTile>();
    body.template operator()<Card, T, kWideTile>();
  };
  if (type == Type::bf16) return with_width(Ampere(), __nv_bfloat16());
  if (capability >= Ampere::kCapability) return with_width(Ampere(), __half());
  with_width(Turing(), __half());
}

template <typename Card, typename T, int kColumns, typename Job>
void start(void (*kernel)(Job), dim3 blocks, const Job& job, Stream stream) {
  constexpr int kBytes = Card::kStages * (kTileRows + kColumns) * kInnerStep * sizeof(T);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  kernel<<<blocks, kThreads, kBytes, stream>>>(job);
  check_launch("grouped product");
}

}  // namespace

void grouped_matmul(const GroupedMatmul& job, int capability, Stream stream) {
  // Later cards don't have wgmma, even when they are asked to act as Hopper.
  if (capability == 90 && card_attribute(cudaDevAttrComputeCapabilityMajor) == 9) {
    hopper_grouped_matmul(job, stream);
    path_taken = CodePath::hopper;
    return;
  }
  with_shape(job.output.type, capability, job.output.columns,
             [&]<typename Card, typename T, int kColumns> {
               start<Card, T, kColumns>(job.transposed
                                            ? grouped_matmul_kernel<Card, T, kColumns, true>
                                            : grouped_matmul_kernel<Card, T, kColumns, false>,
                                        blocks_for(job, kColumns, 2), job, stream);
             });
}

void add_grouped_outer(const GroupedOuter& job, int capability, Stream stream) {
  with_shape(
      job.left.type, capability, job.right.columns, [&]<typename Card, typename T, int kColumns> {
        const dim3 blocks(divide_up(job.left.columns, kTileRows),
                          divide_up(job.right.columns, kColumns), job.runs.count);
        start<Card, T, kColumns>(grouped_outer_kernel<Card, T, kColumns>, blocks, job, stream);
      });
}

}  // namespace ftune::kernels
