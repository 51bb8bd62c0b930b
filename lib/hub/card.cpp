#include "hub/card.hpp"

#include <algorithm>
#include <span>
#include <sstream>
#include <utility>

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

using Names = std::vector<std::string>;

struct CardSplit {
  std::string name;  // Empty for files that are given without one.
  Names patterns;
};

struct CardConfig {
  std::string name;
  bool is_default = false;
  Path folder;
  std::vector<CardSplit> splits;  // None if the files' names are to decide.
};

// What stands between a first line of "---" and the next.
std::string front_matter(std::string_view card) {
  if (card.starts_with("\xef\xbb\xbf")) card.remove_prefix(3);
  std::istringstream lines{std::string(trim(card))};
  std::string line;
  if (!std::getline(lines, line) || trim(line) != "---") return "";
  std::string yaml = "\n";  // So that lines keep their numbers.
  for (; std::getline(lines, line); yaml += line + '\n') {
    if (line.starts_with("---") && trim(line) == "---") return yaml;
  }
  return "";
}

Names one_or_more(const YAML::Node& node) {
  return node.IsSequence() ? node.as<Names>() : Names{node.as<std::string>()};
}

std::vector<CardSplit> read_splits(const YAML::Node& files) {
  std::vector<CardSplit> splits;
  if (!files || files.IsNull()) return splits;
  if (files.IsMap()) {
    for (const auto& entry : files) {
      splits.push_back({entry.first.as<std::string>(), one_or_more(entry.second)});
    }
  } else if (files.IsSequence() && files.size() > 0 && files[0].IsMap()) {
    for (const YAML::Node& entry : files) {
      splits.push_back({entry["split"].as<std::string>(), one_or_more(entry["path"])});
    }
  } else {
    splits.push_back({.patterns = one_or_more(files)});
  }
  return splits;
}

std::vector<CardConfig> read_configs(const std::string& origin, std::string_view card) {
  const std::string yaml = front_matter(card);
  std::vector<CardConfig> configs;
  if (yaml.find("configs") == std::string::npos) return configs;
  try {
    const YAML::Node root = YAML::Load(yaml);
    if (!root.IsMap() || !root["configs"] || root["configs"].IsNull()) return configs;
    for (const YAML::Node& config : root["configs"].as<std::vector<YAML::Node>>()) {
      // Older cards list only their subsets' names here.
      if (config.IsScalar()) return {};
      const YAML::Node folder = config["data_dir"];
      configs.push_back({.name = config["config_name"].as<std::string>(),
                         .is_default = config["default"].as<bool>(false),
                         .folder = folder && !folder.IsNull() ? folder.as<std::string>() : "",
                         .splits = read_splits(config["data_files"])});
    }
  } catch (const YAML::Exception& error) {
    throw InputError(
        "{}/{}{}: can't read its configs ({}). Each needs a config_name, and data_files as paths "
        "or "
        "as a list of split and path. Mend them, or name the files",
        origin, card_name, error.mark.is_null() ? "" : fmt::format(":{}", error.mark.line + 1),
        error.msg);
  }
  return configs;
}

template <typename Named>
std::string list_names(const std::vector<Named>& all) {
  Names names;
  for (const Named& one : all) names.push_back(one.name.empty() ? "train" : one.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

const CardConfig& choose_config(const std::string& origin, const std::vector<CardConfig>& configs,
                                const std::optional<std::string>& subset) {
  if (subset) {
    const auto named = std::ranges::find(configs, *subset, &CardConfig::name);
    if (named != configs.end()) return *named;
    if (subset != "default") {
      throw InputError("{} has no subset \"{}\"; it has {}", origin, *subset, list_names(configs));
    }
  }
  const auto is_default = [&](const CardConfig& config) {
    return configs.size() == 1 || config.is_default || config.name == "default";
  };
  if (std::ranges::count_if(configs, is_default) != 1) {
    throw InputError("{} has several subsets, and no single default. Set subset to one of them: {}",
                     origin, list_names(configs));
  }
  return *std::ranges::find_if(configs, is_default);
}

const CardSplit& choose_split(const std::string& origin, const CardConfig& config,
                              const std::string& wanted, Unsplit unsplit) {
  const std::vector<CardSplit>& splits = config.splits;
  if (splits.front().name.empty() && (wanted == "train" || unsplit == Unsplit::any)) {
    return splits.front();
  }
  auto found = std::ranges::find(splits, wanted, &CardSplit::name);
  if (found == splits.end()) {
    found = std::ranges::find(splits, wanted,
                              [](const CardSplit& split) { return usual_split_name(split.name); });
  }
  if (found != splits.end()) return *found;
  throw InputError("{} has no split \"{}\"; it has {}. Set split, or name the files", origin,
                   wanted, list_names(splits));
}

Names parts_of(const Path& path) {
  Names parts;
  for (const Path& part : path.lexically_normal().relative_path()) {
    if (!part.empty() && part != ".") parts.push_back(part);
  }
  return parts;
}

// A wildcard takes no hidden name, and no folder such as __MACOSX. `**` is any number of names.
bool matches(std::span<const std::string> pattern, std::span<const std::string> path) {
  if (pattern.empty() || path.empty()) return pattern.empty() && path.empty();
  const bool is_special = path.size() > 1 && path.front().starts_with("__");
  const bool takes = fnmatch(pattern.front().c_str(), path.front().c_str(), FNM_PERIOD) == 0 &&
                     (!is_special || pattern.front().starts_with("__"));
  if (pattern.front() == "**" &&
      (matches(pattern.subspan(1), path) || (takes && matches(pattern, path.subspan(1))))) {
    return true;
  }
  return pattern.front() == "**" ? takes && pattern.size() == 1 && path.size() == 1
                                 : takes && matches(pattern.subspan(1), path.subspan(1));
}

// Leaving such a file out would lose rows.
bool is_unreadable_data(const Path& path) {
  static const std::set<std::string> endings{".7z",  ".arrow", ".bz2", ".lz4", ".tar",
                                             ".tgz", ".xz",    ".zip", ".zst", ".zstd"};
  return endings.contains(lower_case(path.extension().string()));
}

[[noreturn]] void refuse_unmatched(const std::string& origin, const Path& pattern) {
  throw InputError("{}/{}: no data file matches \"{}\". Mend its configs, or name the files",
                   origin, card_name, pattern.string());
}

// As in `datasets`, a glob may match nothing if another does.
void add_matches(const std::string& origin, const Path& pattern, const std::set<std::string>& paths,
                 Names& files) {
  static const std::set<std::string> beside_data{"config.json", "dataset_dict.json",
                                                 "dataset_info.json", "dataset_infos.json",
                                                 "dummy_data.zip"};
  const Names wanted = parts_of(pattern);
  const std::size_t before = files.size();
  for (const std::string& path : paths) {
    const Names parts = parts_of(path);
    if (!matches(wanted, parts)) continue;
    if (beside_data.contains(parts.back()) && parts.back() != wanted.back()) continue;
    if (is_unreadable_data(path)) {
      throw InputError("{}: ftune can't read {}. Save the rows as JSONL or Parquet", origin, path);
    }
    if (kind_by_name(path) != FileKind::other) files.push_back(path);
  }
  const bool is_glob = pattern.string().find_first_of("*?[") != std::string::npos;
  if (files.size() == before && !is_glob) refuse_unmatched(origin, pattern);
}

}  // namespace

std::optional<Names> select_by_card(const std::string& origin, std::string_view card,
                                    const std::set<std::string>& paths, const DataSelection& wanted,
                                    Unsplit unsplit) {
  const std::vector<CardConfig> configs = read_configs(origin, card);
  if (configs.empty()) return std::nullopt;
  const CardConfig& config = choose_config(origin, configs, wanted.subset);
  Names files;
  if (!config.splits.empty()) {
    const Names patterns = choose_split(origin, config, wanted.split, unsplit).patterns;
    for (const std::string& pattern : patterns) {
      add_matches(origin, config.folder / pattern, paths, files);
    }
    if (files.empty())
      refuse_unmatched(origin, config.folder / (patterns.empty() ? "" : patterns.front()));
    return files;
  }
  // The folder's own name says nothing of a split.
  const Path folder = (config.folder / "x").lexically_normal().parent_path();
  add_matches(origin, folder / "**", paths, files);
  if (files.empty()) refuse_unmatched(origin, folder / "**");
  std::set<std::string> inside;
  for (const Path file : files)
    inside.insert(folder.empty() ? file : file.lexically_relative(folder));
  files = select_split_files(origin, inside, wanted.split, unsplit);
  for (std::string& file : files) file = folder / file;
  return files;
}

}  // namespace ftune::hub
