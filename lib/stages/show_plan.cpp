#include <algorithm>
#include <ctime>
#include <iostream>
#include <vector>

#include "model/targets.hpp"
#include "model/vision/tower.hpp"
#include "planner/destination.hpp"
#include "planner/memory_plan.hpp"
#include "stages/commands.hpp"
#include "support/json.hpp"
#include "support/strings.hpp"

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
  bool shows_zeros = true;  // As text.
};

// Loading and resuming fill buffers that exist already, and saving streams out of them.
std::vector<Table> device_tables(const Setup& setup, const PartitionPlan& partition) {
  const std::int64_t loading = partition.resident() + partition.staging;
  const std::int64_t running = partition.resident() + partition.references;
  Table parts{"parts",
              "On the device",
              {{"runtime", "runtime", partition.runtime},
               {"weights", "weights", partition.weights},
               {"training_state", "gradients and optimizer", partition.training_state},
               {"arena", "arena for activations", partition.arena},
               {"arena_alive", "  alive in it at most", partition.peak_live_bytes}}};
  Table phases{"phases",
               "In use, by phase",
               {{"loading", "loading", loading},
                {"training", "training", running + partition.arena},
                {"validation", "validation",
                 running + (setup.objective.rollouts
                                ? partition.rollouts
                                : std::max(partition.rollouts, partition.while_validating))},
                {"saving", "saving", running + partition.while_validating},
                {"resuming", "resuming", loading}}};
  if (partition.rollouts > 0)
    phases.rows.insert(phases.rows.begin() + 1,
                       {"rollouts", "rollouts", running + partition.rollouts});
  if (setup.teacher)
    parts.rows.insert(parts.rows.begin() + 2, {"teacher", "teacher", partition.teacher});
  if (partition.references > 0)
    parts.rows.insert(parts.rows.end() - 2,
                      {"references", "ops without a kernel", partition.references});
  if (setup.recipe.distributed.ranks > 1) {
    parts.title = "On each rank's device";
    parts.rows.insert(parts.rows.end() - 2,
                      {"exchange", "buffers for gathering", partition.exchange});
  }
  return {parts, phases};
}

std::vector<Table> other_tables(const Setup& setup, const MemoryPlan& memory) {
  const std::int64_t more_while_loading =
      memory.host_runtime > 0
          ? std::max<std::int64_t>(memory.host_staging - memory.offloaded - memory.save_buffer, 0)
          : 0;
  std::vector<Table> all{{"host",
                          "On the host",
                          {{"runtime", "runtime", memory.host_runtime},
                           {"weights", "frozen weights", memory.host_weights},
                           {"training_state", "gradients and optimizer", memory.host_state},
                           {"offloaded", "offloaded activations", memory.offloaded},
                           {"save_buffer", "buffer for saving", memory.save_buffer},
                           {"loading", "more while loading", more_while_loading}},
                          /*shows_zeros=*/false},
                         {"disk",
                          "On disk",
                          {{"checkpoint", "one checkpoint", memory.checkpoint},
                           {"most", "the run at most", memory.disk}}}};
  if (setup.meta_model.tower) {
    std::vector<Row>& host = all.front().rows;
    host.insert(host.end() - 1, {{"decoded_pictures", "decoded pictures", memory.decoded_pictures},
                                 {"picture_tokens", "pictures' tokens", memory.kept_tokens}});
  }
  if (memory.moved_each_micro_batch + memory.moved_each_step > 0) {
    all.push_back({"bus",
                   "Sent between the device and the host",
                   {{"each_micro_batch", "in each micro-batch", memory.moved_each_micro_batch},
                    {"each_step", "in each step, besides", memory.moved_each_step}},
                   /*shows_zeros=*/false});
  }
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
    for (const Row& row : table.rows) {
      if (row.bytes > 0 || table.shows_zeros)
        text += fmt::format("  {:26}{:>10}\n", row.label, human_bytes(row.bytes));
    }
  }
  return text;
}

// In pixels.
std::int64_t largest_view(const Setup& setup) {
  const vision::Description& tower = setup.source.description.tower.value();
  const std::int64_t side = tower.processor.value().patch;
  return tower.most_patches * side * side;
}

Json to_json(const Setup& setup, const MemoryPlan& memory) {
  const Chunking& chunking = memory.plan.chunking;
  const ActivationPolicy& policy = memory.plan.policy;
  const Placement& placement = memory.plan.placement;
  Json json{{"peak_bytes", memory.peak()},
            {"budget_bytes", memory.budget()},
            {"host_peak_bytes", memory.host_peak()},
            {"expected_extra_time", memory.extra_time},
            {"steps", setup.schedule.total_steps()},
            {"ranks", setup.recipe.distributed.ranks},
            {"strategy", memory.sharded ? "shard" : "replicate"},
            {"tokens_per_micro_batch", chunking.most_tokens},
            {"tokens_per_mlp_tile", chunking.tile},
            {"targets_per_loss_chunk", chunking.loss_chunk},
            {"layers",
             {{"all", setup.meta_model.layers()},
              {"trimmed", policy.selective},
              {"rerun", policy.recomputed},
              {"offloaded", policy.offloaded}}},
            {"on_host",
             {{"embedding", placement.embedding},
              {"head", placement.head},
              {"layers", placement.layers},
              {"teacher_layers", placement.teacher_layers},
              {"optimizer_units", placement.optimizer},
              {"gradient_units", placement.gradients}}}};
  if (const auto& needs = setup.objective.rollouts; needs && needs->max_turns > 0) {
    json["episodes"] = {{"max_turns", needs->max_turns},
                        {"max_completion_length", needs->max_completion_length},
                        {"max_result_length", needs->max_result_length},
                        {"longest_prompt", setup.longest_example()}};
  }
  if (const auto& tower = setup.meta_model.tower) {
    json["pictures"] = {{"largest_view_pixels", largest_view(setup)},
                        {"tower_is_trained", tower->is_trained()},
                        {"tower_bytes", memory.tower},
                        {"tower_share", memory.tower_share}};
  }
  add_tables(json, device_tables(setup, memory.largest()));
  add_tables(json, other_tables(setup, memory));
  if (!memory.is_split()) return json;
  json["strategy"] = "split_layers";
  for (const PartitionPlan& partition : memory.partitions) {
    Json own{{"device", partition.target.device.str()},
             {"layers", partition.layers},
             {"peak_bytes", partition.peak()},
             {"budget_bytes", partition.budget}};
    add_tables(own, device_tables(setup, partition));
    json["devices"].push_back(own);
  }
  return json;
}

std::string to_text(const Setup& setup, const MemoryPlan& memory, const std::string& device) {
  std::string text = fmt::format("Training {}\n{} on {}; {}\n", describe_tuning(setup.meta_model),
                                 count_of(setup.schedule.total_steps(), "step"), device,
                                 describe(memory.plan, setup.meta_model.layers()));
  if (setup.recipe.distributed.ranks > 1 || memory.is_split())
    text += fmt::format("Strategy: {}\n", describe_strategy(setup, memory));
  if (const auto& needs = setup.objective.rollouts; needs && needs->max_turns > 0) {
    text += fmt::format(
        "Episodes: a prompt of up to {} tokens with its tools, then up to {} in {}; a result has "
        "up to {}\n",
        human_count(setup.longest_example()), human_count(needs->max_completion_length),
        count_of(needs->max_turns, "turn"), human_count(needs->max_result_length));
  }
  if (const auto& tower = setup.meta_model.tower) {
    text += fmt::format(
        "Pictures: views of up to {} pixels; the {} tower has {} of the weights, and about "
        "{:.0f}% of the work\n",
        human_count(largest_view(setup)), tower->is_trained() ? "trained" : "frozen",
        human_bytes(memory.tower), 100 * memory.tower_share);
  }
  std::string peaks;
  for (const PartitionPlan& partition : memory.partitions) {
    const std::string name = partition.target.device.str();
    std::vector<Table> tables = device_tables(setup, partition);
    if (memory.is_split()) tables.front().title = "On " + name;
    text += to_text(tables);
    peaks += fmt::format("Peak{}: {} of {}\n", memory.is_split() ? " on " + name : "",
                         human_bytes(partition.peak()), human_bytes(partition.budget));
  }
  if (memory.host_runtime > 0)
    peaks += fmt::format("Peak on the host: {}\n", human_bytes(memory.host_peak()));
  if (memory.largest().target.gpu()) {
    peaks += fmt::format("Expected speed: {:.0f}% of that with no limit on memory\n",
                         100 / (1 + memory.extra_time));
  }
  return text + to_text(other_tables(setup, memory)) + '\n' + peaks;
}

}  // namespace

void show_plan(const Recipe& recipe, bool json) {
  const auto [type, targets, device] = destination_of(recipe);
  const Setup setup(recipe, type, find_model(recipe.model, recipe.lora, recipe.mtp),
                    Purpose::training, std::time(nullptr));
  const MemoryPlan memory = plan_memory(setup, targets);
  std::cout << (json ? to_json(setup, memory).dump() + '\n' : to_text(setup, memory, device));
}

}  // namespace ftune
