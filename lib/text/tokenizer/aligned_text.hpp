#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/span.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {

inline std::string_view slice(std::string_view text, Span part) {
  return text.substr(part.begin, part.end - part.begin);
}

// Text on its way through the pipeline. Each byte remembers the characters of the original text
// that it came from.
class AlignedText {
 public:
  AlignedText() = default;

  AlignedText(std::string_view original, Span part) {
    reserve(part.end - part.begin);
    for (std::size_t offset = part.begin; offset < part.end;) {
      const Span character{offset, offset + utf8::at(original, offset).size};
      append(slice(original, character), character);
      offset = character.end;
    }
  }

  std::string_view bytes() const { return bytes_; }
  std::size_t size() const { return bytes_.size(); }

  // Where `part`, which is not empty, came from.
  Span origin(Span part) const { return {origins_[part.begin].begin, origins_[part.end - 1].end}; }
  Span origin(std::size_t offset) const { return origins_[offset]; }

  void reserve(std::size_t size) {
    bytes_.reserve(size);
    origins_.reserve(size);
  }

  void append(std::string_view bytes, Span origin) {
    for (const char byte : bytes) {
      bytes_.push_back(byte);
      origins_.push_back(origin);
    }
  }

  void append(const AlignedText& other, Span part) {
    bytes_ += slice(other.bytes_, part);
    origins_.insert(origins_.end(), other.origins_.data() + part.begin,
                    other.origins_.data() + part.end);
  }

 private:
  std::string bytes_;
  std::vector<Span> origins_;
};

}  // namespace ftune::tokenization
