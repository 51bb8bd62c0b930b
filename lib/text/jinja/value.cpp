#include "text/jinja/value.hpp"

#include <algorithm>
#include <limits>

#include "text/jinja/characters.hpp"

namespace ftune::jinja {
namespace {

constexpr std::size_t most_work = 1 << 30;
constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();
thread_local std::size_t work_left = unlimited;

void count_work(std::size_t bytes) {
  if (bytes > work_left) {
    throw Exhausted("the template works through more than {} GiB of values", most_work >> 30U);
  }
  work_left -= bytes;
}

}  // namespace

WorkLimit::WorkLimit() { work_left = most_work; }
WorkLimit::~WorkLimit() { work_left = unlimited; }

void check_size(std::size_t bytes) {
  constexpr std::size_t most_mebibytes = 64;
  if (bytes > most_mebibytes << 20U) throw Fault("a value grows past {} MiB", most_mebibytes);
}

Value::Value(std::string text)
    : Value(Kind::string, std::make_shared<std::string>(std::move(text))) {
  const std::size_t size = object<std::string>(true, "").size();
  check_size(size);
  count_work(size);
}

Value::Value(List items, Kind kind) : kind_(kind) {
  check_size(items.size() * sizeof(Value));
  count_work(items.size() * sizeof(Value));
  for (const Value& item : items) hold(item);
  object_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::dict) {
  count_work(entries.size() * sizeof(Dict::value_type));
  for (const auto& [key, value] : entries) {
    hold(key);
    hold(value);
  }
  object_ = std::make_shared<Dict>(std::move(entries));
}

Value Value::undefined(std::string_view name) {
  count_work(name.size());
  return {Kind::undefined, std::make_shared<std::string>(name)};
}

Value Value::none() { return {Kind::none, nullptr}; }

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.markup_ = true;
  return value;
}

Value Value::name_space(Dict& entries) {
  return {Kind::name_space, std::shared_ptr<void>(std::shared_ptr<void>(), &entries)};
}

Value Value::loop(std::shared_ptr<Loop> state) {
  Value value(Kind::loop, std::move(state));
  value.hold(value.loop_state().items);
  return value;
}

Value Value::function(Function body) {
  return {Kind::function, std::make_shared<Function>(std::move(body))};
}

Value Value::function(Function body, const Value& captured) {
  Value value = function(std::move(body));
  value.hold(captured);
  return value;
}

void Value::hold(const Value& inner) {
  constexpr int deepest = 200;
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > deepest) throw Fault("a value is nested more than {} deep", deepest);
}

bool Value::truthy() const {
  switch (kind_) {
    case Kind::undefined:
    case Kind::none: return false;
    case Kind::boolean:
    case Kind::integer:
    case Kind::real: return real() != 0;
    case Kind::string: return !string().empty();
    case Kind::list:
    case Kind::tuple:
    case Kind::view: return !items().empty();
    case Kind::dict: return !entries().empty();
    default: return true;
  }
}

std::int64_t Value::integer() const {
  if (!is_whole()) reject("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) reject("a number");
  return is_whole() ? static_cast<double>(integer_) : real_;
}

const std::string& Value::string() const {
  const auto& text = object<std::string>(is(Kind::string), "a string");
  count_work(text.size() / 8);  // Most readers look at only a part.
  return text;
}
const List& Value::items() const { return object<List>(has_items(), "a list"); }
const Dict& Value::entries() const { return object<Dict>(is(Kind::dict), "a dict"); }
Dict& Value::attributes() const { return object<Dict>(is(Kind::name_space), "a namespace"); }
const Loop& Value::loop_state() const { return object<Loop>(is(Kind::loop), "a loop"); }
Value Value::call(const Arguments& arguments) const {
  return object<Function>(is(Kind::function), "a function")(arguments);
}

std::string_view Value::type_name() const {
  constexpr std::array names{"nothing",  "none",        "a boolean", "an integer", "a float",
                             "a string", "a list",      "a tuple",   "a view",     "a generator",
                             "a dict",   "a namespace", "a loop",    "a function"};
  return names.at(static_cast<std::size_t>(kind_));
}

void Value::require_defined() const {
  if (is_absent()) throw Fault("an argument is missing");
  if (is(Kind::undefined)) throw Fault("{} is undefined", object<std::string>(true, ""));
}

void Value::reject(std::string_view expected) const {
  require_defined();
  throw Fault("expected {}, got {}", expected, type_name());
}

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    throw Fault("expected at most {} arguments, got {}", names.size(), positional.size());
  }
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    const auto index = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
    if (index == names.size()) throw Fault("there is no parameter called \"{}\"", name);
    if (!values[index].is_absent()) throw Fault("the argument \"{}\" is given twice", name);
    values[index] = value;
  }
}

bool operator==(const Value& left, const Value& right) {
  count_work(sizeof(std::int64_t));
  if (left.is_whole() && right.is_whole()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (left.kind() != right.kind()) return false;
  if (left.is(Kind::undefined) || left.identity() == right.identity()) return true;
  if (left.is(Kind::string)) return left.string() == right.string();
  if (left.has_items()) return left.items() == right.items();
  if (!left.is(Kind::dict) || length(left) != length(right)) return false;
  return std::ranges::all_of(left.entries(), [&](const auto& entry) {
    const Value* other = find(right.entries(), entry.first);
    return other != nullptr && *other == entry.second;
  });
}

const Value* find(const Dict& entries, const Value& key) {
  for (const auto& [known, value] : entries) {
    if (known == key) return &value;
  }
  return nullptr;
}

void assign(Dict& entries, const Value& key, Value value) {
  if (key.is(Kind::list) || key.is(Kind::dict)) key.reject("a key");
  for (auto& [known, old] : entries) {
    if (known == key) {
      old = std::move(value);
      return;
    }
  }
  entries.emplace_back(key, std::move(value));
}

Value iterate(const Value& value) {
  if (value.has_items()) return value;
  List items;
  if (value.is(Kind::string)) {
    check_size(value.string().size() * sizeof(Value));
    for (const std::string_view character : characters(value.string())) {
      items.emplace_back(character);
    }
  } else if (value.is(Kind::dict)) {
    for (const auto& entry : value.entries()) items.push_back(entry.first);
  } else if (!value.is(Kind::undefined)) {
    value.reject("something to loop over");
  }
  return items;
}

List pairs(const Dict& entries) {
  List items;
  for (const auto& [key, value] : entries) items.emplace_back(List{key, value}, Kind::tuple);
  return items;
}

std::size_t length(const Value& value) {
  if (value.is(Kind::undefined)) return 0;
  if (value.is(Kind::string)) return count_characters(value.string());
  if (value.is(Kind::dict)) return value.entries().size();
  if (!value.has_items() || value.is(Kind::generator)) value.reject("something with a length");
  return value.items().size();
}

}  // namespace ftune::jinja
