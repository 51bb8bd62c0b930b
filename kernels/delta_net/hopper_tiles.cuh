// The tiles of tiles.cuh on Hopper, where TMA moves them and a warpgroup multiplies by wgmma.
#pragma once

#include "kernels/delta_net/tiles.cuh"
#include "kernels/tiles/wgmma.cuh"

namespace ftune::kernels::scan::delta {

// Orders this thread's writes to shared memory before what TMA does there after a barrier.
__device__ inline void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits until the stores that this thread has started have read their tiles.
__device__ inline void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int kSize>
class Panels : public PanelTile<kChunk, kSize> {
 public:
  // The next two are as in SharedTile.
  template <bool kTransposed>
  __device__ Operand<16> read(int row, int column, int lane_row, int lane_pack) const {
    Operand<16> block;
    load_matrices<kTransposed>(block.words, address_of(row, column, lane_row, lane_pack));
    return block;
  }

  __device__ void write(int row, const Operand<kSize>& strip) {
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < kSize; k += 16) {
      const std::uint32_t* const words = strip.words + k / 4;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(row, k, lane % 16, lane / 16)),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }

  // The strip's rows become the 16 columns from `column` on.
  __device__ void write_transposed(int column, const Operand<kChunk>& strip) {
    const int lane = lane_index();
#pragma unroll
    for (int k = 0; k < kChunk; k += 16) {
      const std::uint32_t* const words = strip.words + k / 4;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(k, column, lane % 8 + lane / 16 * 8, lane / 8 % 2)),
                   "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }

  // The reverse of `fetch`. Lane 0 starts it.
  __device__ void store(const CUtensorMap& map, Rows rows, int head) const {
    if (lane_index() != 0 || rows.count == 0) return;
#pragma unroll
    for (int panel = 0; panel < this->kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::
              "r"(shared_address(this->packs[panel])),
          "l"(&map), "r"(head * kSize + panel * kPanelColumns), "r"(kFar - rows.count),
          "r"(rows.first + rows.count), "r"(kFar)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

 private:
  __device__ std::uint32_t address_of(int row, int column, int lane_row, int lane_pack) const {
    const int swizzled = (lane_pack ^ (lane_row % 8)) ^ (column % kPanelColumns / kPack);
    return shared_address(&this->packs[0][lane_row][swizzled]) +
           (column / kPanelColumns * kChunk + row) * sizeof(this->packs[0][0]);
  }
};

template <typename Element>
struct HopperSetting {
  using Card = Ampere;  // For the gates.
  using T = Element;
  using Square = Panels<kChunk>;
  using Wide = Panels<kHead>;
};

// It waits for the result: memory is the bound, and other warpgroups fill the gaps.
template <typename S, As kAs, int kOuter, int kInner, int kSize>
static __device__ void add_product(Strip<kOuter>& sums, Operand<kInner> left,
                                   const Panels<kSize>& tile) {
  constexpr bool kTransposed = kAs == As::transposed || kAs == As::lower_transposed;
  const Place right(tile);
  pin(sums);
  pin(left);
  begin_product();
#pragma unroll
  for (int k = 0; k < kInner; k += 16) {
    wgmma<typename S::T, kTransposed>(
        sums, left.words + k / 4, kTransposed ? right.descriptor(0, k) : right.descriptor(k, 0));
  }
  end_product();
  await_products<0>(sums);
}

struct Maps {
  CUtensorMap convolved, scanned, inverses, scores, updates, states, state_gradients;
};

// One warp fills a slot. Each lane arrives when its gates have, and the first also for the tiles.
inline constexpr int kFillingArrivals = kWarp + 1;

__device__ inline void finish_filling(Barrier& filled) {
  filled.arrive_after_copies();
  if (lane_index() == 0) filled.arrive();
  __syncwarp();
}

}  // namespace ftune::kernels::scan::delta
