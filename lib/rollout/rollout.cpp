#include "rollout/rollout.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "rollout/transcript.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

using PageList = std::vector<std::int64_t>;

// One call of `generate`: who waits, who runs, and which pages each has. Sequences start in order,
// each with all the pages that it could need, so none is ever set aside and computed again.
class Schedule {
 public:
  Schedule(Decoder& decoder, std::span<const Request> requests, const Sampling& sampling,
           const Tokenizer* tokenizer)
      : decoder_(&decoder),
        requests_(requests),
        sampling_(&sampling),
        tokenizer_(tokenizer),
        free_(decoder.pages() - kSparePages) {
    std::iota(free_.begin(), free_.end(), kSparePages);
    for (const Request& request : requests) {
      completions_.emplace_back(request.count);
      groups_.push_back({.unfinished = request.count});
    }
  }

  bool done() const { return running_.empty() && next_request_ == std::ssize(requests_); }
  std::int64_t running() const { return std::ssize(running_); }
  Completions take_completions() { return std::move(completions_); }

  // Starts the next sequence, unless none waits or its pages aren't free.
  //
  // A group shares all of its prompt but the last token, which is each member's first step. The
  // shared part is placed so that it ends with a page, and so no page has to be copied.
  bool start_next() {
    if (next_request_ == std::ssize(requests_)) return false;
    const Request& request = requests_[next_request_];
    const std::int64_t shared = std::ssize(request.prompt) - 1;
    const std::int64_t start = round_up(shared, kernels::kPageTokens) - shared;
    const std::int64_t prompt_pages = next_member_ == 0 ? pages_for(shared) : 0;
    const std::int64_t own_pages = pages_for(sampling_->max_new_tokens);
    if (prompt_pages + own_pages > std::ssize(free_)) return false;

    Group& group = groups_[next_request_];
    if (prompt_pages > 0) {
      take_pages(prompt_pages, group.pages);
      decoder_->prefill(std::span(request.prompt).first(shared), group.pages, start);
    }
    Cursor cursor{group.pages, start, shared, request.prompt.back(),
                  request.key.with(request.first + next_member_)};
    take_pages(own_pages, cursor.pages);
    cursor.slot = kSpareSlots;
    while (std::ranges::count(cursors_, cursor.slot, &Cursor::slot) > 0) ++cursor.slot;
    decoder_->start_in(cursor.slot, /*from_prefill=*/shared > 0);
    cursors_.push_back(std::move(cursor));
    running_.push_back({next_request_,
                        next_member_,
                        {completions_[next_request_][next_member_], *sampling_, tokenizer_}});
    if (++next_member_ == request.count) {
      ++next_request_;
      next_member_ = 0;
    }
    return true;
  }

  // Takes the running sequences a few tokens further. What one samples after its end is dropped.
  void advance(const Listener& listener) {
    std::int64_t steps = decoder_->most_steps();
    for (const Sequence& sequence : running_) steps = std::min(steps, sequence.transcript.room());
    const ops::Sampled sampled = decoder_->decode(cursors_, steps, filters());
    const auto ids = sampled.ids.accessor<std::int64_t, 2>();
    const auto log_probabilities = sampled.log_probabilities.accessor<float, 2>();

    for (std::int64_t row = 0; row < running(); ++row) {
      auto& [request, member, transcript] = running_[row];
      Cursor& cursor = cursors_[row];
      for (std::int64_t step = 0; step < steps && transcript.room() > 0; ++step) {
        if (std::isnan(log_probabilities[step][row]) && !sampling_->survives_faults) {
          throw Error(
              "the model's logits aren't finite after {} tokens of prompt and reply. Its weights "
              "are damaged, or its numbers overflow: in fp16, try bf16 or fp32",
              cursor.position + 1);
        }
        cursor.id = static_cast<std::int32_t>(ids[step][row]);
        ++cursor.position;
        const std::string_view text = transcript.add(cursor.id, log_probabilities[step][row]);
        if (listener && !text.empty()) listener(request, member, text);
      }
    }
    for (std::int64_t row = running() - 1; row >= 0; --row) {
      if (running_[row].transcript.room() == 0) retire(row);
    }
  }

 private:
  struct Group {
    PageList pages;  // The prompt's.
    std::int64_t unfinished = 0;
  };
  struct Sequence {
    std::int64_t request;
    std::int64_t member;
    Transcript transcript;
  };

  kernels::Filters filters() const {
    return {static_cast<float>(sampling_->temperature), sampling_->top_k,
            static_cast<float>(sampling_->top_p), static_cast<float>(sampling_->min_p)};
  }

  void take_pages(std::int64_t count, PageList& into) {
    into.insert(into.end(), free_.end() - count, free_.end());
    free_.resize(free_.size() - count);
  }

  void retire(std::int64_t row) {
    Group& group = groups_[running_[row].request];
    const PageList& pages = cursors_[row].pages;
    const std::int64_t still_shared = --group.unfinished > 0 ? std::ssize(group.pages) : 0;
    free_.insert(free_.end(), pages.begin() + still_shared, pages.end());
    running_.erase(running_.begin() + row);
    cursors_.erase(cursors_.begin() + row);
  }

  Decoder* decoder_;
  std::span<const Request> requests_;
  const Sampling* sampling_;
  const Tokenizer* tokenizer_;

  PageList free_;
  std::vector<Group> groups_;  // One for each request.
  Completions completions_;
  std::vector<Sequence> running_;
  std::vector<Cursor> cursors_;  // One for each that is running.
  std::int64_t next_request_ = 0;
  std::int64_t next_member_ = 0;
};

}  // namespace

Rollout::Rollout(const Model& model, const Model& meta_model, const RolloutShape& shape,
                 at::TensorList memory, const Tokenizer* tokenizer)
    : vocabulary_(model.description.vocabulary),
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
    if (request.count < 1) throw Error("rollout: a request asks for no completions");
    const auto [lowest, highest] = std::ranges::minmax(request.prompt);
    if (lowest < 0 || highest >= vocabulary_) {
      throw Error("rollout: a prompt has an id outside the vocabulary of {}", vocabulary_);
    }
  }
}

std::optional<Completions> Rollout::generate(std::span<const Request> requests,
                                             const Sampling& sampling,
                                             const std::function<bool()>& abandon,
                                             const Listener& listener) {
  check(requests, sampling);
  Schedule schedule(decoder_, requests, sampling, tokenizer_);
  while (!schedule.done()) {
    if (abandon && abandon()) return std::nullopt;
    const bool started = schedule.running() < shape_.most_sequences && schedule.start_next();
    if (!started) schedule.advance(listener);
  }
  return schedule.take_completions();
}

}  // namespace ftune
