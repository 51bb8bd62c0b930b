#include "data/targets.hpp"

#include <algorithm>
#include <utility>

namespace ftune {

TokenizedText::TokenizedText(std::string_view text, Encoding encoding, const Tokenizer& tokenizer,
                             std::span<const TokenId> stop_ids)
    : text_(text), encoding_(std::move(encoding)), tokenizer_(&tokenizer), stop_ids_(stop_ids) {}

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

TokenRange TokenizedText::without_trailing_blanks(TokenRange tokens) const {
  while (tokens.end > tokens.begin && is_blank(tokens.end - 1)) --tokens.end;
  return tokens;
}

bool TokenizedText::is_stop(std::size_t position) const {
  return std::ranges::count(stop_ids_, encoding_.ids[position]) > 0;
}

bool TokenizedText::is_added(std::size_t position) const {
  return tokenizer_->is_added(encoding_.ids[position]);
}

bool TokenizedText::is_blank(std::size_t position) const {
  const auto [begin, end] = encoding_.spans[position];
  return text_.substr(begin, end - begin).find_first_not_of(" \t\r\n") == std::string_view::npos;
}

}  // namespace ftune
