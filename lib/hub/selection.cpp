#include "hub/selection.hpp"

#include <algorithm>
#include <set>

#include "hub/names.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune::hub {
namespace {

constexpr const char* model_config = "config.json";
constexpr const char* adapter_config = "adapter_config.json";
constexpr const char* tokenizer = "tokenizer.json";
constexpr const char* whole_weights = "model.safetensors";
constexpr const char* shard_index = "model.safetensors.index.json";
constexpr const char* adapter_weights = "adapter_model.safetensors";

// As in transformers, a whole file is taken before an index.
bool is_sharded(const Listing& listing) {
  return listing.files.contains(shard_index) && !listing.files.contains(whole_weights);
}

bool has_config(const Listing& listing) {
  return listing.files.contains(model_config) || listing.files.contains(adapter_config);
}

bool has_weights(const Listing& listing) {
  return listing.files.contains(whole_weights) || listing.files.contains(shard_index) ||
         (listing.files.contains(adapter_config) && listing.files.contains(adapter_weights));
}

std::set<std::string> read_shard_names(const Path& index_file) {
  const Json index = read_json(index_file);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    throw InputError("{}: expected a weight_map from tensors to files", index_file.string());
  }
  std::set<std::string> names;
  for (const Json& shard : *map) {
    if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
      throw InputError("{}: the weight_map names {}; expected a file in the model's folder",
                       index_file.string(), shard.dump());
    }
    names.insert(shard.get<std::string>());
  }
  return names;
}

[[noreturn]] void refuse(const std::string& repository, const Listing& listing,
                         std::string_view lacking) {
  const auto has_any = [&](std::string_view ending) {
    return std::ranges::any_of(listing.files,
                               [&](const std::string& path) { return path.ends_with(ending); });
  };
  if (has_any(".gguf")) {
    throw InputError("{} has GGUF files but no {}; name the model that they were made from",
                     repository, lacking);
  }
  if (has_config(listing) && (has_any("model.bin") || has_any(".bin.index.json"))) {
    throw InputError(
        "{} has its weights only as PyTorch .bin files, and ftune reads safetensors; convert them "
        "with transformers' save_pretrained, or set model.revision to one that has safetensors",
        repository);
  }
  throw InputError("{} has no {}; expected a transformers model or a PEFT adapter", repository,
                   lacking);
}

}  // namespace

std::vector<std::string> select_files(const std::string& repository, const Listing& listing,
                                      ModelFiles wanted) {
  if (!has_config(listing)) refuse(repository, listing, model_config);
  if (wanted == ModelFiles::all && !has_weights(listing))
    refuse(repository, listing, whole_weights);

  // Each group ends with the files that `will_do` looks for, so those vouch for the rest.
  std::vector<std::string> paths{"ftune_settings.json", "generation_config.json", adapter_config,
                                 model_config};
  if (wanted >= ModelFiles::tokenizer) {
    for (const std::string& path : listing.files) {
      if (path.starts_with("additional_chat_templates/") && path.ends_with(".jinja")) {
        paths.push_back(path);
      }
    }
    paths.insert(paths.end(),
                 {"preprocessor_config.json", "processor_config.json",
                  "video_preprocessor_config.json", "chat_template.jinja", "chat_template.json",
                  "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                  "vocab.json", "merges.txt", "tokenizer.model", tokenizer});
  }
  if (wanted == ModelFiles::all) {
    paths.insert(paths.end(), {adapter_weights, is_sharded(listing) ? shard_index : whole_weights});
  }
  std::erase_if(paths, [&](const std::string& path) { return !listing.files.contains(path); });
  return paths;
}

std::vector<std::string> select_shards(const Path& snapshot, const Listing& listing,
                                       ModelFiles wanted) {
  if (wanted != ModelFiles::all || !is_sharded(listing)) return {};
  const std::set<std::string> shards = read_shard_names(snapshot / shard_index);
  for (const std::string& shard : shards) {
    if (!listing.files.contains(shard)) {
      throw InputError("{}: it names {}, which the repository lacks; try another model.revision",
                       (snapshot / shard_index).string(), shard);
    }
  }
  return {shards.begin(), shards.end()};
}

bool will_do(const Path& snapshot, const Listing& cached, ModelFiles wanted) {
  if (!has_config(cached)) return false;
  if (wanted == ModelFiles::config) return true;
  if (wanted == ModelFiles::tokenizer && cached.files.contains(tokenizer)) return true;
  // Weights come last, so with them a tokenizer that isn't here is one that the model lacks.
  if (!is_sharded(cached)) return has_weights(cached);
  return std::ranges::includes(cached.files, read_shard_names(snapshot / shard_index));
}

}  // namespace ftune::hub
