#include "report/sink.hpp"

#include "support/json.hpp"

namespace ftune {

Scalars::Scalars(std::string_view line) {
  const Json json = Json::parse(line);
  step = json.at("step");
  for (const auto& [name, value] : json.items()) {
    if (name == "step" || value.is_null()) continue;
    const bool validates = name == "val_loss" || name == "val_reward";
    values.emplace_back(
        validates ? "val/" + name.substr(4) : "train/" + name,
        value.is_boolean() ? static_cast<double>(value.get<bool>()) : value.get<double>());
  }
}

std::vector<Scalars> Past::steps() const {
  std::vector<Scalars> all;
  for (std::size_t start = 0, end = 0; (end = metrics.find('\n', start)) != std::string_view::npos;
       start = end + 1) {
    all.emplace_back(metrics.substr(start, end - start));
  }
  return all;
}

}  // namespace ftune
