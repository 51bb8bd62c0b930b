// The functions that every chat template may call.
#pragma once

#include <ctime>
#include <deque>
#include <optional>
#include <string_view>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

// Must outlive the values that it gives out, and all that they return.
class Globals {
 public:
  explicit Globals(std::time_t now) : now_(now) {}

  std::optional<Value> find(std::string_view name);

 private:
  std::time_t now_;
  std::deque<Dict> namespaces_;
};

}  // namespace ftune::jinja
