// A processor's settings: a recipe's, over those of its files.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "support/files.hpp"
#include "support/json.hpp"

namespace ftune {

// Keys are paths in the image processor's settings, as in "size.height". Those that start with
// "processor." are the whole processor's, and those with "config." the model's. Null stands
// for the default. A wrong value is an InputError that names its place.
class ProcessorSettings {
 public:
  using Colour = std::array<float, 3>;

  ProcessorSettings(const Path& model_folder, const Json& config, Json overrides);

  // Refuses a recipe that sets any other key.
  void let_recipes_set(const std::vector<std::string>& keys) const;

  bool has(const std::string& key) const { return !find(key).is_null(); }
  bool flag(const std::string& key, bool otherwise) const;
  double positive(const std::string& key, double otherwise) const;
  std::int32_t count(const std::string& key, std::int32_t otherwise,
                     std::int32_t most = 16'384) const;
  Colour colour(const std::string& key, Colour otherwise) const;

  [[noreturn]] void refuse(const std::string& key, const std::string& expected) const;

 private:
  const Json& find(const std::string& key) const;

  Path folder_;
  Path file_;  // The one with the image processor's settings.
  Json overrides_;
  Json values_ = Json::object();
};

}  // namespace ftune
