#include "recipe/foreign.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "support/error.hpp"
#include "support/shell.hpp"

namespace ftune::recipe {
namespace {

struct Trainer {
  std::string_view name;
  std::string_view model_key;
  std::array<std::string_view, 3> telltales;  // Its files also have one of these keys.
};

// The first that fits counts. LLaMA-Factory has two forms.
constexpr auto kTrainers = std::to_array<Trainer>({
    {"Axolotl", "base_model", {"datasets", "sequence_len", "micro_batch_size"}},
    {"LLaMA-Factory", "model_name_or_path", {"finetuning_type", "template", "cutoff_len"}},
    {"LLaMA-Factory", "model", {"model_class", "peft_config", "cutoff_len"}},
    {"TRL", "model_name_or_path", {"dataset_name", "datasets", "use_peft"}},
});

}  // namespace

void refuse_foreign_file(const Value& root) {
  const auto is_there = [&](std::string_view key) { return root.find(key) != nullptr; };
  for (const Trainer& trainer : kTrainers) {
    const Value* model = root.find(trainer.model_key);
    if (model == nullptr || !model->is_scalar() ||
        std::ranges::none_of(trainer.telltales, is_there))
      continue;
    throw InputError(
        "{0}: this is a config for {1}, which ftune doesn't run. docs/migrating.md has {1}'s keys "
        "beside ftune's. For a recipe to start from: ftune init --model {2} --data FILE",
        root.place, trainer.name, model->is_null() ? "MODEL" : shell_word(model->as_written()));
  }
}

}  // namespace ftune::recipe
