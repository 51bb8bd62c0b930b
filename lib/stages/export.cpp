// `ftune export`
#include <algorithm>
#include <iostream>
#include <map>
#include <numeric>
#include <optional>

#include "checkpoint/record.hpp"
#include "pictures/processor.hpp"
#include "recipe/load.hpp"
#include "report/model_card.hpp"
#include "report/run_files.hpp"
#include "run/export_folder.hpp"
#include "run/gguf_export.hpp"
#include "run/probe.hpp"
#include "run/result.hpp"
#include "run/trained.hpp"
#include "setup/devices.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"
#include "tensor/storages.hpp"

namespace ftune {
namespace {

void write_into(const Path& folder, const OutputFolder& files) {
  for (const OutputFile& file : files) write_output(folder, file);
}

// The kernel would kill a process that loads more than there is.
void require_room_on_cpu(const Model& meta_model, const Recipe& recipe) {
  Storages storages;
  std::int64_t bytes = 0;
  for (const Parameter& parameter : meta_model.parameters) bytes += storages.add(parameter.value);
  const std::int64_t free = free_host_memory() / 8 * 7;
  if (const std::int64_t room = std::min(free, recipe.memory.budget.value_or(free)); bytes > room)
    throw Error("the weights take {}, and there is {}", human_bytes(bytes), human_bytes(room));
}

// None, if they don't fit: a 16-bit model may not, where its 4-bit base did.
std::optional<Tensor> merged_logits(const ModelSource& source, const Example& example,
                                    const Recipe& recipe, const at::TensorOptions& options) {
  const auto skip = [](std::string_view cause) {
    log::warn("the merged model is written, but too large to compare with the unmerged one: {}",
              cause);
    return std::nullopt;
  };
  const Model meta_model =
      make_meta_model(source, options.dtype().toScalarType(), Purpose::inference);
  Parallelism parallelism;
  try {
    parallelism = parallelism_for_inference(source, recipe, options);
    if (!options.device().is_cuda()) require_room_on_cpu(meta_model, recipe);
  } catch (const Error& shortage) {
    return skip(shortage.what());
  }
  try {
    return probe_logits(load_model(source, options, Purpose::inference, 0, parallelism), example);
  } catch (const c10::OutOfMemoryError&) {
    return skip("the GPU ran out of memory");
  }
}

// The checkpoint's probe, or else a few ordinary tokens.
Example example_for(const Trained& trained, std::int64_t vocabulary) {
  if (trained.checkpoint) return read_probe(*trained.checkpoint).example;
  const std::int64_t length = std::min<std::int64_t>(16, vocabulary);
  Example example{std::vector<std::int32_t>(length), std::vector<std::uint8_t>(length, 1)};
  std::iota(example.ids.begin(), example.ids.end(), (vocabulary - length) / 100);
  example.is_target.front() = 0;
  return example;
}

at::ScalarType merged_type(const ModelSource& source, const at::TensorOptions& options) {
  const bool widened = source.four_bit() && options.dtype() == at::kFloat;
  return widened ? at::kBFloat16 : source.type_for_others(options.dtype().toScalarType());
}

Model load_trained(const ModelSource& source, const Recipe& recipe,
                   const at::TensorOptions& options) {
  return load_model(source, options, Purpose::inference, recipe.seed,
                    parallelism_for_inference(source, recipe, options));
}

void write_gguf(const Trained& trained, const Recipe& recipe, const Usage& usage,
                const ExportRequest& request) {
  ModelSource source = find_result(trained, recipe.model);
  GgufExport file(source, usage, recipe.model.max_seq_length, request.to);
  source.settle_tie(/*fetch=*/true);
  const at::TensorOptions options = open_devices(recipe);
  const std::map<at::ScalarType, gguf::FileType> unrounded{{at::kFloat, gguf::FileType::f32},
                                                           {at::kHalf, gguf::FileType::f16},
                                                           {at::kBFloat16, gguf::FileType::bf16}};
  file.write(
      source, [&] { return load_trained(source, recipe, options); },
      request.gguf_type.value_or(unrounded.at(merged_type(source, options))),
      without_pictures(example_for(trained, source.description.vocabulary)));
}

Merge merge_adapter(const Trained& trained, const Recipe& recipe, const Usage& usage,
                    Unrounded unrounded, const Path& to) {
  const at::TensorOptions options = open_devices(recipe);
  ModelSource source = find_result(trained, recipe.model);
  source.settle_tie(/*fetch=*/true);
  const at::ScalarType type = merged_type(source, options);
  const Example example = example_for(trained, source.description.vocabulary);
  source = ready_for(example, source, source);
  Tensor unmerged;
  {
    const Model model = load_trained(source, recipe, options);
    unmerged = probe_logits(model, example);
    write_into(to, merged_files(model, source, usage, type, unrounded));
  }
  const std::string quantized(source.quantized_as());
  log::info("Merged in {} into the {}weights of {}", type_name(type),
            quantized.empty() ? "" : fmt::format("dequantized {} ", quantized), source.base.name);
  std::optional<double> kl;
  const ModelSource written = ready_for(example, find_model({.name = to}), source);
  if (const auto merged = merged_logits(written, example, recipe, options)) {
    kl = largest_kl(unmerged, *merged);
    log::info("The largest KL between the model with its adapter and the merged one is {:.3g}",
              *kl);
  }
  return {.type = std::string(type_name(type)), .quantized = quantized, .kl = kl};
}

// A checkpoint that was taken out of its run folder knows less.
RunSummary summary_of(const Trained& trained, const Recipe& recipe) {
  const Path& checkpoint = trained.require_checkpoint();
  RunSummary summary{.base_model = recipe.model.name};
  if (trained.run && exists(RunFiles(*trained.run).summary()))
    summary = read_summary(RunFiles(*trained.run).summary());
  summary.adapter = peft::is_adapter(checkpoint);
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

// Without a checkpoint there is no history, and the result's own card is all that tells of it.
std::string card_for(const Trained& trained, const std::optional<Merge>& merge, bool unchanged,
                     const Path& to) {
  if (trained.checkpoint) {
    const Recipe recipe = trained.recipe();
    const History history = read_history(*trained.checkpoint / kMetricsFile);
    return model_card(to, recipe, summary_of(trained, recipe), history,
                      merge ? "{}" : checks_of(trained, history.last_step), merge);
  }
  const Path own = trained.model / kModelCardFile;
  if (unchanged && exists(own) && exists(trained.model / kSettingsFile)) return read_file(own);
  const bool adapter = peft::is_adapter(trained.model);
  return short_model_card(
      to, {.base_model = adapter ? peft::read_base(trained.model).name : "", .adapter = adapter},
      merge);
}

// The run's. A result by itself has none, so there the overrides are all of it.
Recipe recipe_for(const Trained& trained, Overrides overrides) {
  if (trained.checkpoint || trained.run || overrides.empty()) return trained.recipe(overrides);
  // The two keys that every recipe needs.
  std::vector<std::string> words{"--model.name", trained.model, "--dataset.path", trained.model};
  words.insert(words.end(), overrides.begin(), overrides.end());
  return load_recipe({}, words);
}

// The result's own, but for what `told` says otherwise than its run did.
Usage usage_for(const Trained& trained, const Recipe& told) {
  const Recipe run = trained.recipe();
  Usage usage{settings_of(trained)};
  if (told.model.quantization != run.model.quantization)
    usage.settings.quantization = told.model.quantization;
  if (told.model.precision != run.model.precision) usage.settings.precision = told.model.precision;
  if (told.model.processor_args != run.model.processor_args) {
    usage.settings.processor_args =
        merge_template_args(usage.settings.processor_args, told.model.processor_args);
    // Refuses what the processor wouldn't take.
    read_picture_processor(find_result(trained, told.model).base_folder,
                           usage.settings.processor_args);
  }
  if (told.dataset != run.dataset) usage.settings.overrule_by(told.dataset);
  const std::string& choice = told.dataset.chat_template;
  if (choice != run.dataset.chat_template && choice != "auto" && choice != "none")
    usage.chat_template = is_template_text(choice) ? choice : read_file(choice);
  return usage;
}

void write_folder(const Trained& trained, const Recipe& recipe, const Usage& usage, bool merge,
                  Overrides overrides, const Path& target) {
  AtomicFolder output(target);
  const Path& draft = output.draft();
  std::optional<Merge> merged;
  if (merge && peft::is_adapter(trained.model)) {
    const bool names_type = std::ranges::any_of(
        overrides, [](const std::string& word) { return word.starts_with("--model.precision"); });
    merged = merge_adapter(trained, recipe, usage,
                           names_type ? Unrounded::set_apart : Unrounded::all, draft);
  } else {
    if (merge) log::info("This run trained all weights, so there is nothing to merge");
    write_into(draft, result_files(trained.model, recipe.model.precision, usage));
  }
  // As at the end of a run, a card that fails leaves the model as good as it is.
  try {
    write_file(draft / kModelCardFile,
               card_for(trained, merged, !merged && overrides.empty(), draft));
  } catch (const std::exception& failure) {
    log::warn("the model card failed, which doesn't affect the model: {}", failure.what());
  }
  output.commit();
}

}  // namespace

void export_model(const Path& folder, Overrides overrides, const ExportRequest& request) {
  const Path& to = request.to;
  const bool as_gguf = lower_case(to.extension().string()) == ".gguf";
  if (request.gguf_type && !as_gguf) {
    throw InputError("--gguf is for a GGUF file, but --to is {}. Give a name that ends in .gguf",
                     to.string());
  }
  if (as_gguf && exists(symlink_status(to)))
    throw InputError("--to: {} exists. Choose another name", to.string());
  const Path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(to) / "").parent_path();
  if (exists(target) && !(is_directory(target) && is_empty(target))) {
    throw InputError("--to: {} exists, and is not an empty folder. Choose another", to.string());
  }
  Trained trained = find_trained(folder);
  if (trained.checkpoint_is_older) trained.checkpoint.reset();
  if (trained.checkpoint) trained.model = *trained.checkpoint;
  if (!peft::is_adapter(trained.model) && !exists(trained.model / "config.json")) {
    throw InputError("--ckpt: {} is neither a run, a checkpoint, an adapter nor a model",
                     folder.string());
  }
  Recipe recipe = recipe_for(trained, overrides);
  const Usage usage = usage_for(trained, recipe);
  if (recipe.model.precision == Precision::automatic)
    recipe.model.precision = usage.settings.precision;

  if (as_gguf) {
    write_gguf(trained, recipe, usage, request);
  } else {
    write_folder(trained, recipe, usage, request.merge, overrides, target);
  }
  std::cout << printable(to.string()) << '\n';
}

}  // namespace ftune
