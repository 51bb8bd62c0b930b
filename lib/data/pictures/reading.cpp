#include "data/pictures/reading.hpp"

#include <optional>
#include <utility>

#include "data/json_text.hpp"
#include "pictures/decode.hpp"
#include "support/base64.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// The data set's own folder, if `file` is in the Hub's cache: datasets--NAME/snapshots/COMMIT.
std::optional<Path> hub_snapshot_of(const Path& file) {
  for (Path folder = file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    const Path above = folder.parent_path();
    if (above.filename() == "snapshots" &&
        above.parent_path().filename().string().starts_with("datasets--"))
      return folder;
  }
  return std::nullopt;
}

// A snapshot's files are links to blobs beside it, so it is the name that must stay inside.
Path locate_picture(const std::string& name, const std::string& place, const Path& data_file) {
  if (name.find('\0') != std::string::npos) refuse(place, name, "a file's name");
  const Path file = std::filesystem::absolute(data_file);
  const std::optional<Path> snapshot = hub_snapshot_of(file.lexically_normal());
  if (!snapshot) return file.parent_path() / name;
  Path path = (file.parent_path() / name).lexically_normal();
  const Path inside = path.lexically_relative(*snapshot);
  if (Path(name).is_absolute() || inside.empty() || *inside.begin() == "..") {
    throw InputError("{} is {}, and a data set from the Hub can't name a file outside itself",
                     place, show(name));
  }
  return path;
}

Picture checked_picture(Picture picture, std::string_view bytes) {
  try {
    picture.size = decode_picture(bytes).size;
  } catch (const InputError& error) {
    throw InputError("the picture {} {}", printable(picture.name), error.what());
  }
  picture.digest = Hash().add(bytes).hex();
  return picture;
}

Picture picture_in_file(const std::string& name, const Path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);  // Fails for a pipe, too.
  if (error) {
    throw InputError("the picture {:.300} can't be read: {}. Paths start at the data file's folder",
                     printable(path.string()), error.message());
  }
  if (std::cmp_greater(size, kMostPictureBytes)) {
    throw InputError("the picture {} is larger than {}; scale it down", printable(name),
                     human_bytes(kMostPictureBytes));
  }
  return checked_picture({.name = name, .path = path.string()}, MappedFile(path).bytes());
}

Picture picture_in_text(std::string_view base64, const std::string& place) {
  const std::optional<std::string> bytes = from_base64(base64);
  if (!bytes) throw InputError("{} is not valid base64", place);
  return checked_picture({.name = place, .bytes = *bytes}, *bytes);
}

}  // namespace

Picture read_picture(const Json& value, const std::string& place, const Path& data_file) {
  if (value.contains("binary")) {
    const Json base64 = value.value("base64", Json());
    return picture_in_text(base64.is_string() ? base64.get<std::string>() : "", place);
  }
  // Beside Parquet's bytes, a path only says where they once came from.
  for (const char* key : {"bytes", "image", "image_url", "url", "path"}) {
    if (value.contains(key) && !is_blank(value[key]))
      return read_picture(value[key], place, data_file);
  }
  if (!value.is_string() || is_blank(value)) refuse(place, value, "a picture's path or its data");
  const std::string_view text = value.get_ref<const std::string&>();
  if (text.starts_with("data:")) {
    constexpr std::string_view coding = ";base64,";
    const std::size_t at = text.find(coding);
    if (at == std::string_view::npos) refuse(place, value, "data:image/...;base64,...");
    return picture_in_text(text.substr(at + coding.size()), place);
  }
  constexpr std::string_view scheme = "file://";
  const std::string name(text.starts_with(scheme) ? text.substr(scheme.size()) : text);
  if (name.find("://") != std::string::npos)
    throw InputError("{} is a URL, and ftune fetches none. Download it, and give its path", place);
  return picture_in_file(name, locate_picture(name, place, data_file));
}

}  // namespace ftune
