// The types that a key can have. Each reads a value, writes it back, and says what it expects.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "recipe/recipe.hpp"
#include "recipe/value.hpp"

namespace ftune::recipe {

// What a type may need besides the value.
struct Context {
  std::string key;     // Dotted, for messages.
  Path recipe_folder;  // The second place to look for an input.
  bool needs_inputs = true;
};

// How the command line gives a value.
enum class Shape {
  scalar,  // letter for letter
  flag,    // the same, or not at all, which means true
  list,    // as YAML if it starts with a bracket
  map,     // as YAML, or an entry at a time
};

template <typename T>
struct Type {
  std::string expected;  // Completes "expected ...".
  // Gives nothing for a value that is not as expected; throws InputError if it has more to say.
  std::function<std::optional<T>(const Value&, const Context&)> read;
  std::function<std::string(const T&)> write;  // One line of YAML that reads back equal.
  Shape shape = Shape::scalar;
  std::string json_schema = R"({"type": ["string", "number"]})";  // Of its usual spellings.
};

// The JSON Schema of what meets `json_schema`, or is `word`.
std::string or_word(std::string_view json_schema, std::string_view word);
// The same for one such value, or a list of them.
std::string one_or_list(std::string_view json_schema);

struct Range {
  std::string_view words;
  bool (*holds)(double);
  std::string_view json_bounds;  // The same, as keywords of JSON Schema.
};

inline constexpr Range positive{"above 0", [](double x) { return x > 0; },
                                R"("exclusiveMinimum": 0)"};
inline constexpr Range non_negative{"from 0 up", [](double x) { return x >= 0; },
                                    R"("minimum": 0)"};
inline constexpr Range below_one{"from 0 to below 1", [](double x) { return x >= 0 && x < 1; },
                                 R"("minimum": 0, "exclusiveMaximum": 1)"};
inline constexpr Range up_to_one{"from 0 to 1", [](double x) { return x >= 0 && x <= 1; },
                                 R"("minimum": 0, "maximum": 1)"};
inline constexpr Range some_or_all{"above 0 and up to 1", [](double x) { return x > 0 && x <= 1; },
                                   R"("exclusiveMinimum": 0, "maximum": 1)"};
inline constexpr Range proper{"above 0 and below 1", [](double x) { return x > 0 && x < 1; },
                              R"("exclusiveMinimum": 0, "exclusiveMaximum": 1)"};

Type<bool> boolean();
// By default small enough that the product of two can't overflow.
Type<std::int64_t> whole(std::int64_t least,
                         std::int64_t most = std::numeric_limits<std::int32_t>::max());
Type<std::int64_t> count_or_off();  // Off is 0.
Type<double> real(Range range);
Type<std::array<double, 2>> two_reals(Range range);
Type<std::optional<double>> bound();  // 0 and null both mean that there is none.
Type<Interval> interval();
Type<std::int64_t> byte_count();  // 22GiB, 14.5 GB or 800MiB.

Type<std::string> text();
// Text that a run would otherwise take over from a result, so that "" differs from null.
Type<std::optional<std::string>> wording();
Type<std::string> device_name();
Type<std::vector<std::string>> device_list();  // `auto` is the empty list.
Type<std::vector<std::string>> names();
Type<std::vector<std::string>> distinct_texts();  // Which may have commas and spaces in them.
Type<std::vector<std::string>> names_or_all();    // `all` is the empty list.
Type<std::map<std::string, std::string>> text_by_name(std::vector<std::string> known);
Type<std::string> json_object();

// Inputs are looked for from the working directory, then beside the recipe, and made absolute.
Type<Path> input_folder();
Type<Path> input_file();
Type<std::string> program();  // A name without a slash stays, to be looked for on the PATH.
// A program and its arguments. One with a dot or a slash that names a file is an input too.
// Variables may hold secrets, so the words keep them, for `expand_variables` to read at its start.
Type<std::vector<std::string>> command_words();
Type<std::vector<Path>> data_sources();  // A glob becomes the files that it matches.
Type<std::string> folder_or_hub_id();
Type<std::string> template_source();
Type<Path> output_path();

// The position of a word among `words`, in any case.
Type<std::size_t> one_of(std::vector<std::string> words);

// `words` are the enumerators' spellings, in their order.
template <typename Enum>
Type<Enum> choice(std::vector<std::string> words) {
  const Type<std::size_t> position = one_of(std::move(words));
  return {.expected = position.expected,
          .read = [position](const Value& value, const Context& context) -> std::optional<Enum> {
            if (const auto found = position.read(value, context)) return static_cast<Enum>(*found);
            return std::nullopt;
          },
          .write = [position](Enum item) { return position.write(static_cast<std::size_t>(item)); },
          .json_schema = position.json_schema};
}

// `type`, or nothing, which is spelled `word` or null.
template <typename T>
Type<std::optional<T>> nullable(const Type<T>& type, const std::string& word = "null") {
  using Result = std::optional<std::optional<T>>;
  return {.expected = type.expected + ", or " + word,
          .read = [=](const Value& value, const Context& context) -> Result {
            if (value.is_null()) return Result(std::in_place);
            if (auto item = type.read(value, context))
              return Result(std::in_place, std::move(item));
            return value.text == word ? Result(std::in_place) : std::nullopt;
          },
          .write = [=](const std::optional<T>& item) { return item ? type.write(*item) : word; },
          .shape = type.shape,
          .json_schema = or_word(or_word(type.json_schema, word), "null")};
}

// `text` as YAML: bare where no reader could take it for anything else.
std::string write_text(std::string_view text);
std::string write_list(const std::vector<std::string>& items);

}  // namespace ftune::recipe
