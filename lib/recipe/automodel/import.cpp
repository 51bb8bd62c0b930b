#include "recipe/automodel/import.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "recipe/automodel/adapter.hpp"
#include "recipe/automodel/batches.hpp"
#include "recipe/automodel/datasets.hpp"
#include "recipe/automodel/translation.hpp"
#include "recipe/scalars.hpp"
#include "recipe/schema.hpp"
#include "recipe/yaml.hpp"

namespace ftune::recipe::automodel {
namespace {

void translate_model(Translation& recipe) {
  const std::string loader = recipe.take_class("model");
  if (!loader.empty() && loader != "from_pretrained") {
    recipe.refuse("model._target_", "expected one that ends in from_pretrained");
  }
  recipe.refuse("model.config", "ftune reads a model's shape only from its config.json");
  recipe.copy("model.pretrained_model_name_or_path", "model.name");
  recipe.copy("model.revision", "model.revision");
  static const std::map<std::string, std::string> precisions{
      {"bfloat16", "bf16"}, {"float16", "fp16"}, {"float32", "fp32"}};
  for (const char* key : {"model.torch_dtype", "model.dtype"}) {
    const Value* type = recipe.take(key);
    if (type == nullptr) continue;
    Value precision = *type;
    const auto found = precisions.find(split_dotted(type->text).back());
    if (found != precisions.end()) precision.text = found->second;
    recipe.set("model.precision", std::move(precision));
  }
  for (const char* key : {"model.trust_remote_code", "model.attn_implementation", "model.backend",
                          "model.use_liger_kernel", "model.use_sdpa_patching", "model.force_hf",
                          "model.output_hidden_states", "compile", "nvtx", "prewarm"}) {
    recipe.ignore(key, own_kernels);
  }
  recipe.allow_only("model.backend.fake_balanced_gate", {"false"},
                    "ftune routes tokens as the model does; set it to false");

  recipe.ignore("quantization", "ftune has one way to hold 4-bit weights");
  if (recipe.take_flag("quantization.load_in_4bit", false)) recipe.set("model.quantization", "nf4");
  recipe.allow_only("quantization.bnb_4bit_quant_type", {"nf4"}, "expected nf4");
  recipe.allow_only("quantization.load_in_8bit", {"false"}, "use load_in_4bit, or neither");
}

// The weights and the loss are the same in either type, and only the products are rounded more.
void translate_fp8(Translation& recipe) {
  constexpr std::string_view reason = "ftune multiplies trained weights in model.precision";
  const bool enabled = recipe.take_flag("fp8.enabled", false);
  recipe.ignore("fp8", reason);
  recipe.ignore("fp8.enabled", reason);
  const std::string key = enabled ? "fp8.enabled" : "model.backend.te_fp8";
  if (recipe.find(key) == nullptr) return;
  recipe.warn(key,
              "ftune trains this model in model.precision, not in FP8. With LoRA, "
              "--model.quantization fp8 multiplies the frozen weights in FP8");
}

// Automodel leaves the depth to the model's config, where it is 1 for any that ftune can train.
void translate_mtp(Translation& recipe) {
  const std::string depth = "model.num_nextn_predict_layers";
  const std::string weight = "model.mtp_loss_scaling_factor";
  const std::string repeats = "model.mtp_use_repeated_layer";
  if (recipe.number(depth) == 0 || recipe.number(weight) == 0) {
    for (const std::string& key : {depth, weight, repeats})
      recipe.ignore(key, "the mtp layers are not trained");
    return;
  }
  if (recipe.find(depth) == nullptr && recipe.find(weight) == nullptr &&
      recipe.find(repeats) == nullptr)
    return;
  recipe.set("mtp.depth", "1");
  recipe.copy(depth, "mtp.depth");
  recipe.copy(weight, "mtp.loss_weight");
  if (!recipe.take_flag(repeats, false) && recipe.number(depth) > 1) {
    recipe.refuse(
        depth,
        "ftune trains one MTP module, at every depth; set model.mtp_use_repeated_layer to true");
  }
}

// The section may be the number alone.
void translate_neftune(Translation& recipe) {
  const Value* section = recipe.find("neftune");
  if (section == nullptr) return;
  recipe.set("neftune.noise_alpha", "5");
  recipe.copy(section->is_map() ? "neftune.noise_alpha" : "neftune", "neftune.noise_alpha");
}

void translate_steps(Translation& recipe) {
  recipe.set("step_scheduler.ckpt_every_steps", "epoch");
  if (recipe.find("validation_dataset") != nullptr) {
    recipe.set("step_scheduler.val_every_steps", "epoch");
  }
  if (recipe.find("step_scheduler.max_steps") == nullptr)
    recipe.set("step_scheduler.num_epochs", "10");
  for (const std::string key : {"num_epochs", "max_steps", "ckpt_every_steps", "val_every_steps"}) {
    recipe.copy("step_scheduler." + key, "step_scheduler." + key);
  }
  recipe.ignore("step_scheduler.save_checkpoint_every_epoch", "ckpt_every_steps alone decides");
  recipe.ignore("step_scheduler.gc_every_steps", own_kernels);
  for (const std::string key : {"log_remote_every_steps", "loss_average_window_steps"})
    recipe.ignore("step_scheduler." + key, "ftune records every step");
  recipe.copy("seed", "seed");
  recipe.ignore("rng", own_kernels);
  recipe.copy("rng.seed", "seed");
}

// Returns the peak rate, or 0 if it is not a number, which the loader then reports.
double translate_optimizer(Translation& recipe) {
  const std::string kind = recipe.take_class("optimizer");
  if (kind != "Adam" && kind != "AdamW" && kind != "FusedAdam" && kind != "FlashAdamW") {
    recipe.refuse(
        "optimizer",
        "ftune has only AdamW; expected a _target_ that ends in Adam, AdamW, FusedAdam or "
        "FlashAdamW");
  }
  if (kind == "FlashAdamW") recipe.set("optimizer.name", "adamw_8bit");
  for (const std::string key : {"master_weights", "master_weight_bits", "store_param_remainders",
                                "exp_avg_dtype", "exp_avg_sq_dtype"})
    recipe.ignore("optimizer." + key, "ftune chooses the types of the optimizer's state");
  for (const std::string key : {"adam_w_mode", "bias_correction"})
    recipe.allow_only("optimizer." + key, {"true"}, "ftune has only AdamW; set it to true");
  if (kind == "Adam" && recipe.number("optimizer.weight_decay") > 0) {
    recipe.warn("optimizer.weight_decay",
                "ftune decays the weights as AdamW does; Adam adds the decay to the gradient");
  }
  recipe.set("optimizer.lr", "1e-3");
  recipe.set("optimizer.weight_decay", kind.ends_with("AdamW") ? "0.01" : "0");
  for (const std::string key : {"lr", "betas", "eps", "weight_decay"}) {
    recipe.copy("optimizer." + key, "optimizer." + key);
  }
  for (const char* key : {"optimizer.foreach", "optimizer.fused"}) recipe.ignore(key, own_kernels);
  recipe.copy("clip_grad_norm.max_norm", "optimizer.max_grad_norm");
  recipe.copy("lr_scheduler.max_lr", "optimizer.lr");
  for (const char* key : {"lr_scheduler.max_lr", "optimizer.lr"}) {
    if (recipe.find(key) != nullptr) return recipe.number(key).value_or(0);
  }
  return 1e-3;
}

void translate_rates(Translation& recipe, double peak) {
  if (recipe.find("lr_scheduler") == nullptr) return recipe.set("lr_scheduler.type", "constant");
  recipe.set("lr_scheduler.type", "cosine");
  recipe.copy("lr_scheduler.lr_decay_style", "lr_scheduler.type");
  recipe.set("lr_scheduler.warmup_steps", "auto");
  recipe.copy("lr_scheduler.lr_warmup_steps", "lr_scheduler.warmup_steps");
  recipe.set("lr_scheduler.start_lr", format_real(peak / 10));
  recipe.copy("lr_scheduler.init_lr", "lr_scheduler.start_lr");
  const Value* style = recipe.find("lr_scheduler.lr_decay_style");
  if (style == nullptr || style->text != "constant") {
    recipe.set("lr_scheduler.min_lr", format_real(peak / 100));
  }
  recipe.copy("lr_scheduler.min_lr", "lr_scheduler.min_lr");
  const Value* length = recipe.find("step_scheduler.max_steps");
  recipe.allow_only("lr_scheduler.lr_decay_steps",
                    {length == nullptr ? std::string_view() : length->text},
                    "ftune decays the rate over the whole run; remove it");
}

void translate_checkpoints(Translation& recipe) {
  recipe.copy("checkpoint.checkpoint_dir", "output_dir");
  recipe.set("checkpoint.keep_last", "all");
  recipe.copy("checkpoint.max_recent_checkpoints", "checkpoint.keep_last");
  recipe.ignore("checkpoint", "ftune always saves, in its own layout");
  recipe.refuse("checkpoint.restore_from",
                "ftune reads only its own checkpoints: remove it, and pass --resume");

  const std::string checks = "ci.checkpoint_robustness";
  recipe.ignore("ci", "they are for Automodel's CI");
  if (recipe.find(checks) == nullptr) return;
  recipe.set("verify.hf_kl_threshold", "5e-3");
  for (const std::string key : {"kl_threshold", "hf_kl_threshold", "no_check_resume"}) {
    recipe.copy(fmt::format("{}.{}", checks, key), "verify." + key);
  }
}

void translate_rest(Translation& recipe) {
  const Value* name = recipe.take("recipe");
  if (name != nullptr && name->is_map()) name = name->find("_target_");
  if (name != nullptr && !name->text.ends_with("TrainFinetuneRecipeForNextTokenPrediction")) {
    recipe.refuse("recipe", "ftune runs only TrainFinetuneRecipeForNextTokenPrediction");
  }
  recipe.ignore("loss_fn", own_kernels);
  if (const std::string loss = recipe.take_class("loss_fn"); !loss.ends_with("CrossEntropy")) {
    recipe.refuse("loss_fn._target_", "ftune's loss is the cross-entropy");
  }
  if (recipe.number("distributed.ep_size") > 1)
    recipe.copy("distributed.ep_size", "distributed.ep_size");
  recipe.copy("dist_env.timeout_minutes", "dist_env.timeout_minutes");
  for (const char* key :
       {"distributed", "distributed_config", "dist_env", "parallelizer", "autopipeline"}) {
    recipe.ignore(key, "ftune lays the model out itself, on the ranks that it is started with");
  }
  recipe.ignore("skypilot", "ftune runs on the machine where it is started");
  recipe.ignore("tool_call_eval", "evaluation.metrics scores replies");
  recipe.ignore("qat", "it is switched off");
  recipe.allow_only("qat.enabled", {"false"},
                    "ftune has no quantization-aware training; set it to false");
}

void translate_row_repair(Translation& recipe) {
  const std::string section = "embedding_row_repair";
  if (recipe.find(section) == nullptr) return;
  if (!recipe.take_flag(section + ".enabled", true))
    return recipe.ignore(section, "it is switched off");
  if (recipe.find("peft") != nullptr)
    return recipe.refuse(section, "an adapter wouldn't hold the repaired rows; remove it, or peft");
  recipe.set(section + ".min_norm", "1e-6");
  for (const char* key : {".min_norm", ".max_rows"}) recipe.copy(section + key, section + key);
}

void translate_loggers(Translation& recipe) {
  recipe.ignore("mlflow", "metrics go to metrics.jsonl");
  recipe.ignore("wandb", "W&B's other settings come from its WANDB_ variables");
  if (recipe.find("wandb") == nullptr || !recipe.take_flag("wandb.enable", true)) return;
  recipe.set("logging.report_to", "wandb");
  for (const std::string key : {"project", "entity", "group", "name", "id"}) {
    recipe.copy("wandb." + key, "logging.wandb." + key);
  }
  // Ignoring it would send a run to the service that was meant to stay here.
  recipe.allow_only("wandb.mode", {"online"}, "remove it, and set WANDB_MODE instead");
}

// A key that both programs have is set afterwards, unless the translation looks into its value.
bool is_set_afterwards(const Override& word) {
  const std::string& name = word.name;
  if (name == "distributed.strategy")
    return word.value == "replicate" || word.value == "shard" || word.value == "split_layers";
  if (name == "optimizer.lr" || name == "optimizer.weight_decay" ||
      name == "step_scheduler.max_steps" || name == "step_scheduler.global_batch_size" ||
      name.ends_with(".split")) {
    return false;
  }
  const std::vector<std::string> path = split_dotted(name);
  const Section* section = find_section(path.front());
  if (section == nullptr) return schema().front().find(name) != nullptr;
  return path.size() == 1 || section->find(path[1]) != nullptr;
}

// Automodel reads a value as a Python literal, and makes any key that is missing.
void apply_to_theirs(Value& root, const Override& word) {
  std::string text = word.value.value_or("true");
  if (text.starts_with('(') && text.ends_with(')')) {
    text = "[" + text.substr(1, text.size() - 2) + "]";
  }
  Value value = text.find_first_of("[{'\"") == 0 ? parse_override(word.name, text)
                                                 : plain_scalar(text, command_line);
  Value& slot = root.reach(word.name, command_line);
  value.key = slot.key;
  slot = std::move(value);
}

}  // namespace

bool is_recipe(const Value& root) {
  return std::ranges::any_of(
      root.children, [](const Value& section) { return section.find("_target_") != nullptr; });
}

Value import_recipe(Value root, std::span<const Override> overrides) {
  std::vector<Override> afterwards;
  for (const Override& word : overrides) {
    if (is_set_afterwards(word)) {
      afterwards.push_back(word);
    } else {
      apply_to_theirs(root, word);
    }
  }
  Translation recipe(std::move(root));
  translate_model(recipe);
  translate_fp8(recipe);
  translate_mtp(recipe);
  translate_neftune(recipe);
  translate_adapter(recipe);
  translate_row_repair(recipe);
  translate_datasets(recipe);
  translate_batches(recipe);
  translate_steps(recipe);
  translate_rates(recipe, translate_optimizer(recipe));
  translate_checkpoints(recipe);
  translate_loggers(recipe);
  translate_rest(recipe);
  Value ours = std::move(recipe).finish();
  apply_overrides(ours, afterwards);
  return ours;
}

}  // namespace ftune::recipe::automodel
