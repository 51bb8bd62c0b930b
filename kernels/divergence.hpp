#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

struct Divergence {
  struct Logits {
    // [targets, vocabulary], as the product gave them. The vocabulary may have any size, but the
    // stride is a multiple of kPack.
    Matrix products;
    float scale;
    float cap;  // 0 for none.
  };
  static constexpr int kKept = 3;

  Logits student;
  Logits teacher;  // Of the same shape and type.
  float beta;
  float* scores;  // [targets]: the negated divergences.
  float* kept;    // [targets, kKept], between the two calls.
};
void divergence(const Divergence& job, Stream stream);

// Replaces the student's products with their gradient, given each score's: `token_gradients`,
// [targets].
void divergence_backward(const Divergence& job, const float* token_gradients, Stream stream);

}  // namespace ftune::kernels
