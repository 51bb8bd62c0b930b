#include "model/vision/description.hpp"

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

}  // namespace

void list_projections(const Description& tower, std::vector<std::string>& modules) {
  list(tower.steps, modules);
  for (const Tap& tap : tower.taps) list(tap.chain, modules);
}

}  // namespace ftune::vision
