#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "recipe/value.hpp"

namespace ftune::recipe::automodel {

inline constexpr std::string_view own_kernels = "ftune runs its own code";

// Builds our tree from theirs, and accounts for every key of theirs. Keys are dotted, and one whose
// value is null counts as left out.
class Translation {
 public:
  explicit Translation(Value theirs);

  // Their value, or nullptr. `take` also counts the key as used.
  const Value* find(const std::string& key) const;
  const Value* take(const std::string& key);
  std::optional<double> number(const std::string& key) const;
  bool take_flag(const std::string& key, bool otherwise);
  // The last part of the Python name in a section's `_target_`; empty if there is none.
  std::string take_class(const std::string& section);

  void set(const std::string& ours, Value value);
  void set(const std::string& ours, std::string text);
  // Leaves what `set` gave, such as their default, if they have no such key.
  void copy(const std::string& theirs, const std::string& ours);

  // These cover a key and all below it that has no verdict of its own.
  void ignore(const std::string& key, std::string_view reason);
  void refuse(const std::string& key, std::string_view reason);
  // Refuses the key unless it has one of the values that ask for what ftune does anyway.
  void allow_only(const std::string& key, std::initializer_list<std::string_view> values,
                  std::string_view reason);
  // For a key that is used, but not quite as Automodel uses it.
  void warn(const std::string& key, std::string_view difference) const;

  // Logs the account. Throws InputError if a key was refused or never asked about.
  Value finish() &&;

 private:
  struct Verdict {
    enum class Kind { used, ignored, refused };
    Kind kind;
    std::string reason;
  };
  struct Account;

  void judge(const Value& value, const std::string& key, const Verdict* inherited,
             Account& account) const;

  Value theirs_;
  Value ours_;
  std::map<std::string, Verdict> verdicts_;
};

}  // namespace ftune::recipe::automodel
