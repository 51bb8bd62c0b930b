// Phi-3 and Phi-4.
#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "rms_norm_eps": 1e-5, "sliding_window": null, "max_position_embeddings": 4096,
  "original_max_position_embeddings": 4096})";

}  // namespace

ModelDescription phi3(const Config& given) {
  const Config config = given.with_defaults(kDefaults);
  for (const char* key : {"resid_pdrop", "embd_pdrop"}) {
    if (config.is_set(key)) config.refuse(key, "ftune has no such dropout. Set it to 0 there");
  }
  const std::int64_t layers = config.size("num_hidden_layers");
  Rope rope = shared_rope(config);
  // Early configs have other names for LongRoPE, and no other kind is allowed here.
  rope.is_long = rope.settings.has("short_factor");
  ModelDescription model =
      describe_decoder(config, {.partial_rope = true,
                                .windows = Windows(layers, sliding_window(config)),
                                .ropes = std::vector(layers, rope)});
  if (rope.is_long)
    model.longest_sequence = {config.size("original_max_position_embeddings"), "LongRoPE"};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    auto& attention = std::get<AttentionDescription>(model.blocks[2 * layer]);
    auto& mlp = std::get<MlpDescription>(model.blocks[2 * layer + 1]);
    fuse_parts(attention.in, attention.module + ".qkv_proj");
    fuse_parts(mlp.in, mlp.module + ".gate_up_proj");
  }
  return model;
}

}  // namespace ftune::families
