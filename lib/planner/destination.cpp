#include "planner/destination.hpp"

#include <algorithm>

#include "setup/devices.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "tensor/device.hpp"

namespace ftune {

Destination destination_of(const Recipe& recipe) {
  constexpr std::int64_t kMostOnAHost = 8;
  const std::int64_t neighbours = std::min(recipe.distributed.ranks, kMostOnAHost);
  const std::vector<at::Device> listed = listed_devices(recipe);
  const bool lists_gpu = std::ranges::any_of(listed, &at::Device::is_cuda);
  if (!has_gpu() && recipe.memory.budget && (listed.empty() ? recipe.device != "cpu" : lists_gpu)) {
    Destination imagined;
    if (recipe.model.precision != Precision::automatic)
      imagined.type = scalar_type(recipe.model.precision);
    const std::int64_t host =
        std::max(host_memory() / neighbours, recipe.memory.host_budget.value_or(0));
    for (const at::Device device : listed.empty() ? std::vector{at::Device(at::kCUDA)} : listed)
      imagined.targets.push_back({device, *recipe.memory.budget, host});
    imagined.device = fmt::format("a GPU in {}", type_name(imagined.type));
    return imagined;
  }
  if (!has_gpu() && (listed.empty() ? recipe.device.starts_with("cuda") : lists_gpu))
    throw InputError("there is no GPU here. To plan for one, give its size: --memory.budget 22GiB");
  const at::TensorOptions options = open_devices(recipe);
  return {options.dtype().toScalarType(),
          targets_of(options, recipe, World({.local_ranks = neighbours})), describe(options)};
}

}  // namespace ftune
