#include "data/row_key.hpp"

#include <string>

#include "support/random.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

bool names_id(const std::string& key) {
  const std::string name = lower_case(key);
  return name == "id" || name == "idx" || name == "index";
}

}  // namespace

// A resumed run must find its split again, so what goes into the key is part of a checkpoint's
// format.
RowKey key_of_row(const Json& row) {
  RandomKey key;
  if (row.is_object()) {
    RowKey sum = 0;
    for (const auto& item : row.items()) {
      if (!item.value().is_null() && !names_id(item.key())) sum += key_of_row(item.value());
    }
    return key.with(sum).value();
  }
  if (row.is_array()) {
    for (const Json& item : row) key = key.with(key_of_row(item));
    return key.value();
  }
  if (row.is_string()) return key.with(row.get_ref<const std::string&>()).value();
  const std::string text =
      row.is_number_integer() ? std::to_string(row.get<std::int64_t>()) : row.dump();
  return key.with(text).value();
}

}  // namespace ftune
