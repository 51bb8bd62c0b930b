#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {

ModelDescription mistral(const Config& whole) {
  const auto [config, root] = text_half(whole, {"mistral", "ministral3"});
  if (config.text("model_type", "mistral") == "ministral3") return ministral3(whole);
  const Windows windows(config.size("num_hidden_layers"), sliding_window(config));
  return as_wrapped(
      describe_decoder(config, {.root = root, .default_kv_heads = 8, .windows = windows}), whole);
}

}  // namespace ftune::families
