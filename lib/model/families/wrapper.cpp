#include "model/families/wrapper.hpp"

#include <algorithm>

#include <fmt/ranges.h>

namespace ftune::families {

TextHalf text_half(const Config& whole, const std::vector<std::string>& types) {
  if (!whole.has("text_config")) return {whole, "model"};
  const Config text = whole.section("text_config");
  if (std::ranges::count(types, text.text("model_type", types.front())) == 0)
    text.refuse("model_type", fmt::format("ftune supports {}", fmt::join(types, ", ")));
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

// transformers also loads the text half alone, with shorter names, and saves it with either.
ModelDescription as_wrapped_by_qwen(ModelDescription model, const Config& whole) {
  model.carried = {"model.visual.", "mtp."};
  const bool wrapped = whole.has("text_config");
  if (wrapped) model.tied = whole.flag("tie_word_embeddings");
  for (const std::string part : {"embed_tokens.", "layers.", "norm.", "hyper_connection_mixer."}) {
    const std::string alone = "model." + part;
    const std::string inside = "model.language_model." + part;
    model.renamed.push_back(
        {wrapped ? alone : inside, wrapped ? inside : alone, /*exported=*/false});
  }
  return model;
}

ModelDescription as_wrapped_beside(ModelDescription model, const Config& whole,
                                   const std::vector<std::string>& towers) {
  if (!whole.has("text_config")) return model;
  model.tied = whole.flag("tie_word_embeddings", model.tied);
  for (const std::string& tower : towers) model.carried.push_back("model." + tower + ".");
  return model;
}

}  // namespace ftune::families
