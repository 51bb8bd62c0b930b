#include "optim/moment.hpp"

#include "ops/block_codes.hpp"

namespace ftune::optim {
namespace {

using kernels::kDynamicBlock;

std::int64_t blocks_for(std::int64_t elements) {
  return round_up(elements, kDynamicBlock) / kDynamicBlock;
}

const kernels::DynamicBook& book_of(Moment::Storage storage) {
  return storage == Moment::Storage::signed_bytes ? kernels::kSignedBook : kernels::kUnsignedBook;
}

}  // namespace

// Under a scale of zero, any code is zero.
Moment::Moment(const Tensor& master, Storage storage)
    : storage_(storage),
      values_(master.new_zeros(master.sizes(), eight_bit() ? at::kByte : at::kFloat)),
      scales_(eight_bit() ? master.new_zeros({blocks_for(master.numel())}) : Tensor()) {}

std::int64_t Moment::bytes(std::int64_t elements, bool eight_bit) {
  return eight_bit ? elements + 4 * blocks_for(elements) : 4 * elements;
}

kernels::Moment Moment::pointers() const {
  return {values_.data_ptr(), eight_bit() ? scales_.data_ptr<float>() : nullptr};
}

Tensor Moment::read() const {
  return eight_bit() ? ops::decode_blocks(values_, scales_, book_of(storage_).values) : values_;
}

void Moment::write(const Tensor& numbers) const {
  if (eight_bit()) {
    ops::encode_blocks(
        numbers, kDynamicBlock, values_, scales_,
        [&book = book_of(storage_)](float share) { return book.nearest_of_same_sign(share); });
  } else {
    values_.copy_(numbers);
  }
}

}  // namespace ftune::optim
