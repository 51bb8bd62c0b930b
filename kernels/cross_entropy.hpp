#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

struct CrossEntropy {
  // [targets, vocabulary], as the product gave them. The vocabulary may have any size, but the
  // stride is a multiple of kPack.
  Matrix products;
  float scale;
  float cap;                    // 0 for none.
  const std::int64_t* targets;  // [targets]
  float* log_probabilities;     // [targets]
  float* log_sum_exp;           // [targets]: kept between the two calls.
};
void log_probabilities(const CrossEntropy& job, Stream stream);

// Replaces the products with their gradient, given each log-probability's: `token_gradients`,
// [targets].
void log_probabilities_backward(const CrossEntropy& job, const float* token_gradients,
                                Stream stream);

}  // namespace ftune::kernels
