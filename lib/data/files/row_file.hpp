#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "data/files/reader.hpp"
#include "support/files.hpp"

namespace ftune {

// The rows of a file of any kind that ftune reads. Its name and its start tell the kind.
class RowFile {
 public:
  // `name` is what sources call the file. Throws InputError for a file of another kind.
  RowFile(Path path, std::string name, HeaderTest is_header);

  std::optional<Row> next() { return reader_->next(); }
  void rewind();

  std::string kind() const { return reader_->kind(); }
  double share_read() const;
  // Lets go of the memory under the rows that were read. They stay valid.
  void release();

 private:
  std::size_t bytes_read() const { return file_.bytes().size() - reader_->unread_bytes(); }

  Path path_;
  std::string name_;
  HeaderTest is_header_;
  MappedFile file_;
  std::unique_ptr<RowReader> reader_;
  std::size_t released_ = 0;
};

}  // namespace ftune
