#include "text/jinja/predicates.hpp"

#include <unordered_map>

#include "text/jinja/methods.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

template <Kind... kinds>
bool is_any(const Value& value) {
  return (value.is(kinds) || ...);
}

// Whatever has a length and can be indexed, which an undefined value claims of itself.
bool is_sequence(const Value& value) {
  return is_any<Kind::undefined, Kind::string, Kind::list, Kind::tuple, Kind::dict>(value);
}

bool is_iterable(const Value& value) {
  return is_sequence(value) || is_any<Kind::view, Kind::generator, Kind::loop>(value);
}

bool equal(const Value& left, const Value& right) { return left == right; }
bool unequal(const Value& left, const Value& right) { return left != right; }
bool greater(const Value& first, const Value& second) { return less(second, first); }
bool at_most(const Value& left, const Value& right) { return less(left, right) || left == right; }
bool at_least(const Value& first, const Value& second) { return at_most(second, first); }
bool is_in(const Value& item, const Value& container) { return contains(container, item); }
bool not_in(const Value& item, const Value& container) { return !contains(container, item); }
bool divisible(const Value& left, const Value& right) { return modulo(left, right) == 0; }

bool same(const Value& left, const Value& right) {
  return left.kind() == right.kind() && left.identity() == right.identity() && left == right;
}

}  // namespace

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, bool (*)(const Value&)> unary{
      {"boolean", is_any<Kind::boolean>},
      {"callable", is_any<Kind::function, Kind::loop, Kind::undefined>},
      {"defined", [](const Value& it) { return !it.is(Kind::undefined); }},
      {"even", [](const Value& it) { return modulo(it, 2) == 0; }},
      {"false", [](const Value& it) { return same(it, false); }},
      {"float", is_any<Kind::real>},
      {"integer", is_any<Kind::integer>},
      {"iterable", is_iterable},
      {"lower", [](const Value& it) { return call_string_method(str(it), "islower").truthy(); }},
      {"mapping", is_any<Kind::dict>},
      {"none", is_any<Kind::none>},
      {"number", is_any<Kind::boolean, Kind::integer, Kind::real>},
      {"odd", [](const Value& it) { return modulo(it, 2) == 1; }},
      {"sequence", is_sequence},
      {"string", is_any<Kind::string>},
      {"true", [](const Value& it) { return same(it, true); }},
      {"undefined", is_any<Kind::undefined>},
      {"upper", [](const Value& it) { return call_string_method(str(it), "isupper").truthy(); }},
  };
  static const std::unordered_map<std::string_view, bool (*)(const Value&, const Value&)> binary{
      {"==", equal},
      {"eq", equal},
      {"equalto", equal},
      {"!=", unequal},
      {"ne", unequal},
      {"sameas", same},
      {"<", less},
      {"lt", less},
      {"lessthan", less},
      {">", greater},
      {"gt", greater},
      {"greaterthan", greater},
      {"<=", at_most},
      {"le", at_most},
      {">=", at_least},
      {"ge", at_least},
      {"in", is_in},
      {"not in", not_in},
      {"divisibleby", divisible},
  };
  if (const auto test = binary.find(name); test != binary.end()) {
    if (arguments.positional.size() != 1) throw Fault("the test \"{}\" takes one argument", name);
    return test->second(value, arguments.positional.front());
  }
  const auto test = unary.find(name);
  if (test == unary.end()) throw Fault("the test \"{}\" is not supported", name);
  arguments.bind();
  return test->second(value);
}

}  // namespace ftune::jinja
