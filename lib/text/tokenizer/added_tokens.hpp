// Tokens that are found whole in the text, before it is cut into words.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.hpp"
#include "text/tokenizer/bpe.hpp"
#include "text/tokenizer/normalizer.hpp"

namespace ftune::tokenization {

struct AddedToken {
  std::string content;
  bool special = false;
  bool normalized = false;   // Found in the normalized text, not in the original.
  bool single_word = false;  // Not found next to a letter or digit.
  bool left_strip = false;   // Takes the whitespace on that side with it.
  bool right_strip = false;
};

class AddedTokens {
 public:
  struct Entry : AddedToken {
    TokenId id;
    std::string spelling;  // The content, normalized if the token is.
  };

  // An added token, or the text between two. Never empty.
  struct Part {
    Span span;
    std::optional<TokenId> id;
  };

  enum class Stage { original, normalized };

  // Like Hugging Face, numbers the tokens that `model` lacks in order, whatever ids their file
  // claims. If a token comes twice, its later options hold.
  AddedTokens(std::span<const AddedToken> tokens, const Bpe& model, const Normalizer& normalizer);
  AddedTokens(const AddedTokens&) = delete;
  AddedTokens& operator=(const AddedTokens&) = delete;

  // Finds the tokens that belong to `stage`: leftmost first, and there the longest.
  std::vector<Part> split(std::string_view text, Stage stage) const;

  std::optional<TokenId> find(std::string_view content) const;
  const Entry* entry(TokenId id) const;
  // The largest id, plus one.
  std::size_t size() const { return entries_.empty() ? 0 : entries_.rbegin()->first + 1; }

 private:
  class Trie {
   public:
    void insert(const Entry& entry);
    const Entry* longest_prefix(std::string_view text) const;

   private:
    struct Node {
      std::map<char, std::size_t> children;
      const Entry* entry = nullptr;
    };
    std::vector<Node> nodes_{1};
  };

  std::map<TokenId, Entry> entries_;
  std::map<std::string, TokenId, std::less<>> ids_;
  Trie original_;
  Trie normalized_;
};

}  // namespace ftune::tokenization
