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

// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
double llama3_slowdown(const Config& config, const Config& rope, double frequency) {
  const std::string context_key = "original_max_position_embeddings";
  const auto context = static_cast<double>(
      rope.has(context_key) ? rope.size(context_key) : config.size("max_position_embeddings"));
  const double low = positive(rope, "low_freq_factor");
  const double high = positive(rope, "high_freq_factor");
  const double waves = context * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
  return kept + (1 - kept) / positive(rope, "factor");
}

}  // namespace

std::vector<float> rope_frequencies(const Config& config, std::int64_t head_size) {
  const Config rope =
      config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const Config* place : {&config, &rope}) {
    if (place->number("partial_rotary_factor", 1) != 1) {
      place->refuse("partial_rotary_factor", "ftune turns whole heads only");
    }
  }
  for (const std::string& key : rope.keys()) {
    if (key.ends_with("_attention"))
      rope.refuse(key, "this family has one RoPE for all its layers");
  }
  const std::string type_key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    rope.refuse(type_key, "ftune supports default, linear and llama3");
  }

  // In fp32, as transformers has them: far positions magnify the last bit of a frequency.
  const auto theta =
      static_cast<float>(positive(rope, "rope_theta", positive(config, "rope_theta", 10'000)));
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < head_size; i += 2) {
    double frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_size));
    if (type == "linear") frequency /= positive(rope, "factor");
    if (type == "llama3") frequency *= llama3_slowdown(config, rope, frequency);
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

}  // namespace ftune::families
