// Which files of a folder or a repository hold a split of a data set. Their names alone decide.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ftune {

enum class FileKind { json, csv, tsv, text, parquet, other };

// By the name's ending, in any case, before any ".gz".
FileKind kind_by_name(std::string_view path);

struct DataSelection {
  std::optional<std::string> subset;
  std::string split;
};

// What files are if none of their names speaks of a split.
enum class Unsplit { train, any };

// Those of the relative `paths` that hold the selection, in order; never none. Throws InputError,
// which starts with `origin`, and lists the subsets or splits that there are.
std::vector<std::string> select_data_files(const std::string& origin,
                                           const std::set<std::string>& paths,
                                           const DataSelection& wanted, Unsplit unsplit);

// The same for `paths` that are all of one subset.
std::vector<std::string> select_split_files(const std::string& origin,
                                            const std::set<std::string>& paths,
                                            const std::string& split, Unsplit unsplit);

// "validation" for "dev", and so on; empty for a word that stands for none of the usual three.
std::string usual_split_name(const std::string& word);

}  // namespace ftune
