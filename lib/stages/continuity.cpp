#include "stages/continuity.hpp"

#include <algorithm>
#include <map>
#include <set>

#include <ATen/Version.h>
#include <torch/headeronly/version.h>

#include "checkpoint/manifest.hpp"
#include "recipe/load.hpp"
#include "stages/grpo/reference.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/log.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

constexpr std::string_view kValidation = "validation examples";
constexpr std::string_view kRewardFile = "reward file ";

// Of their contents alone, so that the files may move.
std::string hash_of(std::vector<Path> files) {
  std::erase_if(files, [](const Path& file) { return !exists(file); });
  Hash all;
  for (const std::string& one : hash_files(files)) all.add(one);
  return all.hex();
}

std::vector<Path> weight_files(const ModelSource& source) {
  if (source.random_weights) return {};
  const TensorFiles weights = source.base_weights();
  std::set<Path> files;
  for (const std::string& name : weights.names()) files.insert(weights.file_of(name));
  return {files.begin(), files.end()};
}

std::string value_of(const Facts& facts, const std::string& name) {
  const auto found = std::ranges::find(facts, name, &Facts::value_type::first);
  return found == facts.end() ? "none" : found->second;
}

bool is_under(const std::string& key, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](std::string_view prefix) { return key.starts_with(prefix); });
}

}  // namespace

std::shared_future<Facts> hash_inputs(const Setup& setup) {
  const ModelSource& source = setup.source;
  const Datasets& data = setup.data;
  Facts facts{
      {"base model's config", hash_of({source.base_folder / "config.json"})},
      {"tokenizer", hash_of({source.text_folder / "tokenizer.json"})},
      {"chat template", data.chat_template ? Hash().add(*data.chat_template).hex() : "none"},
      {"training examples", data.train.fingerprint()},
      {std::string(kValidation), data.validation ? data.validation->fingerprint() : "none"}};
  if (setup.rewards) {
    std::map<std::string, std::int64_t> namesakes;  // By their last names, so that they may move.
    for (const auto& [file, hash] : setup.rewards->file_hashes()) {
      const std::string name = std::string(kRewardFile) + Path(file).filename().string();
      const std::int64_t number = ++namesakes[name];
      facts.emplace_back(number == 1 ? name : fmt::format("{} (number {})", name, number), hash);
    }
  }
  return std::async(std::launch::async,
                    [facts = std::move(facts), files = weight_files(source)]() mutable {
                      facts.emplace_back("base weights", hash_of(files));
                      return facts;
                    });
}

Facts environment_facts(const at::TensorOptions& options) {
  const at::Device device = options.device();
  return {{"ftune", FTUNE_VERSION},
          {"LibTorch", TORCH_VERSION},
          {"device", describe(options)},
          {"instructions", device.is_cuda() ? fmt::format("sm_{}", compute_capability(device))
                                            : at::get_cpu_capability()}};
}

void check_overrides(const Recipe& before, const Recipe& after) {
  if (before.grpo.has_value() != after.grpo.has_value()) {
    throw InputError(
        "a run can't turn from SFT to GRPO or back. Start a new one, with this one's result as "
        "model.name");
  }
  if (needs_reference(after) && !needs_reference(before)) {
    throw InputError(
        "grpo.beta and grpo.max_kl need the model as the run began, and a run without either "
        "doesn't keep it. Leave them as they were, or start a new run");
  }
  for (const auto& [key, old_value, new_value] : differences(before, after)) {
    const bool shapes_state =
        key == "lora" ||
        is_under(key, {"lora.rank", "lora.targets", "lora.also_train", "optimizer.name",
                       "model.precision", "model.random_weights"}) ||
        (key == "seed" && after.model.random_weights);
    if (shapes_state) {
      throw InputError(
          "{} was {} and is now {}, which the saved state can't follow. Leave it as it was, or "
          "start a new run",
          key, old_value, new_value);
    }
    if (key == "output_dir") continue;
    const bool harmless =
        is_under(key, {"checkpoint", "guard", "memory", "verify", "validation_dataset", "device",
                       "dataset.path", "model.name", "model.revision", "model.adapter",
                       "grpo.max_kl", "distributed", "dist_env"}) ||
        key.ends_with("_every_steps") || key.ends_with("max_minutes");
    log::info("{} was {} and is now {}{}", key, old_value, new_value,
              harmless ? "" : ", so the run goes another way from here");
  }
}

void check_inputs(const Facts& before, const Facts& now) {
  for (const auto& [name, hash] : now) {
    if (hash == value_of(before, name)) continue;
    if (name.starts_with(kRewardFile)) {
      log::warn("the {} changed, so rewards from here on can't be compared with earlier ones",
                name);
      continue;
    }
    if (name != kValidation) {
      throw InputError(
          "the {} changed since the checkpoint was saved, so this would not be the same run. "
          "Restore what it used, or start a new run with the checkpoint as model.name",
          name);
    }
    log::warn("the {} changed, so losses on them can't be compared with earlier ones", name);
  }
}

std::vector<std::string> changed_facts(const Facts& before, const Facts& now) {
  std::vector<std::string> changes;
  for (const auto& [name, value] : now) {
    if (value != value_of(before, name))
      changes.push_back(
          fmt::format("{} was {} and is now {}", name, value_of(before, name), value));
  }
  return changes;
}

}  // namespace ftune
