#pragma once

#include "tensor/tensor.hpp"

namespace ftune::ops {

// Row i of the result is scale · table[indices[i]].
Tensor gather_rows(const Tensor& table, const Tensor& indices, double scale = 1);

// Its backward pass: table[indices[i]] += scale · rows[i], in the order of i.
void add_rows(const Tensor& table, const Tensor& indices, const Tensor& rows, double scale = 1);

// For the margins and borders of wide matrices, where ATen's copy goes an element at a time.
void copy_rows(const Tensor& to, const Tensor& from);

// to = fromᵀ, which ATen also copies an element at a time.
void copy_transposed(const Tensor& to, const Tensor& from);

// `rows` themselves if they have that type, and else a copy in scratch memory.
Tensor as_type(const Tensor& rows, at::ScalarType type);

// output = (first + second) · factor, rounded once. `output` may be either of the two. `second` and
// `factor`, which is fp32 [1], may be undefined. Some may be in fp32 and the others in fp16.
void scaled_sum(const Tensor& first, const Tensor& second, const Tensor& factor,
                const Tensor& output);

}  // namespace ftune::ops
