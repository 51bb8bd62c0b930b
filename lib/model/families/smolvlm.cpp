// SmolVLM and SmolVLM2: a Llama beside a tower. The first has the model_type of Idefics3.
#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/towers.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {

ModelDescription smolvlm(const Config& whole) {
  const Config text = text_half(whole, {"llama"}).config;
  ModelDescription model = describe_decoder(text, {.root = "model.text_model",
                                                   .qkv_bias = text.flag("attention_bias"),
                                                   .out_bias = text.flag("attention_bias"),
                                                   .mlp_bias = text.flag("mlp_bias")});
  model.tied = whole.flag("tie_word_embeddings");
  model.carried = {"model.vision_model.", "model.connector."};
  return with_smolvlm_tower(std::move(model), whole);
}

}  // namespace ftune::families
