// One batch of rollouts, which grpo.num_iterations steps in a row train on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "report/metrics.hpp"
#include "support/files.hpp"

namespace ftune {

struct Sample {
  std::vector<std::int32_t> ids;  // As they were drawn: text is never encoded again.
  bool finished = false;
  double advantage = 0;

  // The log-probability of each id. The last two are empty until they are first needed.
  std::vector<float> sampled;    // As the sampler saw it.
  std::vector<float> old;        // As the trainer saw it, before the round's first update.
  std::vector<float> reference;  // Under the model that the run began with.
};

struct Group {
  std::string source;  // "train.jsonl:12"
  std::vector<std::int32_t> prompt;
  std::vector<Sample> samples;
};

struct Round {
  std::vector<Group> groups;
  PolicyMetrics metrics;
};

// As CBOR, which keeps every bit of every number.
std::string round_bytes(const Round& round);
Round parse_round(std::string_view bytes);
Round read_round(const Path& file);

}  // namespace ftune
