// The devices that one rank may split a model's layers over.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "recipe/recipe.hpp"
#include "setup/model_source.hpp"

namespace ftune {

inline bool names_one_gpu(const Recipe& recipe) { return recipe.device.starts_with("cuda:"); }

// Whether all of a host's ranks use the same memory.
inline bool shares_device(const Recipe& recipe, at::Device device) {
  return !device.is_cuda() || names_one_gpu(recipe);
}

// Those that `distributed.devices` lists, if the recipe lets them count. They need not be at hand.
std::vector<at::Device> listed_devices(const Recipe& recipe);

// As `open_device`, for a single rank. With a list, it gives the first, and a type that all have.
at::TensorOptions open_devices(const Recipe& recipe);

// The one that was opened, and then any others that may take layers.
std::vector<at::Device> usable_devices(const Recipe& recipe, const at::TensorOptions& opened);

// For a model that is run without a memory plan: `layers` on each usable device, if that is a count
// for each, and else what suits the weights.
std::vector<Partition> partitions_for_inference(const ModelSource& source, const Recipe& recipe,
                                                const at::TensorOptions& opened,
                                                std::span<const std::int64_t> layers = {});

// For such a model on one GPU: what must live on the host, given the bytes that are free on each.
// Layers are streamed only if the embedding's room isn't enough, and then also make room for a KV
// cache or for merging. Throws Error if the host is too small.
Placement placement_within(const ModelSource& source, at::ScalarType type, std::int64_t on_gpu,
                           std::int64_t on_host);

// The same, by the budgets and by what is free now. `local_ranks` share the host.
Placement placement_for_inference(const ModelSource& source, const Recipe& recipe,
                                  const at::TensorOptions& opened, std::int64_t local_ranks = 1);

// Partitions or a placement, for a single rank.
Parallelism parallelism_for_inference(const ModelSource& source, const Recipe& recipe,
                                      const at::TensorOptions& opened);

}  // namespace ftune
