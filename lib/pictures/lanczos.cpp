// Resizing is separable: each output is a weighted sum of the inputs under the filter, which is
// widened when shrinking. Pillow rounds the weights to 22 bits and each pass to whole levels, and
// libraries that don't are many levels away from it at edges.
#include "pictures/lanczos.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <numeric>

namespace ftune {
namespace {

constexpr int kWeightBits = 22;
constexpr std::int32_t kHalfLevel = 1 << (kWeightBits - 1);
constexpr double kLobes = 3;

double sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

double lanczos(double x) { return std::abs(x) < kLobes ? sinc(x) * sinc(x / kLobes) : 0; }

// The inputs of one output, and their weights.
struct Taps {
  std::size_t first = 0;
  std::vector<std::int32_t> weights;
};

std::vector<Taps> taps_for(std::int32_t inputs, std::int32_t outputs) {
  const double scale = static_cast<double>(inputs) / outputs;
  const double stretch = std::max(scale, 1.0);
  const double radius = kLobes * stretch;
  std::vector<Taps> all(outputs);
  std::vector<double> exact;
  for (std::int32_t i = 0; i < outputs; ++i) {
    const double centre = (i + 0.5) * scale;
    const auto first = static_cast<std::int32_t>(std::max(0L, std::lround(centre - radius)));
    const auto end =
        static_cast<std::int32_t>(std::min<long>(inputs, std::lround(centre + radius)));
    exact.clear();
    for (std::int32_t j = first; j < end; ++j)
      exact.push_back(lanczos((j - centre + 0.5) * (1 / stretch)));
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

Pixels with_width(const Pixels& from, std::int32_t width) {
  const std::vector<Taps> columns = taps_for(from.size.width, width);
  Pixels to = black_pixels({from.size.height, width});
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

Pixels with_height(const Pixels& from, std::int32_t height) {
  Pixels to = black_pixels({height, from.size.width});
  std::uint8_t* out = to.rgb.data();
  std::vector<std::int32_t> sums(std::size_t{3} * from.size.width);
  for (const Taps& taps : taps_for(from.size.height, height)) {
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

Pixels resize_with_lanczos(Pixels pixels, PictureSize size) {
  // The order of the passes shows in the rounding. This is that of Pillow 13.
  if (pixels.size.height - size.height > std::max(0, 2 * (pixels.size.width - size.width)))
    pixels = with_height(pixels, size.height);
  if (pixels.size.width != size.width) pixels = with_width(pixels, size.width);
  if (pixels.size.height != size.height) pixels = with_height(pixels, size.height);
  return pixels;
}

}  // namespace ftune
