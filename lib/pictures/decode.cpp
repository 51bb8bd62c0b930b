#include "pictures/decode.hpp"

#include <algorithm>
#include <csetjmp>
#include <memory>
#include <new>
#include <string>
#include <utility>

#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include "pictures/exif.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using Bytes = std::vector<std::uint8_t>;

const std::uint8_t* data_of(std::string_view bytes) {
  return reinterpret_cast<const std::uint8_t*>(bytes.data());
}

[[noreturn]] void refuse_damage(std::string_view how) { throw InputError("is damaged: {}", how); }

PictureSize checked_size(std::int64_t height, std::int64_t width) {
  if (height < 1 || width < 1) refuse_damage("it has no pixels");
  if (height * width > kMostPicturePixels) {
    throw InputError("has {} × {} pixels, and the limit is {} in all; scale it down", width, height,
                     human_count(kMostPicturePixels));
  }
  return {static_cast<std::int32_t>(height), static_cast<std::int32_t>(width)};
}

// From four channels to three, in place. `level` takes one of the first three and the fourth.
template <typename Level>
Pixels without_fourth_channel(PictureSize size, Bytes values, Level level) {
  for (std::int64_t i = 0; i < size.area(); ++i) {
    const int fourth = values[4 * i + 3];
    for (int channel = 0; channel < 3; ++channel)
      values[3 * i + channel] = static_cast<std::uint8_t>(level(values[4 * i + channel], fourth));
  }
  values.resize(3 * size.area());
  return {size, std::move(values)};
}

Pixels on_white(PictureSize size, Bytes rgba) {
  return without_fourth_channel(size, std::move(rgba), [](int level, int alpha) {
    return (level * alpha + 255 * (255 - alpha) + 127) / 255;
  });
}

Pixels decode_jpeg(std::string_view bytes) {
  const std::unique_ptr<void, void (*)(tjhandle)> owner(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  tjhandle jpeg = owner.get();
  if (jpeg == nullptr) throw std::bad_alloc();
  const auto check = [&](int status) {
    if (status == 0) return;
    const std::string_view problem = tj3GetErrorStr(jpeg);
    // Cameras leave stray bytes between the segments of files that are whole.
    const bool is_harmless = tj3GetErrorCode(jpeg) == TJERR_WARNING &&
                             problem.find("extraneous") != std::string_view::npos &&
                             bytes.ends_with("\xff\xd9");
    if (!is_harmless) refuse_damage(problem);
  };
  check(tj3Set(jpeg, TJPARAM_SCANLIMIT, 500));  // Each scan is a pass over all pixels.
  check(tj3DecompressHeader(jpeg, data_of(bytes), bytes.size()));
  const PictureSize size =
      checked_size(tj3Get(jpeg, TJPARAM_JPEGHEIGHT), tj3Get(jpeg, TJPARAM_JPEGWIDTH));
  const int colours = tj3Get(jpeg, TJPARAM_COLORSPACE);
  const bool is_ink = colours == TJCS_CMYK || colours == TJCS_YCCK;
  Bytes values((is_ink ? 4 : 3) * size.area());
  check(tj3Decompress8(jpeg, data_of(bytes), bytes.size(), values.data(), 0,
                       is_ink ? TJPF_CMYK : TJPF_RGB));
  if (!is_ink) return {size, std::move(values)};
  // Files store inks inverted, so 255 is none.
  return without_fourth_channel(size, std::move(values),
                                [](int ink, int black) { return (ink * black + 127) / 255; });
}

// libpng's simple interface corrects gamma, which processors don't. Its full one reports errors by
// longjmp, so the steps that `attempt` runs own nothing.
class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : rest_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                    [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Pixels read() {
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, supply);
    attempt([&] { png_read_info(png_, info_); });
    const PictureSize size =
        checked_size(png_get_image_height(png_, info_), png_get_image_width(png_, info_));
    Bytes rgba(4 * size.area());
    std::vector<png_bytep> rows(size.height);
    for (std::size_t y = 0; y < rows.size(); ++y) rows[y] = rgba.data() + 4 * y * size.width;
    attempt([&] {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_gray_to_rgb(png_);
      png_set_add_alpha(png_, 255, PNG_FILLER_AFTER);
      png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
      png_read_image(png_, rows.data());
      png_read_end(png_, info_);
    });
    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png_, info_, &exif_size, &exif);
    return upright(on_white(size, std::move(rgba)), {reinterpret_cast<char*>(exif), exif_size});
  }

 private:
  template <typename Steps>
  void attempt(const Steps& steps) {
    if (setjmp(png_jmpbuf(png_)) != 0) refuse_damage(problem_);  // NOLINT(cert-err52-cpp)
    steps();
  }

  static void fail(png_structp png, png_const_charp problem) {
    static_cast<PngReader*>(png_get_error_ptr(png))->problem_ = problem;
    png_longjmp(png, 1);
  }

  static void supply(png_structp png, png_bytep out, std::size_t count) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "the file ends too soon");
    std::copy_n(data_of(rest), count, out);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::string problem_;
  png_structp png_;
  png_infop info_;
};

Pixels decode_webp(std::string_view bytes) {
  WebPBitstreamFeatures header{};
  if (WebPGetFeatures(data_of(bytes), bytes.size(), &header) != VP8_STATUS_OK)
    refuse_damage("its header can't be read");
  if (header.has_animation != 0) throw InputError("is animated, and ftune doesn't train on video");
  const PictureSize size = checked_size(header.height, header.width);
  Bytes rgba(4 * size.area());
  if (WebPDecodeRGBAInto(data_of(bytes), bytes.size(), rgba.data(), rgba.size(), 4 * size.width) ==
      nullptr) {
    refuse_damage("its pixels can't be read");
  }
  return on_white(size, std::move(rgba));
}

}  // namespace

Pixels decode_picture(std::string_view bytes) {
  if (bytes.starts_with("\xff\xd8\xff")) return upright(decode_jpeg(bytes), exif_of_jpeg(bytes));
  if (bytes.starts_with("\x89PNG")) return PngReader(bytes).read();
  if (bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP")
    return upright(decode_webp(bytes), exif_of_webp(bytes));
  if (bytes.starts_with("version https://git-lfs"))
    throw InputError("is only a Git LFS pointer; run `git lfs pull`");
  throw InputError("is not a JPEG, PNG or WebP file; convert it to one");
}

}  // namespace ftune
