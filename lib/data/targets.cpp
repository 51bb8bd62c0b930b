#include "data/targets.hpp"

#include <algorithm>
#include <utility>

#include "data/pictures/seams.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {

void fill(std::vector<std::uint8_t>& is_target, TokenRange tokens, std::uint8_t value) {
  for (std::size_t position = tokens.begin; position < tokens.end; ++position) {
    is_target[position] = value;
  }
}

Span without_final_blanks(std::string_view text, Span bytes) {
  return {bytes.begin, bytes.begin + (bytes.of(text).find_last_not_of(" \t\r\n") + 1)};
}

TokenizedText::TokenizedText(std::string text, std::size_t prompt_size, const Tokenizer& tokenizer,
                             std::span<const TokenId> stop_ids)
    : text_(std::move(text)),
      encoding_(encode_between_seams(text_, tokenizer)),
      tokenizer_(&tokenizer),
      stop_ids_(stop_ids) {
  if (!starts_with_prompt(prompt_size)) tokenize_apart(prompt_size);
}

// Alone, the rest might get the blank that some tokenizers put before a text. So it is tokenized
// after a character that it doesn't merge with, which is then left off.
void TokenizedText::tokenize_apart(std::size_t prompt_size) {
  encoding_ = encode_between_seams(text().substr(0, prompt_size), *tokenizer_);
  for (const char before : {'\n', '0', '~'}) {
    const auto [ids, spans] = encode_between_seams(before + text_.substr(prompt_size), *tokenizer_);
    const auto merges = [](Span span) { return span.begin == 0 && span.end > 1; };
    if (std::ranges::any_of(spans, merges)) continue;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (spans[i].begin == 0) continue;
      encoding_.ids.push_back(ids[i]);
      encoding_.spans.push_back({prompt_size + spans[i].begin - 1, prompt_size + spans[i].end - 1});
    }
    return;
  }
  throw InputError("the reply's first token takes in the prompt's end; start the reply otherwise");
}

void TokenizedText::prepend(std::span<const TokenId> ids) {
  encoding_.ids.insert(encoding_.ids.begin(), ids.begin(), ids.end());
  encoding_.spans.insert(encoding_.spans.begin(), ids.size(), Span{});
}

void TokenizedText::append(TokenId id) {
  encoding_.ids.push_back(id);
  encoding_.spans.push_back({text_.size(), text_.size()});
}

TokenRange TokenizedText::covering(Span bytes) const {
  const auto count_while = [&](const auto& holds) -> std::size_t {
    return std::ranges::partition_point(encoding_.spans, holds) - encoding_.spans.begin();
  };
  TokenRange tokens{
      count_while([&](Span span) { return span.begin < bytes.begin && span.end <= bytes.begin; }),
      count_while([&](Span span) { return span.begin < bytes.end || bytes.end == text_.size(); })};
  // A header such as Phi-3's <|assistant|> swallows the blanks after it, and is still a header.
  if (starts_before(tokens, bytes.begin) && is_added(tokens.begin) && !is_stop(tokens.begin)) {
    ++tokens.begin;
  }
  return tokens;
}

TokenRange TokenizedText::masking(Span bytes) const {
  if (bytes.begin >= bytes.end) return {};
  const auto has_only_blank = [&](std::size_t position) {
    const Span token = encoding_.spans[position];
    const Span shared{std::max(token.begin, bytes.begin), std::min(token.end, bytes.end)};
    return shared != token && trim(shared.of(text_)).empty();
  };
  TokenRange tokens = covering(bytes);
  if (tokens.begin < tokens.end && has_only_blank(tokens.begin)) ++tokens.begin;
  if (tokens.begin < tokens.end && has_only_blank(tokens.end - 1)) --tokens.end;
  return tokens;
}

bool TokenizedText::starts_with_prompt(std::size_t size) const {
  const auto& [ids, spans] = encoding_;
  const std::size_t count =
      std::ranges::partition_point(spans, [&](Span span) { return span.begin < size; }) -
      spans.begin();
  const auto matches_from = [&](std::size_t first) {
    const Span bytes{first == 0 ? 0 : spans[first].begin, size};
    return std::ranges::equal(std::span(ids).subspan(first, count - first),
                              encode_between_seams(bytes.of(text_), *tokenizer_).ids);
  };
  if (count == 0) return true;
  // Tokenizing starts afresh at an added token, so what is before the last one needs no look.
  std::size_t first = count - 1;
  while (first > 0 && !is_added(first)) --first;
  return matches_from(first) || (first > 0 && matches_from(0));
}

bool TokenizedText::starts_before(TokenRange tokens, std::size_t byte) const {
  return tokens.begin < tokens.end && encoding_.spans[tokens.begin].begin < byte;
}

std::optional<TokenRange> TokenizedText::through_first_stop(TokenRange tokens) const {
  for (std::size_t position = tokens.begin; position < tokens.end; ++position) {
    if (is_stop(position)) return TokenRange{tokens.begin, position + 1};
  }
  return std::nullopt;
}

std::optional<TokenRange> TokenizedText::through_closing_stop(TokenRange tokens) const {
  std::optional<TokenRange> closed;
  for (std::size_t end = tokens.end; end > tokens.begin; --end) {
    if (is_stop(end - 1)) {
      closed = {tokens.begin, end};
    } else if (!is_added(end - 1) && !is_blank(end - 1)) {
      break;
    }
  }
  return closed;
}

std::optional<TokenId> TokenizedText::ending(TokenRange tokens) const {
  if (tokens.begin >= tokens.end) return std::nullopt;
  const TokenId id = encoding_.ids[tokens.end - 1];
  return is_stop(tokens.end - 1) || tokenizer_->is_special(id) ? std::optional(id) : std::nullopt;
}

std::optional<std::size_t> TokenizedText::end_of_stop_at(std::size_t byte) const {
  const std::size_t position =
      std::ranges::partition_point(encoding_.spans, [&](Span span) { return span.end <= byte; }) -
      encoding_.spans.begin();
  if (position == encoding_.ids.size() || !is_stop(position)) return std::nullopt;
  return encoding_.spans[position].end;
}

bool TokenizedText::is_stop(std::size_t position) const {
  return std::ranges::count(stop_ids_, encoding_.ids[position]) > 0;
}

bool TokenizedText::is_added(std::size_t position) const {
  return tokenizer_->is_added(encoding_.ids[position]);
}

bool TokenizedText::is_blank(std::size_t position) const {
  return trim(encoding_.spans[position].of(text_)).empty();
}

}  // namespace ftune
