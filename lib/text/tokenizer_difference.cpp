#include "text/tokenizer_difference.hpp"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "support/json.hpp"
#include "text/tokenizer.hpp"

namespace ftune {
namespace {

// Where normalizers and pre-tokenizers tend to differ.
constexpr std::array kAwkwardTexts{"It's 1234567.89, isn't IT?", "  two  blanks\tand\r\n\nlines ",
                                   "cafe\u0301 \uFB01n \u4F60\u597D \U0001F600"};

bool have_same_file(const Path& first, const Path& second, const char* name) {
  const auto text_in = [&](const Path& folder) {
    return exists(folder / name) ? read_file(folder / name) : "";
  };
  return text_in(first) == text_in(second);
}

std::string in_quotes(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::optional<TokenizerDifference> compare_on(const std::string& text, const Tokenizer& first,
                                              const Tokenizer& second) {
  const std::vector<TokenId> one = first.encode(text, Tokenizer::Specials::none).ids;
  const std::vector<TokenId> other = second.encode(text, Tokenizer::Specials::none).ids;
  if (one == other) return std::nullopt;
  return {{"the text " + in_quotes(text), fmt::format("{}", one), fmt::format("{}", other)}};
}

}  // namespace

std::optional<TokenizerDifference> first_difference(const Path& first, const Path& second) {
  if (have_same_file(first, second, "tokenizer.json") &&
      have_same_file(first, second, "tokenizer_config.json"))
    return std::nullopt;
  const Tokenizer one = Tokenizer::load(first);
  const Tokenizer other = Tokenizer::load(second);
  const auto size = static_cast<TokenId>(std::max(one.size(), other.size()));
  for (TokenId id = 0; id < size; ++id) {
    const auto spelled_by = [&](const Tokenizer& tokenizer) {
      return tokenizer.piece(id).empty() ? "unused" : in_quotes(tokenizer.piece(id));
    };
    if (one.piece(id) != other.piece(id))
      return {{fmt::format("id {}", id), spelled_by(one), spelled_by(other)}};
  }
  // Each token's own text tries the merges that make it.
  for (TokenId id = 0; id < size; ++id) {
    if (auto difference = compare_on(one.decode({&id, 1}), one, other)) return difference;
  }
  for (const char* text : kAwkwardTexts) {
    if (auto difference = compare_on(text, one, other)) return difference;
  }
  return std::nullopt;
}

}  // namespace ftune
