#include "model/gguf/rope.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/families/rope.hpp"
#include "support/json.hpp"
#include "support/log.hpp"

namespace ftune::gguf {
namespace {

using LocalRope = Architecture::LocalRope;
using Scale = Architecture::Scale;

// All that a file's keys can say of RoPE.
struct StatedRope {
  double theta = 0;
  std::string type = "default";  // Or linear, or yarn.
  double factor = 1;
  std::int64_t original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool amplifies = false;  // As YaRN does by default.

  double amplitude() const { return amplifies ? 1 + 0.1 * std::log(std::max(factor, 1.0)) : 1; }
};

// A config may leave it to the family's default, which is a round number.
double theta_behind(const std::vector<float>& frequencies) {
  if (frequencies.size() < 2 || frequencies[1] == 0) return 10'000;
  const double theta = std::pow(double{frequencies[0]} / frequencies[1], frequencies.size());
  const double unit = std::pow(10, std::floor(std::log10(theta)) - 2);
  return std::round(theta / unit) * unit;
}

bool agree(const std::vector<float>& these, const std::vector<float>& those) {
  return std::ranges::equal(these, those,
                            [](float a, float b) { return std::abs(a - b) <= 1e-5 * a; });
}

class RopeStater {
 public:
  RopeStater(const Architecture& architecture, Config config, const ModelDescription& model)
      : architecture_(architecture),
        config_(std::move(config)),
        model_(&model),
        settings_(global_settings()) {
    for (const AttentionDescription* attention : by_layer<AttentionDescription>(model)) {
      if (attention == nullptr || !rotates(*attention)) continue;
      (is_local(*attention) ? local_layer_ : global_layer_) = attention;
    }
    if (global_layer_ != nullptr) state_global(*global_layer_);
    if (local_layer_ != nullptr) state_local(*local_layer_);
    if (architecture.unrotated == Architecture::Unrotated::all_or_none)
      terms_.keys["rope.scaling.finetuned"] = global_layer_ != nullptr;
  }

  // Gives it the frequencies that llama.cpp will have.
  void visit(AttentionDescription& attention, std::int64_t layer) {
    if (rotates(attention)) settle_frequencies(attention);
    const bool whole = std::ssize(attention.frequencies) * 2 == attention.shape.head_size;
    const StatedRope& rope = is_local(attention) ? local_ : global_;
    const double amplitude = rotates(attention) ? attention.rope_amplitude / rope.amplitude() : 1;
    const double gain = attention.scale / scale_of(attention);
    // The amplitude is all that can make up for the scale where there is no norm to take it.
    double stated = whole ? 1 : amplitude;
    if (!attention.query_norm) stated = amplitude * std::sqrt(gain);
    if (std::abs(stated - 1) > 1e-6) terms_.keys["rope.scaling.attn_factor"] = stated;
    terms_.query_gains.resize(layer + 1, 1);
    if (attention.query_norm) terms_.query_gains[layer] = gain * std::pow(amplitude / stated, 2);
  }

  RopeTerms finish() && {
    if (approximates_) {
      log::warn(
          "llama.cpp rounds the ends of YaRN's ramp, which this model doesn't, so it has slightly "
          "other RoPE frequencies. The KL below includes that");
    }
    return std::move(terms_);
  }

 private:
  bool is_local(const AttentionDescription& attention) const {
    return attention.shape.window && architecture_.local_rope != LocalRope::as_global;
  }

  Config global_settings() const {
    if (config_.is_set("rope_scaling")) return config_.section("rope_scaling");
    const Config by_kind = config_.section("rope_parameters");
    return by_kind.has("full_attention") ? by_kind.section("full_attention") : by_kind;
  }

  double scale_of(const AttentionDescription& attention) const {
    const AttentionShape& shape = attention.shape;
    if (architecture_.scale == Scale::stated) return attention.scale;
    if (architecture_.scale == Scale::one) return 1;
    const bool by_width = architecture_.scale == Scale::by_width_at_62_layers &&
                          std::ssize(model_->blocks) == 62 * model_->blocks_each_layer;
    return 1 / std::sqrt(by_width ? model_->width / shape.heads : shape.head_size);
  }

  void state_global(const AttentionDescription& attention) {
    Metadata& keys = terms_.keys;
    global_.theta = settings_.number(
        "rope_theta", config_.number("rope_theta", theta_behind(attention.frequencies)));
    keys["rope.freq_base"] = global_.theta;
    keys["rope.dimension_count"] = 2 * std::ssize(attention.frequencies);

    const std::string type = settings_.text("rope_type", settings_.text("type", "default"));
    if ((type != "linear" && type != "yarn") || model_->longest_sequence) return;
    keys["rope.scaling.type"] = global_.type = type;
    keys["rope.scaling.factor"] = global_.factor = settings_.number("factor");
    if (type == "linear") return;
    global_.amplifies = true;
    keys["rope.scaling.original_context_length"] = global_.original_context =
        settings_.has("original_max_position_embeddings")
            ? settings_.size("original_max_position_embeddings")
            : config_.size("max_position_embeddings");
    if (attention.query_scaling) state_ministral(*attention.query_scaling);
  }

  // Ollama has names of its own for these.
  void state_ministral(const ops::QueryScaling& scaling) {
    Metadata& keys = terms_.keys;
    keys["attention.temperature_scale"] = keys["rope.scaling_beta"] = scaling.strength;
    keys["rope.scaling.yarn_beta_fast"] = keys["rope.scaling.beta_fast"] = global_.beta_fast =
        settings_.number("beta_fast", global_.beta_fast);
    keys["rope.scaling.yarn_beta_slow"] = keys["rope.scaling.beta_slow"] = global_.beta_slow =
        settings_.number("beta_slow", global_.beta_slow);
    if (!settings_.is_set("mscale") || !settings_.is_set("mscale_all_dim")) return;
    global_.amplifies = false;
    keys["rope.scaling.yarn_log_multiplier"] = keys["rope.scaling.mscale"] =
        keys["rope.scaling.mscale_all_dim"] = 1.0;
  }

  void state_local(const AttentionDescription& attention) {
    Metadata& keys = terms_.keys;
    const Config settings = config_.section("rope_parameters").section("sliding_attention");
    local_.theta = settings.number(
        "rope_theta", config_.number("rope_local_base_freq", theta_behind(attention.frequencies)));
    if (architecture_.local_rope == LocalRope::own) {
      keys["rope.freq_base_swa"] = keys["rope.local.freq_base"] = local_.theta;
      keys["rope.dimension_count_swa"] = 2 * std::ssize(attention.frequencies);
    } else if (global_layer_ != nullptr) {
      local_.theta = global_.theta;
    } else {
      keys["rope.freq_base"] = local_.theta;
    }
  }

  std::vector<float> frequencies_of(const StatedRope& rope, std::int64_t pairs) const {
    const Config settings =
        config_.section("").with({{"rope_type", rope.type},
                                  {"factor", rope.factor},
                                  {"original_max_position_embeddings", rope.original_context},
                                  {"beta_fast", rope.beta_fast},
                                  {"beta_slow", rope.beta_slow}});
    return families::rope_table_of(config_, {settings, rope.theta}, 2 * pairs).frequencies;
  }

  void settle_frequencies(AttentionDescription& attention) {
    constexpr float kStandstill = 1e30F;
    std::vector<float>& own = attention.frequencies;
    const bool local = is_local(attention);
    std::vector<float> stated = frequencies_of(local ? local_ : global_, std::ssize(own));
    std::vector<float> factors(own.size());
    std::ranges::transform(stated, own, factors.begin(),
                           [](float from, float to) { return to == 0 ? kStandstill : from / to; });

    const bool always_has_factors = architecture_.scale == Scale::one;
    if (model_->longest_sequence) {
      // llama.cpp picks one of the two by the size of its context, and not of the sequence.
      terms_.factors["rope_factors_short"] = terms_.factors["rope_factors_long"] = factors;
    } else if (!local && architecture_.rope_factors) {
      if (always_has_factors || !agree(stated, own)) terms_.factors["rope_freqs"] = factors;
    } else if (!agree(stated, own)) {
      if (settings_.flag("truncate", true)) architecture_.refuse("that scaling of RoPE");
      approximates_ = true;
      own = std::move(stated);
    }
    if (attention.query_scaling && attention.query_scaling->span != global_.original_context)
      architecture_.refuse("llama_4_scaling_beta but no YaRN");
  }

  Architecture architecture_;
  Config config_;
  const ModelDescription* model_;
  Config settings_;  // Of the global layers.
  const AttentionDescription* global_layer_ = nullptr;
  const AttentionDescription* local_layer_ = nullptr;
  StatedRope global_;
  StatedRope local_;
  bool approximates_ = false;
  RopeTerms terms_;
};

}  // namespace

RopeTerms state_rope(const Architecture& architecture, const Config& config,
                     ModelDescription& model) {
  RopeStater stater(architecture, config, model);
  for (std::int64_t i = 0; i < std::ssize(model.blocks); ++i) {
    if (auto* attention = std::get_if<AttentionDescription>(&model.blocks[i]))
      stater.visit(*attention, i / model.blocks_each_layer);
  }
  return std::move(stater).finish();
}

}  // namespace ftune::gguf
