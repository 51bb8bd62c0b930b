#include "tensor/batch_pictures.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/error.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// A token stands for a square of pixels.
std::int64_t token_columns(const PictureView& view) {
  const double side = std::sqrt(static_cast<double>(view.size.area()) / view.token_count);
  return std::max<std::int64_t>(1, std::llround(view.size.width / side));
}

std::int64_t lag_of(const PictureView& view) {
  const std::int64_t columns = token_columns(view);
  return view.token_count - std::max(columns, view.token_count / columns);
}

}  // namespace

std::int64_t grid_lag(std::span<const Picture> pictures) {
  std::int64_t lag = 0;
  for (const Picture& picture : pictures) {
    for (const PictureView& view : picture.views) lag += lag_of(view);
  }
  return lag;
}

Tensor reach_within(std::span<const Tile> runs, std::int64_t tokens, at::Device device) {
  std::vector<std::int32_t> reach(2 * tokens);
  for (const Tile run : runs) {
    for (std::int64_t i = 0; i < run.rows; ++i) {
      reach[2 * (run.first + i)] = static_cast<std::int32_t>(i);
      reach[2 * (run.first + i) + 1] = static_cast<std::int32_t>(run.rows - 1 - i);
    }
  }
  return upload(reach, device).view({tokens, 2});
}

void PicturePacker::add_use(const Picture& picture, std::int64_t index, Tile rows) {
  std::vector<Picture>& distinct = packed_.distinct;
  const std::int64_t number =
      std::ranges::find(distinct, picture.digest, &Picture::digest) - distinct.begin();
  if (number == std::ssize(distinct)) distinct.push_back(picture);
  auto view = std::ranges::find_if(packed_.views, [&](const BatchPictures::View& known) {
    return known.picture == number && known.index == index;
  });
  if (view == packed_.views.end()) view = packed_.views.insert(view, {number, index, {}});
  view->uses.push_back(rows);
  packed_.runs.push_back(rows);
}

void PicturePacker::add(std::span<const Picture> pictures, Tile tokens) {
  has_pictures_ = has_pictures_ || !pictures.empty();
  const std::int64_t end = tokens.first + tokens.rows;
  std::int64_t next = tokens.first;
  std::int64_t lag = 0;
  const auto add_text = [&](std::int64_t until) {
    for (; next < std::min(until, end); ++next) {
      for (std::vector<std::int64_t>& axis : positions_) axis.push_back(next - lag);
    }
  };
  for (const Picture& picture : pictures) {
    for (std::int64_t index = 0; index < std::ssize(picture.views); ++index) {
      const PictureView& view = picture.views[index];
      add_text(view.first_token);
      const std::int64_t until = std::min<std::int64_t>(view.first_token + view.token_count, end);
      if (next < until) {
        if (until - next < view.token_count)
          throw Error("a segment cuts through {}. This is a fault in ftune", picture.name);
        add_use(picture, index, {std::ssize(positions_[0]), view.token_count});
      }
      const std::int64_t start = view.first_token - lag;
      const std::int64_t columns = token_columns(view);
      for (; next < until; ++next) {
        positions_[0].push_back(start);
        positions_[1].push_back(start + (next - view.first_token) / columns);
        positions_[2].push_back(start + (next - view.first_token) % columns);
      }
      lag += lag_of(view);
    }
  }
  add_text(end);
}

BatchPictures PicturePacker::finish(at::Device device) {
  if (has_pictures_) {
    std::vector<std::int64_t> all;
    for (const auto& axis : positions_) all.insert(all.end(), axis.begin(), axis.end());
    packed_.grid_positions = upload(all, device).view({3, -1});
  }
  if (!packed_.runs.empty())
    packed_.reach = reach_within(packed_.runs, std::ssize(positions_[0]), device);
  return std::move(packed_);
}

}  // namespace ftune
