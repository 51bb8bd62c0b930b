#include "weights/config.hpp"

#include <limits>
#include <utility>

#include "support/config_json.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

bool is_whole_from(const Json& value, std::int64_t least) {
  return value.is_number_integer() && value >= least &&
         value <= std::numeric_limits<std::int32_t>::max();
}

}  // namespace

Config::Config(const Path& file)
    : Config(file.string() + ": ", std::make_shared<const Json>(read_config_json(file))) {
  if (!values_->is_object()) throw InputError("{}expected a JSON object", place_);
}

Config::Config(std::string place, std::shared_ptr<const Json> values)
    : place_(std::move(place)), values_(std::move(values)) {}

Config Config::with_defaults(std::string_view defaults) const {
  Json all = Json::parse(defaults);
  all.update(*values_);
  return {place_, std::make_shared<const Json>(std::move(all))};
}

Config Config::with(const Json& overrides) const {
  Json all = *values_;
  all.update(overrides);
  return {place_, std::make_shared<const Json>(std::move(all))};
}

const Json& Config::at(const std::string& key) const {
  static const Json absent;
  return values_->contains(key) ? values_->at(key) : absent;
}

bool Config::has(const std::string& key) const { return !at(key).is_null(); }

bool Config::is_null(const std::string& key) const { return values_->contains(key) && !has(key); }

bool Config::is_set(const std::string& key) const {
  const Json& value = at(key);
  return !value.empty() && value != Json(value.type());
}

bool Config::is_text(const std::string& key) const { return at(key).is_string(); }

std::int64_t Config::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!is_whole_from(at(key), 1)) refuse(key, "expected a whole number above 0");
  return at(key);
}

std::int64_t Config::count(const std::string& key) const {
  if (!has(key)) return 0;
  if (!is_whole_from(at(key), 0)) refuse(key, "expected a whole number");
  return at(key);
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!at(key).is_number()) refuse(key, "expected a number");
  return at(key);
}

bool Config::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_boolean()) refuse(key, "expected true or false");
  return at(key);
}

std::string Config::text(const std::string& key, std::optional<std::string> fallback) const {
  if (!has(key) && fallback) return *std::move(fallback);
  if (!is_text(key)) refuse(key, "expected a string");
  return at(key);
}

std::vector<std::string> Config::texts(const std::string& key) const {
  std::vector<std::string> texts;
  for (const Json& value : at(key)) {
    if (!value.is_string()) refuse(key, "expected a list of strings");
    texts.push_back(value);
  }
  return texts;
}

std::vector<std::int32_t> Config::ids(const std::string& key) const {
  std::vector<std::int32_t> ids;
  for (const Json& value : at(key)) {
    if (!is_whole_from(value, 0)) refuse(key, "expected a token id or a list of them");
    ids.push_back(value);
  }
  return ids;
}

std::vector<double> Config::numbers(const std::string& key) const {
  std::vector<double> numbers;
  for (const Json& value : at(key)) {
    const bool infinite = value == Json{{"__float__", "Infinity"}};
    if (!infinite && !value.is_number()) refuse(key, "expected a list of numbers");
    numbers.push_back(infinite ? std::numeric_limits<double>::infinity() : value.get<double>());
  }
  return numbers;
}

Config Config::section(const std::string& key) const {
  if (has(key) && !at(key).is_object()) refuse(key, "expected an object");
  return {place_ + key + '.', std::make_shared<const Json>(has(key) ? at(key) : Json::object())};
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : values_->items()) keys.push_back(item.key());
  return keys;
}

void Config::refuse(const std::string& key, std::string_view expectation) const {
  const std::string value = values_->contains(key) ? at(key).dump() : "missing";
  throw InputError("{}{} is {:.80}; {}", place_, key, value, expectation);
}

}  // namespace ftune
