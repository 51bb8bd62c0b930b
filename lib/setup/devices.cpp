#include "setup/devices.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>

#include <fmt/ranges.h>

#include "model/frozen_weights.hpp"
#include "plan/balance.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"
#include "tensor/storages.hpp"

namespace ftune {
namespace {

bool may_split(const Recipe& recipe) {
  const Strategy strategy = recipe.distributed.strategy;
  return recipe.distributed.ranks == 1 &&
         (strategy == Strategy::automatic || strategy == Strategy::split_layers);
}

std::vector<std::int64_t> weights_by_unit(const Model& meta_model) {
  std::vector<std::int64_t> bytes(meta_model.units().count());
  Storages storages;
  for (const Parameter& parameter : meta_model.parameters) {
    if (!parameter.on_host)
      bytes[parameter.unit] += storages.add(parameter.value) + storages.add(parameter.master);
  }
  for (const PackedWeight& packed : meta_model.packed) bytes[packed.unit] += packed.weight.bytes();
  return bytes;
}

// For a pass of a few tokens. Its largest temporaries are an MLP's three matrices, unpacked.
std::int64_t bytes_for_a_pass(const Model& meta_model) {
  constexpr std::int64_t kLeast = 256 << 20;
  std::int64_t largest = 0;
  for (const PackedWeight& packed : meta_model.packed)
    largest = std::max(largest, packed.weight.rows * packed.weight.columns);
  return std::max(kLeast, 3 * largest * meta_model.head.weight.element_size());
}

// None, if the model is to stay whole.
std::vector<std::int64_t> layers_by_weights(const Model& meta_model, const Recipe& recipe,
                                            const std::vector<at::Device>& devices) {
  constexpr std::int64_t kBesidesWeights = std::int64_t{3} << 29;  // The context, and a pass.
  const std::vector<std::int64_t> bytes = weights_by_unit(meta_model);
  std::vector<std::int64_t> rooms;
  for (const at::Device device : devices) {
    const std::int64_t memory = total_memory(device) / std::ranges::count(devices, device);
    rooms.push_back(std::min(memory, recipe.memory.budget.value_or(memory)) - kBesidesWeights);
  }
  if (recipe.distributed.strategy != Strategy::split_layers &&
      std::reduce(bytes.begin(), bytes.end()) <= rooms.front())
    return {};
  rooms.front() -= bytes.front() + bytes.back();
  return partition_layers(std::span(bytes).subspan(Units::of_layer(0), meta_model.layers()), rooms);
}

}  // namespace

std::vector<at::Device> listed_devices(const Recipe& recipe) {
  if (!may_split(recipe)) return {};
  return {recipe.distributed.devices.begin(), recipe.distributed.devices.end()};
}

at::TensorOptions open_devices(const Recipe& recipe) {
  std::vector<at::Device> devices = listed_devices(recipe);
  if (devices.empty()) return open_device(recipe.device, recipe.model.precision);
  std::ranges::reverse(devices);  // The last to be opened stays the current GPU.
  try {
    at::TensorOptions options;
    bool needs_fp16 = false;
    for (const at::Device device : devices) {
      options = open_device(device.str(), recipe.model.precision);
      needs_fp16 = needs_fp16 || options.dtype() == at::kHalf;
    }
    return needs_fp16 ? options.dtype(at::kHalf) : options;
  } catch (const InputError& error) {
    throw InputError("distributed.devices is [{}], and one of them can't be opened: {}",
                     fmt::join(recipe.distributed.devices, ", "), error.what());
  }
}

std::vector<at::Device> usable_devices(const Recipe& recipe, const at::TensorOptions& opened) {
  if (std::vector<at::Device> listed = listed_devices(recipe); !listed.empty()) return listed;
  std::vector devices{opened.device()};
  if (!may_split(recipe) || (recipe.device != "auto" && recipe.device != "cuda")) return devices;
  const int least_capability = opened.dtype() == at::kBFloat16 ? 80 : 75;
  for (std::int64_t index = 1; index < gpu_count(); ++index) {
    const at::Device gpu(at::kCUDA, static_cast<at::DeviceIndex>(index));
    if (compute_capability(gpu) >= least_capability) devices.push_back(gpu);
  }
  return devices;
}

std::vector<Partition> partitions_for_inference(const ModelSource& source, const Recipe& recipe,
                                                const at::TensorOptions& opened,
                                                std::span<const std::int64_t> layers) {
  const std::vector<at::Device> devices = usable_devices(recipe, opened);
  if (devices.size() == 1) return {};
  std::vector<std::int64_t> counts(layers.begin(), layers.end());
  if (counts.size() != devices.size()) {
    const Model meta_model =
        make_meta_model(source, opened.dtype().toScalarType(), Purpose::inference);
    counts = layers_by_weights(meta_model, recipe, devices);
  }
  std::vector<Partition> partitions(counts.size());
  for (std::size_t i = 0; i < partitions.size(); ++i) partitions[i] = {devices[i], counts[i]};
  return partitions;
}

// The head stays, since every pass needs all of it at once.
Placement placement_within(const ModelSource& source, at::ScalarType type, std::int64_t on_gpu,
                           std::int64_t on_host) {
  constexpr std::int64_t kLibraries = 256 << 20;
  constexpr std::int64_t kForWork = 1 << 30;  // A KV cache, or merging.
  const Model resident = make_meta_model(source, type, Purpose::inference);
  const std::vector<std::int64_t> units = weights_by_unit(resident);
  const std::int64_t bytes = std::reduce(units.begin(), units.end());
  const std::int64_t room = on_gpu - kLibraries - bytes_for_a_pass(resident);
  // Loading leaves gaps between the weights, and pinned memory takes page tables.
  const auto spare = [&](const FrozenWeights::Moved& moved) {
    return room - (bytes - moved.freed) / 64 * 65 - moved.on_host / 512;
  };
  if (spare({}) >= 0) return {};

  const FrozenWeights frozen(resident, make_meta_model(source, type, Purpose::inference,
                                                       {.placement = resident.movable()}));
  Placement placement{.embedding = true};
  const auto stream_until = [&](std::int64_t wanted, std::int64_t most_on_host) {
    while (placement.layers < resident.layers() && spare(frozen.moved_by(placement)) < wanted &&
           frozen.moved_by({.embedding = true, .layers = placement.layers + 1}).on_host <=
               most_on_host)
      ++placement.layers;
  };
  stream_until(0, std::numeric_limits<std::int64_t>::max());
  const FrozenWeights::Moved least = frozen.moved_by(placement);
  if (least.on_host > on_host) {
    throw Error(
        "the weights take {}, too much for the {} that the GPU has for them, and the host has room "
        "for only {} of the {} that would have to live there. Close other programs, raise "
        "memory.host_budget if it is set, or use a larger GPU or host",
        human_bytes(bytes), human_bytes(std::max<std::int64_t>(room, 0)), human_bytes(on_host),
        human_bytes(least.on_host));
  }
  if (placement.layers > 0) stream_until(std::max(kForWork, least.largest_layer), on_host);
  return placement;
}

Placement placement_for_inference(const ModelSource& source, const Recipe& recipe,
                                  const at::TensorOptions& opened, std::int64_t local_ranks) {
  if (const auto forced = forced_placement()) return *forced;
  const at::Device device = opened.device();
  if (!device.is_cuda()) return {};
  // A budget also covers these, which are taken already.
  constexpr std::int64_t kContext = 512 << 20;
  constexpr std::int64_t kProgram = std::int64_t{3} << 29;
  std::int64_t on_gpu = free_memory(device);
  if (recipe.memory.budget) on_gpu = std::min(on_gpu, *recipe.memory.budget - kContext);
  // Pinned memory can't be swapped out, so the system is left some.
  std::int64_t on_host = free_host_memory() / local_ranks / 16 * 15;
  if (recipe.memory.host_budget)
    on_host = std::clamp<std::int64_t>(*recipe.memory.host_budget - kProgram, 0, on_host);
  return placement_within(source, opened.dtype().toScalarType(), on_gpu, on_host);
}

Parallelism parallelism_for_inference(const ModelSource& source, const Recipe& recipe,
                                      const at::TensorOptions& opened) {
  Parallelism parallelism{.partitions = partitions_for_inference(source, recipe, opened)};
  if (parallelism.partitions.empty())
    parallelism.placement = placement_for_inference(source, recipe, opened);
  if (const std::int64_t layers = parallelism.placement.layers; layers > 0) {
    log::info(
        "To fit the model, {} will be streamed from the host's memory, which is slower. "
        "FTUNE_ON_HOST=nothing turns that off",
        count_of(std::min(layers, std::ssize(source.description.blocks) /
                                      source.description.blocks_each_layer),
                 "layer"));
  }
  return parallelism;
}

}  // namespace ftune
