#include "data/replies.hpp"

#include <algorithm>

namespace ftune {
namespace {

// Equal ids may stand for different pictures. Nor can a picture be parted where sharing ends.
std::int64_t before_own_picture(std::int64_t prompt, const Example& one, const Example& other) {
  for (std::size_t i = 0; i < one.pictures.size() && one.pictures[i].begin < prompt; ++i) {
    const Picture& picture = one.pictures[i];
    const bool is_shared = i < other.pictures.size() &&
                           picture.digest == other.pictures[i].digest &&
                           picture.views == other.pictures[i].views;
    if (!is_shared || picture.end >= prompt) return std::max(picture.begin, 1);
  }
  return prompt;
}

// A template may word one prompt in two ways, as when only one of the replies has reasoning.
std::int64_t shared_prompt(const Example& chosen, const Example& rejected) {
  const std::int64_t equal =
      std::ranges::mismatch(chosen.ids, rejected.ids).in1 - chosen.ids.begin();
  const std::int64_t in_ids =
      std::clamp<std::int64_t>(equal, 1, std::min(prompt_length(chosen), prompt_length(rejected)));
  return before_own_picture(before_own_picture(in_ids, chosen, rejected), rejected, chosen);
}

}  // namespace

std::int64_t prompt_length(const Example& example) {
  return std::ranges::find(example.is_target, 1) - example.is_target.begin();
}

PairShape::PairShape(const Example& chosen, const Example& rejected)
    : prompt(shared_prompt(chosen, rejected)),
      tokens(std::ssize(chosen.ids) + std::ssize(rejected.ids) - prompt - 1) {}

std::int64_t longest_pair(const Dataset& pairs) {
  std::int64_t longest = 0;
  for (std::int64_t i = 0; i < pairs.size(); i += 2)
    longest = std::max(longest, PairShape(pairs[i], pairs[i + 1]).tokens);
  return longest;
}

std::int64_t longest_swap(const Dataset& examples) {
  std::int64_t prompt = 0;
  std::int64_t reply = 0;
  for (std::int64_t i = 0; i < examples.size(); ++i) {
    const Example example = examples[i];
    prompt = std::max(prompt, prompt_length(example));
    reply = std::max(reply, std::ssize(example.ids) - prompt_length(example));
  }
  return prompt + reply;
}

}  // namespace ftune
