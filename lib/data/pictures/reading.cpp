#include "data/pictures/reading.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "data/files/spool.hpp"
#include "data/json_text.hpp"
#include "data/pictures/values.hpp"
#include "hub/loose_files.hpp"
#include "pictures/decode.hpp"
#include "support/base64.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// The pictures that rows hold, each once, in a file that lasts as long as the process.
class InlinePictures {
 public:
  void keep(Picture& picture, std::string_view bytes) {
    const std::scoped_lock lock(mutex_);
    if (!offsets_.contains(picture.digest)) {
      spool_.write(bytes);
      spool_.flush();
      offsets_[picture.digest] = std::exchange(size_, size_ + std::ssize(bytes));
    }
    picture.path = fmt::format("/proc/self/fd/{}", spool_.descriptor());
    picture.offset = offsets_.at(picture.digest);
    picture.byte_count = std::ssize(bytes);
  }

 private:
  std::mutex mutex_;
  Spool spool_;
  std::int64_t size_ = 0;
  std::map<std::string, std::int64_t> offsets_;
};

Picture checked_picture(const std::string& name, std::string_view bytes,
                        const PictureProcessor& processor) {
  Picture picture{.digest = Hash().add(bytes).hex(), .name = name};
  try {
    picture.size = check_picture(bytes);
    processor.layout(picture.size);
  } catch (const InputError& error) {
    throw InputError("the picture {} {}", printable(name), error.what());
  }
  return picture;
}

std::string_view advice_on_missing(std::string_view name) {
  if (name.find('\\') != std::string_view::npos) return "Write / between folders";
  if (std::ranges::any_of(name, [](unsigned char byte) { return byte > 127; }))
    return "Paths start at the data file's folder, and accents must be composed as on the disk";
  return "Paths start at the data file's folder";
}

Picture picture_in_file(const std::string& name, const Path& data_file,
                        const PictureProcessor& processor) {
  const Path path = locate_loose_file(data_file, name);
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);  // Fails for a pipe, too.
  if (error) {
    throw InputError("the picture {:.300} can't be read: {}. {}", printable(path.string()),
                     error.message(), advice_on_missing(name));
  }
  if (std::cmp_greater(size, kMostPictureBytes)) {
    throw InputError("the picture {} is larger than {}; scale it down", printable(name),
                     human_bytes(kMostPictureBytes));
  }
  Picture picture = checked_picture(name, MappedFile(path).bytes(), processor);
  picture.path = path.string();
  return picture;
}

Picture picture_in_text(std::string_view base64, const std::string& place,
                        const PictureProcessor& processor) {
  static InlinePictures kept;
  const std::optional<std::string> bytes = from_base64(base64);
  if (!bytes) throw InputError("the picture {} is not valid base64", place);
  Picture picture = checked_picture(place, *bytes, processor);
  kept.keep(picture, *bytes);
  return picture;
}

}  // namespace

Picture read_picture(const Json& value, const std::string& place, const Path& data_file,
                     const PictureProcessor& processor) {
  if (const char* key = key_of_source(value)) {
    const Json& source = value[key];
    if (std::string_view(key) == "base64" && source.is_string())
      return picture_in_text(source.get_ref<const std::string&>(), place, processor);
    return read_picture(source, place, data_file, processor);
  }
  if (!value.is_string() || is_blank(value) ||
      value.get_ref<const std::string&>().find('\0') != std::string::npos)
    refuse(place, value, "a picture's path or its data");
  const std::string_view text = trim(value.get_ref<const std::string&>());
  if (is_bare_base64(text)) return picture_in_text(text, place, processor);
  if (text.starts_with("data:")) {
    constexpr std::string_view coding = ";base64,";
    const std::size_t at = text.find(coding);
    if (at == std::string_view::npos) refuse(place, value, "data:image/...;base64,...");
    return picture_in_text(text.substr(at + coding.size()), place, processor);
  }
  constexpr std::string_view scheme = "file://";
  const std::string name(text.starts_with(scheme) ? text.substr(scheme.size()) : text);
  if (name.find("://") != std::string::npos) {
    throw InputError(
        "the picture {} is a URL, and ftune fetches none. Download it, and give its path", place);
  }
  return picture_in_file(name, data_file, processor);
}

}  // namespace ftune
