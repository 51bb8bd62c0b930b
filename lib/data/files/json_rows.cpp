// Finds where rows of JSON start and end, without parsing them.
#include <algorithm>
#include <array>
#include <utility>

#include "data/files/reader.hpp"
#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// The length of the value that `text` starts with; nothing if a bracket or a quote stays open.
std::optional<std::size_t> value_length(std::string_view text) {
  if (!text.starts_with('{') && !text.starts_with('[') && !text.starts_with('"')) {
    return std::min(text.find_first_of(",]} \t\r\n", 1), text.size());
  }
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++i;
    } else if (letter == '{' || letter == '[') {
      ++depth;
    } else if (letter == '}' || letter == ']') {
      --depth;
    }
    if (depth == 0 && !in_string) return i + 1;
  }
  return std::nullopt;
}

// Takes `mark` and the blanks around it, if it comes next.
bool skip(TextCursor& cursor, char mark) {
  cursor.skip_blanks();
  if (!cursor.rest.starts_with(mark)) return false;
  cursor.take(1);
  cursor.skip_blanks();
  return true;
}

// A bad line spoils only itself.
class JsonLines final : public RowReader {
 public:
  using RowReader::RowReader;

  std::optional<Row> next() override {
    cursor_.skip_blanks();
    if (cursor_.rest.empty()) return std::nullopt;
    return Row{.source = place(cursor_.line), .text = trim(cursor_.take_line(), " \t\x1a")};
  }

  std::string kind() const override { return "JSONL"; }
};

class JsonValues final : public RowReader {
 public:
  enum class Shape { one_after_another, array, wrapped_array };

  JsonValues(TextCursor start, std::string name, Shape shape)
      : RowReader({}, std::move(name)), shape_(shape) {
    cursor_ = start;
    if (shape_ == Shape::one_after_another) return;
    last_line_ = cursor_.line;
    skip(cursor_, '[');
  }

  std::optional<Row> next() override {
    if (at_end()) return std::nullopt;
    const std::int64_t line = cursor_.line;
    const std::optional<std::size_t> length = value_length(cursor_.rest);
    if (!length) fail("a bracket or a quote in this row is never closed");
    Row row{.source = place(line), .text = cursor_.take(*length)};
    // Rows that share a line are told apart by their index.
    if (std::exchange(last_line_, line) == line) row.source += fmt::format("[{}]", count_);
    ++count_;
    return row;
  }

  std::string kind() const override {
    return shape_ == Shape::one_after_another ? "JSON objects" : "a JSON array";
  }

 private:
  bool at_end() {
    if (is_closed_) return true;
    const bool has_comma = count_ > 0 && skip(cursor_, ',');
    if (shape_ == Shape::one_after_another) return cursor_.rest.empty();
    is_closed_ = skip(cursor_, ']');
    if (is_closed_) {
      if (shape_ == Shape::array && !cursor_.rest.empty()) fail("there is text after the array");
      return true;
    }
    if (cursor_.rest.empty()) fail("the file ends before the array is closed");
    if (count_ > 0 && !has_comma) fail("expected a comma or ] before this");
    return false;
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("{}: not valid JSON: {}. Mend the file", place(cursor_.line), problem);
  }

  Shape shape_;
  std::int64_t count_ = 0;
  std::int64_t last_line_ = 0;
  bool is_closed_ = false;
};

// Where the rows start, in a file that is one object such as {"version": 1, "data": [{...}]}.
std::optional<TextCursor> find_wrapped_array(TextCursor cursor) {
  constexpr std::array<std::string_view, 5> wrappers{R"("data")", R"("rows")", R"("records")",
                                                     R"("examples")", R"("items")"};
  std::optional<TextCursor> found;
  if (!skip(cursor, '{')) return std::nullopt;
  do {
    const std::string_view key = cursor.take(value_length(cursor.rest).value_or(0));
    if (!skip(cursor, ':')) return std::nullopt;
    TextCursor inside = cursor;
    if (std::ranges::count(wrappers, key) > 0 && skip(inside, '[') && skip(inside, '{')) {
      if (found) return std::nullopt;
      found = cursor;
    }
    cursor.take(value_length(cursor.rest).value_or(0));
  } while (skip(cursor, ','));
  return skip(cursor, '}') && cursor.rest.empty() ? found : std::nullopt;
}

// Whether the first object runs on over its line. One that is merely broken is followed by a row.
bool is_spread_over_lines(TextCursor cursor) {
  const std::string_view first = cursor.take_line();
  if (!first.starts_with('{') || value_length(first)) return false;
  cursor.skip_blanks();
  return !cursor.rest.empty() && (!cursor.rest.starts_with('{') || trim(first).ends_with('['));
}

}  // namespace

std::unique_ptr<RowReader> read_json_rows(std::string_view text, std::string name) {
  using Shape = JsonValues::Shape;
  TextCursor start{text};
  start.skip_blanks();
  if (start.rest.starts_with('[')) {
    return std::make_unique<JsonValues>(start, std::move(name), Shape::array);
  }
  if (const std::optional<TextCursor> array = find_wrapped_array(start)) {
    return std::make_unique<JsonValues>(*array, std::move(name), Shape::wrapped_array);
  }
  if (is_spread_over_lines(start)) {
    return std::make_unique<JsonValues>(start, std::move(name), Shape::one_after_another);
  }
  return std::make_unique<JsonLines>(text, std::move(name));
}

}  // namespace ftune
