#include "tensor/split_master.hpp"

#include <cstdint>

namespace ftune {
namespace {

Tensor bits_of(const Tensor& numbers) { return numbers.to(at::kFloat).view(at::kInt); }

}  // namespace

void split_master(const Tensor& master, const Tensor& value, const Tensor& remainder) {
  value.copy_(master);
  if (master.scalar_type() == at::kBFloat16) {
    remainder.zero_();
  } else {
    remainder.copy_((bits_of(master) - bits_of(value)).clamp_max_(INT16_MAX));
  }
}

Tensor join_master(const Tensor& value, const Tensor& remainder) {
  return bits_of(value).add_(remainder).view(at::kFloat);
}

}  // namespace ftune
