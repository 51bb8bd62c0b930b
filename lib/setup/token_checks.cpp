#include "setup/token_checks.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "model/untrained.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "text/tokenizer.hpp"

namespace ftune {
namespace {

using Ids = std::set<std::int32_t>;

// Without those around a plain text, which are no choice of the data's.
std::vector<std::string> pieces_of(const Ids& ids, const Setup& setup) {
  if (ids.empty()) return {};
  const Tokenizer tokenizer = Tokenizer::load(setup.source.text_folder);
  std::vector<std::string> pieces;
  for (const std::int32_t id : ids) {
    if (setup.data.chat_template || (id != tokenizer.bos() && id != tokenizer.eos()))
      pieces.push_back(tokenizer.piece(id));
  }
  return pieces;
}

std::string how_to_train(std::vector<std::string> pieces, const Setup& setup) {
  const ModelDescription& model = setup.source.description;
  const std::vector<std::string>& listed = setup.recipe.model.add_tokens;
  pieces.insert(pieces.begin(), listed.begin(), listed.end());
  return fmt::format(
      "Train their rows with model.add_tokens: {}, or all rows with lora.also_train: [{}, {}]",
      Json(pieces).dump(), model.embedding, model.head);
}

void refuse_untrained(const std::vector<std::string>& pieces, const Setup& setup) {
  if (pieces.empty()) return;
  throw InputError(
      "the data uses {} which {} was never trained on, and an adapter can't teach those. {}{}",
      fmt::join(pieces, " "), setup.source.base.name, how_to_train(pieces, setup),
      setup.data.chat_template ? ". For chat tokens, start from the instruction-tuned model" : "");
}

void mention_random(const std::vector<std::string>& pieces, const Setup& setup) {
  if (pieces.empty()) return;
  log::warn(
      "the data uses {} whose rows in {} look random, as if they were added and never trained. {}",
      fmt::join(pieces, " "), setup.source.base.name, how_to_train(pieces, setup));
}

void mention_unused(const Setup& setup) {
  const std::vector<std::int32_t>& used = setup.data.special_ids;
  if (used.empty() || setup.objective.rollouts) return;
  Ids unused;
  for (const NewToken& token : setup.source.new_tokens) {
    if (!token.was_known && std::ranges::count(used, token.id) == 0) unused.insert(token.id);
  }
  if (unused.empty()) return;
  log::warn("model.add_tokens has {}, which no training example does",
            fmt::join(pieces_of(unused, setup), " "));
}

}  // namespace

void check_tokens(const Setup& setup, const Model& model) {
  const ModelSource& source = setup.source;
  const std::vector<std::int32_t>& used = setup.data.special_ids;
  const std::vector<std::int32_t> blank = untrained_tokens(model, used);
  model.world().on_leader([&] {
    const bool has_own_tables = source.first_adapter && !source.first_adapter->tables.empty();
    FreshTokens fresh;
    if (source.lora && !source.random_weights && !has_own_tables && !used.empty())
      fresh = fresh_tokens(model, source.base_weights(), used);
    Ids untrained = std::move(fresh.at_the_mean);
    untrained.insert(blank.begin(), blank.end());
    refuse_untrained(pieces_of(untrained, setup), setup);
    mention_random(pieces_of(fresh.random, setup), setup);
    mention_unused(setup);
  });
}

}  // namespace ftune
