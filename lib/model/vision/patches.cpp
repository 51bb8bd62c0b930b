#include "model/vision/patches.hpp"

#include <vector>

#include <ATen/ops/addcmul.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

// What lies beyond the last whole patch is left out, as a convolution leaves it.
void upload_levels(const Pixels& view, const Tensor& levels) {
  const Tensor staged =
      at::empty(levels.sizes(), at::dtype(at::kByte).pinned_memory(levels.is_cuda()));
  // On all cores, since at a step's start the device waits for this.
  staged.copy_(at::from_blob(const_cast<std::uint8_t*>(view.rgb.data()), levels.sizes(),
                             {std::int64_t{3} * view.size.width, 3, 1}, at::dtype(at::kByte)));
  levels.copy_(staged, /*non_blocking=*/true);
}

}  // namespace

Patcher::Patcher(const PictureProcessor& processor, bool centres_pixels, at::TensorOptions options)
    : processor_(processor), options_(options) {
  std::vector<float> scales;
  std::vector<float> shifts;
  for (int channel = 0; channel < 3; ++channel) {
    const double factor = (centres_pixels ? 2.0 : 1.0) / processor.deviation[channel];
    scales.push_back(static_cast<float>(processor.rescale * factor));
    shifts.push_back(
        static_cast<float>(-processor.mean[channel] * factor - (centres_pixels ? 1 : 0)));
  }
  scale_ = upload(scales, options.device());
  shift_ = upload(shifts, options.device());
  if (processor.order == PatchOrder::channels_last) return;
  scale_ = scale_.view({3, 1, 1, 1});
  shift_ = shift_.view({3, 1, 1, 1});
}

void Patcher::cut(const Pixels* view, const Grid& grid, const Tensor& patches) const {
  const std::int64_t side = processor_.patch;
  const Tensor levels =
      scratch({grid.rows * side, grid.columns * side, 3}, options_.dtype(at::kByte));
  if (patches.is_meta()) return;
  if (view != nullptr) {
    upload_levels(*view, levels);
  } else {
    levels.zero_();
  }
  const std::int64_t group = grid.by_token ? grid.merge : 1;
  // [rows of groups, columns of groups, row in its group, column in its group, y, x, channel]
  Tensor ordered =
      levels.view({grid.rows / group, group, side, grid.columns / group, group, side, 3})
          .permute({0, 3, 1, 4, 2, 5, 6});
  if (processor_.order != PatchOrder::channels_last) {  // [..., channel, frame, y, x]
    ordered = ordered.movedim(6, 4).unsqueeze(5).expand(
        {-1, -1, -1, -1, -1, std::int64_t{processor_.frames}, -1, -1});
  }
  Tensor values = patches.view(ordered.sizes());
  at::addcmul_out(values, shift_, ordered, scale_);
}

}  // namespace ftune::vision
