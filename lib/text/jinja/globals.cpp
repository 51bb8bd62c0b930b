#include "text/jinja/globals.hpp"

#include <array>

#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

Value range(const Arguments& arguments) {
  constexpr std::size_t longest = 100'000;  // The limit of Jinja's sandbox.
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const std::int64_t stop = (second.is_absent() ? first : second).integer();
  const std::int64_t step = third.is_absent() ? 1 : third.integer();
  if (step == 0) throw Fault("a range's step can't be zero");
  List numbers;
  for (std::int64_t at = second.is_absent() ? 0 : first.integer(); step > 0 ? at < stop : at > stop;
       at = add(at, step).integer()) {
    if (numbers.size() == longest) throw Fault("a range may hold at most {} numbers", longest);
    numbers.emplace_back(at);
  }
  return {std::move(numbers), Kind::view};
}

// What Python's dict() makes of its arguments.
Dict gather(const Arguments& arguments) {
  const Value source = Arguments{arguments.positional}.bind("source")[0];
  Dict entries;
  if (source.is(Kind::dict)) {
    entries = source.entries();
  } else if (!source.is_absent()) {
    for (const Value& pair : source.items()) {
      if (length(pair) != 2) pair.reject("a key and a value");
      assign(entries, get_item(pair, 0), get_item(pair, 1));
    }
  }
  for (const auto& [name, value] : arguments.named) assign(entries, name, value);
  return entries;
}

Value raise_exception(const Arguments& arguments) {
  throw Fault("the template refuses this conversation: {}", str(arguments.bind("message")[0]));
}

Value format_time(std::time_t time, const Value& pattern) {
  std::tm parts{};
  gmtime_r(&time, &parts);
  std::array<char, 1024> text{};
  const std::size_t size =
      std::strftime(text.data(), text.size(), pattern.string().c_str(), &parts);
  if (size == 0 && pattern.truthy()) throw Fault("the format of the time is too long");
  return std::string_view(text.data(), size);
}

}  // namespace

std::optional<Value> Globals::find(std::string_view name) {
  if (name == "range") return Value::function(range);
  if (name == "raise_exception") return Value::function(raise_exception);
  if (name == "dict") return Value::function(gather);
  if (name == "namespace") {
    return Value::function([this](const Arguments& arguments) {
      return Value::name_space(namespaces_.emplace_back(gather(arguments)));
    });
  }
  if (name == "strftime_now") {
    return Value::function([this](const Arguments& arguments) {
      return format_time(now_, arguments.bind("format")[0]);
    });
  }
  return std::nullopt;
}

}  // namespace ftune::jinja
