// The distill section, and what it means for the rest of a recipe.
#include "recipe/objectives/objectives.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune::recipe {
namespace {

using Distill = DistillRecipe;

Section section() {
  constexpr auto distill = [](auto& recipe) -> auto& { return recipe.distill.value(); };
  return {
      .name = "distill",
      .help = "For `ftune distill`: learn a teacher's distribution over the whole vocabulary.",
      .keys =
          {
              key("teacher", distill, &Distill::teacher, folder_or_hub_id(),
                  "A model or an adapter with the same tokenizer as model.name.")
                  .required(),
              key("teacher_revision", distill, &Distill::teacher_revision, text(),
                  "The branch, tag or commit of a teacher on the Hub."),
              key("teacher_quantization", distill, &Distill::teacher_quantization,
                  choice<Quantization>({"auto", "none", "nf4", "fp8"}),
                  "How the teacher's weights are held, as in model.quantization."),
              key("teacher_random_weights", distill, &Distill::teacher_random_weights, boolean(),
                  "Give the teacher random weights, which needs only config.json: for benchmarks."),
              key("beta", distill, &Distill::beta, real(up_to_one),
                  "0 is the forward KL, 1 the reverse KL, and between them is Jensen-Shannon."),
              key("temperature", distill, &Distill::temperature, real(positive),
                  "Divides both models' logits in the loss, and the student's in sampling."),
              key("on_policy", distill, &Distill::on_policy, nullable(real(up_to_one), "auto"),
                  "The share of steps on the student's own samples; auto is 0, or 1 for rows that "
                  "have only prompts."),
              key("max_prompt_length", distill, &Distill::max_prompt_length,
                  nullable(whole(1), "auto"),
                  "With on_policy 1, longer prompts are dropped; auto is what "
                  "max_completion_length "
                  "leaves of model.max_seq_length."),
              key("max_completion_length", distill, &Distill::max_completion_length, whole(1),
                  "The most tokens in a sample."),
              key("top_p", distill, &Distill::top_p, real(some_or_all),
                  "Sample from the likeliest tokens that together have this probability."),
              key("top_k", distill, &Distill::top_k, count_or_off(),
                  "Sample from this many of the likeliest tokens."),
          },
      .switch_on = [](Recipe& recipe) { recipe.distill.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.distill.has_value(); },
      .blank_means_on = true};
}

std::int64_t longest_prompt(const Recipe& recipe) {
  const Distill& distill = recipe.distill.value();
  return distill.max_prompt_length.value_or(recipe.model.max_seq_length -
                                            distill.max_completion_length);
}

void check_lengths(const Recipe& recipe, std::string_view place) {
  const Distill& distill = recipe.distill.value();
  const std::int64_t prompt = distill.max_prompt_length.value_or(1);
  if (prompt + distill.max_completion_length <= recipe.model.max_seq_length) return;
  throw InputError(
      "{}: model.max_seq_length is {}, which has no room for {} and distill.max_completion_length "
      "{}; raise it, or lower that",
      place, recipe.model.max_seq_length,
      distill.max_prompt_length ? fmt::format("distill.max_prompt_length {}", prompt) : "a prompt",
      distill.max_completion_length);
}

void sample_every_step(Recipe& recipe) {
  std::optional<double>& share = recipe.distill.value().on_policy;
  if (share) {
    throw InputError(
        "dataset: the rows have prompts and no replies, but distill.on_policy is {}. Set it to 1, "
        "or name the replies' column, as in `columns: {{completion: answer}}`",
        *share);
  }
  share = 1;
  check_lengths(recipe, "dataset has only prompts");
  log::info("dataset: the rows have prompts and no replies, so distill.on_policy is 1");
}

ObjectiveDeclaration declare(const Recipe& recipe) {
  const Distill& distill = recipe.distill.value();
  const bool only_samples = distill.on_policy == 1;
  const std::string_view noun = only_samples ? "prompt" : "example";
  std::optional<RolloutNeeds> rollouts;
  if (distill.on_policy > 0) rollouts = {1, longest_prompt(recipe), distill.max_completion_length};
  return {.name = "distill",
          .title = "distillation",
          .learns_from = "a teacher's distribution",
          .rows = only_samples ? RowKind::prompts : RowKind::examples,
          .row_noun = noun,
          .batch_noun = noun,
          .on_bare_prompts = only_samples ? nullptr : sample_every_step,
          .rollouts = rollouts,
          .teacher = TeacherNeeds{{.name = distill.teacher,
                                   .revision = distill.teacher_revision,
                                   .quantization = distill.teacher_quantization,
                                   .random_weights = distill.teacher_random_weights},
                                  distill.beta,
                                  distill.temperature},
          .adapter_lr = 2e-4,
          .all_weights_lr = 2e-5,
          .headline = {"loss", "Divergence from the teacher", "loss {:.4f}"},
          .metrics = {{"completion_length", "Tokens in a sample", "length {:.0f}"}},
          .validation = {"val_loss", "Validation divergence", "val loss {:.4f}"}};
}

void settle(Recipe& recipe, const PlaceOf& place) {
  std::optional<double>& share = recipe.distill.value().on_policy;
  if (recipe.dataset.format == DatasetFormat::prompt && !share) share = 1;
  if (share == 1) return check_lengths(recipe, place("model", "max_seq_length"));
  const auto require_replies = [&](const DatasetRecipe& data, std::string_view section) {
    if (data.format != DatasetFormat::prompt) return;
    throw InputError("{}: {}.format is prompt, which has no replies; set distill.on_policy to 1",
                     place(section, "format"), section);
  };
  require_replies(recipe.dataset, "dataset");
  if (const auto& validation = recipe.validation_dataset)
    require_replies(validation->dataset, "validation_dataset");
}

// With an on_policy of auto, the rows have yet to decide.
std::vector<IdleKey> idle_keys(const Recipe& recipe) {
  const Distill& distill = recipe.distill.value();
  std::vector<IdleKey> idle;
  if (distill.on_policy && distill.on_policy < 1 && distill.max_prompt_length)
    idle.push_back(
        {"distill", "max_prompt_length", "model.max_seq_length limits rows with replies"});
  if (distill.on_policy == 1 && recipe.dataset.train_on != TrainOn::assistant)
    idle.push_back({"dataset", "train_on", "every step trains on samples"});
  const Distill defaults;
  if (distill.teacher_revision != defaults.teacher_revision && distill.teacher.starts_with('/'))
    idle.push_back({"distill", "teacher_revision", "the teacher is a folder"});
  if (distill.on_policy != 0) return idle;
  constexpr std::string_view reason = "distill.on_policy is 0";
  if (distill.max_completion_length != defaults.max_completion_length)
    idle.push_back({"distill", "max_completion_length", reason});
  if (distill.top_p != defaults.top_p) idle.push_back({"distill", "top_p", reason});
  if (distill.top_k != defaults.top_k) idle.push_back({"distill", "top_k", reason});
  return idle;
}

}  // namespace

ObjectiveKeys distill_keys() { return {section(), declare, settle, idle_keys}; }

}  // namespace ftune::recipe
