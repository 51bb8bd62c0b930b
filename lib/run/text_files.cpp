#include "run/text_files.hpp"

#include <map>
#include <utility>

#include "data/dialect.hpp"
#include "support/config_json.hpp"
#include "text/chat_template.hpp"
#include "text/template_defaults.hpp"
#include "text/tokenizer.hpp"

namespace ftune {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

std::optional<std::string> exported_template(const Path& text_folder, const Usage& usage) {
  const ResultSettings& settings = usage.settings;
  std::optional<std::string> source = usage.chat_template;
  // A processor doesn't look for its template in the tokenizer's config.
  if (!source &&
      (settings.sees_images || !settings.system_prompt.empty() || settings.template_args != "{}")) {
    if (const auto own = ChatTemplate::load(text_folder, {})) source = own->source();
  }
  if (!source) return std::nullopt;
  const bool wants_parts =
      settings.sees_images && Dialect(ChatTemplate(*source, "the chat template", {})).wants_parts();
  return with_defaults(*source, settings.system_prompt, settings.template_args, wants_parts);
}

// With the run's sizes, and without a chat template, which would overrule the result's.
std::string processor_text(const Path& file, const std::string& processor_args) {
  const Json stored = read_config_json(file);
  Json config = stored;
  config.erase("chat_template");
  Json& images = config.contains("image_processor") ? config["image_processor"] : config;
  if (&images != &config || file.filename() == "preprocessor_config.json")
    images.update(Json::parse(processor_args), /*merge_objects=*/true);
  return config == stored ? read_file(file) : portable_text(std::move(config));
}

Json generation_config(const Path& base_folder, const Path& text_folder,
                       const std::vector<std::int32_t>& stop_ids) {
  Json config = Json::object();
  for (const Path& folder : {base_folder, text_folder}) {
    if (exists(folder / kGenerationFile)) config = read_config_json(folder / kGenerationFile);
  }
  if (stop_ids.empty()) return config;
  const Json stops = stop_ids.size() == 1 ? Json(stop_ids.front()) : Json(stop_ids);
  // With this key, transformers may go by config.json instead.
  if (std::exchange(config["eos_token_id"], stops) != stops) config.erase("_from_model_config");
  return config;
}

}  // namespace

OutputFolder text_files(const Path& base_folder, const Path& text_folder, const Usage& usage) {
  std::map<std::string, std::string> texts;
  const auto copy = [&](const Path& file) {
    if (exists(file)) texts[file.filename()] = read_file(file);
  };
  for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
    if (exists(base_folder / name))
      texts[name] = processor_text(base_folder / name, usage.settings.processor_args);
  }
  // Qwen's processor doesn't load without it.
  copy(base_folder / "video_preprocessor_config.json");
  for (const char* name : {"tokenizer.json", "special_tokens_map.json", "added_tokens.json",
                           "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"})
    copy(text_folder / name);

  const std::optional<std::string> chat_template = exported_template(text_folder, usage);
  if (chat_template) texts["chat_template.jinja"] = *chat_template;
  if (const Path file = text_folder / "tokenizer_config.json"; exists(file)) {
    Json config = read_json(file);
    config["tokenizer_class"] = Tokenizer::class_in_transformers(text_folder);
    // Older readers look here for the template, and must not find another.
    if (chat_template && config.contains("chat_template")) config["chat_template"] = *chat_template;
    texts[file.filename()] = portable_text(std::move(config));
  }
  if (Json config = generation_config(base_folder, text_folder, usage.settings.stop_ids);
      !config.empty())
    texts[kGenerationFile] = portable_text(std::move(config));
  texts[std::string(kSettingsFile)] = settings_text(usage.settings);

  OutputFolder files;
  for (auto& [name, text] : texts) files.push_back({name, std::move(text)});
  return files;
}

std::string portable_text(Json config) {
  const auto erase_paths = [](Json& object) {
    const Json before = object;
    for (const auto& item : before.items()) {
      const std::string& key = item.key();
      const auto* text = item.value().get_ptr<const std::string*>();
      if ((key.ends_with("name_or_path") || key.ends_with("_file")) && text != nullptr &&
          text->starts_with('/'))
        object.erase(key);
    }
  };
  erase_paths(config);
  for (Json& section : config) {
    if (section.is_object()) erase_paths(section);
  }
  return config.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

}  // namespace ftune
