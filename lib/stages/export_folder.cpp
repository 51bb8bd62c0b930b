#include "stages/export_folder.hpp"

#include <vector>

#include "model/targets.hpp"
#include "support/json.hpp"
#include "text/tokenizer.hpp"
#include "weights/peft.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

void write_adapter(const Path& folder, const Model& model, const ModelSource& source) {
  std::vector<NamedTensor> tensors;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.tuned) continue;
    tensors.push_back({peft::tensor_name(parameter.name),
                       parameter.is_lora() ? parameter.master : parameter.value});
  }
  if (model.description.tied && model.embedding.tuned) {
    tensors.push_back(
        {peft::tensor_name(model.description.head + ".weight"), model.embedding.value});
  }
  write_safetensors(folder / peft::kWeightsFile, tensors);
  peft::write_config(folder, source.base, settings_for_peft(model));
}

// The config keeps the source's layout and every key of it, known to ftune or not.
void write_model(const Path& folder, const Model& model, const ModelSource& source) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(model.parameters.size());
  for (const Parameter& parameter : model.parameters) {
    tensors.push_back({parameter.name, parameter.value});
  }
  write_model_weights(folder, tensors);

  Json config = read_json(source.base_folder / "config.json");
  const char* type = model.embedding.value.scalar_type() == at::kBFloat16 ? "bfloat16" : "float32";
  if (config.contains("dtype")) config["dtype"] = type;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = type;
  config["tie_word_embeddings"] = model.description.tied;
  write_json(folder / "config.json", config);
}

void write_text_files(const Path& folder, const ModelSource& source,
                      const std::optional<std::string>& chat_template) {
  const auto copy = [&](const Path& file) {
    if (exists(file)) write_file(folder / file.filename(), read_file(file));
  };
  copy(source.base_folder / "generation_config.json");
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt",
                           "chat_template.jinja", "generation_config.json"}) {
    copy(source.text_folder / name);
  }
  if (chat_template) write_file(folder / "chat_template.jinja", *chat_template);
  if (const Path file = folder / "tokenizer_config.json"; exists(file)) {
    Json config = read_json(file);
    config["tokenizer_class"] = Tokenizer::class_in_transformers(source.text_folder);
    // Older readers look here for the template, and must not find another.
    if (chat_template && config.contains("chat_template")) config["chat_template"] = *chat_template;
    write_json(file, config);
  }
}

}  // namespace

void write_export(const Path& folder, const Model& model, const ModelSource& source,
                  const std::optional<std::string>& chat_template) {
  AtomicFolder output(folder);
  if (model.tuning.lora) {
    write_adapter(output.draft(), model, source);
  } else {
    write_model(output.draft(), model, source);
  }
  write_text_files(output.draft(), source, chat_template);
  output.commit();
}

}  // namespace ftune
