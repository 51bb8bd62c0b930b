#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "model/vision/steps.hpp"
#include "pictures/loader.hpp"

namespace ftune::vision {

// A vision tower and its projector. It takes one view at a time, in the same scratch memory: so the
// plan needs only the largest view, and no picture can change a bit of another's tokens.
class Tower {
 public:
  // `described` has its processor.
  Tower(const Description& described, Builder& builder);

  bool is_trained() const { return first_trained_.has_value(); }
  std::int64_t taps() const { return std::ssize(taps_); }

  // See PictureLoader::prefetch.
  void prefetch(std::span<const Picture> upcoming) const;

  // Writes the pictures' rows of `embedded`. Returns what each tap adds to the stream, which is as
  // large, and zero in the other rows.
  std::vector<Tensor> forward(const Batch& batch, const Tensor& embedded) const;
  // From the gradients of those, which are in the stream's type. It runs the tower again.
  void backward(const Batch& batch, const Tensor& of_embedded,
                std::span<const Tensor> of_taps) const;

 private:
  using Uses = std::span<const BatchPictures::Use>;
  using Visit = std::function<void(Tensor patches, const Trip& trip, Uses uses)>;
  struct BuiltTap {
    std::int64_t after;
    std::unique_ptr<const Step> chain;
  };

  void for_each_view(const Batch& batch, const Visit& visit) const;
  Grid grid_of(PictureSize size) const;
  Tensor patches_of(const Picture& picture, std::int64_t view) const;
  Tensor summed(const Tensor& gradient, const Trip& trip, Uses uses) const;

  at::TensorOptions options_;
  PictureProcessor processor_;
  std::int64_t merge_;
  std::int64_t most_patches_;
  bool centres_pixels_;
  std::unique_ptr<PictureLoader> loader_;  // None on the meta device.
  std::vector<std::unique_ptr<const Step>> steps_;
  std::vector<BuiltTap> taps_;
  std::optional<std::int64_t> first_trained_;  // The backward pass goes no further than this step.
};

}  // namespace ftune::vision
