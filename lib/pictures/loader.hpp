// From an example's pictures to the vision tower's input, on all cores and ahead of its use.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "pictures/processor.hpp"
#include "support/picture.hpp"

namespace ftune {

// [patches of all its views in order, patch_width]; see PictureProcessor::write_patches.
using Patches = std::vector<float>;

// Throws InputError if the file is gone, or is no longer the one that the example was made from.
Patches load_patches(const Picture& picture, const PictureProcessor& processor);

// Pictures are known by their digests, so one that several examples share is decoded once. What it
// gives never depends on what was prefetched. Use it from one thread.
class PictureLoader {
 public:
  // It holds at most `budget` bytes of patches, or one picture's if that is more.
  explicit PictureLoader(PictureProcessor processor, std::size_t budget = std::size_t{1} << 30U);
  PictureLoader(const PictureLoader&) = delete;
  PictureLoader& operator=(const PictureLoader&) = delete;
  ~PictureLoader();

  const PictureProcessor& processor() const;

  // Says which pictures `get` will be asked for next, in order, and forgets all others. Returns at
  // once. Call it at a step's start with that step's pictures and the next one's.
  void prefetch(std::span<const Picture> upcoming);

  // Waits for the picture, or decodes it now. Throws as load_patches does.
  std::shared_ptr<const Patches> get(const Picture& picture);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ftune
