#include "text/jinja/operators.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "text/jinja/characters.hpp"
#include "text/jinja/methods.hpp"
#include "text/jinja/printing.hpp"

namespace ftune::jinja {
namespace {

bool both_whole(const Value& left, const Value& right) {
  return left.is_whole() && right.is_whole();
}

bool is_sequence(const Value& value) { return value.is(Kind::list) || value.is(Kind::tuple); }

[[noreturn]] void overflow() { throw Fault("an integer needs more than 64 bits"); }

[[noreturn]] void mismatch(std::string_view verb, const Value& left, const Value& right) {
  left.require_defined();
  right.require_defined();
  throw Fault("can't {} {} and {}", verb, left.type_name(), right.type_name());
}

double divisor(const Value& value) {
  if (value.real() == 0) throw Fault("division by zero");
  return value.real();
}

template <typename Sequence>
Sequence repeat(const Sequence& part, std::int64_t times) {
  Sequence result;
  if (part.empty() || times <= 0) return result;
  check_size(times);
  check_size(times * part.size() * sizeof(part[0]));
  result.resize(times * part.size());
  for (auto end = result.begin(); end != result.end();) end = std::ranges::copy(part, end).out;
  return result;
}

template <typename Sequence>
Sequence take_slice(const Sequence& all, const Value& start, const Value& stop, const Value& step) {
  const auto size = static_cast<std::int64_t>(all.size());
  const std::int64_t stride = step.is_given() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  if (stride == 0) throw Fault("a slice's step can't be zero");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const std::int64_t highest = size + lowest;
  const auto place = [&](const Value& bound, std::int64_t otherwise) {
    if (!bound.is_given()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), lowest, highest);
  };
  const std::int64_t end = place(stop, stride > 0 ? highest : lowest);
  Sequence result;
  for (std::int64_t at = place(start, stride > 0 ? lowest : highest);
       stride > 0 ? at < end : at > end; at += stride) {
    result.push_back(all[at]);
  }
  return result;
}

template <typename Sequence>
std::optional<Value> element(const Sequence& all, std::int64_t index) {
  if (index < 0) index += std::ssize(all);
  if (index < 0 || index >= std::ssize(all)) return std::nullopt;
  return Value(all[index]);
}

std::optional<Value> find_item(const Value& object, const Value& key) {
  if (object.is(Kind::dict) || object.is(Kind::name_space)) {
    const Value* found = find(object.is(Kind::dict) ? object.entries() : object.attributes(), key);
    if (found != nullptr) return *found;
  } else if (key.is_whole() && object.is(Kind::string)) {
    return element(characters(object.string()), key.integer());
  } else if (key.is_whole() && object.has_items() && !object.is(Kind::generator)) {
    return element(object.items(), key.integer());
  }
  return std::nullopt;
}

Value missing(const Value& key) {
  if (key.is(Kind::string)) return Value::undefined('"' + key.string() + '"');
  return Value::undefined(key.is_number() ? "item " + repr(key) : "the item");
}

}  // namespace

Value add(const Value& left, const Value& right) {
  if (both_whole(left, right)) {
    std::int64_t sum = 0;
    if (__builtin_add_overflow(left.integer(), right.integer(), &sum)) overflow();
    return sum;
  }
  if (left.is_number() && right.is_number()) return left.real() + right.real();
  if (left.is(Kind::string) && right.is(Kind::string)) {
    if (!left.is_markup() && !right.is_markup()) return left.string() + right.string();
    return Value::markup(escape_html(left).string() + escape_html(right).string());
  }
  if (!is_sequence(left) || left.kind() != right.kind()) mismatch("add", left, right);
  List items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return {std::move(items), left.kind()};
}

Value subtract(const Value& left, const Value& right) {
  if (!both_whole(left, right)) return left.real() - right.real();
  std::int64_t difference = 0;
  if (__builtin_sub_overflow(left.integer(), right.integer(), &difference)) overflow();
  return difference;
}

Value multiply(const Value& left, const Value& right) {
  if (left.is(Kind::string)) return repeat(left.string(), right.integer());
  if (is_sequence(left)) return {repeat(left.items(), right.integer()), left.kind()};
  if (right.is(Kind::string) || is_sequence(right)) return multiply(right, left);
  if (!both_whole(left, right)) return left.real() * right.real();
  std::int64_t product = 0;
  if (__builtin_mul_overflow(left.integer(), right.integer(), &product)) overflow();
  return product;
}

Value divide(const Value& left, const Value& right) { return left.real() / divisor(right); }

Value floor_divide(const Value& left, const Value& right) {
  const double by = divisor(right);
  const Value multiple = subtract(left.is_number() ? left : left.real(), modulo(left, right));
  if (!both_whole(left, right)) return std::round(multiple.real() / by);
  return by == -1 ? negate(multiple) : multiple.integer() / right.integer();
}

Value modulo(const Value& left, const Value& right) {
  if (left.is(Kind::string)) return format_percent(left.string(), right);
  const double by = divisor(right);
  // The remainder takes the divisor's sign, where C++ gives it the dividend's.
  const Value rest = both_whole(left, right)
                         ? Value(by == -1 ? 0 : left.integer() % right.integer())
                         : Value(std::fmod(left.real(), by));
  return rest.truthy() && (rest.real() < 0) != (by < 0) ? add(rest, right) : rest;
}

Value power(const Value& left, const Value& right) {
  if (right.real() < 0) divisor(left);
  if (!both_whole(left, right) || right.integer() < 0) return std::pow(left.real(), right.real());
  Value result = 1;
  Value square = left;
  for (std::int64_t exponent = right.integer(); exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = multiply(result, square);
    if (exponent > 1) square = multiply(square, square);
  }
  return result;
}

Value negate(const Value& value) { return value.is_whole() ? subtract(0, value) : -value.real(); }

std::int64_t truncate(const Value& number) {
  if (number.is_whole()) return number.integer();
  constexpr auto limit = static_cast<double>(std::numeric_limits<std::int64_t>::max());
  if (!(std::abs(number.real()) < limit)) overflow();
  return static_cast<std::int64_t>(number.real());
}

bool less(const Value& left, const Value& right) {
  if (both_whole(left, right)) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  // UTF-8 sorts in the order of its code points.
  if (left.is(Kind::string) && right.is(Kind::string)) return left.string() < right.string();
  if (!is_sequence(left) || left.kind() != right.kind()) mismatch("compare", left, right);
  const auto [first, second] = std::ranges::mismatch(left.items(), right.items());
  return second != right.items().end() && (first == left.items().end() || less(*first, *second));
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Kind::undefined)) return false;
  if (container.is(Kind::dict)) return find(container.entries(), item) != nullptr;
  if (container.is(Kind::string))
    return container.string().find(item.string()) != std::string::npos;
  if (!container.has_items()) container.reject("something to search with \"in\"");
  return std::find(container.items().begin(), container.items().end(), item) !=
         container.items().end();
}

Value get_attribute(const Value& object, const Value& name) {
  object.require_defined();
  if (auto member = find_member(object, name.string())) return *std::move(member);
  if (auto item = find_item(object, name)) return *std::move(item);
  return missing(name);
}

Value get_item(const Value& object, const Value& key) {
  object.require_defined();
  if (auto item = find_item(object, key)) return *std::move(item);
  if (key.is(Kind::string)) {
    if (auto member = find_member(object, key.string())) return *std::move(member);
  }
  return missing(key);
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (object.has_items() && !object.is(Kind::generator)) {
    return {take_slice(object.items(), start, stop, step), object.kind()};
  }
  if (!object.is(Kind::string)) object.reject("a list or a string to slice");
  std::string text;
  for (const auto character : take_slice(characters(object.string()), start, stop, step)) {
    text += character;
  }
  return text;
}

}  // namespace ftune::jinja
