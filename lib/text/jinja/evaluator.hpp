// Runs a parsed template, and reports which parts of it wrote which bytes.
#pragma once

#include <ctime>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/syntax.hpp"
#include "text/jinja/value.hpp"
#include "text/span.hpp"

namespace ftune::jinja {

using Variables = std::vector<std::pair<std::string_view, Value>>;

// Text that a macro or a set block captures has no place of its own, so it is not reported.
struct Output {
  // One pass through a for loop whose item was a dict, and which wrote something.
  struct Pass {
    const void* item;  // The dict's identity.
    Span span;
  };

  std::string text;
  std::vector<Pass> passes;       // In the order in which they ended.
  std::vector<Span> generations;  // What each {% generation %} block wrote.
};

// `now` is what `strftime_now` sees. Throws a Fault with the line, also when the template recurses
// too deeply or runs too long.
Output evaluate(const Body& body, Variables variables, std::time_t now);

}  // namespace ftune::jinja
