#include "recipe/slice.hpp"

#include <algorithm>
#include <cmath>

#include "recipe/scalars.hpp"

namespace ftune {
namespace {

// False if `text` is neither empty nor a bound.
bool read_bound(std::string_view text, bool in_percent, std::optional<std::int64_t>& bound) {
  if (text.empty()) return true;
  if (text.ends_with('%')) text.remove_suffix(1);
  bound = recipe::parse_integer(text);
  return bound && (!in_percent || (*bound >= -100 && *bound <= 100));
}

}  // namespace

std::pair<std::int64_t, std::int64_t> Slice::bounds(std::int64_t rows) const {
  const auto place = [&](std::int64_t bound) {
    // A half goes to the even neighbour, as in Python.
    if (in_percent) bound = std::llrint(static_cast<double>(bound * rows) / 100);
    return std::clamp<std::int64_t>(bound < 0 ? rows + bound : bound, 0, rows);
  };
  return {from ? place(*from) : 0, to ? place(*to) : rows};
}

std::optional<SlicedSplit> parse_split(std::string_view text) {
  const std::size_t bracket = text.find('[');
  if (bracket == std::string_view::npos) return SlicedSplit{std::string(text), std::nullopt};
  const std::size_t colon = text.find(':', bracket);
  if (bracket == 0 || colon == std::string_view::npos || !text.ends_with(']')) return std::nullopt;
  const std::string_view from = text.substr(bracket + 1, colon - bracket - 1);
  const std::string_view to = text.substr(colon + 1, text.size() - colon - 2);
  Slice slice;
  slice.in_percent = from.ends_with('%') || to.ends_with('%');
  if (!read_bound(from, slice.in_percent, slice.from) ||
      !read_bound(to, slice.in_percent, slice.to))
    return std::nullopt;
  return SlicedSplit{std::string(text.substr(0, bracket)), slice};
}

}  // namespace ftune
