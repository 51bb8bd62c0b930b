#include "stages/init_pictures.hpp"

#include <algorithm>
#include <string>
#include <variant>

#include "data/files/headerless.hpp"
#include "data/survey.hpp"
#include "recipe/scalars.hpp"
#include "recipe/sources.hpp"
#include "recipe/variables.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

void choose_length(Starter& starter, std::int64_t length, const std::string& reason) {
  if (objective_of(starter.recipe()).rows == RowKind::prompts)
    return starter.choose_prompt_length(length, reason);
  starter.choose("model.max_seq_length", std::to_string(length), reason);
}

// An earlier run's sizes are part of what its result has learnt.
bool may_choose_sizes(const Starter& starter, const ModelSource& source) {
  return starter.is_left_open("model.processor_args") &&
         source.inheritance.settings.value_or(ResultSettings()).processor_args == "{}";
}

std::int32_t longest_side(const Dataset& examples) {
  std::int32_t longest = 0;
  for (std::int64_t i = 0; i < examples.size(); ++i) {
    const Example example = examples[i];
    for (const Picture& picture : example.pictures)
      longest = std::max({longest, picture.size.height, picture.size.width});
  }
  return longest;
}

}  // namespace

bool names_pictures(const Starter& starter) {
  try {
    return std::ranges::any_of(sources_in(starter.recipe().dataset), has_pictures);
  } catch (const MissingHeader&) {
    return false;
  }
}

std::string unnamed_picture_column(const Starter& starter) {
  const DatasetRecipe data = starter.recipe().dataset;
  if (!data.sources.empty() || !data.columns.empty()) return "";
  try {
    return suggest_picture_column(data);
  } catch (const MissingHeader&) {
    return "";
  }
}

bool name_picture_column(Starter& starter, const std::string& column, const ModelSource& source) {
  if (column.empty() || !read_picture_processor(source.base_folder)) return false;
  starter.choose("dataset.columns",
                 fmt::format("{{images: {}}}", recipe::quote(recipe::escape_variables(column))),
                 "That column holds the pictures.");
  return true;
}

void admit_pictures(Starter& starter, const ModelSource& source, std::int64_t limit) {
  constexpr std::int64_t kMostPixels = std::int64_t{1024} * 1024;
  choose_length(starter, limit, "");
  const auto processor = read_picture_processor(source.base_folder);
  const auto* range = processor ? std::get_if<NativeResolution>(&processor->sizing) : nullptr;
  if (range == nullptr || range->max_pixels <= kMostPixels || !may_choose_sizes(starter, source))
    return;
  starter.choose("model.processor_args", fmt::format("{{max_pixels: {}}}", kMostPixels),
                 fmt::format("Larger pictures are scaled down to this, which bounds their tokens. "
                             "The model takes up to {} pixels.",
                             human_count(range->max_pixels)));
}

bool spare_tiles(Starter& starter, const ModelSource& source, const Datasets& data) {
  const auto* tiling = data.pictures ? std::get_if<Tiling>(&data.pictures->sizing) : nullptr;
  if (tiling == nullptr || !tiling->splits || !may_choose_sizes(starter, source)) return false;
  const std::int32_t side =
      std::max(longest_side(data.train), longest_side(data.validation.value_or(Dataset())));
  const std::int32_t edge = (side + tiling->tile - 1) / tiling->tile * tiling->tile;
  if (edge >= tiling->longest_edge) return false;
  starter.choose("model.processor_args", fmt::format("{{size: {{longest_edge: {}}}}}", edge),
                 fmt::format("No picture has a side above {} pixels. Enlarging them to {}, as the "
                             "model does by default, would cost many more tokens.",
                             human_count(side), human_count(tiling->longest_edge)));
  return true;
}

void hold_pictures(Starter& starter, const Datasets& data, std::int64_t limit) {
  constexpr std::int64_t kStep = 256;
  const std::int64_t longest =
      std::max(data.train.longest(), data.validation.value_or(Dataset()).longest());
  choose_length(starter, std::min(limit, (longest + kStep - 1) / kStep * kStep),
                fmt::format("In tokens, with those of pictures. The longest row has {}.",
                            human_count(longest)));
}

}  // namespace ftune
