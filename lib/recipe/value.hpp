// A recipe before the schema gives it types: a tree of text that knows where it was written.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ftune::recipe {

// The place of every value that an override set.
inline constexpr std::string_view command_line = "command line";

// Whose text a value is.
enum class Origin {
  user,
  record  // A checkpoint's or a run folder's. It may be anyone's, so it reads no variable, nor ~.
};

struct Value {
  enum class Kind { scalar, list, map };

  Kind kind = Kind::scalar;
  std::string text;             // Of a scalar. Nulls keep their spelling, or are empty.
  bool quoted = false;          // A quoted scalar is never null.
  std::vector<Value> children;  // A list's items or a map's entries, in order.
  std::string key;              // Of a map's entry.
  std::string place;            // As in "recipe.yaml:7".
  std::string written;          // Of a scalar with a `${` in it: its text before expansion.
  Origin origin = Origin::user;

  bool is_scalar() const { return kind == Kind::scalar; }
  bool is_list() const { return kind == Kind::list; }
  bool is_map() const { return kind == Kind::map; }
  const std::string& as_written() const { return written.empty() ? text : written; }
  // Whether nothing at all was written, as after a bare `lora:`.
  bool is_blank() const { return is_scalar() && !quoted && text.empty(); }
  // Blank, or null as YAML or Python spells it.
  bool is_null() const;

  // The map's entry called `name`, or nullptr.
  const Value* find(std::string_view name) const;
  // The entry at a dotted key. What is missing on the way is made, as if written at `where`.
  Value& reach(std::string_view dotted, std::string_view where);
};

// "a.b" as {"a", "b"}; never empty.
std::vector<std::string> split_dotted(std::string_view dotted);

// The value as a message shows it: `"fast"`, `empty`, `["a", "b"]`. A variable, which may hold a
// secret, is shown by its name.
std::string shown(const Value& value);

}  // namespace ftune::recipe
