#pragma once

#include <cstdint>
#include <optional>

namespace ftune {

// What lives in the host's memory rather than on the GPU. It changes no bit, so it can adapt to the
// memory at hand. The first four are of frozen weights, and only of a model that is neither sharded
// nor split.
struct Placement {
  bool embedding = false;   // Each pass reads its tokens' rows over the bus.
  bool head = false;        // Each pass copies it into the arena. Tied, it is the embedding too.
  std::int64_t layers = 0;  // These are streamed: see model/weight_streamer.hpp.
  std::int64_t teacher_layers = 0;
  // These two count units: the layers, then the embedding, and then the head.
  std::int64_t optimizer = 0;
  std::int64_t gradients = 0;

  // The streamed layers are spread evenly among `all`, so that each has the most time to arrive.
  bool streams(std::int64_t layer, std::int64_t all) const {
    return (layer + 1) * layers / all > layer * layers / all;
  }
  Placement of_teacher() const { return {embedding, head, teacher_layers}; }
  // What is in both.
  Placement within(const Placement& limit) const;

  bool operator==(const Placement&) const = default;
};

// What FTUNE_ON_HOST asks for, on any device: a list such as "embedding,layers=3,optimizer".
// Throws InputError if it has any other word.
std::optional<Placement> forced_placement();

}  // namespace ftune
