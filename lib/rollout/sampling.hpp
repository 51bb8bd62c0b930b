// What a rollout is asked for, and what it gives.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/picture.hpp"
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
  std::vector<Picture> pictures;  // The prompt's. Its last token is of none.
};

struct Completion {
  // As they were sampled, up to and including a stop id or the token that completed a stop string.
  std::vector<std::int32_t> ids;
  // Of logits / temperature, before the filters; at temperature 0, of the logits themselves. The
  // last is NaN if its logits weren't finite. Ids that were given have none.
  std::vector<float> log_probabilities;
  bool finished = false;  // Whether it stopped, rather than being cut off.
  // Without a stop id or what follows a stop string. Empty without a tokenizer.
  std::string text;
  // Empty unless it has had an answer. Then `text` and `finished` are those of its last turn, and
  // this is 1 for each of `ids` that was sampled, and 0 for each that was given.
  std::vector<std::uint8_t> is_sampled;
};

// The other side of a conversation, whose answers let completions go on after a stop id.
struct Partner {
  // Is told of each turn that ends with a stop id, and says whether it means to answer. It should
  // not wait.
  std::function<bool(std::int64_t request, std::int64_t member, const Completion&)> hear;
  // Waits for that answer: ids to append, within `max_new_tokens`. With none, the completion ends.
  std::function<std::vector<std::int32_t>(std::int64_t request, std::int64_t member)> answer;
  // An answer is asked for once the others have taken this many steps, or can take none. Time has
  // no say in it, so neither has it in any bit of the results.
  std::int64_t overlap = 0;
};

}  // namespace ftune
