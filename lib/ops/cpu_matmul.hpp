// Products on the CPU. LibTorch gives those in fp32 to MKL, which leaves the AVX-512 of AMD's
// processors unused, and so reaches less than half of their speed.
#pragma once

#include "ops/matmul.hpp"

namespace ftune::ops {

// `matmul` for references, on any device, with all three of one type. It is `Tensor::addmm_`, or
// `blocked_matmul` where that is faster.
void plain_matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend = {});

// In fp32 on the CPU, with no empty matrix. No bit depends on the number of threads.
void blocked_matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend);

}  // namespace ftune::ops
