#pragma once

#include <cstdint>
#include <vector>

#include "parallel/exchange.hpp"
#include "support/launcher.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// A rank's rows of a tensor. Shards end between the 256-element blocks of 8-bit moments, so a
// checkpoint's state means the same under any number of ranks. The last ranks may get none.
Tile rows_of_rank(at::IntArrayRef shape, const RankInfo& rank_info);

// Memory that holds one FSDP unit at a time, unsharded. A model block is built on views of it, and
// so computes as it would on one rank; of each tensor, a rank keeps only its own rows for good.
//
// A unit travels as a shard buffer from each rank, with that rank's rows of all its tensors:
//
//     own rows ⇄ shard buffer ⇄ (collective) ⇄ shard buffers [ranks, bytes] ⇄ all-gather buffer
class AllGatherBuffer {
 public:
  AllGatherBuffer(const RankInfo& rank_info, Units units, at::Device device);

  // While the model is built: an uninitialised view, and this rank's uninitialised rows of it or of
  // a part of it.
  Tensor new_view(std::int64_t unit, at::IntArrayRef shape, at::ScalarType type);
  Tensor split(std::int64_t unit, const Tensor& view);

  std::int64_t bytes() const { return memory_.numel(); }
  std::int64_t shard_bytes(std::int64_t unit) const { return units_[unit].shard_bytes; }
  std::int64_t largest_shard() const;

  // For the weights' all-gather.
  void write_shard(std::int64_t unit, const Tensor& shard_buffer) const;
  void fill_from(std::int64_t unit, const Tensor& shard_buffers) const;
  // For the gradients' reduce-scatter. The first leaves the all-gather buffer zero.
  void empty_into(std::int64_t unit, const Tensor& shard_buffers) const;
  void add_shard(std::int64_t unit, const Tensor& shard_buffer) const;

  void clear() const { memory_.zero_(); }

 private:
  struct Piece {
    Tensor whole;
    Tensor own;
    std::int64_t rows_each;
    std::int64_t offset;  // In a shard buffer.

    // [ranks, rows_each, ...]
    Tensor in(const Tensor& shard_buffers) const;
    Tensor own_in(const Tensor& shard_buffer) const;
    // Gives `visit` matching views of `whole` and of `shard_buffers`.
    void match(const Tensor& shard_buffers, void (*visit)(const Tensor&, const Tensor&)) const;
  };
  struct Unit {
    std::vector<Piece> pieces;
    std::int64_t gathered_bytes = 0;
    std::int64_t shard_bytes = 0;
  };

  RankInfo rank_info_;
  Tensor memory_;
  std::vector<Unit> units_;
};

}  // namespace ftune
