// Resizing is separable: each output is a weighted sum of the inputs under the filter, which is
// widened when shrinking. Processors round the weights to 22 bits and each pass to whole levels,
// and image libraries that don't are several levels away from them at edges.
#include "pictures/pixels.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <numeric>

namespace ftune {
namespace {

constexpr int kWeightBits = 22;
constexpr std::int32_t kHalfLevel = 1 << (kWeightBits - 1);

double radius_of(Filter filter) {
  if (filter == Filter::bilinear) return 1;
  return filter == Filter::bicubic ? 2 : 3;
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

double weight_at(double distance, Filter filter) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == Filter::bilinear) return 1 - x;
  if (filter == Filter::lanczos) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
}

// The inputs of one output, and their weights.
struct Taps {
  std::size_t first = 0;
  std::vector<std::int32_t> weights;
};

std::vector<Taps> taps_for(std::int32_t inputs, std::int32_t outputs, Filter filter) {
  const double scale = static_cast<double>(inputs) / outputs;
  const double stretch = std::max(scale, 1.0);
  const double radius = radius_of(filter) * stretch;
  std::vector<Taps> all(outputs);
  std::vector<double> exact;
  for (std::int32_t i = 0; i < outputs; ++i) {
    const double centre = (i + 0.5) * scale;
    const auto first = static_cast<std::int32_t>(std::max(0L, std::lround(centre - radius)));
    const auto end =
        static_cast<std::int32_t>(std::min<long>(inputs, std::lround(centre + radius)));
    exact.clear();
    for (std::int32_t j = first; j < end; ++j)
      exact.push_back(weight_at((j - centre + 0.5) * (1 / stretch), filter));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    all[i].first = first;
    for (const double weight : exact) {
      all[i].weights.push_back(
          static_cast<std::int32_t>(std::lround(weight / sum * (1 << kWeightBits))));
    }
  }
  return all;
}

std::uint8_t to_level(std::int32_t sum) {
  return static_cast<std::uint8_t>(std::clamp(sum >> kWeightBits, 0, 255));
}

Pixels blank(PictureSize size) { return {size, std::vector<std::uint8_t>(3 * size.area())}; }

Pixels with_width(const Pixels& from, std::int32_t width, Filter filter) {
  const std::vector<Taps> columns = taps_for(from.size.width, width, filter);
  Pixels to = blank({from.size.height, width});
  std::uint8_t* out = to.rgb.data();
  for (std::int64_t y = 0; y < from.size.height; ++y) {
    const std::uint8_t* row = from.rgb.data() + 3 * y * from.size.width;
    for (const Taps& taps : columns) {
      const std::uint8_t* in = row + 3 * taps.first;
      std::int32_t red = kHalfLevel;
      std::int32_t green = kHalfLevel;
      std::int32_t blue = kHalfLevel;
      for (const std::int32_t weight : taps.weights) {
        red += weight * in[0];
        green += weight * in[1];
        blue += weight * in[2];
        in += 3;
      }
      for (const std::int32_t sum : {red, green, blue}) *out++ = to_level(sum);
    }
  }
  return to;
}

Pixels with_height(const Pixels& from, std::int32_t height, Filter filter) {
  Pixels to = blank({height, from.size.width});
  std::uint8_t* out = to.rgb.data();
  std::vector<std::int32_t> sums(std::size_t{3} * from.size.width);
  for (const Taps& taps : taps_for(from.size.height, height, filter)) {
    std::ranges::fill(sums, kHalfLevel);
    const std::uint8_t* in = from.rgb.data() + taps.first * sums.size();
    for (const std::int32_t weight : taps.weights) {
      for (std::int32_t& sum : sums) sum += weight * *in++;
    }
    out = std::ranges::transform(sums, out, to_level).out;
  }
  return to;
}

}  // namespace

Pixels resize(Pixels pixels, PictureSize size, Filter filter) {
  // The order of the passes shows in the rounding. This is that of Pillow 13.
  if (pixels.size.height - size.height > std::max(0, 2 * (pixels.size.width - size.width)))
    pixels = with_height(pixels, size.height, filter);
  if (pixels.size.width != size.width) pixels = with_width(pixels, size.width, filter);
  if (pixels.size.height != size.height) pixels = with_height(pixels, size.height, filter);
  return pixels;
}

Pixels crop(const Pixels& pixels, std::int32_t top, std::int32_t left, PictureSize size) {
  Pixels part = blank(size);
  for (std::int64_t y = 0; y < size.height; ++y) {
    std::copy_n(pixels.rgb.begin() + 3 * ((top + y) * pixels.size.width + left), 3 * size.width,
                part.rgb.begin() + 3 * y * size.width);
  }
  return part;
}

}  // namespace ftune
