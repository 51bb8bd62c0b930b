#include "model/vision/description.hpp"

#include <string_view>

#include "support/error.hpp"

namespace ftune::vision {
namespace {

void list(const Chain& chain, std::vector<std::string>& modules) {
  for (const StepDescription& step : chain) {
    if (const auto* linear = std::get_if<LinearDescription>(&step.kind)) {
      for (const Projection& part : linear->parts) modules.push_back(part.module);
    } else if (const auto* residual = std::get_if<Residual>(&step.kind)) {
      list(residual->branch, modules);
    } else if (const auto* parallel = std::get_if<Parallel>(&step.kind)) {
      for (const Chain& each : parallel->chains) list(each, modules);
    }
  }
}

[[noreturn]] void refuse(std::string_view what, std::int64_t given, std::int64_t taken) {
  throw InputError(
      "the model's processor gives {} {}, but its vision tower has room for {}. Check that the "
      "processor's files and config.json belong together, and any model.processor_args",
      given, what, taken);
}

}  // namespace

void check_processor(const Description& tower) {
  const PictureProcessor& processor = tower.processor.value();
  if (processor.patch_width() != tower.patch_width)
    refuse("values for a patch", processor.patch_width(), tower.patch_width);
  const PictureView square = processor.layout({512, 512}).views.back();
  const std::int64_t side = square.size.width / processor.patch;
  for (const StepDescription& step : tower.steps) {
    const auto* const table = std::get_if<Positions>(&step.kind);
    if (table == nullptr) continue;
    if (table->kind == Positions::Kind::grid && side != table->side)
      refuse("patches on a side", side, table->side);
    const std::int64_t longest = tower.most_patches / tower.merge;
    if (table->kind == Positions::Kind::by_axis && longest > table->side)
      refuse("patches on a side", longest, table->side);
  }
  const std::int64_t tokens = (side / tower.merge) * (side / tower.merge);
  if (square.token_count != tokens) refuse("tokens for a square", square.token_count, tokens);
}

void list_projections(const Description& tower, std::vector<std::string>& modules) {
  list(tower.steps, modules);
  for (const Tap& tap : tower.taps) list(tap.chain, modules);
}

}  // namespace ftune::vision
