#include "model/vision/patches.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include <ATen/ops/empty.h>

#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

Tensor by_channel(const std::array<float, 3>& values, at::Device device) {
  return upload(std::vector<float>(values.begin(), values.end()), device);
}

// What lies beyond the last whole patch is left out, as a convolution leaves it.
void upload_levels(const Pixels& view, const Tensor& levels) {
  const Tensor staged =
      at::empty(levels.sizes(), at::dtype(at::kByte).pinned_memory(levels.is_cuda()));
  const std::int64_t each = staged.stride(0);
  auto* const rows = staged.data_ptr<std::uint8_t>();
  for (std::int64_t row = 0; row < staged.size(0); ++row)
    std::copy_n(view.rgb.data() + row * view.size.width * 3, each, rows + row * each);
  levels.copy_(staged, /*non_blocking=*/true);
}

}  // namespace

Patcher::Patcher(const PictureProcessor& processor, bool centres_pixels, at::TensorOptions options)
    : processor_(processor),
      centres_pixels_(centres_pixels),
      options_(options),
      mean_(by_channel(processor.mean, options.device())),
      deviation_(by_channel(processor.deviation, options.device())) {}

// fp32 [height, width, 3]
Tensor Patcher::normalized(const Pixels* view, const Grid& grid) const {
  const Tensor levels = scratch({grid.rows * processor_.patch, grid.columns * processor_.patch, 3},
                                options_.dtype(at::kByte));
  Tensor values = scratch(levels.sizes(), options_.dtype(at::kFloat));
  if (values.is_meta()) return values;
  if (view != nullptr) {
    upload_levels(*view, levels);
  } else {
    levels.zero_();
  }
  values.copy_(levels).mul_(processor_.rescale).sub_(mean_).div_(deviation_);
  if (centres_pixels_) values.sub_(0.5).mul_(2);
  return values;
}

Tensor Patcher::cut(const Pixels* view, const Grid& grid) const {
  const Tensor values = normalized(view, grid);
  Tensor patches = scratch({grid.patches(), processor_.patch_width()}, options_);
  if (patches.is_meta()) return patches;
  const std::int64_t side = processor_.patch;
  const std::int64_t group = grid.by_token ? grid.merge : 1;
  // [rows of groups, columns of groups, row in its group, column in its group, y, x, channel]
  Tensor ordered =
      values.view({grid.rows / group, group, side, grid.columns / group, group, side, 3})
          .permute({0, 3, 1, 4, 2, 5, 6});
  if (processor_.order != PatchOrder::channels_last) {
    ordered = ordered.movedim(6, 4).unsqueeze(5).expand(
        {-1, -1, -1, -1, -1, std::int64_t{processor_.frames}, -1, -1});
  }
  patches.view(ordered.sizes()).copy_(ordered);
  return patches;
}

}  // namespace ftune::vision
