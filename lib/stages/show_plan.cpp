#include <algorithm>
#include <ctime>
#include <iostream>
#include <vector>

#include "model/targets.hpp"
#include "stages/commands.hpp"
#include "stages/destination.hpp"
#include "stages/memory_plan.hpp"
#include "stages/sites.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/json.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

struct Row {
  const char* key;
  const char* label;
  std::int64_t bytes;
};

struct Table {
  const char* key;
  std::string title;
  std::vector<Row> rows;
};

// Loading and resuming fill buffers that exist already, and saving streams out of them.
std::vector<Table> device_tables(const Setup& setup, const SitePlan& site) {
  const std::int64_t loading = site.resident() + site.staging;
  const std::int64_t running = site.resident() + site.references;
  Table parts{"parts",
              "On the device",
              {{"runtime", "runtime", site.runtime},
               {"weights", "weights", site.weights},
               {"training_state", "gradients and optimizer", site.training_state},
               {"arena", "arena for activations", site.arena},
               {"arena_alive", "  alive in it at most", site.most_alive}}};
  Table phases{"phases",
               "In use, by phase",
               {{"loading", "loading", loading},
                {"training", "training", running + site.arena},
                {"validation", "validation",
                 running + (site.rollouts > 0 ? site.rollouts : site.while_validating)},
                {"saving", "saving", running + site.while_validating},
                {"resuming", "resuming", loading}}};
  if (site.rollouts > 0)
    phases.rows.insert(phases.rows.begin() + 1, {"rollouts", "rollouts", running + site.rollouts});
  if (site.references > 0)
    parts.rows.insert(parts.rows.end() - 2,
                      {"references", "ops without a kernel", site.references});
  if (setup.recipe.distributed.ranks > 1) {
    parts.title = "On each rank's device";
    parts.rows.insert(parts.rows.end() - 2, {"exchange", "buffers for gathering", site.exchange});
  }
  return {parts, phases};
}

std::vector<Table> other_tables(const Setup& setup, const MemoryPlan& memory) {
  std::vector<Table> all{{"host",
                          "On the host",
                          {{"offloaded", "offloaded activations", memory.offloaded},
                           {"save_buffer", "buffer for saving", memory.save_buffer}}},
                         {"disk",
                          "On disk",
                          {{"checkpoint", "one checkpoint", memory.checkpoint},
                           {"most", "the run at most", memory.disk}}}};
  const Row each_micro_batch{"each_micro_batch", "in each micro-batch",
                             memory.traffic.sent_each_micro_batch};
  if (memory.is_split()) {
    all.push_back({"traffic", "Sent between the devices", {each_micro_batch}});
  } else if (setup.recipe.distributed.ranks > 1) {
    all.push_back(
        {"traffic",
         "Sent by each rank",
         {{"each_step", "in each step", memory.traffic.sent_each_step}, each_micro_batch}});
  }
  return all;
}

void add_tables(Json& json, const std::vector<Table>& tables) {
  for (const Table& table : tables) {
    for (const Row& row : table.rows) json[table.key][row.key] = row.bytes;
  }
}

std::string to_text(const std::vector<Table>& tables) {
  std::string text;
  for (const Table& table : tables) {
    text += fmt::format("\n{}\n", table.title);
    for (const Row& row : table.rows)
      text += fmt::format("  {:26}{:>10}\n", row.label, human_bytes(row.bytes));
  }
  return text;
}

Json to_json(const Setup& setup, const MemoryPlan& memory) {
  const Cuts& cuts = memory.plan.cuts;
  const Placement& placement = memory.plan.placement;
  Json json{{"peak_bytes", memory.peak()},
            {"budget_bytes", memory.budget()},
            {"steps", setup.schedule.total_steps()},
            {"ranks", setup.recipe.distributed.ranks},
            {"strategy", memory.sharded ? "shard" : "replicate"},
            {"tokens_per_micro_batch", cuts.most_tokens},
            {"tokens_per_mlp_tile", cuts.tile},
            {"targets_per_loss_chunk", cuts.loss_chunk},
            {"layers",
             {{"all", setup.outline.layers()},
              {"trimmed", placement.trimmed},
              {"rerun", placement.rerun},
              {"offloaded", placement.offloaded}}}};
  add_tables(json, device_tables(setup, memory.largest()));
  add_tables(json, other_tables(setup, memory));
  if (!memory.is_split()) return json;
  json["strategy"] = "split_layers";
  for (const SitePlan& site : memory.sites) {
    Json own{{"device", site.target.device.str()},
             {"layers", site.layers},
             {"peak_bytes", site.peak()},
             {"budget_bytes", site.budget}};
    add_tables(own, device_tables(setup, site));
    json["devices"].push_back(own);
  }
  return json;
}

std::string to_text(const Setup& setup, const MemoryPlan& memory, const std::string& device) {
  std::string text = fmt::format("Training {}\n{} on {}; {}\n", describe_tuning(setup.outline),
                                 count_of(setup.schedule.total_steps(), "step"), device,
                                 describe(memory.plan, setup.outline.layers()));
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    text += fmt::format("Strategy: {}\n", describe_strategy(setup, memory));
  std::string peaks;
  for (const SitePlan& site : memory.sites) {
    const std::string name = site.target.device.str();
    std::vector<Table> tables = device_tables(setup, site);
    if (memory.is_split()) tables.front().title = "On " + name;
    text += to_text(tables);
    peaks += fmt::format("Peak{}: {} of {}\n", memory.is_split() ? " on " + name : "",
                         human_bytes(site.peak()), human_bytes(site.budget));
  }
  return text + to_text(other_tables(setup, memory)) + '\n' + peaks;
}

}  // namespace

Destination destination_of(const Recipe& recipe) {
  constexpr std::int64_t kMostOnAHost = 8;
  const std::int64_t neighbours = std::min(recipe.distributed.ranks, kMostOnAHost);
  const std::vector<at::Device> listed = listed_devices(recipe);
  const bool lists_gpu = std::ranges::any_of(listed, &at::Device::is_cuda);
  if (!has_gpu() && recipe.memory.budget && (listed.empty() ? recipe.device != "cpu" : lists_gpu)) {
    Destination imagined;
    if (recipe.model.precision != Precision::automatic)
      imagined.type = scalar_type(recipe.model.precision);
    for (const at::Device device : listed.empty() ? std::vector{at::Device(at::kCUDA)} : listed)
      imagined.targets.push_back({device, *recipe.memory.budget, host_memory() / neighbours});
    imagined.device = fmt::format("a GPU in {}", type_name(imagined.type));
    return imagined;
  }
  if (!has_gpu() && (listed.empty() ? recipe.device.starts_with("cuda") : lists_gpu))
    throw InputError("there is no GPU here. To plan for one, give its size: --memory.budget 22GiB");
  const at::TensorOptions options = open_devices(recipe);
  return {options.dtype().toScalarType(),
          targets_of(options, recipe, Team({.local_ranks = neighbours})), describe(options)};
}

void show_plan(const Recipe& recipe, bool json) {
  const auto [type, targets, device] = destination_of(recipe);
  const Setup setup(recipe, type, find_model(recipe.model, recipe.lora), Purpose::training,
                    std::time(nullptr));
  const MemoryPlan memory = plan_memory(setup, targets);
  std::cout << (json ? to_json(setup, memory).dump() + '\n' : to_text(setup, memory, device));
}

}  // namespace ftune
