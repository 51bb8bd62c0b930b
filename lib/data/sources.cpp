#include "data/sources.hpp"

#include <map>
#include <set>
#include <utility>

#include "data/files/parquet.hpp"
#include "data/pictures/column.hpp"
#include "data/settings.hpp"
#include "hub/datasets.hpp"
#include "recipe/slice.hpp"
#include "recipe/sources.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

DataSelection selection_of(const DatasetRecipe& recipe, std::string_view section) {
  const std::optional<SlicedSplit> split = parse_split(recipe.split);
  if (split) return {.subset = recipe.subset, .split = split->name};
  throw InputError("{}{}split is \"{}\"; {}", section, section.empty() ? "" : ".", recipe.split,
                   kExpectedSplit);
}

std::vector<Path> find_files(const DatasetRecipe& recipe, std::string_view section) {
  const DataSelection wanted = selection_of(recipe, section);
  std::vector<Path> files;
  bool has_chosen = false;
  for (const Path& source : recipe.path) {
    std::error_code ignored;
    if (source.is_absolute() && !is_directory(source, ignored)) {
      files.push_back(source);
      continue;
    }
    const std::vector<Path> chosen =
        source.is_absolute()
            ? find_data_files(source, wanted)
            : fetch_data_files(source, recipe.revision, wanted, can_read_parquet());
    files.insert(files.end(), chosen.begin(), chosen.end());
    has_chosen = true;
    if (section.empty()) continue;
    log::info("{}: taking {}{} from {}", section, chosen.front().filename().string(),
              chosen.size() > 1 ? " and " + count_of(std::ssize(chosen) - 1, "more file") : "",
              source.string());
  }
  if (recipe.subset && !has_chosen && !section.empty()) {
    log::warn("{}.subset has no effect: the path names its files", section);
  }
  return files;
}

Path first_path(const DatasetRecipe& data) {
  const Path& source = data.path.front();
  const DataSelection wanted = selection_of(data, "");
  if (source.is_relative())
    return fetch_data_files(source, data.revision, wanted, can_read_parquet()).front();
  return is_directory(source) ? find_data_files(source, wanted).front() : source;
}

}  // namespace

std::vector<DataSource> find_sources(const DatasetRecipe& data, std::string_view section) {
  std::vector<DataSource> sources;
  std::map<Path, std::set<Path>> namesakes;
  for (const DatasetRecipe& recipe : sources_in(data)) {
    DataSource source{without_empty_wording(recipe), source_key(data, section, sources.size())};
    for (const Path& path : find_files(recipe, section.empty() ? "" : source.key)) {
      source.files.push_back({path});
      namesakes[path.filename()].insert(path);
    }
    sources.push_back(std::move(source));
  }
  for (DataSource& source : sources) {
    for (auto& [path, name] : source.files)
      name = namesakes[path.filename()].size() == 1 ? path.filename() : path;
  }
  return sources;
}

DataFile first_file(const DatasetRecipe& source) {
  const Path path = first_path(source);
  return {path, path.filename()};
}

RowFile open_rows(const DataFile& file, const DatasetRecipe& source, HeaderTest is_header) {
  return {file.path,
          file.name,
          {std::move(is_header), source.column_names, source.format == DatasetFormat::text,
           columns_with_pictures(source.columns)}};
}

}  // namespace ftune
