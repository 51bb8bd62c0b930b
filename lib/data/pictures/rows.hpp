// The pictures of one row, in any of the forms that docs/pictures.md lists.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/formats.hpp"
#include "data/pictures/tokens.hpp"
#include "recipe/recipe.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "support/picture.hpp"

namespace ftune {

// In a question's text, the place of a listed picture.
constexpr std::string_view kImageTag = "<image>";

// Methods throw InputError, and leave it to the caller to say which row.
class RowPictures {
 public:
  RowPictures() = default;  // For text that is no row's.
  // Reads those that the row's column lists, and leaves their marks as its value, which a prompt
  // pattern can name. The last two must outlive it.
  RowPictures(Json& row, const DatasetRecipe& recipe, const Path& data_file,
              const PictureTokens& tokens);

  // Refuses a picture in any other column that `layout` passes over or would read as the prompt's
  // text, if the model takes pictures and the column isn't listed as unused.
  void check_other_columns(Json& row, const RowLayout& layout) const;

  // `content` was read from the row. This reads the pictures that its parts name, and puts the
  // listed ones in their places: bare parts, else <image> tags, else before the first question.
  void place(Content& content);

  // Tells the pictures that an encoder found where their bytes are.
  void complete(std::vector<Picture>& found) const;

  // For rewards: `row` gets the pictures' paths in its column, and keeps none of their bytes.
  void name_in(Json& row) const;

 private:
  void check_other_keys(const Json& message) const;
  // Whether `path`, in the column `key`, is more than a note on the row, or a sentence's last word.
  bool is_meant_as_picture(const std::string& path, const std::string& key, bool has_own) const;
  // Returns its mark.
  std::string read(const Json& value, const std::string& place);
  // Each returns how many places there are for listed pictures.
  std::size_t fill_parts(Json& messages);
  std::size_t fill_tags(Json& messages) const;
  std::string listed_mark(std::size_t index) const;

  const Path* data_file_ = nullptr;
  const PictureTokens* tokens_ = nullptr;
  std::optional<std::string> column_;
  bool is_list_ = true;                               // Or a single picture.
  std::vector<std::string> listed_;                   // The marks of the column's, in order.
  std::vector<Picture> pictures_;                     // All that were read.
  std::map<std::string, std::string> marks_by_part_;  // A pair's two sides repeat their parts.
};

}  // namespace ftune
