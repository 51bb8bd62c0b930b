#include "hub/splits.hpp"

#include <algorithm>
#include <cctype>
#include <map>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/files.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Names = std::vector<std::string>;

// "Train" for "data/Train.jsonl.gz".
std::string bare_name(const std::string& path) {
  const Path name = Path(path).filename();
  return (lower_case(path).ends_with(".gz") ? name.stem() : name).stem();
}

bool is_data(const std::string& path) {
  static const std::set<std::string> beside_data{"config",        "dataset_dict", "dataset_info",
                                                 "dataset_infos", "license",      "readme",
                                                 "requirements",  "state"};
  const bool is_hidden = path.starts_with('.') || path.find("/.") != std::string::npos;
  return kind_by_name(path) != FileKind::other && !is_hidden &&
         !beside_data.contains(lower_case(bare_name(path)));
}

// The split that one of the words in `name` stands for, as in "gsm8k_test" or "dev-v1.1".
std::string split_in(std::string_view name) {
  std::string word;
  for (const char letter : lower_case(name) + ".") {
    if (std::isalpha(static_cast<unsigned char>(letter)) != 0) {
      word += letter;
    } else if (std::string split = usual_split_name(word); !split.empty()) {
      return split;
    } else {
      word.clear();
    }
  }
  return "";
}

// Empty if the path names none. A shard, such as "train_sft-00000-of-00002", names it in full.
std::string split_of(const std::string& path, const std::string& wanted) {
  const std::string name = bare_name(path);
  const std::size_t count = name.find("-of-");
  const bool is_shard = count != std::string::npos;
  const std::string label = is_shard ? name.substr(0, name.rfind('-', count - 1)) : name;
  if (label == wanted) return wanted;
  for (const Path& folder : Path(path).parent_path()) {
    if (folder == wanted) return wanted;
    if (std::string split = split_in(folder.string()); !split.empty()) return split;
  }
  const std::string split = split_in(label);
  const bool is_variant = is_shard && label.starts_with(split + "_");
  return is_variant && !split.empty() ? label : split;
}

// The first folder that is neither a split nor just "data"; empty if there is none.
std::string subset_of(const std::string& path, const std::string& split) {
  for (const Path& folder : Path(path).parent_path()) {
    if (folder != "data" && folder != split && split_in(folder.string()).empty()) return folder;
  }
  return "";
}

template <typename Label>
std::map<std::string, Names> group(const Names& paths, const Label& label) {
  std::map<std::string, Names> groups;
  for (const std::string& path : paths) groups[label(path)].push_back(path);
  return groups;
}

std::string list_labels(const std::map<std::string, Names>& groups) {
  Names labels;
  for (const auto& [label, paths] : groups) {
    if (!label.empty()) labels.push_back(label);
  }
  return labels.empty() ? "none" : fmt::format("{}", fmt::join(labels, ", "));
}

Names select_subset(const std::string& origin, const Names& paths, const DataSelection& wanted) {
  auto subsets = group(paths, [&](const auto& path) { return subset_of(path, wanted.split); });
  if (!wanted.subset || (*wanted.subset == "default" && !subsets.contains("default"))) {
    if (subsets.size() == 1) return paths;
    if (subsets.contains("default")) return subsets["default"];
    throw InputError("{} has files in several folders. Set subset to one of them: {}", origin,
                     list_labels(subsets));
  }
  if (subsets.contains(*wanted.subset)) return subsets[*wanted.subset];
  auto files = group(paths, bare_name);
  if (files.contains(*wanted.subset)) return files[*wanted.subset];
  throw InputError("{} has no subset \"{}\"; it has {}", origin, *wanted.subset,
                   list_labels(subsets));
}

Names select_split(const std::string& origin, const Names& paths, const std::string& wanted,
                   Unsplit unsplit) {
  auto splits = group(paths, [&](const auto& path) { return split_of(path, wanted); });
  if (splits.contains(wanted)) {
    if (splits.contains("")) {
      log::warn("{}: leaving out {}, whose name speaks of no split", origin, splits[""].front());
    }
    return splits[wanted];
  }
  const bool will_do = wanted == "train" || (unsplit == Unsplit::any && splits.size() == 1);
  if (splits.contains("") && will_do) return splits[""];
  throw InputError("{} has no split \"{}\"; it has {}. Set split, or name the files", origin,
                   wanted, list_labels(splits));
}

// Beside other data, Parquet files are copies and text files are notes.
void drop_unless_alone(Names& paths, FileKind kind) {
  const auto is_kind = [=](const std::string& path) { return kind_by_name(path) == kind; };
  if (!std::ranges::all_of(paths, is_kind)) std::erase_if(paths, is_kind);
}

Names data_among(const std::string& origin, const std::set<std::string>& paths) {
  Names files;
  std::ranges::copy_if(paths, std::back_inserter(files), is_data);
  if (files.empty()) {
    throw InputError("{} has no JSON, JSONL, CSV, TSV, Parquet or text files", origin);
  }
  drop_unless_alone(files, FileKind::text);
  return files;
}

}  // namespace

std::string usual_split_name(const std::string& word) {
  static const std::map<std::string, std::string> splits{
      {"train", "train"},      {"training", "train"}, {"validation", "validation"},
      {"valid", "validation"}, {"val", "validation"}, {"dev", "validation"},
      {"test", "test"},        {"testing", "test"},   {"eval", "test"},
      {"evaluation", "test"}};
  const auto found = splits.find(word);
  return found == splits.end() ? "" : found->second;
}

FileKind kind_by_name(std::string_view path) {
  static const std::map<std::string, FileKind> kinds{
      {".json", FileKind::json},      {".jsonl", FileKind::json}, {".ndjson", FileKind::json},
      {".csv", FileKind::csv},        {".tsv", FileKind::tsv},    {".txt", FileKind::text},
      {".parquet", FileKind::parquet}};
  const Path name = lower_case(path);
  const auto found = kinds.find((name.extension() == ".gz" ? name.stem() : name).extension());
  return found == kinds.end() ? FileKind::other : found->second;
}

std::vector<std::string> select_data_files(const std::string& origin,
                                           const std::set<std::string>& paths,
                                           const DataSelection& wanted, Unsplit unsplit) {
  const Names subset = select_subset(origin, data_among(origin, paths), wanted);
  return select_split_files(origin, {subset.begin(), subset.end()}, wanted.split, unsplit);
}

std::vector<std::string> select_split_files(const std::string& origin,
                                            const std::set<std::string>& paths,
                                            const std::string& split, Unsplit unsplit) {
  Names files = select_split(origin, data_among(origin, paths), split, unsplit);
  drop_unless_alone(files, FileKind::parquet);
  return files;
}

}  // namespace ftune
