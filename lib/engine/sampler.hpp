#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/model.hpp"
#include "support/random.hpp"

namespace ftune {

struct Sampling {
  std::int64_t max_new_tokens = 0;
  double temperature = 0;  // 0 always takes the likeliest token.
  std::vector<std::int32_t> stop_ids;
};

// Continues `prompt`, handing each new token to `emit`. A stop token is not handed over. Returns
// whether one ended the reply.
bool sample_reply(const Model& model, std::span<const std::int32_t> prompt,
                  const Sampling& sampling, RandomKey key,
                  const std::function<void(std::int32_t)>& emit);

}  // namespace ftune
