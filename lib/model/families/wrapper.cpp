#include "model/families/wrapper.hpp"

namespace ftune::families {

TextHalf text_half(const Config& whole, const std::string& type) {
  if (!whole.has("text_config")) return {whole, "model"};
  const Config text = whole.section("text_config");
  if (text.text("model_type", type) != type) text.refuse("model_type", "ftune supports " + type);
  return {text, "model.language_model"};
}

ModelDescription as_wrapped(ModelDescription model, const Config& whole) {
  if (!whole.has("text_config")) return model;
  model.tied = whole.flag("tie_word_embeddings",
                          whole.section("text_config").flag("tie_word_embeddings", true));
  model.renamed = {{"language_model.model.", "model.language_model."},
                   {"language_model.lm_head.", "lm_head."}};
  model.carried = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                   "model.multi_modal_projector."};
  return model;
}

}  // namespace ftune::families
