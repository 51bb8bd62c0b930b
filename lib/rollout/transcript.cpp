#include "rollout/transcript.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ftune {

Transcript::Transcript(Completion& completion, const Sampling& sampling, const Tokenizer* tokenizer)
    : completion_(&completion), sampling_(&sampling) {
  if (tokenizer != nullptr) decoder_.emplace(*tokenizer, /*skip_special=*/!sampling.shows_special);
}

std::int64_t Transcript::room() const {
  return completion_->finished ? 0 : sampling_->max_new_tokens - std::ssize(completion_->ids);
}

std::string_view Transcript::add(std::int32_t id, float log_probability) {
  completion_->ids.push_back(id);
  completion_->log_probabilities.push_back(log_probability);
  if (!completion_->is_sampled.empty()) completion_->is_sampled.push_back(1);
  const bool stops = std::isnan(log_probability) || std::ranges::count(sampling_->stop_ids, id) > 0;
  if (decoder_) {
    std::string text = stops ? "" : decoder_->push(id);
    if (stops || room() == 0) text += decoder_->flush();
    append(text);
  }
  if (stops) completion_->finished = true;

  const std::size_t end = completion_->text.size() - (room() > 0 ? unsettled_bytes() : 0);
  const std::size_t start = std::exchange(settled_, end);
  return std::string_view(completion_->text).substr(start, end - start);
}

void Transcript::take_answer(std::span<const std::int32_t> ids) {
  Completion& completion = *completion_;
  completion.is_sampled.resize(completion.ids.size(), 1);
  completion.ids.insert(completion.ids.end(), ids.begin(), ids.end());
  completion.is_sampled.resize(completion.ids.size(), 0);
  completion.finished = false;
  completion.text.clear();
  settled_ = 0;
}

// Of several stop strings, the one that ends first counts, and of those the longest.
void Transcript::append(const std::string& text) {
  std::string& whole = completion_->text;
  whole += text;
  std::optional<std::pair<std::size_t, std::size_t>> first;  // Its end, and its start.
  for (const std::string& stop : sampling_->stop_strings) {
    const std::size_t start = whole.find(stop, settled_);
    if (start == std::string::npos) continue;
    const std::pair found(start + stop.size(), start);
    first = std::min(first.value_or(found), found);
  }
  if (!first) return;
  whole.resize(sampling_->include_stop ? first->first : first->second);
  completion_->finished = true;
}

// The longest end of the text that a stop string begins with.
std::size_t Transcript::unsettled_bytes() const {
  std::size_t longest = 0;
  for (const std::string_view stop : sampling_->stop_strings) {
    for (std::size_t size = longest + 1; size < stop.size(); ++size) {
      if (completion_->text.ends_with(stop.substr(0, size))) longest = size;
    }
  }
  return longest;
}

}  // namespace ftune
