// Adding to a matrix's gradient, which may be held in bf16. There, each contribution is summed in
// fp32 scratch memory and then added with one stochastic rounding, so that however small it is
// beside the sum, it counts in full on average.
#pragma once

#include <functional>

#include "tensor/parameter.hpp"

namespace ftune::ops {

// sum += scale · left · right
void add_product(const GradientSum& sum, const Tensor& left, const Tensor& right, double scale = 1);

// sum[indices[i]] += scale · rows[i]
void add_to_rows(const GradientSum& sum, const Tensor& indices, const Tensor& rows, double scale);

// sum += whatever `add` adds to the fp32 tensor of that shape which it is given.
void add_computed(const GradientSum& sum, const std::function<void(const Tensor&)>& add);

}  // namespace ftune::ops
