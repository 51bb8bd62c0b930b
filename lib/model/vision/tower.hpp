#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "model/vision/kept_tokens.hpp"
#include "model/vision/patches.hpp"
#include "model/vision/steps.hpp"
#include "tensor/picture_loader.hpp"

namespace ftune::vision {

// A vision tower and its projector. It takes a few views at a time, in the same scratch memory, so
// the plan needs only the largest trip. No view changes a bit of another's tokens.
class Tower {
 public:
  // `described` has its processor.
  Tower(const Description& described, Builder& builder);

  // Whether it has gradients; and whether its weights are the base model's for good, as those of an
  // adapter aren't while a reference policy can stand in for them.
  bool is_trained() const { return first_trained_.has_value(); }
  bool is_frozen() const { return is_frozen_; }
  std::int64_t taps() const { return std::ssize(taps_); }
  // The most tokens that views of so many pixels become.
  std::int64_t tokens_for(std::int64_t pixels) const;

  // From now on a frozen tower keeps so many bytes of its latest results. That changes no bit.
  void keep_tokens(std::int64_t bytes) const;
  // See PictureLoader::prefetch.
  void prefetch(std::vector<Picture> pictures, Needed when = Needed::now) const;

  // Writes the pictures' rows of `embedded`. Returns what each tap adds to the stream, which is as
  // large, and zero in the other rows.
  std::vector<Tensor> forward(const Batch& batch, const Tensor& embedded, bool training) const;
  // From the gradients of those, which are in the stream's type. It runs the tower again. For
  // `level`, see `Pass::gradient_level`.
  void backward(const Batch& batch, const Tensor& of_embedded, std::span<const Tensor> of_taps,
                const Tensor& level) const;

  struct Tally {
    std::int64_t views = 0;     // That went through it.
    double seconds_waited = 0;  // By the host, for pictures to be decoded.
  };
  // Since the last call.
  Tally take_tally() const { return std::exchange(tally_, {}); }

 private:
  using View = BatchPictures::View;
  using Visit = std::function<void(Tensor patches, const Trip& trip, std::span<const View> views)>;
  struct BuiltTap {
    std::int64_t after;
    std::unique_ptr<const Step> chain;
  };

  void for_each_trip(const Batch& batch, std::span<const View> views, bool training,
                     const Visit& visit) const;
  Grid grid_of(const Picture& picture, std::int64_t view) const;
  Grid largest_grid() const;
  std::int64_t largest_views_in_a_trip(const Batch& batch) const;
  void keep(const View& view, const Batch& batch, std::span<const Tensor> outputs) const;
  Tensor summed(const Tensor& gradient, const Trip& trip, std::span<const View> views) const;
  Tensor narrowed(const Tensor& gradient, const Tensor& scale) const;

  at::TensorOptions options_;
  std::int64_t patch_;
  Grid one_token_;
  std::int64_t most_tokens_;  // In one view.
  Patcher patcher_;
  std::vector<std::unique_ptr<const Step>> steps_;
  std::vector<BuiltTap> taps_;
  std::optional<std::int64_t> first_trained_;  // The backward pass goes no further than this step.
  bool is_frozen_ = true;
  bool has_dropout_ = false;
  std::vector<Tensor> gradients_;  // Of its parameters.

  std::unique_ptr<PictureLoader> loader_;  // None on the meta device.
  mutable KeptTokens kept_;  // For each view [taps + 1, tokens, width]: the tower's own come last.
  mutable Tally tally_;
};

}  // namespace ftune::vision
