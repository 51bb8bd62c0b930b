// From a file to its rows. Nothing here knows what a row means.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/files.hpp"
#include "support/json.hpp"

namespace ftune {

// A row that is found but not yet parsed, so that parsing can be spread over threads.
struct Row {
  std::string source;     // "train.jsonl:12"
  std::string_view text;  // Lasts as long as its file.

  // Throws InputError, without the source, unless the text is one JSON object.
  Json parse() const;
};

// The lines of a file that aren't blank, whichever line ends it has.
class JsonlFile {
 public:
  // `name` is what sources call the file. Throws InputError for a file of another kind.
  JsonlFile(const Path& path, std::string name);

  std::optional<Row> next();
  void rewind();

 private:
  MappedFile file_;
  std::string name_;
  std::string_view rest_;
  std::int64_t line_ = 0;
};

// Parses JSON that a user wrote. Beyond the grammar, it refuses a key given twice, which would lose
// a value without a word, and nesting deep enough to overflow the stack of whatever walks it.
Json parse_strictly(std::string_view text);

// A value as a message shows it: `"bot2"`, `12`, `null`, `a list`.
std::string show(const Json& value);

}  // namespace ftune
