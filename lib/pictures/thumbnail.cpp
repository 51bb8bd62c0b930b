#include "pictures/thumbnail.hpp"

#include <algorithm>
#include <memory>
#include <new>
#include <utility>

#include <turbojpeg.h>

#include "pictures/decode.hpp"
#include "support/base64.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace ftune {

std::string thumbnail_url(const Picture& picture) {
  constexpr std::int32_t longest = 192;
  Pixels pixels = decode_picture(picture.path.empty() ? picture.bytes : read_file(picture.path));
  const auto [height, width] = pixels.size;
  const std::int64_t side = std::max({height, width, longest});
  const auto scaled = [&](std::int64_t one) {
    return std::max(1, static_cast<std::int32_t>(one * longest / side));
  };
  pixels = resize(std::move(pixels), {scaled(height), scaled(width)}, Filter::bicubic);

  const std::unique_ptr<void, void (*)(tjhandle)> jpeg(tj3Init(TJINIT_COMPRESS), tj3Destroy);
  if (!jpeg) throw std::bad_alloc();
  tj3Set(jpeg.get(), TJPARAM_QUALITY, 80);
  tj3Set(jpeg.get(), TJPARAM_SUBSAMP, TJSAMP_420);
  tj3Set(jpeg.get(), TJPARAM_NOREALLOC, 1);
  std::size_t size = tj3JPEGBufSize(pixels.size.width, pixels.size.height, TJSAMP_420);
  std::string bytes(size, '\0');
  auto* out = reinterpret_cast<unsigned char*>(bytes.data());
  if (tj3Compress8(jpeg.get(), pixels.rgb.data(), pixels.size.width, 0, pixels.size.height,
                   TJPF_RGB, &out, &size) != 0) {
    throw Error("no thumbnail of {} can be made: {}", picture.name, tj3GetErrorStr(jpeg.get()));
  }
  bytes.resize(size);
  return "data:image/jpeg;base64," + to_base64(bytes);
}

}  // namespace ftune
