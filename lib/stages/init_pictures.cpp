#include "stages/init_pictures.hpp"

#include <algorithm>
#include <string>
#include <variant>

#include "data/files/headerless.hpp"
#include "data/survey.hpp"
#include "recipe/sources.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

void choose_length(Starter& starter, std::int64_t length, const std::string& reason) {
  if (objective_of(starter.recipe()).rows == RowKind::prompts)
    return starter.choose_prompt_length(length, reason);
  starter.choose("model.max_seq_length", std::to_string(length), reason);
}

}  // namespace

bool names_pictures(const Starter& starter) {
  try {
    return std::ranges::any_of(sources_in(starter.recipe().dataset), has_pictures);
  } catch (const MissingHeader&) {
    return false;
  }
}

void admit_pictures(Starter& starter, const ModelSource& source, std::int64_t limit) {
  constexpr std::int64_t kMostPixels = std::int64_t{1024} * 1024;
  choose_length(starter, limit, "");
  const auto processor = read_picture_processor(source.base_folder);
  const auto* range = processor ? std::get_if<NativeResolution>(&processor->sizing) : nullptr;
  if (range == nullptr || range->max_pixels <= kMostPixels ||
      source.inheritance.settings.value_or(ResultSettings()).processor_args != "{}")
    return;
  starter.choose("model.processor_args", fmt::format("{{max_pixels: {}}}", kMostPixels),
                 fmt::format("Larger pictures are scaled down to this, which bounds their tokens. "
                             "The model takes up to {} pixels.",
                             human_count(range->max_pixels)));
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
