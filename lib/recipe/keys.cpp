// The table of keys. To add one, give its struct in recipe.hpp a field with the default, add an
// entry here, and regenerate docs/recipes.md and the JSON Schema as that page says.
#include <algorithm>
#include <utility>

#include "recipe/dataset_keys.hpp"
#include "recipe/evaluation_keys.hpp"
#include "recipe/objectives/objectives.hpp"
#include "recipe/schema.hpp"
#include "support/launcher.hpp"

namespace ftune::recipe {
namespace {

Section top_section() {
  constexpr auto top = [](auto& recipe) -> auto& { return recipe; };
  return {.keys = {
              key("output_dir", top, &Recipe::output_dir, output_path(),
                  "The run's folder, from the working directory."),
              key("seed", top, &Recipe::seed, whole(0, std::numeric_limits<std::int64_t>::max()),
                  "Fixes the order of examples, initial weights and dropout."),
              key("device", top, &Recipe::device, device_name(),
                  "Where to train; auto takes a GPU if there is one."),
          }};
}

Section model_section() {
  constexpr auto model = [](auto& recipe) -> auto& { return recipe.model; };
  return {.name = "model",
          .help = "The model to start from.",
          .keys = {
              key("name", model, &ModelRecipe::name, folder_or_hub_id(),
                  "A folder of that name is taken before a model on the Hub.")
                  .required(),
              key("revision", model, &ModelRecipe::revision, text(),
                  "The branch, tag or commit of a model on the Hub."),
              key("adapter", model, &ModelRecipe::adapter, nullable(input_folder()),
                  "A PEFT adapter to go on training; the lora settings then come from it."),
              key("precision", model, &ModelRecipe::precision,
                  choice<Precision>({"auto", "bf16", "fp16", "fp32"}),
                  "The type to compute in; auto is bf16 on a GPU that has it, else fp16, and fp32 "
                  "on a CPU."),
              key("quantization", model, &ModelRecipe::quantization,
                  choice<Quantization>({"auto", "none", "nf4", "fp8"}),
                  "How frozen weights are held; auto is in 4 bits if they are stored so, and "
                  "otherwise none. nf4 and fp8 need LoRA."),
              key("max_seq_length", model, &ModelRecipe::max_seq_length, whole(2),
                  "The most tokens in one example; in GRPO, a prompt and its completion."),
              key("processor_args", model, &ModelRecipe::processor_args, json_object(),
                  "The image processor's settings that size pictures, as in {max_pixels: 802816}."),
              key("unfreeze", model, &ModelRecipe::unfreeze, names(),
                  "Without LoRA, the parts of the vision tower and its projector to train too, as "
                  "in [visual.merger]."),
              key("random_weights", model, &ModelRecipe::random_weights, boolean(),
                  "Start from random weights, which needs only config.json: for benchmarks."),
              key("add_tokens", model, &ModelRecipe::add_tokens, distinct_texts(),
                  "Texts that each become one token, as in [\"<|escalate|>\"]. With LoRA, their "
                  "rows of the embedding and the head are trained, and no others."),
          }};
}

Section lora_section() {
  constexpr auto lora = [](auto& recipe) -> auto& { return recipe.lora.value(); };
  constexpr auto twice_the_rank = [](Recipe& recipe) {
    LoraRecipe& settings = recipe.lora.value();
    settings.alpha = 2 * static_cast<double>(settings.rank);
  };
  return {.name = "lora",
          .help =
              "Train an adapter. Leave the section out, or set it to false, to train all "
              "weights; an empty section means these defaults.",
          .keys =
              {
                  key("rank", lora, &LoraRecipe::rank, whole(1), "The rank of each update."),
                  key("alpha", lora, &LoraRecipe::alpha, real(positive),
                      "Updates are scaled by alpha / rank; auto is twice the rank.")
                      .automatic(twice_the_rank),
                  key("dropout", lora, &LoraRecipe::dropout, real(below_one),
                      "The share of an adapter's inputs that is dropped in training."),
                  key("targets", lora, &LoraRecipe::targets, names_or_all(),
                      "The linear layers to adapt, as in [q_proj, \"*.mlp.*\"]; all leaves out "
                      "the LM head."),
                  key("exclude", lora, &LoraRecipe::exclude, names(),
                      "Those of the targets that get no adapter, named in the same way."),
                  key("rslora", lora, &LoraRecipe::rslora, boolean(),
                      "Scale by alpha / sqrt(rank) instead."),
                  key("also_train", lora, &LoraRecipe::also_train, names(),
                      "Modules to train whole, as in [embed_tokens, lm_head]."),
                  key("moe_rank_scaling", lora, &LoraRecipe::moe_rank_scaling, boolean(),
                      "Divide the rank of routed experts by the number that a token uses. Their "
                      "alpha stays."),
              },
          .switch_on = [](Recipe& recipe) { recipe.lora.emplace(); },
          .is_on = [](const Recipe& recipe) { return recipe.lora.has_value(); },
          .blank_means_on = true};
}

Section row_repair_section() {
  constexpr auto repair = [](auto& recipe) -> auto& { return recipe.embedding_row_repair.value(); };
  return {.name = "embedding_row_repair",
          .help =
              "With this section, even an empty one, rows of the embedding that are near zero "
              "start from the head's rows, at the usual norm. The run must train the embedding.",
          .keys =
              {
                  key("min_norm", repair, &RowRepairRecipe::min_norm, real(non_negative),
                      "A row is repaired unless its norm is finite and above this."),
                  key("max_rows", repair, &RowRepairRecipe::max_rows, whole(1),
                      "A model with more such rows is refused as damaged."),
              },
          .switch_on = [](Recipe& recipe) { recipe.embedding_row_repair.emplace(); },
          .is_on = [](const Recipe& recipe) { return recipe.embedding_row_repair.has_value(); },
          .blank_means_on = true};
}

Section mtp_section() {
  constexpr auto mtp = [](auto& recipe) -> auto& { return recipe.mtp.value(); };
  return {
      .name = "mtp",
      .help =
          "With this section, even an empty one, SFT also trains the model's multi-token "
          "prediction module; see docs/models.md.",
      .keys =
          {
              key("depth", mtp, &MtpRecipe::depth, whole(1, 16),
                  "How many tokens after the next are predicted. The module runs once for each."),
              key("loss_weight", mtp, &MtpRecipe::loss_weight, real(positive),
                  "Multiplies their mean loss, which is added to that of the next token."),
          },
      .switch_on = [](Recipe& recipe) { recipe.mtp.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.mtp.has_value(); },
      .blank_means_on = true};
}

Section neftune_section() {
  constexpr auto neftune = [](auto& recipe) -> auto& { return recipe.neftune.value(); };
  return {
      .name = "neftune",
      .help =
          "With this section, even an empty one, SFT adds uniform noise to the embeddings of "
          "the examples that it trains on.",
      .keys = {key("noise_alpha", neftune, &NeftuneRecipe::noise_alpha, real(non_negative),
                   "The noise is within this / sqrt(the example's tokens × the model's width).")},
      .switch_on = [](Recipe& recipe) { recipe.neftune.emplace(); },
      .is_on = [](const Recipe& recipe) { return recipe.neftune.has_value(); },
      .blank_means_on = true};
}

Section step_scheduler_section() {
  using Steps = StepSchedulerRecipe;
  constexpr auto steps = [](auto& recipe) -> auto& { return recipe.step_scheduler; };
  return {
      .name = "step_scheduler",
      .help = "The size of an update, and the length of the run.",
      .keys = {
          key("global_batch_size", steps, &Steps::global_batch_size, whole(1),
              "The examples in one update; in GRPO, the completions; in DPO, the pairs.")
              .unless("global_batch_tokens"),
          key("global_batch_tokens", steps, &Steps::global_batch_tokens, nullable(whole(1)),
              "In place of global_batch_size: an update takes as many whole examples as fit in "
              "this many tokens, and at least one."),
          key("local_batch_size", steps, &Steps::local_batch_size, nullable(whole(1), "auto"),
              "The most examples in one micro-batch; auto is as many as fit."),
          key("gradient_accumulation_steps", steps, &Steps::gradient_accumulation_steps,
              nullable(whole(1)),
              "Sets global_batch_size, for good, to this times local_batch_size times the ranks.")
              .unless("global_batch_tokens"),
          key("num_epochs", steps, &Steps::num_epochs, whole(1), "Passes over the examples."),
          key("max_steps", steps, &Steps::max_steps, nullable(whole(1)),
              "When set, the run's length in updates, over as many epochs as that takes."),
          key("max_minutes", steps, &Steps::max_minutes, nullable(real(positive)),
              "Save and stop, with status 0, in time for this limit on one process."),
          key("ckpt_every_steps", steps, &Steps::ckpt_every_steps, interval(),
              "How often to save a checkpoint; the last step always does."),
          key("val_every_steps", steps, &Steps::val_every_steps, interval(),
              "How often to validate; the last step always does."),
          key("log_every_steps", steps, &Steps::log_every_steps, whole(1),
              "How often to print a line when there is no terminal."),
      }};
}

Section optimizer_section() {
  constexpr auto optimizer = [](auto& recipe) -> auto& { return recipe.optimizer; };
  constexpr auto usual_rate = [](Recipe& recipe) {
    const bool names_adapter = exists(Path(recipe.model.name) / "adapter_config.json");
    const bool adapts = recipe.lora || recipe.model.adapter || names_adapter;
    const ObjectiveDeclaration objective = objective_of(recipe);
    recipe.optimizer.lr = adapts ? objective.adapter_lr : objective.all_weights_lr;
  };
  return {
      .name = "optimizer",
      .help = "How gradients become updates.",
      .keys = {
          key("name", optimizer, &OptimizerRecipe::name,
              choice<OptimizerName>({"adamw", "adamw_8bit"}),
              "adamw_8bit keeps each moment in one byte, as bitsandbytes does."),
          key("lr", optimizer, &OptimizerRecipe::lr, real(positive),
              "The peak learning rate; auto is 2e-4 for an adapter and 2e-5 for all weights, "
              "and in GRPO, DPO and KTO 5e-6 and 1e-6.")
              .automatic(usual_rate),
          key("betas", optimizer, &OptimizerRecipe::betas, two_reals(below_one),
              "The decay rates of the two moments."),
          key("eps", optimizer, &OptimizerRecipe::eps, real(positive),
              "Added to the root of the second moment."),
          key("weight_decay", optimizer, &OptimizerRecipe::weight_decay, real(non_negative),
              "Decoupled weight decay; norms and biases are spared."),
          key("max_grad_norm", optimizer, &OptimizerRecipe::max_grad_norm, bound(),
              "Gradients are clipped to this norm; 0 or null means no clipping."),
          key("state_precision", optimizer, &OptimizerRecipe::state_precision,
              choice<StatePrecision>({"auto", "fp32"}),
              "Of gradients and moments; auto is bf16 with stochastic rounding when all weights "
              "train in 16 bits."),
      }};
}

Section lr_scheduler_section() {
  using Schedule = LrSchedulerRecipe;
  constexpr auto schedule = [](auto& recipe) -> auto& { return recipe.lr_scheduler; };
  return {
      .name = "lr_scheduler",
      .help = "The learning rate over the run, on the curves of transformers' Trainer.",
      .keys = {
          key("type", schedule, &Schedule::type, choice<LrCurve>({"linear", "cosine", "constant"}),
              "The curve after the warm-up."),
          key("warmup_steps", schedule, &Schedule::warmup_steps, nullable(whole(0), "auto"),
              "Updates over which the rate rises; auto is a tenth of the run, and at most 1,000.")
              .unless("warmup_ratio"),
          key("warmup_ratio", schedule, &Schedule::warmup_ratio, nullable(real(up_to_one)),
              "The warm-up as a share of the run, rounded up, in place of warmup_steps."),
          key("start_lr", schedule, &Schedule::start_lr, real(non_negative),
              "The rate that the warm-up rises from."),
          key("min_lr", schedule, &Schedule::min_lr, real(non_negative),
              "The rate that the curve falls to; at most optimizer.lr."),
      }};
}

Section checkpoint_section() {
  constexpr auto checkpoint = [](auto& recipe) -> auto& { return recipe.checkpoint; };
  return {
      .name = "checkpoint",
      .help = "Which checkpoints stay.",
      .keys = {key("keep_last", checkpoint, &CheckpointRecipe::keep_last, nullable(whole(1), "all"),
                   "How many of the newest; the best by evaluation.best_by stays too.")}};
}

Section verify_section() {
  constexpr auto verify = [](auto& recipe) -> auto& { return recipe.verify.value(); };
  return {.name = "verify",
          .help =
              "With this section, even an empty one, a run ends with all the checks of `ftune "
              "verify`; without it, with the reload check alone.",
          .keys =
              {
                  key("kl_threshold", verify, &VerifyRecipe::kl_threshold, real(non_negative),
                      "The largest KL between the live model and its reload in ftune."),
                  key("hf_kl_threshold", verify, &VerifyRecipe::hf_kl_threshold,
                      nullable(real(non_negative), "auto"),
                      "The same for transformers and PEFT; auto is 3 times the untrained model's "
                      "KL, kept within 1e-5 to 0.1."),
                  key("no_check_resume", verify, &VerifyRecipe::no_check_resume, boolean(),
                      "Leave out the check that resumed steps equal unbroken ones."),
              },
          .switch_on = [](Recipe& recipe) { recipe.verify.emplace(); },
          .is_on = [](const Recipe& recipe) { return recipe.verify.has_value(); },
          .blank_means_on = true};
}

Section guard_section() {
  constexpr auto guard = [](auto& recipe) -> auto& { return recipe.guard; };
  return {.name = "guard",
          .help = "A step that isn't finite is skipped.",
          .keys = {key("max_consecutive_skips", guard, &GuardRecipe::max_consecutive_skips,
                       whole(1), "After this many in a row, the run saves and fails.")}};
}

Section memory_section() {
  constexpr auto memory = [](auto& recipe) -> auto& { return recipe.memory; };
  return {
      .name = "memory",
      .help = "The run is planned to fit.",
      .keys = {
          key("budget", memory, &MemoryRecipe::budget, nullable(byte_count(), "auto"),
              "A hard cap on all that the process takes on each device; auto is the whole device."),
          key("host_budget", memory, &MemoryRecipe::host_budget, nullable(byte_count(), "auto"),
              "The host's memory that each rank on a GPU is planned to stay within; auto is an "
              "equal share of seven eighths of it.")}};
}

Section distributed_section() {
  constexpr auto distributed = [](auto& recipe) -> auto& { return recipe.distributed; };
  constexpr auto one_for_each_gpu = [](Recipe& recipe) {
    const bool picks_gpus = recipe.device == "auto" || recipe.device == "cuda";
    recipe.distributed.ranks = picks_gpus ? std::max<std::int64_t>(count_gpus(), 1) : 1;
  };
  return {.name = "distributed",
          .help = "Training on several GPUs or hosts; see docs/distributed.md.",
          .keys = {
              key("ranks", distributed, &DistributedRecipe::ranks, whole(1, 1 << 16),
                  "The processes to start on this host; auto is one for each GPU. Under torchrun, "
                  "srun or mpirun, the launcher's count takes its place.")
                  .on_request(one_for_each_gpu),
              key("strategy", distributed, &DistributedRecipe::strategy,
                  choice<Strategy>({"auto", "replicate", "shard", "split_layers"}),
                  "Each rank holds the whole model, or a share of it; or one rank splits the "
                  "layers over its devices. auto shards or splits only what doesn't fit whole."),
              key("devices", distributed, &DistributedRecipe::devices, device_list(),
                  "What one rank splits the layers over, in place of device; auto is every GPU. "
                  "The first also has the embedding, the head and the loss."),
              key("ep_size", distributed, &DistributedRecipe::ep_size, whole(1, 1 << 16),
                  "Over how many neighbouring ranks each layer's experts are spread, under shard; "
                  "over all, if there are fewer. It divides the ranks and the experts."),
          }};
}

Section dist_env_section() {
  constexpr auto environment = [](auto& recipe) -> auto& { return recipe.dist_env; };
  return {
      .name = "dist_env",
      .help = "How ranks wait for each other.",
      .keys = {key("timeout_minutes", environment, &DistEnvRecipe::timeout_minutes, real(positive),
                   "The longest wait for weights or gradients. Loading, saving and rewards "
                   "don't count.")}};
}

// Takes `none` too, as transformers' report_to does.
Type<std::vector<Logger>> loggers() {
  using Loggers = std::vector<Logger>;
  const Type<Logger> one = choice<Logger>({"tensorboard", "wandb"});
  const auto read = [=](const Value& value, const Context& context) -> std::optional<Loggers> {
    const auto words = names().read(value, context);
    if (!words) return std::nullopt;
    Loggers found;
    if (words->size() == 1 && words->front() == "none") return found;
    for (const std::string& word : *words) {
      const std::optional<Logger> logger = one.read({.text = word}, context);
      if (!logger) return std::nullopt;
      if (std::ranges::count(found, *logger) == 0) found.push_back(*logger);
    }
    return found;
  };
  const auto write = [=](const Loggers& items) {
    std::vector<std::string> words(items.size());
    std::ranges::transform(items, words.begin(), one.write);
    return write_list(words);
  };
  return {"a list of tensorboard, wandb, both or none", read, write, Shape::list,
          or_word(or_word(one_or_list(one.json_schema), "none"), "null")};
}

Section logging_section() {
  constexpr auto logging = [](auto& recipe) -> auto& { return recipe.logging; };
  return {.name = "logging",
          .help = "Where metrics go besides metrics.jsonl and report.html; see docs/reports.md.",
          .keys = {
              key("report_to", logging, &LoggingRecipe::report_to, loggers(),
                  "The loggers. One that fails never stops training."),
              key("wandb", logging, &LoggingRecipe::wandb,
                  text_by_name({"project", "entity", "group", "name", "id"}),
                  "Where the run goes in Weights & Biases, as in {project: support-bot}."),
          }};
}

}  // namespace

const std::vector<Section>& schema() {
  static const std::vector<Section> sections = [] {
    std::vector all{top_section(), model_section(),   lora_section(),    row_repair_section(),
                    mtp_section(), neftune_section(), dataset_section(), validation_section()};
    for (const ObjectiveKeys& objective : objectives()) all.push_back(objective.section);
    all.insert(all.end(),
               {evaluation_section(), step_scheduler_section(), optimizer_section(),
                lr_scheduler_section(), checkpoint_section(), verify_section(), guard_section(),
                memory_section(), distributed_section(), dist_env_section(), logging_section()});
    return all;
  }();
  return sections;
}

}  // namespace ftune::recipe
