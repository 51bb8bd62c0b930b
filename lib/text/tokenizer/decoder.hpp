#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/setting.hpp"

namespace ftune::tokenization {

// Turns the spellings of tokens back into text: the "decoder" of tokenizer.json.
class Decoder {
 public:
  explicit Decoder(const Setting& setting);

  std::string apply(std::vector<std::string> pieces) const;

 private:
  std::vector<std::function<void(std::vector<std::string>&)>> steps_;
};

}  // namespace ftune::tokenization
