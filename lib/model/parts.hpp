// What the descriptions of a decoder and of a vision tower are both made of.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ftune {

struct NormDescription {
  enum class Kind : std::uint8_t { weighted, weightless, none };

  std::string module;
  std::int64_t width = 0;
  double epsilon = 0;
  double offset = 0;  // Added to the weight.
  Kind kind = Kind::weighted;
  double neutral = 1;  // Its weight, among random ones.
};

struct Projection {
  std::string module;
  std::int64_t outputs = 0;
  bool bias = false;
  bool adaptable = true;
};

// Projections of one input, with their outputs side by side.
struct LinearDescription {
  std::int64_t inputs = 0;
  std::vector<Projection> parts;
  double scale = 1;  // Multiplies the whole output.
};

// Where files spell the beginning of tensors' names otherwise than transformers' modules do.
struct Renaming {
  std::string stored;
  std::string loaded;
  bool exported = true;  // Or else it is only read.
};

}  // namespace ftune
