#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/files/reader.hpp"
#include "support/files.hpp"

namespace ftune {

// What a file's text can't tell by itself.
struct TableHints {
  HeaderTest is_header;
  std::vector<std::string> column_names;  // For a table that has no header.
  bool wants_lines = false;  // A .txt is plain text, even if it looks like such a table.
  std::vector<std::string> binary_columns;  // Those of a Parquet file whose bytes are wanted.
};

// The rows of a file of any kind that ftune reads. Its name and its start tell the kind.
class RowFile {
 public:
  // `name` is what sources call the file. Throws InputError for a file of another kind, and
  // MissingHeader for a table that has neither a header nor names.
  RowFile(Path path, std::string name, TableHints hints);

  std::optional<Row> next();
  void rewind();
  // From the file's start, passes over each row whose flag is false, and ends after the last flag.
  void keep_only(std::vector<bool> is_kept) { is_kept_ = std::move(is_kept); }

  std::string kind() const { return reader_->kind(); }
  bool is_table() const { return kind().starts_with("a table"); }
  double share_read() const;
  // Lets go of the memory under the rows that were read. They stay valid.
  void release();

 private:
  std::size_t bytes_read() const { return file_.bytes().size() - reader_->unread_bytes(); }

  Path path_;
  std::string name_;
  TableHints hints_;
  MappedFile file_;
  std::unique_ptr<RowReader> reader_;
  std::size_t released_ = 0;
  std::size_t rows_read_ = 0;
  std::optional<std::vector<bool>> is_kept_;
};

}  // namespace ftune
