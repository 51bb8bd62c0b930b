// Finds a reply's tokens by its bytes. Searching for its ids would fail, because a piece of text
// tokenizes differently alone and in context.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/span.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

// A half-open range of positions in a list of tokens.
struct TokenRange {
  std::size_t begin = 0;
  std::size_t end = 0;
};

// A text and its tokens. The text, the tokenizer and the stop ids must outlive it.
class TokenizedText {
 public:
  TokenizedText(std::string_view text, Encoding encoding, const Tokenizer& tokenizer,
                std::span<const TokenId> stop_ids);

  std::string_view text() const { return text_; }
  const std::vector<TokenId>& ids() const { return encoding_.ids; }
  TokenRange all() const { return {0, encoding_.ids.size()}; }

  // Adds a token that the text doesn't spell.
  void append(TokenId id);

  // The tokens that hold any of `bytes`. One that begins earlier is among them, or the reply's
  // first word would never be learnt. Bytes that reach the text's end take in what was appended.
  TokenRange covering(Span bytes) const;
  bool starts_before(TokenRange tokens, std::size_t byte) const;

  // `tokens` through the first stop token in them, if there is one.
  std::optional<TokenRange> through_first_stop(TokenRange tokens) const;
  // `tokens` through the stop token that closes them: only blanks and added tokens follow it.
  std::optional<TokenRange> through_closing_stop(TokenRange tokens) const;
  TokenRange without_trailing_blanks(TokenRange tokens) const;

 private:
  bool is_stop(std::size_t position) const;
  bool is_added(std::size_t position) const;
  bool is_blank(std::size_t position) const;

  std::string_view text_;
  Encoding encoding_;
  const Tokenizer* tokenizer_;
  std::span<const TokenId> stop_ids_;
};

}  // namespace ftune
