// Continuous batching: who waits, who runs, and which pages each has.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "rollout/decoder.hpp"
#include "rollout/sampling.hpp"
#include "rollout/transcript.hpp"

namespace ftune {

// For each request, its members' completions.
using Completions = std::vector<std::vector<Completion>>;

// Is given each piece of a completion's text as soon as no stop string can take it back.
using Listener = std::function<void(std::int64_t request, std::int64_t member, std::string_view)>;

// Sequences start in order, and take pages as they grow. When none is left, the latest to start is
// preempted: it gives its pages back, and waits at the head of the queue to be prefilled again.
//
// A group shares all of its prompt but the last token, which is each member's first step. The
// shared part is placed so that it ends with a page, and so no page has to be copied.
//
// A sequence whose turn the partner will answer is paused. It keeps its pages and its row, unless
// pages run out, and the answer's tokens are appended to them. A recurrent model is prefilled
// again.
class Schedule {
 public:
  // All five must outlive it.
  Schedule(Decoder& decoder, std::span<const Request> requests, const Sampling& sampling,
           const Tokenizer* tokenizer, const Partner& partner);

  bool done() const { return running_.empty() && waiting_.empty() && paused_.empty(); }
  Completions take_completions() { return std::move(completions_); }

  // Starts as many as one prefill, the rows and the pages allow. Returns whether that is any.
  bool admit();
  // Waits for the answers that are due, and lets their sequences go on. Returns whether any were.
  bool resume();
  // Takes the running sequences a few tokens further. What one samples after its end is dropped.
  void advance(const Listener& listener);

 private:
  using Pages = std::vector<std::int64_t>;

  struct Group {
    Pages pages;  // The prompt's, if it is in the cache.
    std::int64_t readers = 0;
  };
  struct Sequence {
    std::int64_t request;
    std::int64_t member;
    Transcript transcript;
  };
  struct Paused {
    Sequence sequence;
    std::optional<Cursor> cursor;  // Nothing if it has given its pages back.
    std::int64_t due;              // The count of steps at which it goes on.
  };

  const std::vector<std::int32_t>& sampled(const Sequence& sequence) const {
    return completions_[sequence.request][sequence.member].ids;
  }
  std::int64_t shared_tokens(const Sequence& sequence) const {
    return std::ssize(requests_[sequence.request].prompt) - 1;
  }
  // Of the prompt and its own, once it has sampled `more` tokens.
  std::int64_t pages_after(const Sequence& sequence, std::int64_t more) const;
  // That the running sequences lack for so many more.
  std::int64_t shortfall(std::int64_t more) const;

  bool has_room_for(const Sequence& sequence) const;
  std::int64_t tokens_to_prefill(const Sequence& sequence) const;
  std::optional<Prefill> start_next();
  void grow(std::int64_t steps);
  void take_pages(std::int64_t total, Pages& into);
  void release_prompt(std::int64_t request);
  void release(std::int64_t request, const Cursor& cursor);
  void evict(Paused& paused);
  void requeue(Sequence sequence);
  void stop(std::int64_t row);
  void end_turn(std::int64_t row);
  std::optional<Extension> go_on(Paused paused);
  void record(std::int64_t row, const ops::Sampled& sampled, const Listener& listener);

  Decoder* decoder_;
  std::span<const Request> requests_;
  const Sampling* sampling_;
  const Partner* partner_;

  Completions completions_;
  Pages free_;
  std::vector<Group> groups_;  // One for each request.
  std::deque<Sequence> waiting_;
  std::vector<Sequence> running_;  // All are ahead of those that wait.
  std::vector<Cursor> cursors_;    // One for each that is running.
  std::deque<Paused> paused_;      // The soonest due is first.
  std::int64_t steps_ = 0;
};

}  // namespace ftune
