#include "model/vision/tower.hpp"

#include <algorithm>
#include <cmath>

#include "ops/gradient_scale.hpp"
#include "ops/rows.hpp"
#include "support/error.hpp"
#include "support/stopwatch.hpp"
#include "tensor/arena.hpp"
#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

void place(const Tensor& tokens, const BatchPictures::View& view, const Tensor& into) {
  for (const Tile rows : view.uses) rows.of(into).copy_(tokens);
}

KeptTokens::Key key_of(const BatchPictures::View& view, const Batch& batch) {
  return {batch.pictures.distinct[view.picture].digest, view.index};
}

// A view's dropout follows the step and the picture, whichever examples have it.
Batch with_patch_keys(Batch batch, std::span<const BatchPictures::View> views,
                      std::int64_t patches) {
  RandomKey key = batch.key;
  for (const BatchPictures::View& view : views)
    key = key.with(batch.pictures.distinct[view.picture].digest).with(view.index);
  std::vector<std::int64_t> keys(patches);
  for (std::int64_t patch = 0; patch < patches; ++patch)
    keys[patch] = static_cast<std::int64_t>(key.bits(patch));
  batch.row_keys = upload(keys, batch.ids.device());
  return batch;
}

}  // namespace

Tower::Tower(const Description& described, Builder& builder)
    : options_(builder.options()),
      patch_(described.processor.value().patch),
      one_token_{described.merge, described.merge, described.merge,
                 described.processor.value().order == PatchOrder::merged},
      most_tokens_(
          round_up(std::max<std::int64_t>(described.most_patches, 1), one_token_.patches()) /
          one_token_.patches()),
      patcher_(described.processor.value(), described.centres_pixels, options_) {
  if (!options_.device().is_meta())
    loader_ = std::make_unique<PictureLoader>(described.processor.value());
  const std::size_t first_gradient = builder.unclaimed_gradients();
  std::size_t seen = builder.parameters().size();
  const auto note_parameters = [&](std::int64_t step) {
    for (; seen < builder.parameters().size(); ++seen) {
      const Parameter& added = builder.parameters()[seen];
      if (added.tuned) is_frozen_ = false;
      if (added.gradient.defined()) first_trained_ = std::min(first_trained_.value_or(step), step);
    }
  };
  for (const StepDescription& step : described.steps) {
    steps_.push_back(make_step(step, builder));
    note_parameters(std::ssize(steps_) - 1);
  }
  for (const Tap& tap : described.taps) {
    taps_.push_back({tap.after, make_chain(tap.chain, builder)});
    note_parameters(tap.after);
  }
  gradients_ = builder.claim_gradients(first_gradient);
  has_dropout_ = is_trained() && builder.tuning().lora && builder.tuning().lora->dropout > 0;
}

std::int64_t Tower::tokens_for(std::int64_t pixels) const {
  return pixels / (patch_ * patch_ * one_token_.patches());
}

void Tower::keep_tokens(std::int64_t bytes) const {
  if (is_frozen_) kept_ = KeptTokens(bytes, options_);
}

// A picture's first view is the first to be dropped.
void Tower::prefetch(std::vector<Picture> pictures, Needed when) const {
  std::erase_if(pictures,
                [&](const Picture& picture) { return kept_.find({picture.digest, 0}).defined(); });
  if (loader_) loader_->prefetch(std::move(pictures), when);
}

Grid Tower::grid_of(const Picture& picture, std::int64_t view) const {
  const PictureView& shape = picture.views[view];
  Grid grid = one_token_;
  grid.rows = shape.size.height / patch_;
  grid.columns = shape.size.width / patch_;
  if (grid.patches() != shape.token_count * one_token_.patches()) {
    throw InputError(
        "{}: the processor gives it {} tokens, but the vision tower {}. Check that the processor's "
        "files and the config belong together",
        picture.name, shape.token_count, grid.patches() / one_token_.patches());
  }
  return grid;
}

// A recording needs all the tokens, in any shape. A real trip needs one that has positions.
Grid Tower::largest_grid() const {
  const bool is_recorded = options_.device().is_meta();
  const auto side = static_cast<std::int64_t>(std::sqrt(static_cast<double>(most_tokens_)));
  Grid grid = one_token_;
  grid.rows *= is_recorded ? 1 : side;
  grid.columns *= is_recorded ? most_tokens_ : side;
  return grid;
}

// Together, views fill a GPU better; a small batch has less room for that. A view goes alone where
// its company would change how products round: on the CPU, and through adapters.
std::int64_t Tower::largest_views_in_a_trip(const Batch& batch) const {
  constexpr std::int64_t kAmplePatches = 12'800;
  if (!is_frozen_ || options_.device().is_cpu()) return 0;
  return std::min(kAmplePatches, 2 * batch.tokens()) / (most_tokens_ * one_token_.patches());
}

// A pass that is being recorded or tried has the largest trip, which no row uses.
void Tower::for_each_trip(const Batch& batch, std::span<const View> views, bool training,
                          const Visit& visit) const {
  const at::Device device = options_.device();
  std::shared_ptr<const std::vector<Pixels>> decoded;
  const auto pixels_of = [&](const View& view) {
    if (&view == views.data() || (&view - 1)->picture != view.picture) {
      const Stopwatch waiting;
      decoded = loader_->get(batch.pictures.distinct[view.picture]);
      tally_.seconds_waited += waiting.seconds();
    }
    ++tally_.views;
    return &decoded->at(view.index);
  };
  const auto take_trip = [&](const std::vector<Grid>& grids, std::span<const View> some) {
    std::optional<Batch> keyed;
    if (training && has_dropout_) keyed = with_patch_keys(batch, some, grids.front().patches());
    Trip trip{keyed ? *keyed : batch, grids, segments_of(grids, device), {}, keyed.has_value()};
    Tensor patches = patcher_.new_patches(trip.segments.starts.back());
    for_each_tile(std::ssize(grids), 1, [&](Tile tile) {
      patcher_.cut(some.empty() ? nullptr : pixels_of(some[tile.first]), grids[tile.first],
                   trip.rows_of(tile.first, patches));
    });
    trip.places = places_of(grids, device);  // Only now that the device has work.
    visit(std::move(patches), trip, some);
  };

  const std::int64_t count = largest_views_in_a_trip(batch);
  const bool is_trial = device.is_meta() || batch.pictures.is_trial;
  run_or_skip(is_trial || !views.empty(), device, [&] {
    if (is_trial)
      return take_trip(std::vector(std::max<std::int64_t>(count, 1), largest_grid()), {});
    std::vector<std::vector<Grid>> trips;
    std::int64_t room = 0;
    for (const View& view : views) {
      const Grid grid = grid_of(batch.pictures.distinct[view.picture], view.index);
      if (grid.tokens() > room) {
        trips.emplace_back();
        room = count * most_tokens_;
      }
      trips.back().push_back(grid);
      room -= grid.tokens();
    }
    std::size_t first = 0;
    for_each_tile(std::ssize(trips), 1, [&](Tile tile) {
      const std::vector<Grid>& grids = trips[tile.first];
      take_trip(grids, views.subspan(first, grids.size()));
      first += grids.size();
    });
  });
}

void Tower::keep(const View& view, const Batch& batch, std::span<const Tensor> outputs) const {
  const Tile rows = view.uses.front();
  const Tensor room = kept_.make_room({taps() + 1, rows.rows, outputs.front().size(1)});
  if (!room.defined()) return;
  for (std::int64_t i = 0; i <= taps(); ++i) room[i].copy_(rows.of(outputs[i]));
  kept_.keep(key_of(view, batch), room);
}

std::vector<Tensor> Tower::forward(const Batch& batch, const Tensor& embedded,
                                   bool training) const {
  std::vector<Tensor> outputs(taps_.size());
  for (Tensor& each : outputs) each = scratch_like(embedded).zero_();
  outputs.push_back(embedded);

  std::vector<View> unseen;
  for (const View& view : batch.pictures.views) {
    const Tensor kept = kept_.find(key_of(view, batch));
    if (!kept.defined()) unseen.push_back(view);
    for (std::int64_t i = 0; kept.defined() && i <= taps(); ++i) place(kept[i], view, outputs[i]);
  }
  const Visit go = [&](Tensor x, const Trip& trip, std::span<const View> views) {
    const auto give = [&](const Tensor& tokens, std::int64_t output) {
      for (std::size_t i = 0; i < views.size(); ++i)
        place(trip.rows_of(i, tokens), views[i], outputs[output]);
    };
    for (std::int64_t step = 0; step < std::ssize(steps_); ++step) {
      for (std::int64_t i = 0; i < taps(); ++i) {
        if (taps_[i].after == step) give(taps_[i].chain->forward(x, trip), i);
      }
      x = steps_[step]->forward(x, trip);
    }
    give(x, taps());
    for (const View& view : views) keep(view, batch, outputs);
  };
  for_each_trip(batch, unseen, training, go);
  outputs.pop_back();
  return outputs;
}

// The gradient of the views' tokens, in fp32: the sum over the rows that took them.
Tensor Tower::summed(const Tensor& gradient, const Trip& trip, std::span<const View> views) const {
  const std::int64_t tokens = trip.segments.starts.back() / one_token_.patches();
  Tensor sum = scratch({tokens, gradient.size(1)}, options_.dtype(at::kFloat)).zero_();
  for (std::size_t i = 0; i < views.size(); ++i) {
    for (const Tile rows : views[i].uses) trip.rows_of(i, sum).add_(rows.of(gradient));
  }
  return sum;
}

// In the tower's type, and times `scale` if there is one.
Tensor Tower::narrowed(const Tensor& gradient, const Tensor& scale) const {
  if (!scale.defined()) return ops::as_type(gradient, options_.dtype().toScalarType());
  Tensor scaled = scratch(gradient.sizes(), options_);
  ops::scaled_sum(gradient, {}, scale, scaled);
  return scaled;
}

void Tower::backward(const Batch& batch, const Tensor& of_embedded, std::span<const Tensor> of_taps,
                     const Tensor& level) const {
  if (!first_trained_) return;
  const std::int64_t first = *first_trained_;
  const Visit go_back = [&](Tensor x, const Trip& trip, std::span<const View> views) {
    std::vector<Tensor> inputs(steps_.size());
    for (std::int64_t step = 0; step < std::ssize(steps_); ++step) {
      if (step >= first) inputs[step] = x;
      x = step + 1 < std::ssize(steps_) ? steps_[step]->forward(x, trip) : Tensor();
    }
    Tensor gradient = summed(of_embedded, trip, views);
    const Tensor scale = level.defined() ? ops::scale_to_level(gradient, level) : Tensor();
    gradient = narrowed(gradient, scale);
    const auto through_steps = [&] {
      for (std::int64_t step = std::ssize(steps_) - 1; step >= first; --step) {
        const Tensor input = std::exchange(inputs[step], {});
        gradient = steps_[step]->backward(input, gradient, trip);
        for (std::size_t i = 0; i < taps_.size(); ++i) {
          if (taps_[i].after != step) continue;
          const Tensor of_tap = narrowed(summed(of_taps[i], trip, views), scale);
          gradient.add_(taps_[i].chain->backward(input, of_tap, trip));
        }
      }
    };
    scale.defined() ? ops::while_scaled(gradients_, scale, through_steps) : through_steps();
  };
  for_each_trip(batch, batch.pictures.views, /*training=*/true, go_back);
}

}  // namespace ftune::vision
