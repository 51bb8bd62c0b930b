#include "model/families/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace ftune::families {
namespace {

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = config.number(key, fallback);
  if (value <= 0) config.refuse(key, "expected a number above 0");
  return value;
}

double original_context(const Config& config, const Config& rope) {
  const std::string key = "original_max_position_embeddings";
  return static_cast<double>(rope.has(key) ? rope.size(key)
                                           : config.size("max_position_embeddings"));
}

// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
double llama3_slowdown(const Config& config, const Config& rope, double frequency) {
  const double context = original_context(config, rope);
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  const double waves = context * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
  return kept + (1 - kept) / positive(rope, "factor");
}

// YaRN does the same, but blends evenly over the pairs of a head, of which this is number `pair`.
double yarn_slowdown(const Config& config, const Config& rope, double theta, double head_size,
                     double pair) {
  const auto pair_with = [&](double waves) {
    return head_size * std::log(original_context(config, rope) / (2 * std::numbers::pi * waves)) /
           (2 * std::log(theta));
  };
  double low = pair_with(positive(rope, "beta_fast", 32));
  double high = pair_with(positive(rope, "beta_slow", 1));
  const bool whole = rope.flag("truncate", true);
  low = std::max(whole ? std::floor(low) : low, 0.0);
  high = std::min(whole ? std::ceil(high) : high, head_size - 1);
  const double slowed = std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
  return 1 - slowed + slowed / positive(rope, "factor");
}

double yarn_amplitude(const Config& rope) {
  const auto gain = [&](double strength) {
    return 1 + 0.1 * strength * std::log(std::max(positive(rope, "factor"), 1.0));
  };
  const bool is_ratio = rope.is_set("mscale") && rope.is_set("mscale_all_dim");
  return rope.number(
      "attention_factor",
      is_ratio ? gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")) : gain(1));
}

RopeTable with_short_factors(RopeTable table, const Config& config, const Config& rope) {
  const std::vector<double> factors = rope.numbers("short_factor");
  if (factors.size() != table.frequencies.size() || std::ranges::min(factors) <= 0)
    rope.refuse("short_factor", "expected a number above 0 for each pair that is rotated");
  for (std::size_t i = 0; i < factors.size(); ++i)
    table.frequencies[i] /= static_cast<float>(factors[i]);
  const auto original = static_cast<double>(config.size("original_max_position_embeddings"));
  const double stretch =
      positive(rope, "factor", config.number("max_position_embeddings") / original);
  table.amplitude = rope.number(
      "attention_factor", std::sqrt(1 + std::log(std::max(stretch, 1.0)) / std::log(original)));
  return table;
}

// Proportional RoPE has the frequencies of a whole head, but only a share of its pairs turn.
bool is_proportional(const Rope& rope) {
  return rope.settings.text("rope_type", "") == "proportional";
}

double proportional_slowdown(const Config& rope, double head_size, double pair) {
  const double share = rope.number("partial_rotary_factor", 1);
  if (share < 0 || share > 1) rope.refuse("partial_rotary_factor", "expected a share of a head");
  return pair < std::floor(share * head_size / 2) ? 1 / positive(rope, "factor", 1) : 0;
}

}  // namespace

Rope shared_rope(const Config& config) {
  const Config rope =
      config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const std::string& key : rope.keys()) {
    if (key.ends_with("_attention"))
      rope.refuse(key, "this family has one RoPE for all its layers");
  }
  return {rope, positive(config, "rope_theta", 10'000)};
}

std::int64_t rotated_size(const Config& config, const Rope& rope, std::int64_t head_size,
                          bool partial) {
  if (is_proportional(rope)) return head_size;
  const std::string key = "partial_rotary_factor";
  const Config& place = rope.settings.has(key) ? rope.settings : config;
  const double share = place.number(key, 1);
  if (share != 1 && !partial) place.refuse(key, "this family rotates whole heads");
  const double rotated = std::floor(share * static_cast<double>(head_size));
  if (share > 1 || rotated < 2 || std::fmod(rotated, 2) != 0)
    place.refuse(key, "expected a share of a head that is an even number of its elements");
  return static_cast<std::int64_t>(rotated);
}

RopeTable rope_table_of(const Config& config, const Rope& rope, std::int64_t rotated) {
  const Config& settings = rope.settings;
  const std::string type_key =
      settings.has("type") && !settings.has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.is_long ? "default" : settings.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3" && type != "yarn" &&
      !is_proportional(rope)) {
    settings.refuse(type_key, "ftune supports default, linear, llama3, proportional and yarn");
  }

  // In fp32, as transformers has them: far positions magnify the last bit of a frequency.
  const auto theta = static_cast<float>(positive(settings, "rope_theta", rope.theta));
  const auto size = static_cast<float>(rotated);
  RopeTable table{.amplitude = type == "yarn" ? yarn_amplitude(settings) : 1};
  for (std::int64_t pair = 0; pair < rotated / 2; ++pair) {
    double frequency = 1 / std::pow(theta, static_cast<float>(2 * pair) / size);
    if (type == "linear") frequency /= positive(settings, "factor");
    if (type == "llama3") frequency *= llama3_slowdown(config, settings, frequency);
    if (type == "yarn")
      frequency *= yarn_slowdown(config, settings, theta, size, static_cast<double>(pair));
    if (type == "proportional")
      frequency *= proportional_slowdown(settings, size, static_cast<double>(pair));
    table.frequencies.push_back(static_cast<float>(frequency));
  }
  return rope.is_long ? with_short_factors(table, config, settings) : table;
}

}  // namespace ftune::families
