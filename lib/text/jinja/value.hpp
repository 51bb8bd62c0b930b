// The values of a template, which behave as Python's do. All but namespaces are immutable, so a
// copy is cheap and shares its contents.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/error.hpp"

namespace ftune::jinja {

// A mistake in a template, or one that it raised. Whoever first knows the line fills it in.
class Fault : public Error {
 public:
  using Error::Error;
  int line = 0;
};

// The template has used up its steps or its work.
class Exhausted : public Fault {
 public:
  using Fault::Fault;
};

// Throws if a string or list of `bytes` is more than any conversation needs.
void check_size(std::size_t bytes);

// While one exists, this thread can make, read and compare only so many bytes of values. Counting
// a template's steps is not enough, since one step can handle the largest value or many of them.
class WorkLimit {
 public:
  WorkLimit();
  WorkLimit(const WorkLimit&) = delete;
  WorkLimit& operator=(const WorkLimit&) = delete;
  ~WorkLimit();
};

class Value;
struct Arguments;
struct Loop;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // In order of insertion.
using Function = std::function<Value(const Arguments&)>;

enum class Kind : std::uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  view,       // From range() or dict.items(): it has a length, but is no list.
  generator,  // From map, select and the like: it has no length, and is true even when empty.
  dict,
  name_space,
  loop,
  function,
};

class Value {
 public:
  Value() = default;  // Undefined and nameless: an argument that wasn't given.
  Value(bool flag) : kind_(Kind::boolean), integer_(flag ? 1 : 0) {}
  Value(std::int64_t number) : kind_(Kind::integer), integer_(number) {}
  Value(int number) : Value(std::int64_t{number}) {}
  Value(std::size_t count) : Value(static_cast<std::int64_t>(count)) {}
  Value(double number) : kind_(Kind::real), real_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Kind kind = Kind::list);
  Value(Dict entries);

  static Value undefined(std::string_view name);
  static Value none();
  // What the `safe` filter makes: a string that escapes the HTML in any that is added to it.
  static Value markup(std::string text);
  // `entries` belongs to the render, so that a namespace that holds itself is still freed.
  static Value name_space(Dict& entries);
  static Value loop(std::shared_ptr<Loop> state);
  static Value function(Function body);
  // For a `body` that holds on to a value.
  static Value function(Function body, const Value& captured);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_absent() const { return is(Kind::undefined) && !object_; }
  bool is_given() const { return !is_absent() && !is(Kind::none); }
  bool is_whole() const { return is(Kind::integer) || is(Kind::boolean); }
  bool is_number() const { return is_whole() || is(Kind::real); }
  bool is_markup() const { return markup_; }
  bool has_items() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
  bool truthy() const;

  // Each throws if the value is of another kind.
  std::int64_t integer() const;
  double real() const;
  const std::string& string() const;
  const List& items() const;
  const Dict& entries() const;
  Dict& attributes() const;  // Of a namespace.
  const Loop& loop_state() const;
  Value call(const Arguments& arguments) const;

  // The same for copies of one string, list or dict, and for nothing else.
  const void* identity() const { return object_.get(); }

  std::string_view type_name() const;
  void require_defined() const;
  // Throws: "expected a string, got none".
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  Value(Kind kind, std::shared_ptr<void> object) : kind_(kind), object_(std::move(object)) {}

  template <typename Object>
  Object& object(bool fits, std::string_view expected) const {
    if (!fits) reject(expected);
    return *static_cast<Object*>(object_.get());
  }
  void hold(const Value& inner);

  Kind kind_ = Kind::undefined;
  bool markup_ = false;
  int depth_ = 0;  // Bounded, because printing, comparing and freeing all recurse.
  std::int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<void> object_;
};

struct Loop {
  Value items;
  std::size_t index = 0;
};

struct Arguments {
  List positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // Gives each parameter its argument, or an absent value. Throws if an argument is left over.
  void bind_into(std::span<const std::string_view> names, std::span<Value> values) const;

  // const auto [separator, limit] = arguments.bind("sep", "maxsplit");
  template <typename... Names>
  std::array<Value, sizeof...(Names)> bind(const Names&... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
};

bool operator==(const Value& left, const Value& right);

const Value* find(const Dict& entries, const Value& key);
void assign(Dict& entries, const Value& key, Value value);

// What a for loop visits, as a value that has items: a string's characters, a dict's keys.
Value iterate(const Value& value);
// A dict's (key, value) tuples.
List pairs(const Dict& entries);
std::size_t length(const Value& value);

}  // namespace ftune::jinja
