// Choosing each token's experts, and moving its copies there and back. ops/route.hpp says what the
// parts mean. Arrays are contiguous.
#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kMostExperts = 2048;
inline constexpr int kMostChosen = 32;  // Of experts for a token, and of groups.

struct Routing {
  std::int64_t experts = 0;
  std::int64_t chosen = 0;  // For each token.
  bool sigmoid = false;     // Scores each expert alone, rather than by a softmax.
  bool normalizes = false;  // Whether a token's weights sum to `scale`.
  double scale = 1;
  // Experts are chosen within the best `kept_groups`, by the sum of each one's two best scores.
  std::int64_t groups = 1;
  std::int64_t kept_groups = 1;
};

struct Route {
  Routing routing;
  std::int64_t tokens;
  float* scores;
  std::int64_t* experts;
  float* weights;
  std::int64_t* rows;
  std::int64_t* ends;
};

// `choice_bias` may be null.
void route(const float* logits, const float* choice_bias, const Route& taken, Stream stream);

struct RouteBackward {
  Route taken;
  const float* gate_gradients;
  const float* scores_gradient;  // Optional.
  Matrix logits_gradient;
};
void route_backward(const RouteBackward& job, Stream stream);

struct Copies {
  Route taken;
  bool weighted;
  Matrix by_token;
  Matrix by_row;
  float scale = 1;  // Of the sums that `combine` writes.
};
void spread(const Copies& job, Stream stream);
void combine(const Copies& job, Stream stream);

void row_dots(const Matrix& left, const Matrix& right, float* dots, Stream stream);

}  // namespace ftune::kernels
