#include "run/export_folder.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "checkpoint/record.hpp"
#include "model/io/carried.hpp"
#include "model/io/merge.hpp"
#include "model/io/stacked_experts.hpp"
#include "model/targets.hpp"
#include "recipe/load.hpp"
#include "run/result.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "tensor/device.hpp"
#include "weights/config.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

void append(auto& list, auto more) { std::ranges::move(more, std::back_inserter(list)); }

OutputTensor output_of(const Parameter& parameter, std::string name, Copy copy) {
  const bool master =
      parameter.is_of_adapter() || (copy == Copy::masters && parameter.master.defined());
  return {.name = std::move(name),
          .tensor = master ? parameter.master : parameter.value,
          .shard = parameter.shard};
}

std::vector<OutputTensor> all_weights(const Model& model, Copy copy) {
  std::vector<OutputTensor> tensors;
  tensors.reserve(model.parameters.size());
  for (const Parameter& parameter : model.parameters) {
    OutputTensor& output = tensors.emplace_back(output_of(parameter, parameter.name, copy));
    if (parameter.stored_as_scalar && !parameter.shard) output.tensor = parameter.value[0];
  }
  return tensors;
}

// What is frozen of a tower is exported as the base stores it, as if the model had never run it.
ModelDescription carrying_frozen_tower(const Model& model) {
  ModelDescription description = model.description;
  for (const Parameter& parameter : model.parameters) {
    if (!model.tuning.lora && !parameter.tuned && model.tuning.is_in_tower(parameter.name))
      description.carried.push_back(parameter.name);
  }
  return description;
}

std::vector<OutputTensor> as_stored(TensorFiles stored, const auto& names) {
  const auto files = std::make_shared<TensorFiles>(std::move(stored));
  std::vector<OutputTensor> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names)
    tensors.push_back({name, files->meta_tensor(name), [=] { return files->view(name); }});
  return tensors;
}

OutputFolder adapter_files(const Model& model, const ModelSource& source, Copy copy) {
  std::vector<OutputTensor> tensors;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.tuned)
      tensors.push_back(output_of(parameter, peft::tensor_name(parameter.name), copy));
  }
  if (model.description.tied && model.embedding.tuned) {
    const std::string& head = model.description.head;
    tensors.push_back(output_of(model.held_table(head), peft::tensor_name(head + ".weight"), copy));
  }
  LoraRecipe lora = settings_for_peft(model);
  if (const auto& first = source.first_adapter) {
    append(tensors, as_stored(open_adapter(first->folder, model.description), first->frozen));
    append(lora.targets, first->carried_targets);
    append(lora.also_train, first->carried_modules);
  }
  return {{std::string(peft::kConfigFile),
           peft::config_text(source.public_base(), lora, model.tuning.sizes, model.tuning.tokens)},
          {std::string(peft::kWeightsFile), "", std::move(tensors)}};
}

// The config keeps the source's layout and every key of it, known to ftune or not.
OutputFolder model_files(const Model& model, const ModelSource& source,
                         std::vector<OutputTensor> tensors, at::ScalarType type) {
  const std::map<at::ScalarType, const char*> names{
      {at::kFloat, "float32"}, {at::kBFloat16, "bfloat16"}, {at::kHalf, "float16"}};
  const char* const type_name = names.at(source.type_for_others(type));
  Json config = Config(source.base_folder / "config.json").json();
  if (config.contains("dtype")) config["dtype"] = type_name;
  if (config.contains("torch_dtype") || !config.contains("dtype"))
    config["torch_dtype"] = type_name;
  config["tie_word_embeddings"] = stays_tied(model);
  if (config.contains("tie_embedding")) config["tie_embedding"] = stays_tied(model);
  Json& text_config = config.contains("text_config") ? config["text_config"] : config;
  if (config.contains("text_config")) {
    text_config["tie_word_embeddings"] = stays_tied(model);
    for (const char* key : {"dtype", "torch_dtype"}) text_config.erase(key);
  }
  if (source.resized) text_config["vocab_size"] = model.description.vocabulary;
  config.erase("quantization_config");
  config.erase("auto_map");  // It names Python files, which stay with the source.

  stack_experts(tensors, model.description);
  if (const ModelDescription carrying = carrying_frozen_tower(model);
      !source.random_weights && !carrying.carried.empty()) {
    std::erase_if(tensors, [&](const OutputTensor& own) { return carrying.carries(own.name); });
    append(tensors, carried_weights(carrying, source.base_weights(), source.first_adapter, type));
  }
  for (OutputTensor& output : tensors) output.name = model.description.stored_name(output.name);
  OutputFolder files = model_weight_files(tensors);
  files.push_back({"config.json", portable_text(std::move(config))});
  return files;
}

// Other tools often leave the tokenizer with the base.
Path text_folder_of(const Path& adapter) {
  if (exists(adapter / "tokenizer.json")) return adapter;
  try {
    return find_model({.name = adapter}).text_folder;
  } catch (const InputError&) {
    return adapter;  // An adapter can be exported without its base.
  }
}

OutputFolder copied_adapter(const Path& folder, Usage usage) {
  ResultSettings& settings = usage.settings;
  const peft::Base base = public_name(peft::read_base(folder));
  settings.base = base.name;
  settings.revision = base.revision;

  const Path text = text_folder_of(folder);
  OutputFolder files = text_files(text, text, usage);
  files.push_back({std::string(peft::kConfigFile), peft::restated_config(folder, base)});
  OutputFile weights{.name = std::string(peft::kWeightsFile)};
  if (exists(folder / weights.name)) {
    weights.text = read_file(folder / weights.name);
  } else {
    TensorFiles parts(folder / weights.name);
    const std::vector<std::string> names = parts.names();
    weights.tensors = as_stored(std::move(parts), names);
  }
  files.push_back(std::move(weights));
  return files;
}

}  // namespace

OutputFolder export_files(const Model& model, const ModelSource& source, const Usage& usage,
                          Copy copy) {
  OutputFolder files;
  if (model.tuning.lora) {
    files = adapter_files(model, source, copy);
  } else {
    const std::vector<OutputTensor> tensors = all_weights(model, copy);
    files = model_files(model, source, tensors, tensors.front().tensor.scalar_type());
  }
  append(files, text_files(source.base_folder, source.text_folder, usage));
  return files;
}

OutputFolder result_files(const Path& result, Precision precision, Usage usage) {
  if (!usage.chat_template) usage.chat_template = template_under_defaults(result);
  if (peft::is_adapter(result)) return copied_adapter(result, std::move(usage));
  // Carried along, an MTP module would keep the type that a checkpoint holds it in.
  const std::optional<MtpRecipe> mtp =
      exists(result / kRecordFile) ? read_recorded_recipe(result / kRecipeFile).mtp : std::nullopt;
  const ModelSource source = find_model({.name = result}, {}, mtp);
  const Model model = load_model(source, open_device("cpu", precision), Purpose::inference, 0);
  std::vector<OutputTensor> tensors = all_weights(model, Copy::values);
  keep_stored_types(tensors, model, source, Unrounded::set_apart);
  OutputFolder files =
      model_files(model, source, std::move(tensors), model.embedding.value.scalar_type());
  append(files, text_files(source.base_folder, source.text_folder, usage));
  return files;
}

void write_export(const Path& checkpoint, Precision precision, const Path& to) {
  const Usage usage{settings_of({.model = checkpoint, .checkpoint = checkpoint})};
  write_folder(to, result_files(checkpoint, precision, usage));
}

OutputFolder merged_files(const Model& model, const ModelSource& source, Usage usage,
                          at::ScalarType type, Unrounded unrounded) {
  ResultSettings& settings = usage.settings;
  describe_source(settings, source);
  settings.base = settings.revision = "";
  settings.quantization = Quantization::automatic;
  settings.has_mxfp4 = false;
  settings.resized_to = 0;
  if (!usage.chat_template) usage.chat_template = source.inheritance.chat_template;

  std::vector<OutputTensor> weights = merged_weights(model, type);
  keep_stored_types(weights, model, source, unrounded);
  OutputFolder files = model_files(model, source, std::move(weights), type);
  append(files, text_files(source.base_folder, source.text_folder, usage));
  return files;
}

}  // namespace ftune
