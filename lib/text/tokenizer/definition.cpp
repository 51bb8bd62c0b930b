#include "text/tokenizer/definition.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>
#include <utility>

#include "text/tokenizer/tokenizer_class.hpp"

namespace ftune::tokenization {
namespace {

// In the order in which transformers numbers those that the vocabulary lacks.
constexpr auto usual_names = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// From an object with its options, or from the bare string of a special token.
AddedToken read_token(const Setting& setting) {
  if (setting.is_string()) return {.content = setting.string(), .special = true};
  const bool special = setting["special"].flag_or(false);
  return {.content = setting["content"].string(),
          .special = special,
          .normalized = setting["normalized"].flag_or(!special),
          .single_word = setting["single_word"].flag_or(false),
          .left_strip = setting["lstrip"].flag_or(false),
          .right_strip = setting["rstrip"].flag_or(false)};
}

// Those of tokenizer.json, then those of tokenizer_config.json in the order of their ids.
std::vector<AddedToken> listed_tokens(const Setting& file, const Setting& config) {
  std::vector<AddedToken> tokens;
  for (const Setting& token : file["added_tokens"].items()) tokens.push_back(read_token(token));

  std::map<std::uint64_t, AddedToken> by_id;
  for (const auto& [key, token] : config["added_tokens_decoder"].members()) {
    std::uint64_t id = 0;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end) token.broken("is not under a token id");
    by_id[id] = read_token(token);
  }
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));
  return tokens;
}

struct SpecialTokens {
  std::map<std::string, std::string> named;
  std::vector<AddedToken> all;
};

// Each key comes from the last of `sources` that has it, even if it is null there.
SpecialTokens special_tokens(std::span<const Setting> sources) {
  std::map<std::string, Setting, std::less<>> keys;
  for (const Setting& source : sources) {
    for (const auto& [key, value] : source.members()) keys[key] = value;
  }

  SpecialTokens tokens;
  const auto add = [&](const Setting& setting) {
    tokens.all.push_back(read_token(setting));
    tokens.all.back().special = true;
    return tokens.all.back().content;
  };
  for (const std::string_view usual : usual_names) {
    const std::string name(usual);
    if (keys[name]) tokens.named[name] = add(keys[name]);
  }
  for (const auto& [name, value] : keys) {
    if (name.ends_with("_token") && value.is_string() && !tokens.named.contains(name)) {
      tokens.named[name] = add(value);
    }
  }

  const Setting& extra = keys[keys.contains("extra_special_tokens") ? "extra_special_tokens"
                                                                    : "additional_special_tokens"];
  if (extra.is_object()) {
    for (const auto& [name, value] : extra.members()) tokens.named[name] = add(value);
  } else {
    for (const Setting& value : extra.items()) add(value);
  }
  return tokens;
}

}  // namespace

Definition read_definition(const Path& folder) {
  Definition definition;
  const Path path = folder / "tokenizer.json";
  definition.file = Setting::parse(MappedFile(path).bytes(), path, &definition.tables);
  // The keys of another version may mean something else.
  if (const Setting version = definition.file["version"]; version.string_or("1.0") != "1.0")
    version.unsupported("1.0");

  const Setting config = Setting::read_optional(folder / "tokenizer_config.json");
  if (config["split_special_tokens"].flag_or(false)) {
    config["split_special_tokens"].unsupported("false");
  }
  const Setting from_class =
      class_pipeline(definition.file, config, Setting::read_model_config(folder));
  definition.pipeline = from_class ? from_class : definition.file;

  // special_tokens_map.json is the older home of these keys, and counts only beside an old config.
  std::vector sources{from_class["named_tokens"], config};
  if (config["added_tokens_decoder"].is_absent()) {
    sources.push_back(Setting::read_optional(folder / "special_tokens_map.json"));
  }
  SpecialTokens special = special_tokens(sources);

  std::set<std::string> named;
  for (const auto& [name, content] : special.named) named.insert(content);
  std::set<std::string> known;
  definition.added_tokens = listed_tokens(definition.file, config);
  for (AddedToken& token : definition.added_tokens) {
    known.insert(token.content);
    if (from_class && named.contains(token.content)) token.special = true;
  }
  for (const AddedToken& token : special.all) {
    if (from_class["resets_special_tokens"]) {
      definition.added_tokens.push_back({.content = token.content, .special = true});
    } else if (known.insert(token.content).second) {
      definition.added_tokens.push_back(token);
    }
  }
  definition.named_tokens = std::move(special.named);
  return definition;
}

bool strips_as_phi3(const Definition& definition) {
  const auto is_added = [&](std::string_view content) {
    return std::ranges::any_of(definition.added_tokens,
                               [&](const AddedToken& token) { return token.content == content; });
  };
  return std::ranges::any_of(definition.added_tokens, &AddedToken::right_strip) &&
         std::ranges::all_of(kUnstrippedInPhi3, is_added) && is_added("</s>");
}

}  // namespace ftune::tokenization
