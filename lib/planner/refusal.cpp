#include "planner/refusal.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "model/targets.hpp"
#include "planner/smaller_pictures.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

PartitionPlan tightest(const MemoryPlan& memory) {
  return *std::ranges::min_element(memory.partitions, {}, &PartitionPlan::spare);
}

bool fits(const MemoryPlan& memory) { return tightest(memory).spare() >= 0; }

// How many of 1, 2, ... `most` pass `test`, which holds up to some point.
std::int64_t count_while(std::int64_t most, const std::function<bool(std::int64_t)>& test) {
  const auto counts = std::views::iota(std::int64_t{1}, most + 1);
  return static_cast<std::int64_t>(std::ranges::partition_point(counts, test) - counts.begin());
}

std::optional<std::string> shorter_examples(const Setup& setup, Planner planner) {
  constexpr std::int64_t kLengthStep = 64;
  const std::int64_t steps = count_while(planner.length_limit() / kLengthStep, [&](std::int64_t n) {
    planner.limit_length(n * kLengthStep);
    return fits(planner.leanest());
  });
  const bool loses_pictures =
      !setup.objective.rollouts && steps * kLengthStep <= end_of_pictures(setup);
  if (steps == 0 || loses_pictures) return std::nullopt;
  return setup.objective.rollouts ? fmt::format("{}.max_completion_length: {}",
                                                setup.objective.name, steps * kLengthStep)
                                  : fmt::format("model.max_seq_length: {}", steps * kLengthStep);
}

std::optional<std::string> larger_host(const Planner& planner) {
  constexpr std::int64_t kGibibyte = 1024 * kMebibyte;
  constexpr std::int64_t kLargestHost = 2048 * kGibibyte;
  const MemoryPlan ample = planner.leanest(kLargestHost);
  if (!fits(ample)) return std::nullopt;
  const std::int64_t too_few = count_while(ample.host_peak() / kGibibyte + 1, [&](std::int64_t n) {
    return !fits(planner.leanest(n * kGibibyte));
  });
  const bool has_it = (too_few + 1) * kGibibyte <= ample.partitions.front().target.host;
  return fmt::format("memory.host_budget: {}GiB{}", too_few + 1, has_it ? "" : " on a larger host");
}

// A change of the recipe, in its words. A kind of change offers none or more, the mildest first.
struct Change {
  std::string words;
  Variant variant;
};
using Changes = std::vector<Change>;

bool can_be_quantized(const ModelSource& source) { return !source.four_bit() && !source.mxfp4; }

void quantize(ModelSource& source) {
  source.quantize = true;
  source.fp8 = false;
}

Changes quantized_teacher(const Setup& setup, Variant variant) {
  if (!variant.teacher || !can_be_quantized(*variant.teacher)) return {};
  quantize(*variant.teacher);
  return {{fmt::format("{}.teacher_quantization: nf4", setup.objective.name), std::move(variant)}};
}

bool trains_all(const Setup& setup, const Variant& variant) {
  return setup.meta_model.tuning.training && !variant.source.lora;
}

Changes with_adapter(const Setup& setup, Variant variant) {
  if (!trains_all(setup, variant)) return {};
  variant.source.lora.emplace();
  return {{"a lora section", std::move(variant)}};
}

Changes quantized_base(const Setup& setup, Variant variant) {
  if (trains_all(setup, variant) || !can_be_quantized(variant.source)) return {};
  quantize(variant.source);
  return {{"model.quantization: nf4", std::move(variant)}};
}

Changes smaller_moments(const Setup& /*setup*/, Variant variant) {
  if (std::exchange(variant.optimizer.name, OptimizerName::adamw_8bit) == OptimizerName::adamw_8bit)
    return {};
  return {{"optimizer.name: adamw_8bit", std::move(variant)}};
}

// An adapter that was loaded keeps its shape.
bool can_reshape_adapter(const ModelSource& source) { return source.lora && !source.first_adapter; }

Changes lower_ranks(const Setup& /*setup*/, Variant variant) {
  constexpr std::int64_t kLowest = 8;
  if (!can_reshape_adapter(variant.source)) return {};
  Changes changes;
  for (std::int64_t& rank = variant.source.lora.value().rank; rank > kLowest;) {
    rank = std::max(rank / 2, kLowest);
    changes.push_back({fmt::format("lora.rank: {}", rank), variant});
  }
  return changes;
}

Changes attention_only(const Setup& /*setup*/, Variant variant) {
  if (!can_reshape_adapter(variant.source)) return {};
  const std::vector<std::string> names = attention_targets(variant.source.description);
  if (names.empty() || std::exchange(variant.source.lora.value().targets, names) == names)
    return {};
  return {{fmt::format("lora.targets: [{}]", fmt::join(names, ", ")), std::move(variant)}};
}

Changes resized_pictures(const Setup& setup, Variant variant) {
  Changes changes;
  for (const SmallerPictures& smaller : smaller_pictures(setup)) {
    variant.source.description.tower.value().most_patches = smaller.most_patches;
    variant.longest_example = smaller.longest_example;
    changes.push_back({fmt::format("model.processor_args: {{{}}}", smaller.setting), variant});
  }
  return changes;
}

// In the order in which they are added up, if none will do alone.
constexpr std::array kKindsOfChange{quantized_teacher, with_adapter, quantized_base,
                                    smaller_moments,   lower_ranks,  attention_only,
                                    resized_pictures};

std::vector<std::string> other_recipes(const Setup& setup, const Arrangement& arrangement) {
  const auto will_do = [&](const Change& change) {
    try {
      const Model meta_model =
          make_meta_model(change.variant.source, setup.meta_model.embedding.value.scalar_type(),
                          setup.meta_model.tuning.training ? Purpose::training : Purpose::inference,
                          {.expert_ranks = expert_ranks(setup.recipe)});
      return fits(Planner(setup, change.variant, meta_model, arrangement).leanest());
    } catch (const InputError&) {
      return false;  // It doesn't go with the rest of the recipe.
    }
  };
  Variant variant = variant_of(setup);
  std::vector<std::string> words;
  for (const auto kind : kKindsOfChange) {
    const Changes changes = kind(setup, variant);
    if (const auto found = std::ranges::find_if(changes, will_do); found != changes.end())
      words.push_back(found->words);
  }
  if (!words.empty()) return words;

  for (const auto kind : kKindsOfChange) {
    const Changes changes = kind(setup, variant);
    if (changes.empty()) continue;
    const auto found = words.empty() ? changes.end() : std::ranges::find_if(changes, will_do);
    words.push_back((found == changes.end() ? changes.back() : *found).words);
    if (found != changes.end()) return {fmt::format("{}", fmt::join(words, " and "))};
    variant = changes.back().variant;
  }
  return {};
}

// Each of these is tried, with any placement that it needs, so what is named does fit.
std::vector<std::string> changes_that_fit(const Setup& setup, const Planner& planner) {
  const Arrangement arrangement = planner.arrangement();
  std::vector<std::string> changes;
  if (setup.recipe.distributed.ranks > 1 && !arrangement.sharded &&
      fits(Planner(setup, {arrangement.targets, /*sharded=*/true}).leanest()))
    changes.emplace_back("distributed.strategy: shard");
  for (const auto& change : {larger_host(planner), shorter_examples(setup, planner)}) {
    if (change) changes.push_back(*change);
  }
  for (std::string& change : other_recipes(setup, arrangement))
    changes.push_back(std::move(change));
  return changes;
}

}  // namespace

std::string holder(const Setup& setup, const Target& target, bool several) {
  if (several) return target.device.str();
  return fmt::format("{} {}",
                     setup.recipe.distributed.ranks > 1 ? "each rank's share of the" : "the",
                     target.gpu() ? "GPU" : "host");
}

void refuse(const Setup& setup, const std::vector<Planner>& planners) {
  const auto spare = [](const Planner& planner) { return tightest(planner.leanest()).spare(); };
  const Planner& planner = *std::ranges::max_element(planners, {}, spare);
  const MemoryPlan leanest = planner.leanest();
  const PartitionPlan partition = tightest(leanest);
  const std::vector<std::string> changes = changes_that_fit(setup, planner);
  const std::string last_resort =
      partition.runtime >= partition.budget
          ? fmt::format("No model would fit, as the libraries alone take {}",
                        human_bytes(partition.runtime))
          : "Choose a smaller model";
  const std::int64_t pixels =
      std::max(setup.data.train.most_picture_pixels(),
               setup.data.validation ? setup.data.validation->most_picture_pixels() : 0);
  const std::int64_t placed = leanest.host_weights + leanest.host_state;
  throw InputError(
      "{} needs at least {}, of which {} for weights{} and {} for gradients and the optimizer, "
      "with examples of up to {} tokens{}{}, but {} {}, which is {} too little. {}",
      leanest.is_split() ? fmt::format("split over {} devices, the part on {}",
                                       leanest.partitions.size(), partition.target.device.str())
                         : "this",
      human_bytes(partition.peak()), human_bytes(partition.weights),
      setup.teacher ? fmt::format(", {} for the teacher", human_bytes(partition.teacher)) : "",
      human_bytes(partition.training_state), human_count(planner.longest()),
      pixels > 0 ? fmt::format(" ({} pixels)", human_count(pixels)) : "",
      placed > 0 ? fmt::format(" and another {} on the host", human_bytes(placed)) : "",
      setup.recipe.memory.budget == partition.budget
          ? "memory.budget is"
          : holder(setup, partition.target, leanest.is_split()) + " has",
      human_bytes(partition.budget), human_bytes(-partition.spare()),
      changes.empty() ? last_resort
                      : fmt::format("It would fit with {}", fmt::join(changes, "; or with ")));
}

}  // namespace ftune
