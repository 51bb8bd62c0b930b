#include "data/sources.hpp"

#include "data/files/parquet.hpp"
#include "hub/datasets.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {

std::vector<Path> find_files(const DatasetRecipe& recipe, std::string_view section) {
  const DataSelection wanted{.subset = recipe.subset, .split = recipe.split};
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

Path first_file(const DatasetRecipe& data) {
  const Path& source = data.path.front();
  const DataSelection wanted{.subset = data.subset, .split = data.split};
  if (source.is_relative())
    return fetch_data_files(source, data.revision, wanted, can_read_parquet()).front();
  return is_directory(source) ? find_data_files(source, wanted).front() : source;
}

}  // namespace ftune
