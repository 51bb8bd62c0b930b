#include "planner/smaller_pictures.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>
#include <variant>

#include <fmt/format.h>

namespace ftune {
namespace {

struct Choice {
  std::string setting;
  decltype(PictureProcessor::sizing) sizing;
};
using Choices = std::vector<Choice>;

Choices below(NativeResolution range) {
  Choices choices;
  auto pixels = static_cast<std::uint64_t>(range.max_pixels);
  while (std::cmp_greater_equal(pixels = std::bit_floor(pixels - 1), range.min_pixels)) {
    range.max_pixels = static_cast<std::int64_t>(pixels);
    choices.push_back({fmt::format("max_pixels: {}", pixels), range});
  }
  return choices;
}

Choices below(const FixedResolution& /*fixed*/) { return {}; }

Choices below(TokenBudget budget) {
  constexpr std::int32_t kFewest = 70;
  Choices choices;
  for (budget.tokens /= 2; budget.tokens >= kFewest; budget.tokens /= 2)
    choices.push_back({fmt::format("max_soft_tokens: {}", budget.tokens), budget});
  return choices;
}

Choices below(Tiling tiling) {
  Choices choices;
  while (tiling.splits && tiling.longest_edge > tiling.tile) {
    tiling.longest_edge = (tiling.longest_edge - 1) / tiling.tile * tiling.tile;
    choices.push_back({fmt::format("size: {{longest_edge: {}}}", tiling.longest_edge), tiling});
  }
  return choices;
}

void for_each_example(const Datasets& data, const std::function<void(const Example&)>& visit) {
  for (const Dataset& examples : {data.train, data.validation.value_or(Dataset())}) {
    for (std::int64_t i = 0; i < examples.size(); ++i) visit(examples[i]);
  }
}

// An example of `most_tokens` was probably cut, and would be as long again.
void take_in(SmallerPictures& all, const Example& example, const PictureProcessor& processor,
             std::int64_t most_tokens) {
  const std::int64_t before = std::ssize(example.ids);
  std::int64_t length = before;
  for (const Picture& picture : example.pictures) {
    length -= picture.token_count();
    for (const PictureView& view : processor.layout(picture.size).views) {
      length += view.token_count;
      all.most_patches = std::max(all.most_patches, processor.patch_count(view.size));
    }
  }
  all.longest_example = std::max(all.longest_example, before < most_tokens ? length : before);
}

}  // namespace

std::vector<SmallerPictures> smaller_pictures(const Setup& setup) {
  if (!setup.data.pictures) return {};
  PictureProcessor processor = *setup.data.pictures;
  const Choices choices = std::visit([](const auto& own) { return below(own); }, processor.sizing);
  std::vector<SmallerPictures> smaller(choices.size());
  std::ranges::transform(choices, smaller.begin(),
                         [](const Choice& choice) { return SmallerPictures{choice.setting}; });
  for_each_example(setup.data, [&](const Example& example) {
    for (std::size_t i = 0; i < choices.size(); ++i) {
      processor.sizing = choices[i].sizing;
      take_in(smaller[i], example, processor, setup.recipe.model.max_seq_length);
    }
  });
  std::erase_if(smaller, [&](const SmallerPictures& each) {
    return each.longest_example >= setup.longest_example() &&
           each.most_patches >= setup.source.description.tower.value().most_patches;
  });
  return smaller;
}

std::int64_t end_of_pictures(const Setup& setup) {
  if (!setup.data.pictures) return 0;
  std::int64_t end = 0;
  for_each_example(setup.data, [&](const Example& example) {
    if (!example.pictures.empty()) end = std::max<std::int64_t>(end, example.pictures.back().end);
  });
  return end;
}

}  // namespace ftune
