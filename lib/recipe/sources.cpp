#include "recipe/sources.hpp"

#include <algorithm>
#include <iterator>

#include <fmt/format.h>

namespace ftune {

std::span<const DatasetRecipe> sources_in(const DatasetRecipe& data) {
  if (data.sources.empty()) return {&data, 1};
  return data.sources;
}

std::span<DatasetRecipe> sources_in(DatasetRecipe& data) {
  if (data.sources.empty()) return {&data, 1};
  return data.sources;
}

std::vector<DatasetRecipe> all_sources(const Recipe& recipe) {
  std::vector<DatasetRecipe> all;
  std::ranges::copy(sources_in(recipe.dataset), std::back_inserter(all));
  if (const auto& validation = recipe.validation_dataset; validation && !validation->fraction)
    std::ranges::copy(sources_in(validation->dataset), std::back_inserter(all));
  return all;
}

std::vector<Path> paths_in(const DatasetRecipe& data) {
  std::vector<Path> paths;
  for (const DatasetRecipe& source : sources_in(data))
    paths.insert(paths.end(), source.path.begin(), source.path.end());
  return paths;
}

std::string source_key(const DatasetRecipe& data, std::string_view section, std::size_t index) {
  return data.sources.empty() ? std::string(section)
                              : fmt::format("{}.sources[{}]", section, index);
}

void take_shared_wording(DatasetRecipe& data) {
  if (data.sources.empty()) return;
  const auto take = [&](auto DatasetRecipe::* key) {
    const auto& first = data.sources.front().*key;
    if (std::ranges::count(data.sources, first, key) == std::ssize(data.sources)) data.*key = first;
  };
  take(&DatasetRecipe::system_prompt);
  take(&DatasetRecipe::prompt_pattern);
  take(&DatasetRecipe::chat_template);
  take(&DatasetRecipe::template_args);
}

}  // namespace ftune
