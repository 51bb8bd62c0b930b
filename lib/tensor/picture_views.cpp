#include "tensor/picture_views.hpp"

#include <array>
#include <utility>

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/from_blob.h>

#include "pictures/lanczos.hpp"
#include "tensor/tensor.hpp"

namespace ftune {
namespace {

// [1, 3, height, width], on the same memory.
Tensor planes_of(Pixels& pixels) {
  const auto [height, width] = pixels.size;
  return at::from_blob(pixels.rgb.data(), {1, height, width, 3}, at::TensorOptions(at::kByte))
      .permute({0, 3, 1, 2});
}

Pixels resized(Pixels pixels, PictureSize size, Filter filter) {
  if (pixels.size == size) return pixels;
  if (filter == Filter::lanczos) return resize_with_lanczos(std::move(pixels), size);
  Pixels result = black_pixels(size);
  Tensor planes = planes_of(result);
  const std::array<std::int64_t, 2> shape{size.height, size.width};
  if (filter == Filter::bicubic) {
    at::_upsample_bicubic2d_aa_out(planes, planes_of(pixels), shape, /*align_corners=*/false);
  } else {
    at::_upsample_bilinear2d_aa_out(planes, planes_of(pixels), shape, /*align_corners=*/false);
  }
  return result;
}

}  // namespace

std::vector<Pixels> views_of(Pixels picture, const PictureProcessor& processor) {
  const PictureLayout layout = processor.layout(picture.size);
  for (const PictureSize step : layout.resizes)
    picture = resized(std::move(picture), step, processor.filter);
  const PictureSize size = layout.views.back().size;
  std::vector<Pixels> views;
  views.reserve(layout.views.size());
  for (std::int32_t tile = 0; tile + 1 < std::ssize(layout.views); ++tile) {
    views.push_back(crop(picture, tile / layout.tile_columns * layout.untrimmed.height,
                         tile % layout.tile_columns * layout.untrimmed.width, size));
  }
  picture = resized(std::move(picture), layout.untrimmed, processor.filter);
  views.push_back(picture.size == size ? std::move(picture) : crop(picture, 0, 0, size));
  return views;
}

}  // namespace ftune
