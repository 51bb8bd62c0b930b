#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/rope.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": null,
  "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000000, "factor": 16, "mscale": 1,
    "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})";

}  // namespace

ModelDescription ministral3(const Config& whole) {
  const auto [given, root] = text_half(whole, {"ministral3"});
  const Config config = given.with_defaults(kDefaults);
  const Config rope = shared_rope(config).settings;
  const ops::QueryScaling scaling{rope.number("llama_4_scaling_beta"),
                                  rope.size("original_max_position_embeddings")};
  return as_wrapped(describe_decoder(config, {.root = root,
                                              .query_scaling = scaling,
                                              .windows = Windows(config.size("num_hidden_layers"),
                                                                 sliding_window(config))}),
                    whole);
}

}  // namespace ftune::families
