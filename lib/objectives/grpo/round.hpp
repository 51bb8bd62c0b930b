// One batch of rollouts, which grpo.num_iterations steps in a row train on.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.hpp"
#include "report/metrics.hpp"
#include "support/files.hpp"
#include "support/picture.hpp"

namespace ftune {

struct Sample {
  std::vector<std::int32_t> ids;  // As they were sampled: text is never encoded again.
  bool finished = false;
  double advantage = 0;

  // The log-probability of each target. The last two are empty until they are first needed.
  std::vector<float> sampled;    // As the sampler saw it.
  std::vector<float> old;        // As the trainer saw it, before the round's first update.
  std::vector<float> reference;  // Under the model that the run began with.

  // For each id, 0 if it is of a tool's result. Empty if all are targets.
  std::vector<std::uint8_t> is_target;

  std::int64_t targets() const {
    return is_target.empty() ? std::ssize(ids) : std::ranges::count(is_target, 1);
  }
};

// An environment can give a prompt's episodes different beginnings, which are then several of
// these.
struct Group {
  std::string source;  // "train.jsonl:12"
  std::vector<std::int32_t> prompt;
  std::vector<Sample> samples;
  std::vector<Picture> pictures;  // The prompt's. Only their digests are stored,
  std::int64_t example = -1;      // and then the prompt's index: see `find_pictures`.
};

// What a step adds to its line of metrics. Whatever wasn't measured is NaN.
struct PolicyMetrics {
  double reward = 0;
  std::map<std::string, double>
      by_name;  // Each reward, unweighted, and whatever else was measured.
  double kl = NAN;
  double completion_length = 0;
  double truncated_share = 0;
  double flat_group_share = 0;
  double clipped_share = 0;
  double logprob_gap = NAN;

  std::vector<NamedValue> listed() const;
};

struct Round {
  std::vector<Group> groups;
  PolicyMetrics metrics;
};

// As CBOR, which keeps every bit of every number.
std::string round_bytes(const Round& round);
Round parse_round(std::string_view bytes);
Round read_round(const Path& file);
// Gives the groups of a round that was read their pictures again, or empties it if they are gone.
void find_pictures(Round& round, const Dataset& prompts);

}  // namespace ftune
