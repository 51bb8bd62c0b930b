#include "setup/added_tokens.hpp"

#include <algorithm>
#include <map>
#include <memory>

#include "support/error.hpp"
#include "support/json.hpp"
#include "support/process.hpp"
#include "text/tokenizer.hpp"
#include "text/tokenizer/definition.hpp"

namespace ftune {
namespace {

using Spellings = std::map<TokenId, std::string>;

// Not special, since servers leave those out of a reply.
Json entry_for(const std::string& token, bool strips) {
  return {{"content", token}, {"single_word", false}, {"lstrip", false},
          {"rstrip", strips}, {"normalized", false},  {"special", false}};
}

// Not as a Json, which would look for each of the vocabulary's keys among all the earlier ones.
std::string extended_tokenizer(const Path& file, const Tokenizer& tokenizer, const Spellings& added,
                               bool strips) {
  nlohmann::json whole = nlohmann::json::parse(read_file(file));
  nlohmann::json& listed = whole["added_tokens"];
  // Ids go by the order of this list, so it first gets any that only the other files have.
  auto next = static_cast<TokenId>(whole["model"]["vocab"].size());
  for (const auto& token : listed) next = std::max(next, token.value("id", 0) + 1);
  const auto list = [&](TokenId id, const std::string& token, bool special) {
    nlohmann::json& entry = listed.emplace_back(entry_for(token, strips));
    entry["id"] = id;
    entry["special"] = special;
  };
  for (; next < added.begin()->first; ++next)
    list(next, tokenizer.piece(next), tokenizer.is_special(next));
  for (const auto& [id, token] : added) list(id, token, /*special=*/false);
  return whole.dump();
}

void extend_text(ModelSource& source, const Tokenizer& tokenizer, const Spellings& added) {
  const Path from = source.text_folder;
  source.extended_text = std::make_shared<const TemporaryFolder>();
  const Path& to = source.text_folder = source.extended_text->path();
  // Left out are the files of slow tokenizers, which would lack the new tokens.
  for (const char* name : {"config.json", "generation_config.json", "special_tokens_map.json",
                           "chat_template.jinja"}) {
    if (exists(from / name)) write_file(to / name, read_file(from / name));
  }
  // llama.cpp would drop the whitespace after them anyway.
  const bool strips = tokenization::strips_as_phi3(tokenization::read_definition(from));
  write_file(to / "tokenizer.json",
             extended_tokenizer(from / "tokenizer.json", tokenizer, added, strips));
  if (!exists(from / "tokenizer_config.json")) return;
  Json config = read_json(from / "tokenizer_config.json");
  if (config.contains("added_tokens_decoder")) {
    for (const auto& [id, token] : added)
      config["added_tokens_decoder"][std::to_string(id)] = entry_for(token, strips);
  }
  write_json(to / "tokenizer_config.json", config);
}

NewToken token_for(const std::string& text, const Tokenizer& tokenizer, TokenId free_id,
                   std::int64_t vocabulary) {
  std::vector<TokenId> pieces = tokenizer.encode(text, Tokenizer::Specials::none).ids;
  const std::optional<TokenId> known = tokenizer.find(text);
  if (known && !tokenizer.is_added(*known) && tokenizer.decode({&*known, 1}) != text) {
    throw InputError(
        R"(model.add_tokens has "{}", which is how the vocabulary spells "{}". Choose another)",
        text, tokenizer.decode({&*known, 1}));
  }
  if (known) pieces = {*known};
  std::erase_if(pieces, [&](TokenId id) { return id >= vocabulary; });
  if (pieces.empty()) {
    throw InputError("model.add_tokens has \"{}\", for no part of which the model has a row", text);
  }
  const bool was_known = known || (pieces.size() == 1 && tokenizer.decode(pieces) == text);
  return {was_known ? pieces.front() : free_id, pieces, was_known};
}

// An adapter's own rows are trained on anyway.
void check_adapter_has(const ModelSource& source, const NewToken& token, const std::string& text) {
  const peft::TrainableTokens& own = source.first_adapter.value().tokens;
  const bool has_row = std::ranges::any_of(
      own, [&](const auto& table) { return std::ranges::count(table.second, token.id) > 0; });
  if (token.was_known && has_row) return;
  throw InputError(
      "model.add_tokens has \"{}\", but an adapter that is trained on keeps the tokens that it "
      "has. Merge it first, with `ftune export --merge`",
      text);
}

}  // namespace

void add_tokens(ModelSource& source, std::span<const std::string> tokens) {
  if (tokens.empty()) return;
  if (!exists(source.text_folder / "tokenizer.json")) {
    throw InputError("model.add_tokens needs a tokenizer, and {} has no tokenizer.json",
                     source.text_folder.string());
  }
  ModelDescription& description = source.description;
  const Tokenizer tokenizer = Tokenizer::load(source.text_folder);
  auto free_id = static_cast<TokenId>(tokenizer.size());
  Spellings added;
  for (const std::string& text : tokens) {
    NewToken token = token_for(text, tokenizer, free_id, description.vocabulary);
    if (source.first_adapter) {
      check_adapter_has(source, token, text);
      continue;
    }
    if (!token.was_known) added[free_id++] = text;
    source.new_tokens.push_back(std::move(token));
  }
  if (added.empty()) return;
  extend_text(source, tokenizer, added);
  if (free_id <= description.vocabulary) return;  // Many models have rows to spare.

  if (description.per_layer_embedding) {
    throw InputError(
        "model.add_tokens: ftune can't add rows to per-layer embeddings. List some of the "
        "tokenizer's unused tokens instead, such as <unused0>");
  }
  // A tokenizer may have tokens that its model has no rows for, and now they get some.
  for (auto id = static_cast<TokenId>(description.vocabulary); id < added.begin()->first; ++id)
    source.new_tokens.push_back({id, source.new_tokens.front().pieces, /*was_known=*/true});
  description.vocabulary = free_id;
  source.resized = true;
}

}  // namespace ftune
