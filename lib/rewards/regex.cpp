#include "rewards/regex.hpp"

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include <pcre2.h>

#include "support/error.hpp"

namespace ftune::rewards {
namespace {

constexpr std::uint32_t most_steps = 10'000'000;
constexpr std::uint32_t most_kibibytes = 64 << 10;

std::string describe_status(int status) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(status, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Regex::Regex(std::string_view expression) {
  int status = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &status, &offset, nullptr),
      pcre2_code_free);
  if (!code_) {
    throw InputError("its pattern has a mistake at byte {}: {}", offset, describe_status(status));
  }
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // If it can't, matching is only slower.
}

std::optional<Regex::Match> Regex::last_in(std::string_view text) const {
  std::optional<Match> last;
  for (std::optional<Match> next = first_in(text); next;) {
    last = std::move(next);
    next = first_in(text, last->front().end() - text.begin());
  }
  return last;
}

std::optional<Regex::Match> Regex::first_in(std::string_view text, std::size_t from) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> bounds(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_set_match_limit(bounds.get(), most_steps);
  pcre2_set_heap_limit(bounds.get(), most_kibibytes);
  const auto run = [&](std::uint32_t options) {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       options | PCRE2_NO_UTF_CHECK, data.get(), bounds.get());
  };
  int status = run(0);
  // A group that repeats over a long run outgrows the JIT's stack; the interpreter uses the heap.
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) {
    throw Error(
        "its pattern gave up on a completion: {}. Avoid repeats within repeats, as in (a+)+",
        describe_status(status));
  }

  Match match(pcre2_get_ovector_count(data.get()));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(data.get());
  for (int group = 0; group < status; ++group, ends += 2) {
    if (ends[0] != PCRE2_UNSET) match[group] = text.substr(ends[0], ends[1] - ends[0]);
  }
  return match;
}

}  // namespace ftune::rewards
