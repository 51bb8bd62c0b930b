// Sizes are worked out in doubles and in the processors' own order, since a size that is rounded
// the other way is another number of tokens.
#include "pictures/processor.hpp"

#include <algorithm>
#include <cmath>

#include "support/error.hpp"

namespace ftune {
namespace {

std::int32_t whole(double value) { return static_cast<std::int32_t>(value); }

std::int32_t round_up(std::int32_t value, std::int32_t step) {
  return (value + step - 1) / step * step;
}

// `side` is a token's, in pixels.
PictureLayout in_tokens(std::int32_t rows, std::int32_t columns, std::int32_t side) {
  const PictureSize size{rows * side, columns * side};
  return {.resizes = {size}, .views = {PictureView{.size = size, .token_count = rows * columns}}};
}

PictureLayout lay_out(const NativeResolution& range, PictureSize size, std::int32_t side) {
  const double height = size.height;
  const double width = size.width;
  if (std::max(height, width) / std::min(height, width) > 200) {
    throw InputError(
        "has one side over 200 times the other, which the model doesn't take; crop it");
  }
  const double rows = std::nearbyint(height / side);  // Halves go to the even number.
  const double columns = std::nearbyint(width / side);
  const auto most = static_cast<double>(range.max_pixels);
  const auto least = static_cast<double>(range.min_pixels);
  if (rows * columns * side * side > most) {
    const double shrink = std::sqrt(height * width / most);
    return in_tokens(std::max(1, whole(height / shrink / side)),
                     std::max(1, whole(width / shrink / side)), side);
  }
  if (rows * columns * side * side < least) {
    const double grow = std::sqrt(least / (height * width));
    return in_tokens(whole(std::ceil(height * grow / side)), whole(std::ceil(width * grow / side)),
                     side);
  }
  return in_tokens(whole(rows), whole(columns), side);
}

PictureLayout lay_out(const FixedResolution& fixed, PictureSize /*size*/, std::int32_t /*side*/) {
  return {.resizes = {fixed.size},
          .views = {PictureView{.size = fixed.size, .token_count = fixed.tokens}}};
}

PictureLayout lay_out(const TokenBudget& budget, PictureSize size, std::int32_t side) {
  const double scale = std::sqrt(static_cast<double>(budget.tokens) * side * side /
                                 static_cast<double>(size.area()));
  const std::int32_t rows = whole(scale * size.height / side);
  const std::int32_t columns = whole(scale * size.width / side);
  if (rows == 0) return in_tokens(1, std::clamp(size.width / size.height, 1, budget.tokens), side);
  if (columns == 0)
    return in_tokens(std::clamp(size.height / size.width, 1, budget.tokens), 1, side);
  return in_tokens(rows, columns, side);
}

// With the longer side `edge`, and the other in proportion, rounded up to a multiple of `step`.
PictureSize with_longest_edge(PictureSize size, std::int32_t edge, std::int32_t step) {
  const double aspect = static_cast<double>(size.width) / size.height;
  const bool is_wide = size.width >= size.height;
  const std::int32_t other =
      std::max(1, round_up(whole(is_wide ? edge / aspect : edge * aspect), step));
  return is_wide ? PictureSize{other, edge} : PictureSize{edge, other};
}

PictureLayout lay_out(const Tiling& tiling, PictureSize size, std::int32_t /*side*/) {
  constexpr std::int32_t longest_of_all = 4096;
  const auto longest = [](PictureSize one) { return std::max(one.height, one.width); };
  PictureSize scaled = with_longest_edge(size, tiling.longest_edge, 2);
  if (longest(scaled) > longest_of_all) scaled = with_longest_edge(scaled, longest_of_all, 1);
  const PictureView tile{.size = {tiling.tile, tiling.tile}, .token_count = tiling.tokens};
  if (!tiling.splits || longest(scaled) <= tiling.tile)
    return {.resizes = {scaled, tile.size}, .views = {tile}};
  const PictureSize tiled =
      with_longest_edge(scaled, round_up(longest(scaled), tiling.tile), tiling.tile);
  const std::int32_t rows = round_up(tiled.height, tiling.tile) / tiling.tile;
  const std::int32_t columns = round_up(tiled.width, tiling.tile) / tiling.tile;
  return {.resizes = {scaled, PictureSize{rows * tiling.tile, columns * tiling.tile}},
          .views = std::vector<PictureView>(rows * columns + 1, tile),
          .tile_columns = columns};
}

}  // namespace

PictureLayout PictureProcessor::layout(PictureSize size) const {
  PictureLayout found =
      std::visit([&](const auto& rule) { return lay_out(rule, size, patch * merge); }, sizing);
  found.untrimmed = found.views.back().size;
  for (PictureView& view : found.views)
    view.size = {view.size.height / patch * patch, view.size.width / patch * patch};
  return found;
}

std::string PictureProcessor::text(const PictureLayout& layout) const {
  std::string tokens;
  for (std::int32_t i = 0; i < layout.views.front().token_count; ++i) tokens += placeholder;
  // Qwen's template writes the opening and the closing.
  if (std::holds_alternative<NativeResolution>(sizing)) return tokens;
  if (std::holds_alternative<TokenBudget>(sizing)) return opening + tokens + closing;
  if (std::holds_alternative<FixedResolution>(sizing))
    return "\n\n" + opening + tokens + closing + "\n\n";
  std::string tiles;
  const std::int32_t columns = layout.tile_columns;
  for (std::int32_t i = 0; i + 1 < std::ssize(layout.views); ++i) {
    tiles += fmt::format("{}<row_{}_col_{}>{}", opening, i / columns + 1, i % columns + 1, tokens);
    if ((i + 1) % columns == 0) tiles += '\n';
  }
  if (!tiles.empty()) tiles += '\n';
  return tiles + opening + "<global-img>" + tokens + closing;
}

}  // namespace ftune
