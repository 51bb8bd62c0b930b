// Finds a reply's tokens by its bytes. Searching for its ids would fail, because a piece of text
// tokenizes differently alone and in context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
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

void fill(std::vector<std::uint8_t>& is_target, TokenRange tokens, std::uint8_t value);

Span without_final_blanks(std::string_view text, Span bytes);

// A text and its tokens. The tokenizer and the stop ids must outlive it.
class TokenizedText {
 public:
  // The ids start with those that the first `prompt_size` bytes have alone, as they do when the
  // model generates. That is nearly always how the whole text tokenizes.
  TokenizedText(std::string text, std::size_t prompt_size, const Tokenizer& tokenizer,
                std::span<const TokenId> stop_ids);

  std::string_view text() const { return text_; }
  const std::vector<TokenId>& ids() const { return encoding_.ids; }
  TokenRange all() const { return {0, encoding_.ids.size()}; }

  // These add tokens that the text doesn't spell.
  void prepend(std::span<const TokenId> ids);
  void append(TokenId id);

  // The tokens that hold any of `bytes`. One that begins earlier is among them, or the reply's
  // first word would never be learnt. Bytes that reach the text's end take in what was appended.
  TokenRange covering(Span bytes) const;
  // The same, less a token at either end that has only a blank among `bytes`.
  TokenRange masking(Span bytes) const;
  bool starts_before(TokenRange tokens, std::size_t byte) const;
  // Whether the ids start with those that the first `size` bytes have alone.
  bool starts_with_prompt(std::size_t size) const;

  // `tokens` through the first stop token in them, if there is one.
  std::optional<TokenRange> through_first_stop(TokenRange tokens) const;
  // `tokens` through the stop token that closes them: only blanks and added tokens follow it.
  std::optional<TokenRange> through_closing_stop(TokenRange tokens) const;
  // The last of `tokens`, if it could end a turn: a stop token, or another special one.
  std::optional<TokenId> ending(TokenRange tokens) const;
  // Where the stop token ends that has `byte`, if one has.
  std::optional<std::size_t> end_of_stop_at(std::size_t byte) const;

 private:
  void tokenize_apart(std::size_t prompt_size);
  bool is_stop(std::size_t position) const;
  bool is_added(std::size_t position) const;
  bool is_blank(std::size_t position) const;

  std::string text_;
  Encoding encoding_;
  const Tokenizer* tokenizer_;
  std::span<const TokenId> stop_ids_;
};

}  // namespace ftune
