// The devices that one rank may split a model's layers over.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recipe/recipe.hpp"
#include "stages/model_source.hpp"

namespace ftune {

// Those that `distributed.devices` lists, if the recipe lets them count. They need not be at hand.
std::vector<at::Device> listed_devices(const Recipe& recipe);

// As `open_device`, for a single rank. With a list, it gives the first, and a type that all have.
at::TensorOptions open_devices(const Recipe& recipe);

// The one that was opened, and then any others that may take layers.
std::vector<at::Device> usable_devices(const Recipe& recipe, const at::TensorOptions& opened);

// For a model that is run without a memory plan: `layers` on each usable device, if that is a count
// for each, and else what suits the weights.
std::vector<Site> sites_for_inference(const ModelSource& source, const Recipe& recipe,
                                      const at::TensorOptions& opened,
                                      std::span<const std::int64_t> layers = {});

}  // namespace ftune
