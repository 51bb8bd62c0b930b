#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "rollout/sampling.hpp"
#include "text/tokenizer.hpp"

namespace ftune {

// Writes a completion as its tokens are sampled, and decides where it ends.
class Transcript {
 public:
  // All three must outlive it. `tokenizer` may be null.
  Transcript(Completion& completion, const Sampling& sampling, const Tokenizer* tokenizer);

  // Returns the text that this token settles, which lasts until the next call.
  std::string_view add(std::int32_t id, float log_probability);

  // Appends an answer to a turn that a stop id ended, and starts the next turn.
  void take_answer(std::span<const std::int32_t> ids);

  // How many more tokens it can take: none once it has ended.
  std::int64_t room() const;

 private:
  void append(const std::string& text);
  std::size_t unsettled_bytes() const;

  Completion* completion_;
  const Sampling* sampling_;
  std::optional<StreamDecoder> decoder_;
  std::size_t settled_ = 0;  // No stop string starts before this byte of the text.
};

}  // namespace ftune
