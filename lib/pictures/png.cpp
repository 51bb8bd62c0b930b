#include <algorithm>
#include <csetjmp>
#include <functional>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include <png.h>

#include "pictures/exif.hpp"
#include "pictures/formats.hpp"

namespace ftune {
namespace {

// libpng's simple interface corrects gamma, which processors don't. Its full one reports errors by
// longjmp, so the steps that `attempt` runs own nothing.
class PngReader {
 public:
  explicit PngReader(std::string_view file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                    [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  StoredPicture read(Reading reading) {
    if (info_ == nullptr) throw std::bad_alloc();
    attempt([&] { read_header(); });
    const PictureSize size =
        checked_size(png_get_image_height(png_, info_), png_get_image_width(png_, info_));
    const bool is_check = reading == Reading::check;
    std::vector<std::uint8_t> values;
    attempt([&] {
      if (!is_check) ask_for_rgb();
      const int passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      const std::size_t stride = png_get_rowbytes(png_, info_);
      if (!is_check) values.resize(stride * size.height);
      for (int pass = 0; pass < passes; ++pass) {
        for (std::int64_t y = 0; y < size.height; ++y)
          png_read_row(png_, is_check ? nullptr : values.data() + y * stride, nullptr);
      }
      png_read_end(png_, info_);
    });
    const bool has_alpha = std::ssize(values) == 4 * size.area();
    return {has_alpha ? on_white(size, std::move(values)) : Pixels{size, std::move(values)},
            orientation()};
  }

 private:
  void read_header() {
    png_set_read_fn(png_, this, supply);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // checked_size has the limits.
    // Texts and profiles are skipped, since they may unpack to any size.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT, bytes_in("eXIf"), 1);
    png_read_info(png_, info_);
  }

  // With alpha, if the file has any.
  void ask_for_rgb() {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
  }

  int orientation() const {
    png_uint_32 length = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png_, info_, &length, &exif);
    return exif_orientation({reinterpret_cast<char*>(exif), length});
  }

  void attempt(const std::function<void()>& steps) {
    // NOLINTNEXTLINE(modernize-avoid-setjmp-longjmp)
    if (setjmp(png_jmpbuf(png_)) != 0) refuse_damage(problem_);
    steps();
  }

  static void fail(png_structp png, png_const_charp problem) {
    static_cast<PngReader*>(png_get_error_ptr(png))->problem_ = problem;
    png_longjmp(png, 1);
  }

  static void supply(png_structp png, png_bytep out, std::size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "the file ends too soon");
    std::copy_n(bytes_in(rest), count, out);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::string problem_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

StoredPicture read_png(std::string_view file, Reading reading) {
  return PngReader(file).read(reading);
}

}  // namespace ftune
