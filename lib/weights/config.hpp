#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "support/files.hpp"

namespace ftune {

// Typed access to a JSON object of settings, such as config.json. A key that is absent or null
// gives `fallback`; with none, or with a value of another type, it is an InputError.
class Config {
 public:
  explicit Config(const Path& file);

  // The same, with the keys of the JSON object `defaults` for those that are absent.
  Config with_defaults(std::string_view defaults) const;
  // The same, with the keys of the object `overrides` in place of its own.
  Config with(const nlohmann::ordered_json& overrides) const;
  const nlohmann::ordered_json& json() const { return *values_; }

  // Whether the key has a value other than null.
  bool has(const std::string& key) const;
  // Whether the key is there and null, which some settings tell from being absent.
  bool is_null(const std::string& key) const;
  // Whether it has a value other than null, false, 0, "", [] or {}.
  bool is_set(const std::string& key) const;
  bool is_text(const std::string& key) const;

  // A whole number above 0.
  std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  // A whole number that may be 0, as it is when absent.
  std::int64_t count(const std::string& key) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback = false) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  // A single value counts as a list of one.
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<std::int32_t> ids(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  // The object under `key`, which is empty if there is none.
  Config section(const std::string& key) const;

  std::vector<std::string> keys() const;

  // Throws `config.json: KEY is VALUE; EXPECTATION`.
  [[noreturn]] void refuse(const std::string& key, std::string_view expectation) const;

 private:
  Config(std::string place, std::shared_ptr<const nlohmann::ordered_json> values);
  const nlohmann::ordered_json& at(const std::string& key) const;

  std::string place_;  // What comes before a key in a message.
  std::shared_ptr<const nlohmann::ordered_json> values_;
};

}  // namespace ftune
