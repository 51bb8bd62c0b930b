#include "report/sink.hpp"

#include <algorithm>
#include <iterator>

#include "report/history.hpp"
#include "support/json.hpp"

namespace ftune {

std::vector<Scalars> scalars_in(std::string_view line) {
  const Json json = Json::parse(line);
  Scalars before;
  Scalars own{.step = json.at("step")};
  for (const auto& [field, value] : json.items()) {
    if (field == "step" || value.is_null()) continue;
    const std::string initial = initial_field(field);
    const std::string name = initial.empty() ? field : initial;
    (initial.empty() ? own : before)
        .values.emplace_back(
            name.starts_with("val_") ? "val/" + name.substr(4) : "train/" + name,
            value.is_boolean() ? static_cast<double>(value.get<bool>()) : value.get<double>());
  }
  return before.values.empty() ? std::vector{own} : std::vector{before, own};
}

std::vector<Scalars> Past::steps() const {
  std::vector<Scalars> all;
  for (std::size_t start = 0, end = 0; (end = metrics.find('\n', start)) != std::string_view::npos;
       start = end + 1) {
    std::ranges::move(scalars_in(metrics.substr(start, end - start)), std::back_inserter(all));
  }
  return all;
}

}  // namespace ftune
