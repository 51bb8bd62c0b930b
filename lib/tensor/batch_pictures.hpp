// Where a batch's pictures are. It holds no pixels: the vision tower asks for those.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "support/picture.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

struct BatchPictures {
  struct View {
    std::int64_t picture = 0;
    std::int64_t index = 0;  // Among that picture's views.
    std::vector<Tile> uses;  // The runs of the batch's rows that take its tokens.
  };

  std::vector<Picture> distinct;
  std::vector<View> views;  // Each once, however many examples have it.
  std::vector<Tile> runs;   // The rows of every use.
  // For M-RoPE, int64 [3, tokens]: time, row and column. Undefined if they are `Batch::positions`.
  Tensor grid_positions;
  Tensor reach;           // `reach_within` the runs. Undefined if there are none.
  bool is_trial = false;  // Whether the tower is to show that it can take the largest view.
};

// int32 [tokens, 2]: how many rows of its run come before each row, and how many after it.
Tensor reach_within(std::span<const Tile> runs, std::int64_t tokens, at::Device device);

// Under M-RoPE a picture takes as many positions as its longer side has tokens. This is how far the
// positions after all of these lag behind the count of tokens.
std::int64_t grid_lag(std::span<const Picture> pictures);

class PicturePacker {
 public:
  // The batch's next rows are these `tokens` of a sequence with these pictures. They cut no view.
  void add(std::span<const Picture> pictures, Tile tokens);
  BatchPictures finish(at::Device device);

 private:
  void add_use(const Picture& picture, std::int64_t index, Tile rows);

  BatchPictures packed_;
  std::array<std::vector<std::int64_t>, 3> positions_;
  bool has_pictures_ = false;
};

}  // namespace ftune
