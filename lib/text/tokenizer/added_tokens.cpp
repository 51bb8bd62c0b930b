#include "text/tokenizer/added_tokens.hpp"

#include <algorithm>

#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

bool is_word_character(utf8::Character character) {
  static const Pattern word = Pattern::regex(R"([\w\u200C\u200D])");
  return !word.find_all(utf8::encode(character.code)).empty();
}

bool touches_word(std::string_view text, Span span) {
  return (span.begin > 0 && is_word_character(utf8::before(text, span.begin))) ||
         (span.end < text.size() && is_word_character(utf8::at(text, span.end)));
}

}  // namespace

AddedTokens::AddedTokens(std::span<const AddedToken> tokens, const Bpe& model,
                         const Normalizer& normalizer) {
  for (const AddedToken& token : tokens) {
    if (token.content.empty()) continue;
    const auto next = static_cast<TokenId>(std::max(model.count(), size()));
    const TokenId id = find(token.content).value_or(model.find(token.content).value_or(next));
    Entry& entry = entries_[id];
    const bool special = entry.special || token.special;
    entry = {token, id, token.normalized ? normalizer.apply(token.content) : token.content};
    entry.special = special;
    ids_[token.content] = id;
  }
  for (const auto& [id, entry] : entries_)
    (entry.normalized ? normalized_ : original_).insert(entry);
}

std::vector<AddedTokens::Part> AddedTokens::split(std::string_view text, Stage stage) const {
  const Trie& trie = stage == Stage::original ? original_ : normalized_;
  std::vector<Part> parts;
  std::size_t done = 0;
  for (std::size_t offset = 0; offset < text.size();) {
    const Entry* token = trie.longest_prefix(text.substr(offset));
    if (token == nullptr) {
      ++offset;
      continue;
    }
    // As in Hugging Face, the search goes on from here, even if the token takes the whitespace
    // that follows: a token made of whitespace can still be found in it.
    Span span{offset, offset + token->spelling.size()};
    offset = span.end;
    if (token->single_word && touches_word(text, span)) continue;
    if (token->left_strip) {
      span.begin = std::max(span.begin, done);
      span.begin -= utf8::trailing_space(slice(text, {done, span.begin}));
    }
    if (token->right_strip) {
      span.end = std::max(span.end, done);
      span.end += utf8::leading_space(text.substr(span.end));
    }
    if (span.begin >= span.end) continue;

    if (done < span.begin) parts.push_back({{done, span.begin}});
    parts.push_back({span, token->id});
    done = span.end;
  }
  if (done < text.size()) parts.push_back({{done, text.size()}});
  return parts;
}

std::optional<TokenId> AddedTokens::find(std::string_view content) const {
  const auto found = ids_.find(content);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

const AddedTokens::Entry* AddedTokens::entry(TokenId id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second;
}

void AddedTokens::Trie::insert(const Entry& entry) {
  std::size_t node = 0;
  for (const char byte : entry.spelling) {
    node = nodes_[node].children.try_emplace(byte, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  if (nodes_[node].entry == nullptr) nodes_[node].entry = &entry;
}

const AddedTokens::Entry* AddedTokens::Trie::longest_prefix(std::string_view text) const {
  const Entry* longest = nullptr;
  const Node* node = nodes_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &nodes_[child->second];
    if (node->entry != nullptr) longest = node->entry;
  }
  return longest;
}

}  // namespace ftune::tokenization
