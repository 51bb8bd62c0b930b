// The pictures of one row, in any of the forms that docs/pictures.md lists.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/columns.hpp"
#include "data/formats.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "support/picture.hpp"

namespace ftune {

// Whether it is `images` or `image`, in any letter case.
bool is_picture_column(std::string_view key);

// Methods throw InputError, and leave it to the caller to say which row.
class RowPictures {
 public:
  RowPictures() = default;
  // Reads them, removes their column from `row`, and leaves a mark wherever one belongs.
  RowPictures(Json& row, const ColumnNames& columns, const Path& data_file);

  // That no picture of the column was put into text that `content` leaves out.
  void check_shown(const Content& content) const;
  // Tells the pictures that an encoder found where their bytes are.
  void complete(std::vector<Picture>& found) const;

 private:
  class Marker;

  std::map<std::string, Picture> by_digest_;
  std::vector<Picture> listed_;  // The column's, in order.
};

}  // namespace ftune
