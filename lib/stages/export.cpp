// `ftune export`
#include <iostream>
#include <optional>

#include "checkpoint/store.hpp"
#include "report/model_card.hpp"
#include "stages/commands.hpp"
#include "stages/export_folder.hpp"
#include "stages/probe.hpp"
#include "stages/run_folder.hpp"
#include "stages/sites.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// A 16-bit model may not fit the GPU that its 4-bit base did.
Tensor merged_logits(const Path& folder, const Example& example, at::TensorOptions options) {
  const auto logits_on = [&](at::Device device) {
    return probe_logits(
        load_model(find_model({.name = folder}), options.device(device), Purpose::inference, 0),
        example);
  };
  try {
    return logits_on(options.device());
  } catch (const c10::OutOfMemoryError&) {
    return logits_on(at::kCPU);
  }
}

Merge merge_adapter(const Path& checkpoint, const Recipe& recipe, const Path& to) {
  const at::TensorOptions options = open_devices(recipe);
  const ModelSource source = find_trained_model(checkpoint, recipe.model);
  const bool widened = source.four_bit() && options.dtype() == at::kFloat;
  const at::ScalarType type = widened ? at::kBFloat16 : options.dtype().toScalarType();
  const Example example = read_probe(checkpoint).example;
  Tensor unmerged;
  {
    const Model model = load_model(source, options, Purpose::inference, recipe.seed,
                                   {.sites = sites_for_inference(source, recipe, options)});
    unmerged = probe_logits(model, example);
    write_folder(to, merged_files(model, source, type));
  }
  const std::string quantized(source.quantized_as());
  log::info("Merged in {} into the {}weights of {}", type_name(type),
            quantized.empty() ? "" : fmt::format("dequantized {} ", quantized), source.base.name);
  const double kl = largest_kl(unmerged, merged_logits(to, example, options));
  log::info("The largest KL between the model with its adapter and the merged one is {:.3g}", kl);
  return {.type = std::string(type_name(type)), .quantized = quantized, .kl = kl};
}

// A checkpoint that was taken out of its run folder knows less.
RunSummary summary_of(const Trained& trained, const Recipe& recipe) {
  const Path& checkpoint = trained.require_checkpoint();
  RunSummary summary{.base_model = recipe.model.name};
  if (trained.run && exists(RunFiles(*trained.run).summary()))
    summary = read_summary(RunFiles(*trained.run).summary());
  summary.adapter = exists(checkpoint / peft::kConfigFile);
  if (summary.adapter) summary.base_model = peft::read_base(checkpoint).name;
  summary.total_steps = read_record(checkpoint).total_steps;
  return summary;
}

// The checks that a run ended with hold for its last step alone, and not for a merge.
std::string checks_of(const Trained& trained, std::int64_t step) {
  if (!trained.run) return "{}";
  const RunFiles run(*trained.run);
  return exists(run.checks()) && read_history(run.metrics()).last_step == step
             ? read_file(run.checks())
             : "{}";
}

// As at the end of a run, a card that fails leaves the model as good as it is.
void write_card(const Trained& trained, const std::optional<Merge>& merge, const Path& to) {
  try {
    const Recipe recipe = trained.recipe();
    const History history = read_history(trained.require_checkpoint() / kMetricsFile);
    write_file(to / kModelCardFile,
               model_card(recipe, summary_of(trained, recipe), history,
                          merge ? "{}" : checks_of(trained, history.last_step), merge));
  } catch (const std::exception& failure) {
    log::warn("the model card failed, which doesn't affect the model: {}", failure.what());
  }
}

}  // namespace

void export_model(const Path& folder, Overrides overrides, const Path& to, bool merge) {
  const Path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(to) / "").parent_path();
  if (exists(target) && !(is_directory(target) && is_empty(target))) {
    throw InputError("--to: {} exists, and is not an empty folder. Choose another", to.string());
  }
  const Trained trained = find_trained(folder);
  const Path& checkpoint = trained.require_checkpoint();
  const Recipe recipe = trained.recipe(overrides);

  std::optional<Merge> merged;
  if (!exists(checkpoint / peft::kConfigFile)) {
    if (merge) log::info("This run trained all weights, so there is nothing to merge");
    const ModelSource source = find_model({.name = checkpoint});
    const Model model =
        load_model(source, open_device("cpu", recipe.model.precision), Purpose::inference, 0);
    write_folder(target, export_files(model, source, {}, Copy::values));
  } else if (merge) {
    merged = merge_adapter(checkpoint, recipe, target);
  } else {
    write_folder(target, model_in(checkpoint));  // This needs no base model.
  }
  write_card(trained, merged, target);
  std::cout << printable(to.string()) << '\n';
}

}  // namespace ftune
