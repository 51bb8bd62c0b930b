// A model that also sees images has the config of its text half inside its own. ftune trains that
// half, and carries the rest along.
#pragma once

#include <string>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

struct TextHalf {
  Config config;
  std::string root;  // The module that holds the layers.
};
// The whole, if it is not wrapped. The text half must be of the family `type`.
TextHalf text_half(const Config& whole, const std::string& type);

// Adds what the wrapper, if there is one, changes.
ModelDescription as_wrapped(ModelDescription model, const Config& whole);

}  // namespace ftune::families
