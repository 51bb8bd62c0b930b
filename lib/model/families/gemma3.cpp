#include <cmath>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/rope.hpp"
#include "model/families/towers.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

// The wrapped configs of the released models leave most of these out.
constexpr std::string_view kDefaults = R"({
  "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
  "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
  "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window_pattern": 6,
  "rope_theta": 1000000, "rope_local_base_freq": 10000})";

Rope rope_of(const Config& config, bool local) {
  const Config by_kind = config.section("rope_parameters");
  if (local) return {by_kind.section("sliding_attention"), config.number("rope_local_base_freq")};
  return {config.is_set("rope_scaling") ? config.section("rope_scaling")
                                        : by_kind.section("full_attention"),
          config.number("rope_theta")};
}

}  // namespace

ModelDescription gemma3(const Config& whole) {
  const auto [given, root] = text_half(whole, {"gemma3_text"});
  const Config config = given.with_defaults(kDefaults);
  if (config.is_set("attn_logit_softcapping"))
    config.refuse("attn_logit_softcapping", "ftune doesn't cap attention's logits");
  if (config.is_set("use_bidirectional_attention"))
    config.refuse("use_bidirectional_attention", "ftune trains causal models only");

  Decoder decoder{.root = root,
                  .activation_key = "hidden_activation",
                  .qkv_bias = config.flag("attention_bias"),
                  .out_bias = config.flag("attention_bias"),
                  .head_norms = true,
                  .norm_offset = 1,
                  .branch_norms = true,
                  .attention_scale = 1 / std::sqrt(config.size("query_pre_attn_scalar"))};
  const auto is_local = [&](std::int64_t layer) {
    return (layer + 1) % config.size("sliding_window_pattern") != 0;
  };
  for (const bool local : layers_of_type(config, "sliding_attention", is_local)) {
    decoder.windows.push_back(local ? sliding_window(config) : std::nullopt);
    decoder.ropes.push_back(rope_of(config, local));
  }

  ModelDescription model = describe_decoder(config, decoder);
  model.embedding_scale = std::sqrt(model.width);
  model.rounds_embedding_scale = true;
  model.outgrows_fp16 = true;
  // The wrapper's own head has no cap.
  if (!whole.has("text_config")) model.logit_cap = config.number("final_logit_softcapping", 0);
  return with_gemma3_tower(as_wrapped(std::move(model), whole), whole);
}

}  // namespace ftune::families
