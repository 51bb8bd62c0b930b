// The partial sums of a skinny product, on wgmma and TMA.
//
// A thread block has an SM's shared memory to itself, as a ring of steps. One warp fills it with
// weights, and starts before the input is even computed; another adds the input. Two warpgroups
// multiply 64 outputs each. Memory bandwidth is the bound, but for weights in four bits: those are
// unpacked in registers, and looking their codes up in shared memory is the bound then.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/code_book.hpp"
#include "kernels/skinny/work.cuh"
#include "kernels/tiles/wgmma.cuh"

namespace ftune::kernels::skinny {
namespace {

// A team of two warpgroups multiplies a tile. Unpacking takes more warps to hide its latency, so
// while their sums are few, two teams share each step's columns.
constexpr int teams_for(WeightFormat format, int rows) {
  return format == WeightFormat::four_bit && rows <= 32 ? 2 : 1;
}
constexpr int kTeamThreads = kTileStrips * kWarp;

// The warps that follow the teams.
enum Feeder : int { kWeightWarp, kInputWarp, kFirstScaleWarp };
constexpr int kScaleWarps = kTileOutputs / kWarp;
constexpr int kRoomBytes = 194 << 10;  // The rest is for the kernels that wait beside this one.
constexpr int kPanelBytes = 128;

constexpr int threads_for(WeightFormat format, int rows) {
  const int feeders = kFirstScaleWarp + (format == WeightFormat::four_bit ? kScaleWarps : 0);
  return teams_for(format, rows) * kTeamThreads + feeders * kWarp;
}

template <int kThreads>
__device__ void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// All are of bytes: [runs, rows, bytes of a row].
struct TermMaps {
  CUtensorMap input;
  CUtensorMap weights;
};
struct Maps {
  TermMaps base;
  TermMaps adapter;
  bool reads_once;  // Whether no weight is read for two chunks.
};

struct Corner {
  int byte;
  int row;
  int run;
};

// What is read only once shouldn't push activations and code out of the L2 cache.
__device__ std::uint64_t cache_policy(bool reads_once) {
  std::uint64_t policy;
  if (reads_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

template <typename Box>
__device__ void fetch(Box& box, const void* map, Corner corner, Barrier& filled,
                      std::uint64_t policy) {
  filled.announce(sizeof(box));
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(&box)),
      "l"(map), "r"(corner.byte), "r"(corner.row), "r"(corner.run), "r"(filled.address()),
      "l"(policy)
      : "memory");
}

// sums += left · rightᵀ, over 32 bytes of `right`. `left` is a descriptor, or four words.
// clang-format off
#define FTUNE_SUMS_N8 "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define FTUNE_NAMES_N8 "%0, %1, %2, %3"
#define FTUNE_FP8_WGMMA(n, rest) \
  if constexpr (kColumns == n) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" FTUNE_NAMES_N##n "}, " \
                 rest ", 1, 1, 1;" : FTUNE_SUMS_N##n : "l"(left), "l"(right))
// clang-format on
template <typename T, int kColumns>
__device__ void add_product(Strip<kColumns>& sums, std::uint64_t left, std::uint64_t right) {
  float* const d = sums.values;
  if constexpr (sizeof(T) == 1) {
    FTUNE_FP8_WGMMA(8, "%4, %5");
    FTUNE_FP8_WGMMA(32, "%16, %17");
    FTUNE_FP8_WGMMA(64, "%32, %33");
  } else if constexpr (kColumns == 8) {
    FTUNE_WGMMA(8, "%4, %5, 1, 1, 1, 0, 0", "l"(left), "l"(right));
  } else {
    wgmma<T, true>(sums, left, right);
  }
}

template <typename T, int kColumns>
__device__ void add_product(Strip<kColumns>& sums, const std::uint32_t* left, std::uint64_t right) {
  float* const d = sums.values;
#define FTUNE_OPERANDS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
  FTUNE_WGMMA(8, "{%4, %5, %6, %7}, %8, 1, 1, 1, 0", FTUNE_OPERANDS);
  FTUNE_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", FTUNE_OPERANDS);
  FTUNE_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", FTUNE_OPERANDS);
  FTUNE_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", FTUNE_OPERANDS);
#undef FTUNE_OPERANDS
}

// Weights in 16 bits or in FP8, which wgmma reads where TMA leaves them.
template <typename Stored, int kRows>
struct Direct {
  static constexpr bool kUnpacks = false;
  static constexpr int kTeams = 1;

  struct Stage {
    PanelTile<kTileOutputs, kPanelColumns> weights;
    PanelTile<kRows, kPanelColumns> input;
  };
  static constexpr int kSlots = kRoomBytes / sizeof(Stage);

  __device__ void add_step(Strip<kRows>& sums, const Stage& stage) const {
    const Place left(stage.weights, threadIdx.x / kGroupThreads * kGroupRows);
    const Place right(stage.input);
    pin(sums);
    begin_product();
#pragma unroll
    for (int k = 0; k < kPanelColumns; k += 16)
      add_product<Stored>(sums, left.descriptor(0, k), right.descriptor(0, k));
    end_product();
    await_products<0>(sums);
  }

  Stage stages[kSlots];
  Ring<kSlots> ring;
  Barrier landed[kSlots];  // The weights have one of their own.
};

// By its address, which then takes one instruction to find.
__device__ float2 load_pair(std::uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address));
  return pair;
}

// The weights are rounded exactly as four_bit.cu rounds them, so sampling sees the matrix that
// training does. A byte of codes is just the two columns that wgmma wants in a word.
template <typename T, int kRows>
struct Unpacked {
  static constexpr bool kUnpacks = true;
  static constexpr int kTeams = teams_for(WeightFormat::four_bit, kRows);
  static constexpr int kColumns = step_columns(WeightFormat::four_bit);
  static constexpr int kPacks = kColumns / 2 / sizeof(uint4);
  static constexpr int kCopies = 16;  // Of the table, so that no two lanes meet in a bank.

  struct Stage {
    PanelTile<kRows, kColumns> input;
    uint4 weights[kTileOutputs][kPacks];  // Pack p of row r lies at p ^ (r / 2 % 4).
    float2 scales[2][kTileOutputs];       // One for each pack.
  };
  using Table = float2[256][kCopies];
  using Handover = float[kTeams == 2 ? Strip<kRows>::kCount : 1][kTeamThreads];
  static constexpr int kSlots =
      std::max<int>(4, (kRoomBytes - sizeof(Table) - sizeof(Handover)) / sizeof(Stage));

  __device__ static int team() { return threadIdx.x / kTeamThreads; }

  __device__ void fill_table(const float* table) {
    static_assert(kTeamThreads == 256);
    const int byte = threadIdx.x % kTeamThreads;
    const float2 pair{table[byte / 16], table[byte % 16]};
    for (int i = team(); i < kCopies; i += kTeams) pairs[byte][(byte + i) % kCopies] = pair;
    meet<kTeams * kTeamThreads>();
  }

  // Gives the first team the sums of both.
  __device__ void join(Strip<kRows>& sums) {
    const auto own = [&](int i) -> float& { return handover[i][threadIdx.x % kTeamThreads]; };
    meet<2 * kTeamThreads>();
    if (team() == 1) sums.update([&](float sum, int i) { return own(i) = sum; });
    meet<2 * kTeamThreads>();
    if (team() == 0) sums.update([&](float sum, int i) { return sum + own(i); });
  }

  // Of the columns from `first` on.
  __device__ Operand<kFourBitUnit> unpack(const Stage& stage, int first) const {
    const std::uint32_t own_table = shared_address(&pairs[0][lane_index() % kCopies]);
    const unsigned own_byte = 0x4440 + lane_index() % kQuad;
    Operand<kFourBitUnit> weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % kTeamThreads / kWarp * kStripRows + strip_row(half);
      const float2 scales = stage.scales[first / kFourBitUnit][row];
#pragma unroll
      for (int pack = 0; pack < 2; ++pack) {
        const uint4 codes = stage.weights[row][(first / 32 + pack) ^ (strip_row(0) / 2)];
        const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
        const float scale = pack == 0 ? scales.x : scales.y;
        Strip<16> values;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair =
              load_pair(own_table + __byte_perm(words[i], 0, own_byte) * sizeof(pairs[0]));
          values.values[2 * i] = pair.x * scale;
          values.values[2 * i + 1] = pair.y * scale;
        }
        const Operand<16> rounded = round_to<T>(values);
#pragma unroll
        for (int i = 0; i < 4; ++i) weights.words[8 * pack + 2 * i + half] = rounded.words[i];
      }
    }
    return weights;
  }

  __device__ void add_step(Strip<kRows>& sums, const Stage& stage) const {
    constexpr int kUnits = kColumns / kFourBitUnit / kTeams;
    const int first = kTeams == 2 ? team() * kFourBitUnit : 0;
    Operand<kFourBitUnit> weights[kUnits];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit)
      weights[unit] = unpack(stage, first + unit * kFourBitUnit);
    const Place right(stage.input, first / kPanelColumns * kRows);
    pin(sums);
    for (auto& unit : weights) pin(unit);
    begin_product();
#pragma unroll
    for (int k = 0; k < kUnits * kFourBitUnit; k += 16)
      add_product<T>(sums, weights[k / kFourBitUnit].words + k % kFourBitUnit / 4,
                     right.descriptor(0, k));
    end_product();
    await_products<0>(sums);
    for (auto& unit : weights) pin(unit);
  }

  Stage stages[kSlots];
  Table pairs;
  Handover handover;
  Ring<kSlots> ring;
  Barrier landed[kSlots];  // The weights have one of their own.
};

// While the kernels ahead still run, their loads would queue behind a whole ring of requests. So
// the first round keeps only a few in flight.
template <typename Memory>
__device__ void feed_weights(Memory& memory, const Share& share, const CUtensorMap& map,
                             bool reads_once) {
  constexpr int kRowBytes = sizeof(Memory::Stage::weights) / kTileOutputs;
  constexpr int kInFlight = (32 << 10) / (kTileOutputs * kRowBytes);
  const std::uint64_t policy = cache_policy(reads_once);
  const void* acquired = nullptr;
  Cursor cursor(memory.ring);
  int count = 0;
  share.for_tiles([&](const Tile& tile, int step, int end) {
    const void* own = &map;
    const int row = Memory::kUnpacks ? tile.first : tile.part_start + tile.first;
    const int run = Memory::kUnpacks ? 0 : tile.chunk.run;
    if constexpr (Memory::kUnpacks) {
      own = tile.packed(share.term).tensor_map;
      if (own != acquired)
        asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(acquired = own)
                     : "memory");
    }
#pragma unroll 1
    for (; step < end; ++step, ++count) {
      if (count >= kInFlight && count < Memory::kSlots) memory.landed[count - kInFlight].wait(0);
      const int slot = cursor.next_empty();
      fetch(memory.stages[slot].weights, own, {step * kRowBytes, row, run}, memory.landed[slot],
            policy);
      memory.landed[slot].arrive();
    }
  });
}

template <typename Memory>
__device__ void feed_input(Memory& memory, const Share& share, const CUtensorMap& map) {
  const std::uint64_t policy = cache_policy(/*reads_once=*/false);
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
  Cursor cursor(memory.ring);
  share.for_tiles([&](const Tile& tile, int step, int end) {
    await_earlier_kernels();
#pragma unroll 1
    for (; step < end; ++step) {
      const int slot = cursor.next_empty();
      auto& panels = memory.stages[slot].input.packs;
      constexpr int kPanels = Memory::kUnpacks ? 2 : 1;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        fetch(panels[panel], &map, {(step * kPanels + panel) * kPanelBytes, tile.chunk.first, 0},
              memory.ring.filled[slot], policy);
      }
      memory.ring.filled[slot].arrive();
    }
  });
}

// A thread takes a row. It waits long for its loads, so it makes those of several steps at once.
template <typename Memory>
__device__ void feed_scales(Memory& memory, const Share& share, int row) {
  constexpr int kSteps = 6;
  constexpr int kUnits = 2 * kSteps;
  const unsigned inputs = share.work.inputs;
  Cursor cursor(memory.ring);
  share.for_tiles([&](const Tile& tile, int step, int end) {
    const PackedPart& part = tile.packed(share.term);
    const unsigned start = (tile.first + min(row, tile.outputs - 1)) * inputs;
    const int bits = part.block_bits;
    const void* const stored = part.scales;
    const float* const maxima = part.group_maxima;
    const float* const table = part.scale_table;
    const float offset = maxima != nullptr ? __ldg(part.offset) : 0;
    for (; step < end; step += kSteps) {
      const auto block_of = [&](int unit) {
        return (start + min((2 * step + unit) * kFourBitUnit, inputs - kFourBitUnit)) >> bits;
      };
      const auto nested = [&](unsigned block) {
        const float share = __ldg(table + __ldg(static_cast<const std::uint8_t*>(stored) + block));
        return __fmul_rn(share, __ldg(maxima + block / kDynamicBlock)) + offset;
      };
      float2 scales[kUnits];
      if (maxima == nullptr) {
#pragma unroll
        for (int i = 0; i < kUnits; ++i)
          scales[i].x = scales[i].y = __ldg(static_cast<const float*>(stored) + block_of(i));
      } else {
#pragma unroll
        for (int i = 0; i < kUnits; ++i) scales[i].x = scales[i].y = nested(block_of(i));
      }
      if (1 << bits < kFourBitUnit) {
#pragma unroll
        for (int i = 0; i < kUnits; ++i) scales[i].y = nested(block_of(i) + 1);
      }
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (step + i == end) break;
        const int slot = cursor.next_empty();
        memory.stages[slot].scales[0][row] = scales[2 * i];
        memory.stages[slot].scales[1][row] = scales[2 * i + 1];
        __syncwarp();
        if (lane_index() == 0) memory.ring.filled[slot].arrive();
      }
    }
  });
}

template <int kRows, typename Memory>
__device__ void multiply_steps(Memory& memory, const Share& share) {
  if constexpr (Memory::kUnpacks) memory.fill_table(share.term.packed->table);
  Cursor cursor(memory.ring);
  int count = 0;
  share.for_tiles([&](const Tile& tile, int step, int end) {
    Strip<kRows> sums{};
    await_earlier_kernels();
#pragma unroll 1
    for (; step < end; ++step, ++count) {
      const int slot = cursor.next_filled();
      memory.landed[slot].wait(count / Memory::kSlots % 2);
      memory.add_step(sums, memory.stages[slot]);
      cursor.release(slot);
    }
    if constexpr (Memory::kTeams == 2) memory.join(sums);
    share.write(tile, sums);
  });
}

template <typename Memory, int kRows>
__device__ void take(const Share& share, const TermMaps& maps, bool reads_once, int first_feeder) {
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<Memory*>(bytes);
  if (threadIdx.x == 0) {
    memory.ring.initialize(Memory::kUnpacks ? 1 + kScaleWarps : 1, Memory::kTeams * kTileStrips);
    for (Barrier& barrier : memory.landed) barrier.initialize(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / kWarp);
  const int feeder = warp - first_feeder;
  if (warp < Memory::kTeams * kTileStrips) {
    multiply_steps<kRows>(memory, share);
  } else if (feeder == kWeightWarp) {
    if (lane_index() == 0) feed_weights(memory, share, maps.weights, reads_once);
  } else if (feeder == kInputWarp) {
    if (lane_index() == 0) feed_input(memory, share, maps.input);
  } else if constexpr (Memory::kUnpacks) {
    feed_scales(memory, share, (feeder - kFirstScaleWarp) * kWarp + lane_index());
  }
}

template <typename T, WeightFormat kFormat, int kRows>
using MemoryFor = std::conditional_t<
    kFormat == WeightFormat::four_bit, Unpacked<T, kRows>,
    Direct<std::conditional_t<kFormat == WeightFormat::fp8, std::uint8_t, T>, kRows>>;

// With few registers, the next kernels can wait on the same SM.
template <typename T, WeightFormat kFormat, int kRows>
__global__ void __maxnreg__(kFormat == WeightFormat::four_bit && kRows > 32 ? 128 : 64)
    skinny_hopper_kernel(const __grid_constant__ Work work, const __grid_constant__ Maps maps) {
  constexpr int kFirstFeeder = teams_for(kFormat, kRows) * kTileStrips;
  work.begin();
  const int block = blockIdx.x;
  if (block < work.adapter.blocks) {
    take<Direct<T, kRows>, kRows>({work, work.adapter, block}, maps.adapter, maps.reads_once,
                                  kFirstFeeder);
  } else {
    take<MemoryFor<T, kFormat, kRows>, kRows>({work, work.base, block - work.adapter.blocks},
                                              maps.base, maps.reads_once, kFirstFeeder);
  }
}

struct Extent {
  int64_t bytes;
  int64_t rows;
  int64_t runs = 1;
};

CUtensorMap map_of(const Matrices& matrices, Extent whole, Extent box) {
  const auto wide = [](int64_t count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t sizes[]{wide(whole.bytes), wide(whole.rows), wide(whole.runs)};
  const cuuint64_t strides[]{
      wide(matrices.stride),
      wide(whole.runs > 1 ? matrices.run_stride : matrices.stride * whole.rows)};
  const cuuint32_t sides[]{static_cast<cuuint32_t>(box.bytes), static_cast<cuuint32_t>(box.rows),
                           1};
  return encode_map(
      CU_TENSOR_MAP_DATA_TYPE_UINT8, const_cast<void*>(matrices.data), sizes, strides, sides,
      box.bytes == kPanelBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

TermMaps maps_of(const SkinnyMatmul& job, const Work& work, const Term& term, int element_bytes) {
  const int64_t bytes = int64_t{job.inputs} * element_bytes;
  TermMaps maps{map_of(term.input, {bytes, job.rows}, {kPanelBytes, work.chunk_rows})};
  if (term.weights.data != nullptr) {
    const int outputs = std::reduce(std::begin(term.outputs), std::end(term.outputs));
    maps.weights =
        map_of(term.weights, {bytes, outputs, std::max(job.runs, 1)}, {kPanelBytes, kTileOutputs});
  }
  return maps;
}

}  // namespace

void multiply_on_hopper(const SkinnyMatmul& job, Work& work, Stream stream) {
  const unsigned blocks = deal(job, work, 1);
  const Maps maps{maps_of(job, work, work.base, job.format == WeightFormat::fp8 ? 1 : 2),
                  maps_of(job, work, work.adapter, 2), job.runs > 0 || job.rows <= work.chunk_rows};
  const auto start = [&]<typename T> {
    for_shape(job, work, [&]<WeightFormat kFormat, int kRows> {
      const int bytes = std::max(sizeof(MemoryFor<T, kFormat, kRows>), sizeof(Direct<T, kRows>));
      const auto kernel = skinny_hopper_kernel<T, kFormat, kRows>;
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
      start_overlapping(kernel, {blocks, threads_for(kFormat, kRows), bytes}, stream, work, maps);
    });
  };
  job.input.type == Type::bf16 ? start.template operator()<__nv_bfloat16>()
                               : start.template operator()<__half>();
}

}  // namespace ftune::kernels::skinny

void ftune::kernels::map_codes(PackedPart& part, std::int64_t rows, std::int64_t columns) {
  using namespace skinny;
  const CUtensorMap map = map_of({part.codes, columns / 2}, {columns / 2, rows},
                                 {step_columns(WeightFormat::four_bit) / 2, kTileOutputs});
  static_assert(sizeof(map) == sizeof(part.tensor_map));
  std::memcpy(part.tensor_map, &map, sizeof(map));
}
