#include "optim/moment.hpp"

#include "ops/block_codes.hpp"
#include "ops/rounding.hpp"
#include "support/random.hpp"
#include "tensor/transfer.hpp"

namespace ftune::optim {
namespace {

using kernels::kDynamicBlock;

at::ScalarType type_for(const TrainedTensor& tensor) {
  const MomentStorage storage = Moment::storage_for(tensor);
  if (storage == MomentStorage::eight_bits) return at::kByte;
  return storage == MomentStorage::bf16 ? at::kBFloat16 : at::kFloat;
}

std::int64_t blocks_for(const TrainedTensor& tensor) {
  return round_up(tensor.value.numel(), kDynamicBlock) / kDynamicBlock;
}

const kernels::DynamicBook& book_of(Moment::Kind kind) {
  return kind == Moment::Kind::mean ? kernels::kSignedBook : kernels::kUnsignedBook;
}

}  // namespace

// Under a scale of zero, any code is zero.
Moment::Moment(const TrainedTensor& tensor, Kind kind)
    : kind_(kind),
      key_(RandomKey().with(kind == Kind::mean ? "mean" : "square").with(tensor.name).value()),
      offset_(tensor.offset()) {
  const Tensor& value = tensor.value;
  const at::TensorOptions options = value.options().dtype(type_for(tensor));
  values_ = tensor.moments_on_host ? empty_on_host(value.sizes(), options).zero_()
                                   : value.new_zeros(value.sizes(), options);
  if (options.dtype() == at::kByte) scales_ = value.new_zeros({blocks_for(tensor)}, at::kFloat);
}

// As in bitsandbytes, small tensors have too little to save by 8 bits.
MomentStorage Moment::storage_for(const TrainedTensor& tensor) {
  if (tensor.eight_bit && c10::multiply_integers(whole_shape(tensor.value, tensor.shard)) >= 4096)
    return MomentStorage::eight_bits;
  return tensor.bf16_moments ? MomentStorage::bf16 : MomentStorage::fp32;
}

std::int64_t Moment::value_bytes(const TrainedTensor& tensor) {
  return tensor.value.numel() * static_cast<std::int64_t>(c10::elementSize(type_for(tensor)));
}

std::int64_t Moment::scale_bytes(const TrainedTensor& tensor) {
  return type_for(tensor) == at::kByte ? 4 * blocks_for(tensor) : 0;
}

kernels::Moment Moment::pointers() const {
  return {values_.data_ptr(), eight_bit() ? scales_.data_ptr<float>() : nullptr, key_};
}

Tensor Moment::read() const {
  return eight_bit() ? ops::decode_blocks(values_, scales_, book_of(kind_).values)
                     : values_.to(at::kFloat);
}

void Moment::write(const Tensor& numbers, std::int64_t updates) const {
  if (eight_bit()) {
    ops::encode_blocks(
        numbers, kDynamicBlock, values_, scales_,
        [&book = book_of(kind_)](float share) { return book.nearest_of_same_sign(share); });
  } else if (values_.scalar_type() == at::kBFloat16) {
    ops::round_stochastically(values_, numbers, kernels::random_bits(key_, updates), offset_);
  } else {
    values_.copy_(numbers);
  }
}

}  // namespace ftune::optim
