// Jinja's tests, as in `value is string`. The comparison operators are among them, under their
// signs.
#pragma once

#include <string_view>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

// Throws, with the name, if there is no such test.
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

}  // namespace ftune::jinja
