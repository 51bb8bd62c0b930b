// The end of a skinny product: its partial sums, plus u·Bᵀ and the bias, and then any gate.
//
// A warp takes a strip of outputs, and eight rows or several eights. The four warps of a side find
// that part's u together, rounded as in training. With a gate, a thread block has a side for it and
// one for up. Latency is the bound, so all that doesn't depend on the sums comes before the wait.
#include <algorithm>

#include "kernels/activation.cuh"
#include "kernels/skinny/work.cuh"

namespace ftune::kernels::skinny {
namespace {

constexpr int kWarps = 4;
constexpr int kSide = kWarps * kStripRows;  // Its outputs, and the ranks that it takes in a round.

constexpr int first_rank_of(const SkinnyPart& part) {
  return part.first_rank / kStripRows * kStripRows;
}

// A strip's partial sums: those of `count` thread blocks, for `eights` of rows.
struct Partials {
  const float4* first = nullptr;
  int count = 0;
};

// A warp's way of loading: for how many rows, and how many thread blocks' sums of y and of u at
// once. With few registers, all its thread blocks can wait beside the product's.
template <int kRowCount, int kInFlightCount, int kUInFlightCount, int kRegisterCount>
struct Loading {
  static constexpr int kRows = kRowCount;
  static constexpr int kInFlight = kInFlightCount;
  static constexpr int kUInFlight = kUInFlightCount;
  static constexpr int kRegisters = kRegisterCount;
};

template <typename Card, typename T, typename How>
class Side {
 public:
  static constexpr int kRows = How::kRows;
  using Sums = Strip<kRows>;

  __device__ Side(const SkinnyMatmul& job, const Work& work, const Chunk& chunk, int chunk_number)
      : job_(job),
        work_(work),
        run_(chunk.run),
        first_row_(chunk.first + skipped_rows(work)),
        rows_(chunk.rows - skipped_rows(work)),
        chunk_number_(chunk_number),
        first_(blockIdx.x * kSide) {
    int first_tile = 0;
    const auto skip_part = [&] {
      first_tile += ceiling(part().outputs, kTileOutputs);
      part_start_ += job.parts[part_++].outputs;
    };
    if (threadIdx.y == 1) skip_part();
    while (first_ >= part().outputs) {
      first_ -= ceiling(part().outputs, kSide) * kSide;
      skip_part();
    }
    first_ += warp() * kStripRows;
    if (first_ < part().outputs) own_ = locate(work.base, first_tile, first_);
    prepare(0);
    for (int rank = kSide * (1 + lane_index() / kStripRows); rank < part().ranks; rank += 2 * kSide)
      prefetch(row_of<T>(job.b, chunk.run, output(lane_index() % kStripRows)) + part().first_rank +
               rank);
    if (job.biases.data == nullptr) return;
    for (int half = 0; half < 2; ++half)
      biases_.halves[half] = row_of<T>(job.biases, chunk.run, 0)[output(strip_row(half))];
  }

  __device__ static int skipped_rows(const Work& work) {
    return blockIdx.y * kRows % work.chunk_rows;
  }

  __device__ Sums compute(int rounds) {
    Sums sums{};
    Sums u{};
    for (int turn = 0; turn * How::kInFlight < own_.count || turn * How::kUInFlight < u_.count;
         ++turn) {
      const auto more_sums = load<How::kInFlight>(own_, turn);
      const auto more_u = load<How::kUInFlight>(u_, turn);
      more_sums.add_to(sums);
      more_u.add_to(u);
    }
    if (job_.format == WeightFormat::fp8)
      sums.update(
          [&](float sum, int i) { return sum * (*job_.weight_scale * job_.codes.scales[row(i)]); });
    for (int round = 0; round < rounds; ++round) {
      if (round > 0) {
        prepare(round);
        u = {};
        for (int turn = 0; turn * How::kInFlight < u_.count; ++turn)
          load<How::kInFlight>(u_, turn).add_to(u);
        __syncthreads();
      }
      add_adapter(sums, u, round);
    }
    sums.update([&](float sum, int i) { return job_.scale * (sum + biases_(i)); });
    return sums;
  }

  __device__ void write(const Sums& sums) const {
    const int outputs = part().outputs - first_ - strip_row(0);
    const int rows = rows_ - first_column();
    const auto stride = static_cast<int>(job_.output.stride);
    const auto write_as = [&]<typename Output>(Output /*type*/) {
      Output* const own =
          element<Output>(job_.output, first_row_ + first_column(), output(strip_row(0)));
#pragma unroll
      for (int i = 0; i < sums.kCount; ++i) {
        if (8 * half_of(i) < outputs && column_of(i) < rows)
          own[column_of(i) * stride + 8 * half_of(i)] = static_cast<Output>(sums.values[i]);
      }
    };
    job_.output.type == Type::fp32 ? write_as(float()) : write_as(T());
  }

 private:
  template <int kInFlight>
  struct Loaded {
    __device__ void add_to(Sums& sums) const {
#pragma unroll
      for (const auto& eights : parts) {
        sums.update([&](float sum, int i) {
          const float4& four = eights[i / 4];
          return sum + (i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w);
        });
      }
    }

    float4 parts[kInFlight][kRows / kEight];
  };

  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ const SkinnyPart& part() const { return job_.parts[part_]; }
  __device__ int first_rank(int round) const { return first_rank_of(part()) + round * kSide; }
  __device__ int end_rank() const {
    return part().ranks > 0 ? part().first_rank + part().ranks : 0;
  }

  // Past an edge, these two give the last.
  __device__ int output(int own) const {
    return part_start_ + min(first_ + own, part().outputs - 1);
  }
  __device__ int row(int i) const {
    return first_row_ + min(first_column() + column_of(i), rows_ - 1);
  }

  // The strip that starts `first` outputs after the start of that tile.
  __device__ Partials locate(const Term& term, int first_tile, int first) const {
    const int tile = chunk_number_ * term.tiles + first_tile + first / kTileOutputs;
    const int share = term.share(work_.chunks());
    const int block = tile * term.steps / share;
    return {work_.partial(term, tile, block, first % kTileOutputs / kStripRows,
                          skipped_rows(work_) / kEight),
            ((tile + 1) * term.steps - 1) / share + 1 - block};
  }

  template <int kInFlight>
  __device__ Loaded<kInFlight> load(const Partials& partials, int turn) const {
    const int stride = kTileStrips * work_.chunk_rows / kEight * kWarp;
    Loaded<kInFlight> loaded;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int block = turn * kInFlight + i;
#pragma unroll
      for (int eight = 0; eight < kRows / kEight; ++eight) {
        const bool present = block < partials.count && eight * kEight < rows_;
        loaded.parts[i][eight] =
            present ? (partials.first + block * stride)[eight * kWarp] : float4{};
      }
    }
    return loaded;
  }

  // Outside a part's own ranks, B has zeros.
  __device__ void prepare(int round) {
    const int first = first_rank(round) + warp() * kStripRows;
    u_ = first < end_rank() ? locate(work_.adapter, 0, first) : Partials{};
    const int end = end_rank();
    const int own = first_rank(round) + first_column();
    const T* const rows[] = {row_of<T>(job_.b, run_, output(strip_row(0))) + own,
                             row_of<T>(job_.b, run_, output(strip_row(1))) + own};
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) {
      const int rank = own + i / 2 * 8;
      b_.words[i] = 0;
      if (rank < end)
        b_.words[i] = __ldcg(reinterpret_cast<const std::uint32_t*>(rows[i % 2] + i / 2 * 8));
    }
  }

  __device__ void add_adapter(Sums& sums, const Sums& own, int round) const {
    __shared__ std::uint32_t by_side[2][kRows][kSide / 2 + kQuad];
    auto& u = by_side[threadIdx.y];
#pragma unroll
    for (int i = 0; i < own.kCount; ++i) {
      reinterpret_cast<T*>(
          u[first_column() + column_of(i)])[warp() * kStripRows + strip_row(half_of(i))] =
          static_cast<T>(part().lora_scale * own.values[i]);
    }
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < kWarps; ++strip) {
      if (first_rank(round) + strip * kStripRows >= end_rank()) break;
#pragma unroll
      for (int eight = 0; eight < kRows / kEight; ++eight) {
        const std::uint32_t* const words = u[strip_row(eight)] + strip * 8 + lane_index() % kQuad;
        const std::uint32_t right[] = {words[0], words[kQuad]};
        Card::template multiply_add<T>(sums.values + 4 * eight, b_.words + 4 * strip, right);
      }
    }
  }

  const SkinnyMatmul& job_;
  const Work& work_;
  int run_;
  int first_row_;
  int rows_;  // From there to the end of the chunk.
  int chunk_number_;
  int part_ = 0;
  int part_start_ = 0;
  int first_;  // This warp's first output, in the part.
  Partials own_;
  Partials u_;
  Operand<kSide> b_;
  ByRow biases_{};
};

template <typename Card, typename T, typename How>
__global__ void __maxnreg__(How::kRegisters)
    skinny_finish_kernel(const __grid_constant__ SkinnyMatmul job,
                         const __grid_constant__ Work work, int rounds) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    using Own = Side<Card, T, How>;
    admit_next_kernel();
    const int number = blockIdx.y * How::kRows / work.chunk_rows;
    if (number >= work.chunks()) return;
    const Chunk chunk = work.chunk(number);
    if (Own::skipped_rows(work) >= chunk.rows) return;
    Own side(job, work, chunk, number);
    await_earlier_kernels();

    typename Own::Sums sums = side.compute(rounds);
    if (job.gated) {
      // Both are rounded first, as they are in training.
      __shared__ T ups[Own::Sums::kCount][kWarps * kWarp];
      sums.update([&](float sum, int i) {
        if (threadIdx.y == 1) ups[i][threadIdx.x] = static_cast<T>(sum);
        return float{static_cast<T>(sum)};
      });
      __syncthreads();
      if (threadIdx.y == 1) return;
      sums.update([&](float gate, int i) {
        return activate<true>(job.activation, gate).value * float{ups[i][threadIdx.x]};
      });
    }
    side.write(sums);
  } else {
    __trap();
  }
}

}  // namespace

void finish(const SkinnyMatmul& job, const Work& work, int capability, Stream stream) {
  const unsigned sides = job.gated ? 2 : 1;
  unsigned across = 0;
  int rounds = 0;
  for (const SkinnyPart& part : job.parts) {
    across += ceiling(part.outputs, kSide);
    if (part.ranks > 0)
      rounds = std::max(rounds, ceiling(part.first_rank + part.ranks - first_rank_of(part), kSide));
  }
  const int chunks = SkinnyTiling(job).most_chunks;
  on_card(job.input.type, capability, [&]<typename Card, typename T> {
    const auto start = [&]<typename How>(How /*how*/) {
      const dim3 blocks(across / sides, chunks * work.chunk_rows / How::kRows);
      start_overlapping(skinny_finish_kernel<Card, T, How>, {blocks, dim3(kWarps * kWarp, sides)},
                        stream, job, work, rounds);
    };
    // With few tiles, many thread blocks have had a part in each.
    if (2 * chunks * work.base.tiles < work.base.blocks && work.chunk_rows <= 64)
      return start(Loading<8, 8, 8, 120>());
    work.chunk_rows == 8 ? start(Loading<8, 2, 2, 64>()) : start(Loading<32, 2, 1, 96>());
  });
}

}  // namespace ftune::kernels::skinny
