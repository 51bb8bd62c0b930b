// What ranks send each other during a pass. The layer loop says where it is, and knows no more.
#pragma once

#include <cstdint>

namespace ftune {

// The pieces of a model that travel whole (FSDP units, DDP buckets): the embedding, each layer, and
// the head with the last norm. Tied, the first and the last are one.
struct Units {
  std::int64_t layers = 0;
  bool tied = false;

  static constexpr std::int64_t kEmbedding = 0;
  static std::int64_t of_layer(std::int64_t layer) { return layer + 1; }
  std::int64_t head() const { return tied ? kEmbedding : layers + 1; }
  std::int64_t count() const { return layers + 2; }
};

// In bytes, for one rank. Those sent are calculated for ring collectives; as many are received.
struct Traffic {
  std::int64_t buffers = 0;
  std::int64_t sent_each_step = 0;
  std::int64_t sent_each_micro_batch = 0;
  std::int64_t sent_each_token = 0;  // To experts and back, if the routers choose evenly.
};

// This one does nothing, and is for a single rank.
class Exchange {
 public:
  enum class PassKind : std::uint8_t { none, forward, forward_backward };

  virtual ~Exchange() = default;

  // A pass begins. It may stop short of its end.
  virtual void begin(PassKind /*pass*/) {}
  // The unit's weights are needed, until the next call.
  virtual void fetch(std::int64_t /*unit*/) {}
  // The pass has added its all to the unit's gradients.
  virtual void reduce(std::int64_t /*unit*/) {}

  // This rank has at most one more pass in the step.
  virtual void expect_last() {}
  // It has no more passes for now, and serves the others until they have none either. After
  // `expect_last`, the gradients are then the whole step's.
  virtual void settle() {}

  virtual Traffic traffic() const { return {}; }
};

}  // namespace ftune
