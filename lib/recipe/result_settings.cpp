#include "recipe/result_settings.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::array<std::string_view, 4> kQuantizations{"auto", "none", "nf4", "fp8"};
constexpr std::array<std::string_view, 4> kPrecisions{"auto", "bf16", "fp16", "fp32"};
constexpr std::array<std::string_view, 2> kTemplates{"auto", "none"};

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// A key that is absent or null keeps its default.
class SettingsReader {
 public:
  explicit SettingsReader(Path file) : file_(std::move(file)), json_(read_json(file_)) {
    if (!json_.is_object()) throw InputError("{}: expected a JSON object", file_.string());
  }

  ResultSettings read() const {
    if (value<int>("format_version", &Json::is_number_integer, "a number") > kFormatVersion)
      refuse("format_version", "1. A later ftune wrote it, so use that");
    const Json ids = value<Json>("stop_ids", &Json::is_array, "a list of token ids");
    if (!std::ranges::all_of(ids, [](const Json& id) { return id.is_number_unsigned(); }))
      refuse("stop_ids", "a list of token ids");
    const Json args = value<Json>("template_args", &Json::is_object, "an object");
    const Json sizes = value<Json>("processor_args", &Json::is_object, "an object");
    const Json modules = value<Json>("vision_modules", &Json::is_array, "a list of names");
    if (!std::ranges::all_of(modules, [](const Json& name) { return name.is_string(); }))
      refuse("vision_modules", "a list of names");
    return {.base = text("base"),
            .revision = text("revision"),
            .quantization = static_cast<Quantization>(choice("quantization", kQuantizations)),
            .precision = static_cast<Precision>(choice("precision", kPrecisions)),
            .plain_text = choice("chat_template", kTemplates) == 1,
            .system_prompt = text("system_prompt"),
            .template_args = args.is_null() ? "{}" : args.dump(),
            .processor_args = sizes.is_null() ? "{}" : sizes.dump(),
            .prompt_pattern = text("prompt_pattern"),
            .stop_ids = {ids.begin(), ids.end()},
            .held_out_rows = text("held_out_rows"),
            .vision_modules = modules.is_null() ? std::vector<std::string>()
                                                : modules.get<std::vector<std::string>>(),
            .trained_tower = value<bool>("trained_tower", &Json::is_boolean, "true or false"),
            .sees_images = value<bool>("sees_images", &Json::is_boolean, "true or false"),
            .outgrows_fp16 = value<bool>("outgrows_fp16", &Json::is_boolean, "true or false"),
            .has_mamba = value<bool>("has_mamba", &Json::is_boolean, "true or false"),
            .has_mxfp4 = value<bool>("has_mxfp4", &Json::is_boolean, "true or false"),
            .resized_to = value<std::int64_t>("resized_to", &Json::is_number_unsigned, "a count")};
  }

 private:
  template <typename Type>
  Type value(const char* key, bool (Json::*is_right)() const, std::string_view expected) const {
    const Json found = json_.value(key, Json());
    if (found.is_null()) return Type();
    if (!(found.*is_right)()) refuse(key, expected);
    return found.get<Type>();
  }

  std::string text(const char* key) const {
    return value<std::string>(key, &Json::is_string, "text or null");
  }

  std::size_t choice(const char* key, std::span<const std::string_view> names) const {
    const std::string name = text(key);
    const auto found = name.empty() ? names.begin() : std::ranges::find(names, name);
    if (found == names.end()) refuse(key, fmt::format("one of {}", fmt::join(names, ", ")));
    return found - names.begin();
  }

  [[noreturn]] void refuse(const char* key, std::string_view expected) const {
    throw InputError("{}: {} is {:.80}; expected {}", file_.string(), key, json_[key].dump(),
                     expected);
  }

  Path file_;
  Json json_;
};

}  // namespace

void ResultSettings::overrule_by(const DatasetRecipe& data) {
  if (data.chat_template != "auto") plain_text = data.chat_template == "none";
  if (plain_text) {
    system_prompt.clear();
    template_args = "{}";
  } else {
    system_prompt = data.system_prompt.value_or(system_prompt);
    template_args = merge_template_args(template_args, data.template_args);
  }
  prompt_pattern = data.prompt_pattern.value_or(prompt_pattern);
}

std::optional<ResultSettings> read_result_settings(const Path& folder) {
  if (!exists(folder / kSettingsFile)) return std::nullopt;
  return SettingsReader(folder / kSettingsFile).read();
}

std::string settings_text(const ResultSettings& settings) {
  Json json{{"format_version", kFormatVersion},
            {"base", text_or_null(settings.base)},
            {"revision", text_or_null(settings.revision)},
            {"quantization", kQuantizations.at(static_cast<std::size_t>(settings.quantization))},
            {"precision", kPrecisions.at(static_cast<std::size_t>(settings.precision))},
            {"chat_template", kTemplates.at(settings.plain_text ? 1 : 0)},
            {"system_prompt", text_or_null(settings.system_prompt)},
            {"template_args", Json::parse(settings.template_args)},
            {"prompt_pattern", text_or_null(settings.prompt_pattern)},
            {"stop_ids", settings.stop_ids}};
  if (!settings.held_out_rows.empty()) json["held_out_rows"] = settings.held_out_rows;
  if (settings.processor_args != "{}")
    json["processor_args"] = Json::parse(settings.processor_args);
  if (!settings.vision_modules.empty()) json["vision_modules"] = settings.vision_modules;
  if (settings.trained_tower) json["trained_tower"] = true;
  if (settings.sees_images) json["sees_images"] = true;
  if (settings.outgrows_fp16) json["outgrows_fp16"] = true;
  if (settings.has_mamba) json["has_mamba"] = true;
  if (settings.has_mxfp4) json["has_mxfp4"] = true;
  if (settings.resized_to > 0) json["resized_to"] = settings.resized_to;
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + '\n';
}

ResultSettings settings_in(const Recipe& recipe) {
  ResultSettings settings{.quantization = recipe.model.quantization,
                          .precision = recipe.model.precision,
                          .processor_args = recipe.model.processor_args};
  settings.overrule_by(recipe.dataset);
  return settings;
}

std::string merge_template_args(const std::string& defaults, const std::string& given) {
  Json all = Json::parse(defaults);
  const Json own = Json::parse(given);
  all.update(own);
  return all.size() == own.size() ? given : all.dump();
}

}  // namespace ftune
