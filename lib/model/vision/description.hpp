// A vision tower and its projector as data: a chain of steps from one view's patches to its tokens.
// Each step takes a matrix with a row for each patch or token, and gives another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "model/parts.hpp"
#include "pictures/processor.hpp"

namespace ftune::vision {

struct StepDescription;
using Chain = std::vector<StepDescription>;

// A product whose weight is stored as no linear layer's is, and which takes no adapter.
struct Product {
  std::string module;
  std::string weight;               // Its last name.
  std::vector<std::int64_t> shape;  // [outputs, ...] as a convolution's, or else [inputs, outputs].
  bool transposed = false;
  bool bias = false;
};

// Adds learned positions.
struct Positions {
  enum class Kind : std::uint8_t {
    grid,          // [side², width]: a patch takes the row of its own place.
    interpolated,  // The same, stretched bilinearly from corner to corner of the view.
    by_axis,       // [2, side, width]: the sum of its column's and its row's.
  };
  Kind kind = Kind::grid;
  std::string module;
  std::string weight;
  std::int64_t side = 0;
  std::int64_t width = 0;
};

struct LayerNorm {
  std::string module;
  std::int64_t width = 0;
  double epsilon = 0;
};

struct Gelu {
  bool tanh = true;
};
// tanh-GELU of a row's first half, times its second.
struct GatedGelu {};

// Between two constants, `prefix` + "_min" and `prefix` + "_max".
struct Clamp {
  std::string prefix;
};

// (factor · x − bias) · scale, with two constants.
struct Standardize {
  std::string bias;
  std::string scale;
  std::int64_t width = 0;
  double factor = 1;
};

// Among all of a view's patches. A row has its queries, then its keys, then its values.
struct SelfAttention {
  enum class Rope : std::uint8_t {
    none,
    rows_then_columns,  // One rotation of the whole head, with half of its pairs for each.
    columns_then_rows,  // One rotation of each half of the head.
  };
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  double scale = 1;
  Rope rope = Rope::none;
  double theta = 0;
};

// Makes one row of each token's square of patches.
struct Merge {
  bool averages = false;  // Or else it puts them side by side.
};

struct Residual {
  Chain branch;
};
// Chains of one input, with their outputs side by side.
struct Parallel {
  std::vector<Chain> chains;
};

// An RMSNorm that is narrower than its input takes each head of it in turn.
struct StepDescription {
  std::variant<LinearDescription, NormDescription, Product, Positions, LayerNorm, Gelu, GatedGelu,
               Clamp, Standardize, SelfAttention, Merge, Residual, Parallel>
      kind;
};

// Qwen3-VL's DeepStack. The n-th is added to a picture's rows after the decoder's n-th layer.
struct Tap {
  std::int64_t after = 0;  // How many of the tower's steps come before it.
  Chain chain;
};

struct Description {
  std::vector<std::string> roots;  // The modules that hold all the others.
  // The rest is empty until ModelDescription::see_pictures.
  std::int64_t patch_width = 0;
  Chain steps;
  std::vector<Tap> taps;
  std::int64_t merge = 1;       // A token's side, in patches.
  bool centres_pixels = false;  // Whether it turns 0 to 1 into −1 to 1 itself.
  std::optional<PictureProcessor> processor;
  std::int64_t most_patches = 0;  // In one view.
};

// Throws InputError unless the tower can take what its processor gives.
void check_processor(const Description& tower);

// Appends the modules that can take a LoRA adapter, in order.
void list_projections(const Description& tower, std::vector<std::string>& modules);

}  // namespace ftune::vision
