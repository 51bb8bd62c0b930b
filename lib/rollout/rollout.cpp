#include "rollout/rollout.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>
#include <vector>

#include "model/vision/tower.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

// A prompt's last token is its first decoding step's, which has no vision tower.
bool ends_in_picture(const Request& request) {
  if (request.pictures.empty()) return false;
  const PictureView& last = request.pictures.back().views.back();
  return last.first_token + last.token_count == std::ssize(request.prompt);
}

}  // namespace

Rollout::Rollout(const Model& model, const Model& meta_model, const RolloutShape& shape,
                 at::TensorList memory, const Tokenizer* tokenizer)
    : tower_(model.tower.get()),
      vocabulary_(model.description.vocabulary),
      shape_(shape),
      tokenizer_(tokenizer),
      decoder_(model, meta_model, shape, memory) {}

void Rollout::check(std::span<const Request> requests, const Sampling& sampling) const {
  const auto expect = [](std::string_view what, std::int64_t found, std::int64_t most) {
    if (found < 1 || found > most) {
      throw Error("rollout: expected {} of 1 to {} tokens, but got {}", what, most, found);
    }
  };
  expect("completions", sampling.max_new_tokens, shape_.longest_completion);
  const auto expect_within = [](std::string_view what, double found, double most) {
    if (std::isnan(found) || found < 0 || found > most) {
      throw InputError("{} is {}; expected a number from 0 to {:g}", what, found, most);
    }
  };
  expect_within("temperature", sampling.temperature, std::numeric_limits<float>::max());
  expect_within("top_p", sampling.top_p, 1);
  expect_within("min_p", sampling.min_p, 1);
  if (tokenizer_ == nullptr && !sampling.stop_strings.empty()) {
    throw Error("rollout: stop strings need a tokenizer");
  }
  for (const Request& request : requests) {
    expect("a prompt", std::ssize(request.prompt), shape_.longest_prompt);
    if (ends_in_picture(request)) {
      throw InputError(
          "a prompt ends with a picture's own tokens. Use a chat template that opens the reply");
    }
    if (request.count < 1) throw Error("rollout: a request asks for no completions");
    const auto [lowest, highest] = std::ranges::minmax(request.prompt);
    if (lowest < 0 || highest >= vocabulary_) {
      throw Error("rollout: a prompt has an id outside the vocabulary of {}", vocabulary_);
    }
  }
}

void Rollout::prefetch(std::span<const Request> requests, Needed when) const {
  if (tower_ == nullptr) return;
  std::vector<Picture> pictures;
  for (const Request& request : requests)
    std::ranges::copy(request.pictures, std::back_inserter(pictures));
  tower_->prefetch(std::move(pictures), when);
}

std::optional<Completions> Rollout::generate(std::span<const Request> requests,
                                             const Sampling& sampling,
                                             const std::function<bool()>& abandon,
                                             const Listener& listener, const Partner& partner) {
  check(requests, sampling);
  if (partner.hear && !shape_.has_partner) throw Error("rollout: no room for answers");
  prefetch(requests, Needed::now);
  Schedule schedule(decoder_, requests, sampling, tokenizer_, partner);
  while (!schedule.done()) {
    if (abandon && abandon()) return std::nullopt;
    if (!schedule.admit() && !schedule.resume()) schedule.advance(listener);
  }
  return schedule.take_completions();
}

}  // namespace ftune
