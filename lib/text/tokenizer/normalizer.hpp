#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/aligned_text.hpp"
#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// Rewrites text before it is cut into words: the "normalizer" of tokenizer.json.
class Normalizer {
 public:
  explicit Normalizer(const Setting& setting);

  AlignedText apply(AlignedText text) const;
  std::string apply(std::string_view text) const;

 private:
  std::vector<std::function<void(AlignedText&)>> steps_;
};

}  // namespace ftune::tokenization
