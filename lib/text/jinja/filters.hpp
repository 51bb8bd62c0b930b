// Jinja's filters, as in `value | trim`, with transformers' own `tojson`.
#pragma once

#include <string_view>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

// Throws, with the name, if there is no such filter.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace ftune::jinja
