#include "stages/export_folder.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "model/merge.hpp"
#include "model/targets.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"
#include "weights/bitsandbytes.hpp"
#include "weights/config.hpp"
#include "weights/fp8.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

std::string indented(const Json& json) { return json.dump(2) + '\n'; }

OutputTensor output_of(const Parameter& parameter, std::string name, Copy copy) {
  const bool master = parameter.is_lora() || (copy == Copy::masters && parameter.tuned);
  return {.name = std::move(name),
          .tensor = master ? parameter.master : parameter.value,
          .shard = parameter.shard};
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
  return {
      {std::string(peft::kConfigFile), peft::config_text(source.base, settings_for_peft(model))},
      {std::string(peft::kWeightsFile), "", std::move(tensors)}};
}

std::vector<OutputTensor> carried_tensors(const ModelSource& source) {
  std::vector<OutputTensor> tensors;
  if (source.random_weights || source.description.carried.empty()) return tensors;
  const auto files = std::make_shared<TensorFiles>(source.base_weights());
  for (const std::string& name : files->names()) {
    if (!source.description.carries(name)) continue;
    if (is_four_bit(*files, name) || is_fp8_scale(*files, name)) {
      throw InputError("{}: ftune can't carry {} along, as it is quantized. Use the original model",
                       files->file_of(name).string(), name);
    }
    tensors.push_back({name, files->outline(name), [=] { return files->view(name); }});
  }
  return tensors;
}

// The config keeps the source's layout and every key of it, known to ftune or not.
OutputFolder model_files(const Model& model, const ModelSource& source,
                         std::vector<OutputTensor> tensors) {
  const std::map<at::ScalarType, const char*> names{
      {at::kFloat, "float32"}, {at::kBFloat16, "bfloat16"}, {at::kHalf, "float16"}};
  const char* type = names.at(tensors.front().tensor.scalar_type());
  Json config = Config(source.base_folder / "config.json").json();
  if (config.contains("dtype")) config["dtype"] = type;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = type;
  config["tie_word_embeddings"] = model.description.tied;
  if (config.contains("text_config")) {
    config["text_config"]["tie_word_embeddings"] = model.description.tied;
    for (const char* key : {"dtype", "torch_dtype"}) config["text_config"].erase(key);
  }
  config.erase("quantization_config");

  for (OutputTensor& output : tensors) output.name = model.description.stored_name(output.name);
  std::ranges::move(carried_tensors(source), std::back_inserter(tensors));
  OutputFolder files = model_weight_files(tensors);
  files.push_back({"config.json", indented(config)});
  return files;
}

OutputFolder with_text_files(OutputFolder files, const ModelSource& source,
                             const std::optional<std::string>& chat_template) {
  std::map<std::string, std::string> texts;
  const auto copy = [&](const Path& file) {
    if (exists(file)) texts[file.filename()] = read_file(file);
  };
  for (const char* name :
       {"generation_config.json", "preprocessor_config.json", "processor_config.json"})
    copy(source.base_folder / name);
  for (const char* name :
       {"tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model",
        "vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"}) {
    copy(source.text_folder / name);
  }
  if (chat_template) texts["chat_template.jinja"] = *chat_template;
  if (const Path file = source.text_folder / "tokenizer_config.json"; exists(file)) {
    Json config = read_json(file);
    config["tokenizer_class"] = Tokenizer::class_in_transformers(source.text_folder);
    // Older readers look here for the template, and must not find another.
    if (chat_template && config.contains("chat_template")) config["chat_template"] = *chat_template;
    texts[file.filename()] = indented(config);
  }
  for (auto& [name, text] : texts) files.push_back({name, std::move(text)});
  return files;
}

}  // namespace

OutputFolder export_files(const Model& model, const ModelSource& source,
                          const std::optional<std::string>& chat_template, Copy copy) {
  if (model.tuning.lora)
    return with_text_files(adapter_files(model, source, copy), source, chat_template);
  std::vector<OutputTensor> tensors;
  tensors.reserve(model.parameters.size());
  for (const Parameter& parameter : model.parameters)
    tensors.push_back(output_of(parameter, parameter.name, copy));
  return with_text_files(model_files(model, source, tensors), source, chat_template);
}

OutputFolder merged_files(const Model& model, const ModelSource& source, at::ScalarType type) {
  return with_text_files(model_files(model, source, merged_weights(model, type)), source, {});
}

}  // namespace ftune
