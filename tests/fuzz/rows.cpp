// The input is a data file. It is read as JSON, or as lines and as a table, down to each row's
// content.
#include <exception>
#include <variant>
#include <vector>

#include "data/files/reader.hpp"
#include "data/files/text_file.hpp"
#include "data/formats.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/scratch.hpp"
#include "text/utf8.hpp"

namespace ftune::fuzz {
namespace {

void check(const Content& content) {
  if (const auto* plain = std::get_if<PlainText>(&content)) {
    require(plain->prompt_size <= plain->text.size(), "a prompt lies within its text");
    require(!utf8::first_invalid(plain->text), "text is UTF-8");
  } else if (const auto* chat = std::get_if<Chat>(&content)) {
    for (const Json& message : chat->conversation.messages) {
      require(message.at("role").is_string(), "a message has a role");
      require(!utf8::first_invalid(message.at("content").get<std::string>()), "content is UTF-8");
    }
  }
}

// Bad rows are passed over, unless there is no other.
void read_all(RowReader& reader, const DatasetRecipe& recipe) {
  std::exception_ptr refusal;
  bool has_good_row = false;
  while (const std::optional<Row> row = reader.next()) {
    try {
      Json values = row->parse();
      const RowLayout layout = detect_layout(values, recipe);
      check_layout(values, layout, recipe);
      for (const Json& part : unnest(values, layout)) {
        check(read_content(part, layout, row->text.size() % 2 == 0));
        read_prompt(part, detect_prompt_layout(part, recipe), true);
        has_good_row = true;
      }
    } catch (const InputError&) {
      refusal = std::current_exception();
    }
  }
  if (refusal && !has_good_row) std::rethrow_exception(refusal);
}

}  // namespace

void rows(std::string_view input) {
  static const Scratch scratch;
  overwrite(scratch.path() / "input", input);
  const MappedFile file = open_text(scratch.path() / "input");
  // ASan would not see a read past the end of a mapping.
  const std::vector<char> copy(file.bytes().begin(), file.bytes().end());
  const std::string_view text(copy.data(), copy.size());

  const DatasetRecipe recipe;
  if (text.starts_with('{') || text.starts_with('[')) {
    read_all(*read_json_rows(text, "input"), recipe);
    return;
  }
  for (const auto lines = read_lines(text, "input"); const auto row = lines->next();) {
    require(!row->text.empty(), "blank lines are passed over");
  }
  const auto is_header = [&](const Json& row) { return has_layout(row, recipe); };
  read_all(*read_table(text, "input", ',', is_header, true), recipe);
}

}  // namespace ftune::fuzz
