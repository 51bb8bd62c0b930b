#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.hpp"
#include "text/tokenizer/flat_map.hpp"
#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// Byte-pair encoding: the "model" of tokenizer.json.
class Bpe {
 public:
  // `model` is where the tables came from; `options` says how to use them.
  Bpe(const Setting& model, const Setting& options, Tables tables);

  // Emits the tokens of `word`, with spans in `word`. A character that has no token, no fallback
  // and no unknown token to stand for it is left out, as Hugging Face leaves it out.
  void encode(std::string_view word, const std::function<void(TokenId, Span)>& emit) const;

  std::optional<TokenId> find(std::string_view piece) const;
  // Empty for an id that no token has.
  std::string_view piece(TokenId id) const;

  std::size_t size() const { return pieces_.size(); }  // The largest id, plus one.
  std::size_t count() const { return ids_.size(); }    // Less, if some ids are unused.

 private:
  struct Merge {
    std::uint32_t rank;
    TokenId result;
  };
  struct Symbol;

  void read_vocabulary(const Setting& place, Tables& tables);
  void read_merges(const Setting& place, const Tables& tables);
  std::vector<Symbol> characters(std::string_view word) const;
  void merge(std::vector<Symbol>& symbols) const;

  std::vector<std::string> pieces_;
  FlatMap<std::string_view, TokenId> ids_;  // Views of `pieces_`.
  FlatMap<std::uint64_t, Merge> merges_;    // By the pair of ids.
  std::array<std::optional<TokenId>, 256> fallback_;
  std::optional<TokenId> unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
  // The tokens whose own spelling was seen to merge into them. Most words are such a token.
  mutable std::vector<std::atomic<bool>> whole_;
};

}  // namespace ftune::tokenization
