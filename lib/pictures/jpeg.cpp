#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <functional>
#include <utility>
#include <vector>

// clang-format off: each needs those above it.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "pictures/exif.hpp"
#include "pictures/formats.hpp"

namespace ftune {
namespace {

// Owns a compressor or a decompressor. libjpeg reports errors by longjmp, so the steps that
// `attempt` runs own nothing.
template <typename Codec>
class Jpeg {
 public:
  Jpeg() {
    codec.err = jpeg_std_error(&errors_);
    codec.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = warn;
  }
  Jpeg(const Jpeg&) = delete;
  Jpeg& operator=(const Jpeg&) = delete;
  ~Jpeg() { jpeg_destroy(reinterpret_cast<j_common_ptr>(&codec)); }

  void attempt(const std::function<void()>& steps) {
    // NOLINTNEXTLINE(modernize-avoid-setjmp-longjmp)
    if (setjmp(way_out_) != 0) refuse_damage(problem_.data());
    steps();
  }

  Codec codec{};

 private:
  static void fail(j_common_ptr common) {
    Jpeg& self = *static_cast<Jpeg*>(common->client_data);
    common->err->format_message(common, self.problem_.data());
    std::longjmp(self.way_out_, 1);  // NOLINT(modernize-avoid-setjmp-longjmp)
  }

  // After most warnings libjpeg makes pixels up. Cameras cause these in files that are whole.
  static void warn(j_common_ptr common, int level) {
    constexpr std::array<int, 4> harmless{JWRN_EXTRANEOUS_DATA, JWRN_NOT_SEQUENTIAL,
                                          JWRN_JFIF_MAJOR, JWRN_ADOBE_XFORM};
    if (level < 0 && std::ranges::count(harmless, common->err->msg_code) == 0) fail(common);
  }

  jpeg_error_mgr errors_{};
  std::jmp_buf way_out_{};
  std::array<char, JMSG_LENGTH_MAX> problem_{};
};

// Each scan is a pass over all pixels, so a small file could take hours.
void limit_scans(j_common_ptr common) {
  constexpr int most = 500;
  const int scans = reinterpret_cast<j_decompress_ptr>(common)->input_scan_number;
  if (scans > most) ERREXIT1(common, JERR_BAD_PROG_SCRIPT, scans);
}

int orientation_in_markers(jpeg_saved_marker_ptr marker) {
  for (; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with("Exif")) return exif_orientation(data);
  }
  return 1;
}

}  // namespace

StoredPicture read_jpeg(std::string_view file, Reading reading) {
  jpeg_progress_mgr progress{.progress_monitor = limit_scans};
  Jpeg<jpeg_decompress_struct> jpeg;
  jpeg_decompress_struct& codec = jpeg.codec;
  jpeg.attempt([&] {
    jpeg_create_decompress(&codec);
    codec.progress = &progress;
    jpeg_mem_src(&codec, bytes_in(file), file.size());
    jpeg_save_markers(&codec, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&codec, TRUE);
  });
  const PictureSize size = checked_size(codec.image_height, codec.image_width);
  const int orientation = orientation_in_markers(codec.marker_list);
  const bool is_ink = codec.out_color_space == JCS_CMYK;
  const bool is_check = reading == Reading::check;
  if (!is_ink) codec.out_color_space = JCS_RGB;
  if (is_check) codec.scale_denom = 8 * codec.scale_num;  // It still reads every coefficient.

  const std::size_t stride = std::size_t{codec.image_width} * (is_ink ? 4 : 3);
  std::vector<std::uint8_t> values(is_check ? stride : stride * size.height);
  jpeg.attempt([&] {
    jpeg_start_decompress(&codec);
    while (codec.output_scanline < codec.output_height) {
      JSAMPROW row = values.data() + (is_check ? 0 : stride * codec.output_scanline);
      jpeg_read_scanlines(&codec, &row, 1);
    }
  });
  if (is_check) return {{.size = size}, orientation};
  return {is_ink ? from_inks(size, std::move(values)) : Pixels{size, std::move(values)},
          orientation};
}

std::string write_jpeg(const Pixels& pixels) {
  // No JPEG of this quality outgrows it, so libjpeg allocates nothing in its place.
  std::string file(2 * pixels.rgb.size() + (std::size_t{64} << 10U), '\0');
  auto* start = reinterpret_cast<unsigned char*>(file.data());
  unsigned long length = file.size();
  Jpeg<jpeg_compress_struct> jpeg;
  jpeg_compress_struct& codec = jpeg.codec;
  jpeg.attempt([&] {
    jpeg_create_compress(&codec);
    jpeg_mem_dest(&codec, &start, &length);
    codec.image_height = pixels.size.height;
    codec.image_width = pixels.size.width;
    codec.input_components = 3;
    codec.in_color_space = JCS_RGB;
    jpeg_set_defaults(&codec);
    jpeg_start_compress(&codec, TRUE);
    for (std::int64_t y = 0; y < pixels.size.height; ++y) {
      auto* row = const_cast<JSAMPROW>(pixels.rgb.data() + 3 * y * pixels.size.width);
      jpeg_write_scanlines(&codec, &row, 1);
    }
    jpeg_finish_compress(&codec);
  });
  file.resize(length);
  return file;
}

}  // namespace ftune
