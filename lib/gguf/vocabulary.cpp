#include "gguf/vocabulary.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "gguf/pre_tokenizer.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/definition.hpp"

namespace ftune::gguf {
namespace {

using tokenization::Definition;

enum TokenType : std::uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

constexpr std::string_view kSpace = "▁";  // As SentencePiece spells it.

TokenType type_of(const Tokenizer& tokenizer, TokenId id, bool is_sentencepiece) {
  const std::string piece = tokenizer.piece(id);
  if (is_sentencepiece && tokenization::fallback_byte(piece)) return kByte;
  if (is_sentencepiece && piece == "<unk>") return kUnknown;
  if (tokenizer.is_special(id)) return kControl;
  // llama.cpp would print these as they are spelled, and merges make them anyway.
  const bool spells_spaces = is_sentencepiece && piece.find(kSpace) != std::string::npos;
  return tokenizer.is_added(id) && !spells_spaces ? kUserDefined : kNormal;
}

void add_tokens(Metadata& keys, const Vocabulary& vocabulary, bool is_sentencepiece) {
  std::vector<std::string> tokens;
  std::vector<std::int32_t> types;
  for (TokenId id = 0; id < vocabulary.size; ++id) {
    std::string piece = vocabulary.tokenizer->piece(id);
    const bool is_spare = piece.empty() || piece.find('\0') != std::string::npos ||
                          vocabulary.tokenizer->find(piece) != id;
    tokens.push_back(is_spare ? fmt::format("[PAD{}]", id) : std::move(piece));
    types.push_back(is_spare ? kUnused : type_of(*vocabulary.tokenizer, id, is_sentencepiece));
  }
  keys["tokenizer.ggml.tokens"] = std::move(tokens);
  keys["tokenizer.ggml.token_type"] = std::move(types);
}

std::vector<std::string> merges_of(const Definition& definition) {
  std::vector<std::string> merges;
  merges.reserve(definition.tables.merges.size());
  for (const auto& [left, right] : definition.tables.merges)
    merges.push_back(fmt::format("{} {}", left, right));
  return merges;
}

// SentencePiece first joins the pair that gives the token with the highest score.
std::vector<float> scores_of(const Vocabulary& vocabulary, const Definition& definition) {
  constexpr float kLowest = -1e9F;
  std::vector<float> scores(vocabulary.size, kLowest);
  float score = 0;
  for (const auto& [left, right] : definition.tables.merges) {
    const std::optional<TokenId> id = vocabulary.tokenizer->find(left + right);
    if (id && *id < vocabulary.size && scores[*id] == kLowest) scores[*id] = score--;
  }
  return scores;
}

// llama.cpp puts a space before the text after every special token, or before none. This is which
// of the two the result's prompts call for.
bool adds_space(const Tokenizer& tokenizer, const Prompting& prompting) {
  const auto& [ids, spans] = prompting.sample_encoding;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (tokenizer.is_added(ids[i])) continue;
    return tokenizer.piece(ids[i]).starts_with(kSpace) && prompting.sample[spans[i].begin] != ' ';
  }
  return false;
}

// Only for a model of this name does llama.cpp let added tokens take the whitespace after them, and
// then it makes no exception for one that Phi-3 lacks.
void name_as_phi3(Metadata& keys, const Definition& definition) {
  std::map<std::string_view, bool> strips;  // If a token comes twice, its later options hold.
  for (const tokenization::AddedToken& token : definition.added_tokens)
    strips[token.content] = token.right_strip;
  for (const std::string_view token : tokenization::kUnstrippedInPhi3) strips.erase(token);
  for (const auto& [token, does] : strips) {
    if (does || token == "</s>") continue;
    throw InputError(
        "--to: llama.cpp drops the whitespace after each of Phi-3's added tokens, but this "
        "tokenizer keeps it after {}, so the model would get other ids. Export a folder, or train "
        "with that token in model.add_tokens of a model that lacks it",
        token);
  }
  keys["general.name"] = std::string("phi3");
}

void add_stops(Metadata& keys, const Vocabulary& vocabulary) {
  // Templates see the first as eos_token.
  std::vector<TokenId> ids;
  const auto add = [&](TokenId id) {
    if (id < vocabulary.size && std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  if (const auto eos = vocabulary.tokenizer->eos()) add(*eos);
  std::ranges::for_each(vocabulary.stop_ids, add);

  constexpr std::array kPlaces{"eos", "eot", "eom"};
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i < kPlaces.size()) {
      keys[fmt::format("tokenizer.ggml.{}_token_id", kPlaces.at(i))] = std::int64_t{ids[i]};
    } else {
      log::warn("llama.cpp reads only three stop tokens from a file, and may not stop at {}",
                vocabulary.tokenizer->piece(ids[i]));
    }
  }
  if (!ids.empty()) keys["tokenizer.ggml.eos_token_ids"] = ids;  // Ollama's.
}

void add_start(Metadata& keys, const Vocabulary& vocabulary, const Prompting& prompting) {
  const Tokenizer& tokenizer = *vocabulary.tokenizer;
  const std::vector<TokenId> added = tokenizer.encode("", Tokenizer::Specials::add).ids;
  const bool adds_bos = !added.empty() && added.front() == tokenizer.bos();
  // Servers add it to every prompt, in place of the template's.
  keys["tokenizer.ggml.add_bos_token"] =
      prompting.starts_with_bos && (adds_bos || vocabulary.is_gemma4);
  keys["tokenizer.ggml.add_eos_token"] = false;
  if (const auto bos = tokenizer.bos(); bos && *bos < vocabulary.size)
    keys["tokenizer.ggml.bos_token_id"] = std::int64_t{*bos};
}

}  // namespace

Metadata tokenizer_keys(const Vocabulary& vocabulary, const Prompting& prompting) {
  const Definition definition = tokenization::read_definition(vocabulary.folder);
  const std::optional<std::string> byte_level = pre_tokenizer_name(definition);
  Metadata keys{{"tokenizer.chat_template", prompting.chat_template.source()}};
  if (byte_level || vocabulary.is_gemma4) {
    keys["tokenizer.ggml.model"] = std::string(byte_level ? "gpt2" : "gemma4");
    keys["tokenizer.ggml.pre"] = byte_level.value_or("gemma4");
    keys["tokenizer.ggml.merges"] = merges_of(definition);
  } else {
    keys["tokenizer.ggml.model"] = std::string("llama");
    keys["tokenizer.ggml.pre"] = std::string("default");
  }
  if (!byte_level) {
    keys["tokenizer.ggml.scores"] = scores_of(vocabulary, definition);
    keys["tokenizer.ggml.add_space_prefix"] = adds_space(*vocabulary.tokenizer, prompting);
    if (tokenization::strips_as_phi3(definition)) name_as_phi3(keys, definition);
  }
  add_tokens(keys, vocabulary, /*is_sentencepiece=*/!byte_level);
  add_start(keys, vocabulary, prompting);
  add_stops(keys, vocabulary);
  return keys;
}

}  // namespace ftune::gguf
