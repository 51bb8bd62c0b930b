#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

// Each filter works on what the one before it left, and keeps tokens that tie with its last.
struct Filters {
  float temperature = 1;   // 0 takes the first of the likeliest tokens.
  std::int64_t top_k = 0;  // Keeps this many of the likeliest, if it is positive.
  float top_p = 1;         // Keeps the fewest that have this much of the probability.
  float min_p = 0;         // Keeps those that are at least this share as likely as the likeliest.
};

// ops/sample.hpp says what the parts mean.
struct Sample {
  Matrix products;
  float scale;
  float cap;
  Filters filters;
  const std::int64_t* keys;
  const std::int64_t* counters;
  std::int64_t* ids;
  float* log_probabilities;
};
void sample(const Sample& job, Stream stream);

}  // namespace ftune::kernels
