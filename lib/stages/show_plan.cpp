#include <algorithm>
#include <ctime>
#include <iostream>
#include <vector>

#include "model/targets.hpp"
#include "stages/commands.hpp"
#include "stages/destination.hpp"
#include "stages/memory_plan.hpp"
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
  const char* title;
  std::vector<Row> rows;
};

// Loading and resuming fill buffers that exist already, and saving streams out of them.
std::vector<Table> tables(const Setup& setup, const MemoryPlan& memory) {
  const std::int64_t resident = memory.resident();
  const std::int64_t rollouts = memory.plan.cuts.rollout_bytes;
  std::vector<Table> all{{"parts",
                          "On the device",
                          {{"runtime", "runtime", memory.runtime},
                           {"weights", "weights", memory.weights},
                           {"training_state", "gradients and optimizer", memory.training_state},
                           {"arena", "arena for activations", memory.arena},
                           {"arena_alive", "  alive in it at most", memory.most_alive}}},
                         {"phases",
                          "In use, by phase",
                          {{"loading", "loading", resident + memory.staging},
                           {"training", "training", resident + memory.arena},
                           {"validation", "validation",
                            resident + (rollouts > 0 ? rollouts : memory.while_validating)},
                           {"saving", "saving", resident + memory.while_validating},
                           {"resuming", "resuming", resident + memory.staging}}},
                         {"host",
                          "On the host",
                          {{"offloaded", "offloaded activations", memory.offloaded},
                           {"save_buffer", "buffer for saving", memory.save_buffer}}},
                         {"disk",
                          "On disk",
                          {{"checkpoint", "one checkpoint", memory.checkpoint},
                           {"most", "the run at most", memory.disk}}}};
  std::vector<Row>& phases = all[1].rows;
  if (rollouts > 0)
    phases.insert(phases.begin() + 1, {"rollouts", "rollouts", resident + rollouts});
  if (setup.recipe.distributed.ranks == 1) return all;

  const Overhead& exchange = memory.exchange;
  all.front().title = "On each rank's device";
  std::vector<Row>& parts = all.front().rows;
  parts.insert(parts.end() - 2, {"exchange", "buffers for gathering", exchange.buffers});
  all.push_back({"traffic",
                 "Sent by each rank",
                 {{"each_step", "in each step", exchange.sent_each_step},
                  {"each_micro_batch", "in each micro-batch", exchange.sent_each_micro_batch}}});
  return all;
}

Json to_json(const Setup& setup, const MemoryPlan& memory) {
  const auto& [cuts, placement] = memory.plan;
  Json json{{"peak_bytes", memory.peak()},
            {"budget_bytes", memory.budget},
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
  for (const Table& table : tables(setup, memory)) {
    for (const Row& row : table.rows) json[table.key][row.key] = row.bytes;
  }
  return json;
}

std::string to_text(const Setup& setup, const MemoryPlan& memory, const std::string& device) {
  std::string text =
      fmt::format("Training {}\n{} steps on {}; {}\n", describe_tuning(setup.outline),
                  human_count(setup.schedule.total_steps()), device,
                  describe(memory.plan, setup.outline.layers()));
  if (setup.recipe.distributed.ranks > 1)
    text += fmt::format("Strategy: {}\n", describe_strategy(setup, memory));
  for (const Table& table : tables(setup, memory)) {
    text += fmt::format("\n{}\n", table.title);
    for (const Row& row : table.rows)
      text += fmt::format("  {:26}{:>10}\n", row.label, human_bytes(row.bytes));
  }
  return text +
         fmt::format("\nPeak: {} of {}\n", human_bytes(memory.peak()), human_bytes(memory.budget));
}

}  // namespace

Destination destination_of(const Recipe& recipe) {
  at::ScalarType type = at::kBFloat16;
  constexpr std::int64_t kMostOnAHost = 8;
  const std::int64_t ranks = recipe.distributed.ranks;
  const std::int64_t neighbours = std::min(ranks, kMostOnAHost);
  Target target{true, recipe.memory.budget.value_or(0), host_memory() / neighbours};
  std::string device;
  if (recipe.device != "cpu" && !has_gpu() && recipe.memory.budget) {
    if (recipe.model.precision != Precision::automatic) type = scalar_type(recipe.model.precision);
    device = fmt::format("a GPU in {}", type_name(type));
  } else if (recipe.device.starts_with("cuda") && !has_gpu()) {
    throw InputError("there is no GPU here. To plan for one, give its size: --memory.budget 22GiB");
  } else {
    const at::TensorOptions options = open_device(recipe.device, recipe.model.precision, ranks);
    type = options.dtype().toScalarType();
    target = target_of(options.device(), recipe, Team({.local_ranks = neighbours}));
    device = describe(options);
  }
  return {type, target, device};
}

void show_plan(const Recipe& recipe, bool json) {
  const auto [type, target, device] = destination_of(recipe);
  const Setup setup(recipe, type, find_model(recipe.model, recipe.lora), Purpose::training,
                    std::time(nullptr));
  const MemoryPlan memory = plan_memory(setup, target);
  std::cout << (json ? to_json(setup, memory).dump() + '\n' : to_text(setup, memory, device));
}

}  // namespace ftune
