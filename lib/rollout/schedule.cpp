#include "rollout/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "support/error.hpp"

namespace ftune {
namespace {

// A sequence starts only if all can then grow by this many tokens, so that it isn't preempted again
// at once.
constexpr std::int64_t kHeadroom = 64;

kernels::Filters filters_of(const Sampling& sampling) {
  return {static_cast<float>(sampling.temperature), sampling.top_k,
          static_cast<float>(sampling.top_p), static_cast<float>(sampling.min_p)};
}

}  // namespace

Schedule::Schedule(Decoder& decoder, std::span<const Request> requests, const Sampling& sampling,
                   const Tokenizer* tokenizer, const Partner& partner)
    : decoder_(&decoder),
      requests_(requests),
      sampling_(&sampling),
      partner_(&partner),
      free_(decoder.pages() - kSparePages),
      groups_(requests.size()) {
  decoder.clear_states();
  std::iota(free_.begin(), free_.end(), kSparePages);
  for (const Request& request : requests) completions_.emplace_back(request.count);
  for (std::int64_t request = 0; request < std::ssize(requests); ++request) {
    for (std::int64_t member = 0; member < requests[request].count; ++member)
      waiting_.push_back({request, member, {completions_[request][member], sampling, tokenizer}});
  }
}

std::int64_t Schedule::pages_after(const Sequence& sequence, std::int64_t more) const {
  return pages_for(shared_tokens(sequence)) +
         pages_for(std::min(std::ssize(sampled(sequence)) + more, sampling_->max_new_tokens));
}

std::int64_t Schedule::shortfall(std::int64_t more) const {
  std::int64_t pages = 0;
  for (std::size_t row = 0; row < running_.size(); ++row)
    pages += std::max<std::int64_t>(
        pages_after(running_[row], more) - std::ssize(cursors_[row].pages), 0);
  return pages;
}

bool Schedule::has_room_for(const Sequence& sequence) const {
  const std::int64_t own =
      pages_after(sequence, kHeadroom) - std::ssize(groups_[sequence.request].pages);
  const std::int64_t kept_rows =
      std::ranges::count_if(paused_, [](const Paused& each) { return each.cursor.has_value(); });
  return std::ssize(running_) + kept_rows < decoder_->most_rows() &&
         own + shortfall(kHeadroom) <= std::ssize(free_);
}

std::int64_t Schedule::tokens_to_prefill(const Sequence& sequence) const {
  const bool is_cached = !groups_[sequence.request].pages.empty() && sampled(sequence).empty();
  return is_cached ? 0 : shared_tokens(sequence) + std::ssize(sampled(sequence));
}

void Schedule::take_pages(std::int64_t total, Pages& into) {
  for (; std::ssize(into) < total; free_.pop_back()) into.push_back(free_.back());
}

std::optional<Prefill> Schedule::start_next() {
  const bool needs_prefill = tokens_to_prefill(waiting_.front()) > 0;
  const Sequence& sequence = running_.emplace_back(std::move(waiting_.front()));
  waiting_.pop_front();
  const Request& request = requests_[sequence.request];
  const std::int64_t shared = shared_tokens(sequence);
  Group& group = groups_[sequence.request];
  const std::int64_t cached_pages = std::ssize(group.pages);
  take_pages(pages_for(shared), group.pages);
  ++group.readers;

  std::vector<std::int32_t> ids = request.prompt;
  ids.insert(ids.end(), sampled(sequence).begin(), sampled(sequence).end());
  Cursor cursor{.pages = group.pages,
                .start = round_up(shared, kernels::kPageTokens) - shared,
                .position = std::ssize(ids) - 1,
                .id = ids.back(),
                .key = request.key.with(request.first + sequence.member),
                .slot = kSpareSlots,
                .prompt_pages = std::ssize(group.pages),
                .lag = grid_lag(request.pictures)};
  take_pages(pages_after(sequence, 0), cursor.pages);
  while (std::ranges::count(cursors_, cursor.slot, &Cursor::slot) > 0) ++cursor.slot;
  cursors_.push_back(cursor);
  if (!needs_prefill) return std::nullopt;

  // A prompt that others are reading stays as it is, and is written to the spare page instead.
  std::fill_n(cursor.pages.begin(), cached_pages, 0);
  ids.pop_back();
  return Prefill{std::move(ids), std::move(cursor.pages), cursor.start, cursor.slot,
                 request.pictures};
}

// A member that has sampled nothing starts from its prompt's recurrent states. Those are in the
// slot of the member that was prefilled, and between calls in kPromptSlot.
bool Schedule::admit() {
  const Footprint& limits = decoder_->footprint();
  const std::size_t before = running_.size();
  std::vector<Prefill> prefills;
  std::vector<std::pair<std::int64_t, std::optional<std::int64_t>>> states;
  std::int64_t prompt_slot = kPromptSlot;
  for (std::int64_t tokens = 0; !waiting_.empty() && has_room_for(waiting_.front());) {
    const std::int64_t more = tokens_to_prefill(waiting_.front());
    tokens += more;
    if (tokens > limits.prefill_tokens ||
        (more > 0 && std::ssize(prefills) == limits.prefill_segments))
      break;
    std::optional<Prefill> prefill = start_next();
    const Cursor& cursor = cursors_.back();
    if (prefill) {
      prefills.push_back(std::move(*prefill));
      if (sampled(running_.back()).empty()) prompt_slot = cursor.slot;
    } else {
      states.emplace_back(cursor.slot,
                          cursor.position > 0 ? std::optional(prompt_slot) : std::nullopt);
    }
  }
  if (!prefills.empty()) decoder_->prefill(prefills);
  for (const auto& [slot, source] : states) decoder_->set_states(slot, source);
  decoder_->set_states(kPromptSlot, prompt_slot);
  return running_.size() > before;
}

void Schedule::release_prompt(std::int64_t request) {
  Group& group = groups_[request];
  if (group.readers > 0) return;
  free_.insert(free_.end(), group.pages.begin(), group.pages.end());
  group.pages.clear();
}

// The prompt stays for a member that is next in the queue.
void Schedule::release(std::int64_t request, const Cursor& cursor) {
  free_.insert(free_.end(), cursor.pages.begin() + cursor.prompt_pages, cursor.pages.end());
  --groups_[request].readers;
  if (waiting_.empty() || waiting_.front().request != request) release_prompt(request);
}

void Schedule::evict(Paused& paused) {
  if (const auto cursor = std::exchange(paused.cursor, std::nullopt))
    release(paused.sequence.request, *cursor);
}

// Only the head of the queue may have a prompt kept for it.
void Schedule::requeue(Sequence sequence) {
  if (!waiting_.empty()) release_prompt(waiting_.front().request);
  waiting_.push_front(std::move(sequence));
}

void Schedule::stop(std::int64_t row) {
  release(running_[row].request, cursors_[row]);
  running_.erase(running_.begin() + row);
  cursors_.erase(cursors_.begin() + row);
}

void Schedule::end_turn(std::int64_t row) {
  Sequence& sequence = running_[row];
  const Completion& completion = completions_[sequence.request][sequence.member];
  const bool is_answered = partner_->hear && !std::isnan(completion.log_probabilities.back()) &&
                           std::ranges::count(sampling_->stop_ids, completion.ids.back()) > 0 &&
                           partner_->hear(sequence.request, sequence.member, completion);
  if (!is_answered) return stop(row);
  paused_.push_back({std::move(sequence), std::move(cursors_[row]), steps_ + partner_->overlap});
  running_.erase(running_.begin() + row);
  cursors_.erase(cursors_.begin() + row);
  if (decoder_->footprint().extension_tokens == 0) evict(paused_.back());
}

// It takes its place among its group again, so that their prompt is read once.
std::optional<Extension> Schedule::go_on(Paused paused) {
  Sequence& sequence = paused.sequence;
  const std::vector<std::int32_t> answer = partner_->answer(sequence.request, sequence.member);
  if (!answer.empty()) sequence.transcript.take_answer(answer);
  const std::int64_t room = sequence.transcript.room();
  if (room < 0) throw Error("rollout: an answer is longer than its room");
  const std::int64_t pages = pages_after(sequence, 0);
  if (room == 0 || !paused.cursor || pages - std::ssize(paused.cursor->pages) > std::ssize(free_)) {
    evict(paused);
    if (room > 0) requeue(std::move(sequence));
    return std::nullopt;
  }

  Cursor& cursor = *paused.cursor;
  take_pages(pages, cursor.pages);
  Extension extension{{cursor.id}, cursor.pages, cursor.start, cursor.position, cursor.lag};
  extension.ids.insert(extension.ids.end(), answer.begin(), answer.end() - 1);
  cursor.id = answer.back();
  cursor.position += std::ssize(answer);
  const auto is_later = [&](const Sequence& other) { return other.request > sequence.request; };
  const std::int64_t row = std::ranges::find_if(running_, is_later) - running_.begin();
  running_.insert(running_.begin() + row, std::move(sequence));
  cursors_.insert(cursors_.begin() + row, std::move(cursor));
  return extension;
}

bool Schedule::resume() {
  const std::size_t before = paused_.size();
  const bool is_idle = running_.empty();
  std::vector<Extension> extensions;
  for (; !paused_.empty() && (is_idle || paused_.front().due <= steps_); paused_.pop_front()) {
    if (std::optional<Extension> extension = go_on(std::move(paused_.front())))
      extensions.push_back(*std::move(extension));
  }
  decoder_->extend(extensions);
  return paused_.size() < before;
}

// One sequence alone always has room.
void Schedule::grow(std::int64_t steps) {
  const auto lacks_pages = [&] { return shortfall(steps) > std::ssize(free_); };
  for (Paused& paused : paused_ | std::views::reverse) {
    if (lacks_pages()) evict(paused);
  }
  while (lacks_pages()) {
    if (!waiting_.empty()) release_prompt(waiting_.front().request);
    if (!lacks_pages()) break;
    waiting_.push_front(std::move(running_.back()));
    stop(std::ssize(running_) - 1);
  }
  for (std::size_t row = 0; row < running_.size(); ++row)
    take_pages(pages_after(running_[row], steps), cursors_[row].pages);
}

void Schedule::record(std::int64_t row, const ops::Sampled& sampled, const Listener& listener) {
  const auto ids = sampled.ids.accessor<std::int64_t, 2>();
  const auto log_probabilities = sampled.log_probabilities.accessor<float, 2>();
  auto& [request, member, transcript] = running_[row];
  Cursor& cursor = cursors_[row];
  for (std::int64_t step = 0; step < ids.size(0) && transcript.room() > 0; ++step) {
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

void Schedule::advance(const Listener& listener) {
  std::int64_t steps = decoder_->most_steps();
  for (const Sequence& sequence : running_) steps = std::min(steps, sequence.transcript.room());
  grow(steps);
  steps_ += steps;
  const ops::Sampled sampled = decoder_->decode(cursors_, steps, filters_of(*sampling_));
  for (std::int64_t row = 0; row < std::ssize(running_); ++row) record(row, sampled, listener);
  for (std::int64_t row = std::ssize(running_) - 1; row >= 0; --row) {
    if (running_[row].transcript.room() == 0) end_turn(row);
  }
}

}  // namespace ftune
