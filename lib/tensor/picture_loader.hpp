// From an example's pictures to the pixels of their views, on all cores and ahead of their use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "pictures/processor.hpp"
#include "support/picture.hpp"

namespace ftune {

// Throws InputError if the file is gone, or is no longer the one that the example was made from.
std::vector<Pixels> load_views(const Picture& picture, const PictureProcessor& processor);

enum class Needed : std::uint8_t { now, next_step };

// Pictures are known by their digests, so one that several examples share is decoded once. What it
// gives never depends on what was prefetched. Use it from one thread.
class PictureLoader {
 public:
  static constexpr std::size_t kBudget = std::size_t{1} << 30U;

  // Pictures that it holds or is decoding take at most `budget` bytes, besides the one in use.
  explicit PictureLoader(PictureProcessor processor, std::size_t budget = kBudget);
  PictureLoader(const PictureLoader&) = delete;
  PictureLoader& operator=(const PictureLoader&) = delete;
  ~PictureLoader();

  const PictureProcessor& processor() const;

  // Says which pictures `get` will be asked for, in order, and returns at once. Each of the two
  // lists replaces the last of its kind, and the old next step's pictures are then needed now.
  void prefetch(std::vector<Picture> pictures, Needed when = Needed::now);

  // Waits for the picture's views, or decodes them now. Throws as `load_views` does.
  std::shared_ptr<const std::vector<Pixels>> get(const Picture& picture);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace ftune
