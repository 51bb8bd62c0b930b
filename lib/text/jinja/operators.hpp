// Python's operators, and Jinja's ways of reaching into a value. Integers have 64 bits, and one
// that overflows is a Fault.
#pragma once

#include <cstdint>

#include "text/jinja/value.hpp"

namespace ftune::jinja {

Value add(const Value& left, const Value& right);
Value subtract(const Value& left, const Value& right);
Value multiply(const Value& left, const Value& right);
Value divide(const Value& left, const Value& right);
Value floor_divide(const Value& left, const Value& right);
Value modulo(const Value& left, const Value& right);
Value power(const Value& left, const Value& right);
Value negate(const Value& value);
std::int64_t truncate(const Value& number);

bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);

// `object.name` prefers a method to an entry, and `object[key]` an entry to a method. What is not
// there is undefined.
Value get_attribute(const Value& object, const Value& name);
Value get_item(const Value& object, const Value& key);
// `object[start:stop:step]`; a bound may be absent or none.
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace ftune::jinja
