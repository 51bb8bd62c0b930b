// What a rollout is asked for, and what it gives.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/random.hpp"

namespace ftune {

// The filters apply in the order of their fields, as in transformers.
struct Sampling {
  std::int64_t max_new_tokens = 0;
  double temperature = 1;  // 0 always takes the likeliest token.
  std::int64_t top_k = 0;  // Off unless it is positive.
  double top_p = 1;
  double min_p = 0;
  std::vector<std::int32_t> stop_ids;
  std::vector<std::string> stop_strings;  // Sought in a completion's text.
  bool include_stop = false;              // Whether the text keeps the stop string.
  bool shows_special = false;             // Whether it keeps special tokens.
  bool survives_faults = false;  // Whether logits that aren't finite end only their completion.
};

// `count` completions of one prompt. Member m samples from `key.with(first + m)`, by position.
struct Request {
  std::vector<std::int32_t> prompt;
  std::int64_t count = 1;
  RandomKey key{0};
  std::int64_t first = 0;
};

struct Completion {
  // As they were sampled, up to and including a stop id or the token that completed a stop string.
  std::vector<std::int32_t> ids;
  // Of logits / temperature, before the filters; at temperature 0, of the logits themselves. The
  // last is NaN if its logits weren't finite.
  std::vector<float> log_probabilities;
  bool finished = false;  // Whether it stopped, rather than being cut off.
  // Without a stop id or what follows a stop string. Empty without a tokenizer.
  std::string text;
};

}  // namespace ftune
