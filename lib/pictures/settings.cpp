#include "pictures/settings.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/ranges.h>

#include "support/config_json.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

Json read_settings_object(const Path& file) {
  Json settings = read_config_json(file);
  if (!settings.is_object())
    throw InputError("{} is not a JSON object. Mend the file, or fetch it again", file.string());
  return settings;
}

Json::json_pointer pointer_to(std::string key) {
  std::ranges::replace(key, '.', '/');
  return Json::json_pointer("/" + key);
}

}  // namespace

ProcessorSettings::ProcessorSettings(const Path& model_folder, const Json& config, Json overrides)
    : folder_(model_folder),
      file_(model_folder / "processor_config.json"),
      overrides_(std::move(overrides)) {
  // transformers 5 nests the image processor's settings. Before, they had a file of their own.
  const Json outer = exists(file_) ? read_settings_object(file_) : Json::object();
  if (outer.value("image_processor", Json()).is_object()) {
    values_ = outer.at("image_processor");
  } else if (file_ = folder_ / "preprocessor_config.json"; exists(file_)) {
    values_ = read_settings_object(file_);
  } else {
    throw InputError(
        "{} has no preprocessor_config.json, which says how to size pictures. Copy it, or "
        "processor_config.json, from the model that this one was made from",
        folder_.string());
  }
  values_.update(overrides_, /*merge_objects=*/true);
  values_["processor"] = outer;
  values_["config"] = config;
}

void ProcessorSettings::let_recipes_set(const std::vector<std::string>& keys) const {
  if (overrides_.empty()) return;
  const Json leaves = overrides_.flatten();
  for (const auto& leaf : leaves.items()) {
    const auto is_it = [&](const std::string& key) {
      return pointer_to(key).to_string() == leaf.key();
    };
    if (std::ranges::any_of(keys, is_it)) continue;
    std::string given = leaf.key().substr(1);
    std::ranges::replace(given, '/', '.');
    throw InputError("model.processor_args has {}, but this model's {}", given,
                     keys.empty() ? std::string("pictures have a fixed size")
                                  : fmt::format("settings are {}", fmt::join(keys, ", ")));
  }
}

bool ProcessorSettings::flag(const std::string& key, bool otherwise) const {
  if (!has(key)) return otherwise;
  if (!find(key).is_boolean()) refuse(key, "true or false");
  return find(key).get<bool>();
}

double ProcessorSettings::positive(const std::string& key, double otherwise) const {
  if (!has(key)) return otherwise;
  if (!find(key).is_number() || find(key).get<double>() <= 0) refuse(key, "a positive number");
  return find(key).get<double>();
}

std::int32_t ProcessorSettings::count(const std::string& key, std::int32_t otherwise,
                                      std::int32_t most) const {
  if (!has(key)) return otherwise;
  const double value = find(key).is_number() ? find(key).get<double>() : 0;
  if (value < 1 || value > most || value != std::floor(value))
    refuse(key, fmt::format("a whole number from 1 to {}", most));
  return static_cast<std::int32_t>(value);
}

ProcessorSettings::Colour ProcessorSettings::colour(const std::string& key,
                                                    Colour otherwise) const {
  if (!has(key)) return otherwise;
  const Json& value = find(key);
  Colour levels{};
  for (std::size_t i = 0; i < levels.size(); ++i) {
    const Json& level = value.is_array() && value.size() == levels.size() ? value[i] : value;
    if (!level.is_number()) refuse(key, "one number, or three");
    levels[i] = level.get<float>();
  }
  return levels;
}

void ProcessorSettings::refuse(const std::string& key, const std::string& expected) const {
  std::string place = file_.string() + ": " + key;
  if (overrides_.contains(pointer_to(key))) place = "model.processor_args." + key;
  for (const auto& [prefix, name] :
       {std::pair{"config.", "config.json"}, std::pair{"processor.", "processor_config.json"}}) {
    if (key.starts_with(prefix))
      place = (folder_ / name).string() + ": " + key.substr(key.find('.') + 1);
  }
  throw InputError("{} is {:.80}; expected {}", place, find(key).dump(), expected);
}

const Json& ProcessorSettings::find(const std::string& key) const {
  static const Json absent;
  const Json::json_pointer place = pointer_to(key);
  return values_.contains(place) ? values_.at(place) : absent;
}

}  // namespace ftune
