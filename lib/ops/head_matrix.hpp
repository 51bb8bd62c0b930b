// Tensors [tokens, heads, head_size], whose heads and rows may be any distance apart, for kernels.
#pragma once

#include <algorithm>

#include "kernels/head_matrix.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {

// [tokens, heads · head_size], of heads with no gap between them.
inline Tensor side_by_side(const Tensor& heads) { return heads.view({heads.size(0), -1}); }

inline kernels::HeadMatrix head_matrix(const Tensor& heads) {
  kernels::HeadMatrix all{matrix(heads.select(1, 0)), static_cast<int>(heads.size(2)),
                          static_cast<int>(heads.stride(1))};
  all.columns *= heads.size(1);
  return all;
}

inline bool heads_are_packable(std::initializer_list<Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor& heads) {
    return packable({heads}) && heads.stride(1) % kernels::kPack == 0;
  });
}

}  // namespace ftune::ops
