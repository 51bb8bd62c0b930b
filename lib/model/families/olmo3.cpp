// OLMo 3 has norms after its branches only, and norms its queries and keys over all heads at once.
#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {
namespace {

constexpr double kTheta = 500'000;

// As in transformers, the keys outside `rope_parameters` are for the full layers alone.
Rope rope_of(const Config& config, bool slides) {
  const Config by_kind = config.section("rope_parameters");
  if (by_kind.has("rope_type"))
    config.refuse("rope_parameters", "expected those of sliding_attention and of full_attention");
  if (slides) return {by_kind.section("sliding_attention"), kTheta};
  return {config.is_set("rope_scaling") ? config.section("rope_scaling")
                                        : by_kind.section("full_attention"),
          config.number("rope_theta", kTheta)};
}

}  // namespace

ModelDescription olmo3(const Config& given) {
  const Config config = given.with_defaults(R"({"rms_norm_eps": 1e-5})");
  const std::vector<bool> slides = layers_of_type(
      config, "sliding_attention", [](std::int64_t layer) { return (layer + 1) % 4 != 0; });
  Decoder decoder{.qkv_bias = config.flag("attention_bias"),
                  .out_bias = config.flag("attention_bias"),
                  .head_norms = true,
                  .branch_norms = true,
                  .windows = windows_where(slides, config)};
  for (const bool own : slides) decoder.ropes.push_back(rope_of(config, own));

  ModelDescription model = describe_decoder(config, decoder);
  for (std::size_t layer = 0; layer < slides.size(); ++layer) {
    auto& attention = std::get<AttentionDescription>(model.blocks[2 * layer]);
    auto& mlp = std::get<MlpDescription>(model.blocks[2 * layer + 1]);
    attention.norm.kind = mlp.norm.kind = NormDescription::Kind::none;
    attention.query_norm.value().width *= attention.shape.heads;
    attention.key_norm.value().width *= attention.shape.kv_heads;
  }
  return model;
}

}  // namespace ftune::families
