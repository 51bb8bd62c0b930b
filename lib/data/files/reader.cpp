#include "data/files/reader.hpp"

#include <algorithm>
#include <utility>

#include "data/json_text.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"
#include "text/utf8.hpp"

namespace ftune {
namespace {

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";

class Lines final : public RowReader {
 public:
  using RowReader::RowReader;

  std::optional<Row> next() override {
    while (!cursor_.rest.empty()) {
      const std::int64_t number = cursor_.line;
      std::string_view line = cursor_.take_line();
      if (line.starts_with(byte_order_mark)) line.remove_prefix(byte_order_mark.size());
      if (trim(line, " \t\x1a").empty()) continue;
      return Row{.source = place(number),
                 .text = line,
                 .value = {{"text", line.substr(0, most_row_bytes)}}};
    }
    return std::nullopt;
  }

  std::string kind() const override { return "plain text, an example a line"; }
};

}  // namespace

Json Row::parse() const {
  if (text.size() > most_row_bytes) {
    throw InputError("the row has {}, and the limit is {}; split it", human_bytes(std::ssize(text)),
                     human_bytes(most_row_bytes));
  }
  if (const auto offset = utf8::first_invalid(text)) {
    throw InputError("byte {} of the row, 0x{:02X}, is not UTF-8; save the file as UTF-8",
                     *offset + 1, static_cast<unsigned char>(text[*offset]));
  }
  if (value.is_null() && text.starts_with("```")) {
    throw InputError("this is Markdown. Remove the lines of backticks around the data");
  }
  if (!problem.empty()) throw InputError("{}", problem);
  Json row = value.is_null() ? parse_strictly(text) : value;
  if (!row.is_object()) throw InputError("the row is {}; expected a JSON object", show(row));
  return row;
}

std::string_view TextCursor::take(std::size_t size) {
  const std::string_view taken = rest.substr(0, size);
  for (std::size_t i = 0; i < taken.size(); ++i) {
    if (rest[i] == '\n' || (rest[i] == '\r' && rest.substr(i, 2) != "\r\n")) ++line;
  }
  rest.remove_prefix(taken.size());
  return taken;
}

std::string_view TextCursor::take_line() {
  const auto* end = std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; });
  const std::string_view text(rest.begin(), end);
  rest.remove_prefix(text.size());
  take(rest.starts_with("\r\n") ? 2 : 1);
  return text;
}

void TextCursor::skip_blanks() {
  take(rest.find_first_not_of(" \t\r\n\x1a"));
  while (rest.starts_with(byte_order_mark)) {
    take(rest.find_first_not_of(" \t\r\n\x1a", byte_order_mark.size()));
  }
}

std::string RowReader::place(std::int64_t line) const { return fmt::format("{}:{}", name_, line); }

std::unique_ptr<RowReader> read_lines(std::string_view text, std::string name) {
  return std::make_unique<Lines>(text, std::move(name));
}

}  // namespace ftune
