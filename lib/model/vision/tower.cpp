#include "model/vision/tower.hpp"

#include <algorithm>
#include <utility>

#include <ATen/ops/from_blob.h>

#include "ops/rows.hpp"
#include "support/error.hpp"

namespace ftune::vision {
namespace {

void place(const Tensor& tokens, std::span<const BatchPictures::Use> uses, const Tensor& into) {
  for (const auto& [rows, first] : uses) rows.of(into).copy_(tokens.narrow(0, first, rows.rows));
}

}  // namespace

Tower::Tower(const Description& described, Builder& builder)
    : options_(builder.options()),
      processor_(described.processor.value()),
      merge_(described.merge),
      most_patches_(round_up(std::max<std::int64_t>(described.most_patches, 1), merge_ * merge_)),
      centres_pixels_(described.centres_pixels) {
  if (!options_.device().is_meta()) loader_ = std::make_unique<PictureLoader>(processor_);
  std::size_t seen = builder.parameters().size();
  const auto note_training = [&](std::int64_t step) {
    const auto added = std::span(builder.parameters()).subspan(seen);
    seen += added.size();
    if (std::ranges::any_of(added, [](const Parameter& each) { return each.gradient.defined(); }))
      first_trained_ = std::min(first_trained_.value_or(step), step);
  };
  for (const StepDescription& step : described.steps) {
    steps_.push_back(make_step(step, builder));
    note_training(std::ssize(steps_) - 1);
  }
  for (const Tap& tap : described.taps) {
    taps_.push_back({tap.after, make_chain(tap.chain, builder)});
    note_training(tap.after);
  }
}

void Tower::prefetch(std::span<const Picture> upcoming) const {
  if (loader_) loader_->prefetch(upcoming);
}

Grid Tower::grid_of(PictureSize size) const {
  return {size.height / processor_.patch, size.width / processor_.patch, merge_,
          processor_.order == PatchOrder::merged};
}

// In fp32 on the host, and good for as long as it is held.
Tensor Tower::patches_of(const Picture& picture, std::int64_t view) const {
  const std::shared_ptr<const Patches> all = loader_->get(picture);
  std::int64_t first = 0;
  for (std::int64_t i = 0; i < view; ++i) first += processor_.patch_count(picture.views[i].size);
  const std::int64_t width = processor_.patch_width();
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  auto* const values = const_cast<float*>(all->data() + first * width);
  return at::from_blob(
      values, {processor_.patch_count(picture.views[view].size), width}, [all](void* /*data*/) {},
      at::TensorOptions(at::kFloat));
}

// Every batch must draw the same scratch memory, so one without pictures has a blank view that no
// row uses: a single token, or on the meta device, where passes are recorded, the largest.
void Tower::for_each_view(const Batch& batch, const Visit& visit) const {
  const BatchPictures& pictures = batch.pictures;
  const at::Device device = options_.device();
  for_each_tile(std::max<std::int64_t>(std::ssize(pictures.views), 1), 1, [&](Tile tile) {
    Grid grid = grid_of({});
    grid.rows = merge_;
    grid.columns = device.is_meta() ? most_patches_ / merge_ : merge_;
    Tensor pixels;
    Uses uses;
    if (!pictures.views.empty()) {
      const BatchPictures::View& view = pictures.views[tile.first];
      const Picture& picture = pictures.distinct[view.picture];
      const PictureView& shape = picture.views[view.index];
      grid = grid_of(shape.size);
      if (grid.patches() != shape.token_count * merge_ * merge_) {
        throw InputError(
            "{}: the processor gives it {} tokens, but the vision tower {}. Check that the "
            "processor's files and the config belong together",
            picture.name, shape.token_count, grid.patches() / (merge_ * merge_));
      }
      pixels = patches_of(picture, view.index);
      uses = view.uses;
    }
    Tensor patches =
        scratch({grid.patches(), processor_.patch_width()}, options_.dtype(at::kFloat));
    pixels.defined() ? patches.copy_(pixels) : patches.zero_();
    if (centres_pixels_) patches.sub_(0.5).mul_(2);
    patches = ops::as_type(patches, options_.dtype().toScalarType());
    const Trip trip{batch, grid, Segments({0, static_cast<std::int32_t>(grid.patches())}, device),
                    grid.places(device)};
    visit(std::move(patches), trip, uses);
  });
}

std::vector<Tensor> Tower::forward(const Batch& batch, const Tensor& embedded) const {
  std::vector<Tensor> tapped(taps_.size());
  for (Tensor& each : tapped) each = scratch_like(embedded).zero_();
  for_each_view(batch, [&](Tensor x, const Trip& trip, Uses uses) {
    for (std::int64_t step = 0; step < std::ssize(steps_); ++step) {
      for (std::size_t i = 0; i < taps_.size(); ++i) {
        if (taps_[i].after == step) place(taps_[i].chain->forward(x, trip), uses, tapped[i]);
      }
      x = steps_[step]->forward(x, trip);
    }
    place(x, uses, embedded);
  });
  return tapped;
}

// The gradient of a view's tokens: the sum over the rows that took them.
Tensor Tower::summed(const Tensor& gradient, const Trip& trip, Uses uses) const {
  const std::int64_t tokens = trip.grid.patches() / (merge_ * merge_);
  const Tensor sum = scratch({tokens, gradient.size(1)}, options_.dtype(at::kFloat)).zero_();
  for (const auto& [rows, first] : uses) sum.narrow(0, first, rows.rows).add_(rows.of(gradient));
  return ops::as_type(sum, options_.dtype().toScalarType());
}

void Tower::backward(const Batch& batch, const Tensor& of_embedded,
                     std::span<const Tensor> of_taps) const {
  if (!first_trained_) return;
  const std::int64_t first = *first_trained_;
  for_each_view(batch, [&](Tensor x, const Trip& trip, Uses uses) {
    std::vector<Tensor> inputs(steps_.size());
    for (std::int64_t step = 0; step < std::ssize(steps_); ++step) {
      if (step >= first) inputs[step] = x;
      x = step + 1 < std::ssize(steps_) ? steps_[step]->forward(x, trip) : Tensor();
    }
    Tensor gradient = summed(of_embedded, trip, uses);
    for (std::int64_t step = std::ssize(steps_) - 1; step >= first; --step) {
      const Tensor input = std::exchange(inputs[step], {});
      gradient = steps_[step]->backward(input, gradient, trip);
      for (std::size_t i = 0; i < taps_.size(); ++i) {
        if (taps_[i].after == step)
          gradient.add_(taps_[i].chain->backward(input, summed(of_taps[i], trip, uses), trip));
      }
    }
  });
}

}  // namespace ftune::vision
