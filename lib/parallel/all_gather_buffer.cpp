#include "parallel/all_gather_buffer.hpp"

#include <algorithm>
#include <numeric>

#include <ATen/ops/empty.h>

#include "kernels/code_book.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kAlignment = 512;  // As the allocator's, so that kernels run alike.

std::int64_t row_elements(at::IntArrayRef shape) { return c10::multiply_integers(shape.slice(1)); }

std::int64_t rows_each(at::IntArrayRef shape, std::int64_t ranks) {
  constexpr std::int64_t kBlock = kernels::kDynamicBlock;
  return round_up(round_up(shape.front(), ranks) / ranks,
                  kBlock / std::gcd(kBlock, row_elements(shape)));
}

std::vector<std::int64_t> with_rows(const Tensor& tensor, std::int64_t rows) {
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape.front() = rows;
  return shape;
}

std::int64_t bytes_of_rows(const Tensor& tensor, std::int64_t rows) {
  return rows * row_elements(tensor.sizes()) * tensor.element_size();
}

}  // namespace

Tile rows_of_rank(at::IntArrayRef shape, const RankInfo& rank_info) {
  const std::int64_t each = rows_each(shape, rank_info.ranks);
  const std::int64_t first = std::min(rank_info.rank * each, shape.front());
  return {first, std::min(each, shape.front() - first)};
}

Tensor AllGatherBuffer::Piece::in(const Tensor& shard_buffers) const {
  return shard_buffers.narrow(1, offset, bytes_of_rows(whole, rows_each))
      .view(whole.scalar_type())
      .unflatten(1, with_rows(whole, rows_each));
}

Tensor AllGatherBuffer::Piece::own_in(const Tensor& shard_buffer) const {
  return in(shard_buffer.unsqueeze(0))[0].narrow(0, 0, own.size(0));
}

void AllGatherBuffer::Piece::match(const Tensor& shard_buffers,
                                   void (*visit)(const Tensor&, const Tensor&)) const {
  const Tensor by_rank = in(shard_buffers);
  const std::int64_t full = whole.size(0) / rows_each;
  const std::int64_t rest = whole.size(0) % rows_each;
  if (full > 0) {
    visit(whole.narrow(0, 0, full * rows_each).unflatten(0, {full, rows_each}),
          by_rank.narrow(0, 0, full));
  }
  if (rest > 0) visit(whole.narrow(0, full * rows_each, rest), by_rank[full].narrow(0, 0, rest));
}

AllGatherBuffer::AllGatherBuffer(const RankInfo& rank_info, Units units, at::Device device)
    : rank_info_(rank_info),
      memory_(at::empty({0}, at::dtype(at::kByte).device(device))),
      units_(units.count()) {}

// Views share the storage and not its address, so they follow it when it grows.
Tensor AllGatherBuffer::new_view(std::int64_t unit, at::IntArrayRef shape, at::ScalarType type) {
  const auto size =
      c10::multiply_integers(shape) * static_cast<std::int64_t>(at::elementSize(type));
  const std::int64_t first = units_[unit].gathered_bytes;
  const std::int64_t end = units_[unit].gathered_bytes += round_up(size, kAlignment);
  if (end > bytes()) memory_.resize_({end});
  return memory_.narrow(0, first, size).view(type).view(shape);
}

Tensor AllGatherBuffer::split(std::int64_t unit, const Tensor& view) {
  Unit& into = units_[unit];
  const Piece& piece = into.pieces.emplace_back(
      view, view.new_empty(with_rows(view, rows_of_rank(view.sizes(), rank_info_).rows)),
      rows_each(view.sizes(), rank_info_.ranks), into.shard_bytes);
  into.shard_bytes += bytes_of_rows(view, piece.rows_each);
  return piece.own;
}

std::int64_t AllGatherBuffer::largest_shard() const {
  return std::ranges::max_element(units_, {}, &Unit::shard_bytes)->shard_bytes;
}

void AllGatherBuffer::write_shard(std::int64_t unit, const Tensor& shard_buffer) const {
  for (const Piece& piece : units_[unit].pieces) piece.own_in(shard_buffer).copy_(piece.own);
}

// What lies between the pieces, such as the rest of a LoRA border, is zero.
void AllGatherBuffer::fill_from(std::int64_t unit, const Tensor& shard_buffers) const {
  memory_.narrow(0, 0, units_[unit].gathered_bytes).zero_();
  for (const Piece& piece : units_[unit].pieces)
    piece.match(shard_buffers, [](const Tensor& whole, const Tensor& sent) { whole.copy_(sent); });
}

void AllGatherBuffer::empty_into(std::int64_t unit, const Tensor& shard_buffers) const {
  for (const Piece& piece : units_[unit].pieces)
    piece.match(shard_buffers, [](const Tensor& whole, const Tensor& sent) { sent.copy_(whole); });
  memory_.narrow(0, 0, units_[unit].gathered_bytes).zero_();
}

void AllGatherBuffer::add_shard(std::int64_t unit, const Tensor& shard_buffer) const {
  for (const Piece& piece : units_[unit].pieces) piece.own.add_(piece.own_in(shard_buffer));
}

}  // namespace ftune
