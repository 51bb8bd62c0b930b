// A recipe after loading: typed, checked, and with every value that depends on another resolved.
// Fields are named as their keys and start at their defaults; docs/recipes.md describes each.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace ftune {

enum class Precision { automatic, bf16, fp16, fp32 };
enum class Quantization { automatic, none, nf4, fp8 };

struct ModelRecipe {
  std::string name;  // The absolute path of a folder, or else a Hub id.
  std::string revision = "main";
  std::optional<Path> adapter;  // Absolute. With it, Recipe::lora is empty.
  Precision precision = Precision::automatic;
  Quantization quantization = Quantization::automatic;
  std::int64_t max_seq_length = 4096;
  bool random_weights = false;
  std::vector<std::string> add_tokens;  // None is empty, and none is listed twice.
  std::string processor_args = "{}";    // A JSON object.
  std::vector<std::string> unfreeze;

  bool operator==(const ModelRecipe&) const = default;
};

struct LoraRecipe {
  std::int64_t rank = 16;
  double alpha = 32;
  double dropout = 0;
  std::vector<std::string> targets;  // Empty means all.
  bool rslora = false;
  std::vector<std::string> also_train;
  std::vector<std::string> exclude;  // Modules that get no adapter, although `targets` has them.
  bool moe_rank_scaling = false;
  bool format_1_dropout = false;  // No key sets it: see RunRecord.

  bool operator==(const LoraRecipe&) const = default;
};

struct RowRepairRecipe {
  double min_norm = 1e-6;
  std::int64_t max_rows = 256;

  bool operator==(const RowRepairRecipe&) const = default;
};

struct MtpRecipe {
  std::int64_t depth = 1;
  double loss_weight = 0.1;

  bool operator==(const MtpRecipe&) const = default;
};

struct NeftuneRecipe {
  double noise_alpha = 5;

  bool operator==(const NeftuneRecipe&) const = default;
};

enum class DatasetFormat {
  automatic,
  text,
  completion,
  chat,
  tokens,
  sharegpt,
  alpaca,
  squad,
  hellaswag,
  xlam,
  prompt
};
enum class TrainOn { assistant, last_turn, all, each_turn };
enum class TooLong { automatic, truncate, drop, error, truncate_left };
enum class UnwrittenText { error, drop };
enum class BadRows { error, skip };

struct DatasetRecipe {
  std::vector<Path> path;  // Each is the absolute path of a file or a folder, or else a Hub id.
  // In place of `path`. Each is whole: what it doesn't state has been filled in from this one.
  std::vector<DatasetRecipe> sources;
  double weight = 1;  // Of a source: the times that its rows are seen in an epoch.
  std::string revision = "main";
  std::optional<std::string> subset;
  std::string split = "train";  // It may end in a slice: see recipe/slice.hpp.
  DatasetFormat format = DatasetFormat::automatic;
  std::vector<std::string> column_names;       // For a table that has no header.
  std::map<std::string, std::string> columns;  // What ftune calls a column -> what the rows do.
  // Both are empty for none, and unset for those of the result that the run begins from.
  std::optional<std::string> system_prompt;
  std::optional<std::string> prompt_pattern;
  // "auto", "none", the absolute path of a file, or a template's text, which holds `{{` or `{%`.
  std::string chat_template = "auto";
  std::string template_args = "{}";  // A JSON object.
  std::optional<std::string> response_marker;
  TrainOn train_on = TrainOn::assistant;
  TooLong too_long = TooLong::automatic;
  bool truncate_history = false;
  UnwrittenText unwritten_text = UnwrittenText::error;
  BadRows bad_rows = BadRows::error;
  bool shuffle = true;
  std::optional<std::int64_t> limit;
  std::optional<std::int64_t> slice_seed;

  bool operator==(const DatasetRecipe&) const = default;
};

// Whether a value of `chat_template` is a template's own text.
inline bool is_template_text(const std::string& chat_template) {
  return chat_template.find("{{") != std::string::npos ||
         chat_template.find("{%") != std::string::npos;
}

// A fraction of the training set that is held out, or else a data set of its own.
struct ValidationRecipe {
  std::optional<double> fraction;
  DatasetRecipe dataset;  // Unused with `fraction`.

  bool operator==(const ValidationRecipe&) const = default;
};

struct Interval {
  std::int64_t steps = 0;  // 0 with `each_epoch`.
  bool each_epoch = false;

  bool operator==(const Interval&) const = default;
};

struct StepSchedulerRecipe {
  std::int64_t global_batch_size = 16;
  std::optional<std::int64_t> global_batch_tokens;  // With it, global_batch_size is unused.
  std::optional<std::int64_t> local_batch_size;     // Empty means as many as fit.
  // Already part of the global size, as the ranks then are.
  std::optional<std::int64_t> gradient_accumulation_steps;
  std::int64_t num_epochs = 1;
  std::optional<std::int64_t> max_steps;
  std::optional<double> max_minutes;
  Interval ckpt_every_steps{.steps = 100};
  Interval val_every_steps{.steps = 100};
  std::int64_t log_every_steps = 10;

  bool operator==(const StepSchedulerRecipe&) const = default;
};

enum class OptimizerName { adamw, adamw_8bit };
enum class StatePrecision { automatic, fp32 };

struct OptimizerRecipe {
  OptimizerName name = OptimizerName::adamw;
  double lr = 2e-5;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  std::optional<double> max_grad_norm = 1.0;  // Empty means no clipping; never 0.
  StatePrecision state_precision = StatePrecision::automatic;

  bool operator==(const OptimizerRecipe&) const = default;
};

enum class LrCurve { linear, cosine, constant };

struct LrSchedulerRecipe {
  LrCurve type = LrCurve::linear;
  // 0 with `warmup_ratio`. Empty means that it follows from the run's length.
  std::optional<std::int64_t> warmup_steps = 0;
  std::optional<double> warmup_ratio;
  double start_lr = 0;
  double min_lr = 0;

  bool operator==(const LrSchedulerRecipe&) const = default;
};

struct CheckpointRecipe {
  std::optional<std::int64_t> keep_last = 3;  // Empty means all.

  bool operator==(const CheckpointRecipe&) const = default;
};

struct VerifyRecipe {
  double kl_threshold = 0;
  std::optional<double> hf_kl_threshold;  // Empty means that it follows from the untrained model.
  bool no_check_resume = false;

  bool operator==(const VerifyRecipe&) const = default;
};

struct GuardRecipe {
  std::int64_t max_consecutive_skips = 5;

  bool operator==(const GuardRecipe&) const = default;
};

struct MemoryRecipe {
  std::optional<std::int64_t> budget;       // In bytes. Empty means the whole device.
  std::optional<std::int64_t> host_budget;  // For each rank that uses a GPU.

  bool operator==(const MemoryRecipe&) const = default;
};

enum class Strategy { automatic, replicate, shard, split_layers };

struct DistributedRecipe {
  std::int64_t ranks = 1;  // A launcher's, if there is one.
  Strategy strategy = Strategy::automatic;
  std::vector<std::string> devices;  // For split_layers. Empty means every GPU.
  std::int64_t ep_size = 1;          // Divides `ranks`.

  bool operator==(const DistributedRecipe&) const = default;
};

struct DistEnvRecipe {
  double timeout_minutes = 30;

  bool operator==(const DistEnvRecipe&) const = default;
};

enum class Logger { tensorboard, wandb };

struct LoggingRecipe {
  std::vector<Logger> report_to;             // Each at most once.
  std::map<std::string, std::string> wandb;  // Arguments of wandb.init.

  bool operator==(const LoggingRecipe&) const = default;
};

enum class RewardType {
  exact_match,
  number_match,
  regex,
  json,
  length,
  python,
  command,
  math_match
};

// Code that runs in child processes: something in a Python file, or else any command.
struct ProgramRecipe {
  Path file;                          // Absolute.
  std::string function;               // Of an environment, its `factory`.
  std::optional<std::string> python;  // Empty means FTUNE_PYTHON, or else python3.
  std::vector<std::string> run;       // Files among the words are absolute.
  double timeout_s = 300;
  std::int64_t workers = 1;
  std::optional<std::int64_t> concurrency;  // Requests that a worker has at once. Empty means auto.

  bool operator==(const ProgramRecipe&) const = default;
};

// Each type takes only some of the keys; docs/rewards.md says which.
struct RewardRecipe : ProgramRecipe {
  RewardType type = RewardType::exact_match;
  std::string name;  // Unique in the recipe, and never that of another metric.
  double weight = 1;
  std::string column = "answer";
  bool ignore_case = false;
  double tolerance = 0;
  std::string pattern;
  std::int64_t target = 0;  // In tokens.
  std::int64_t retries = 0;

  bool operator==(const RewardRecipe&) const = default;
};

struct EvaluationRecipe {
  std::vector<RewardRecipe> metrics;           // Each is reported as val_NAME.
  std::optional<std::int64_t> max_new_tokens;  // Empty means that it follows from the rows.
  std::optional<std::int64_t> limit;           // The most rows to reply to.
  std::string best_by = "auto";                // A field of metrics.jsonl, or the objective's own.
  std::optional<std::int64_t> patience;
  bool on_start = true;

  bool operator==(const EvaluationRecipe&) const = default;
};

enum class LossType { dapo, grpo, dr_grpo, bnpo, cispo, sapo };
enum class ScaleRewards { group, batch, none };
enum class ImportanceLevel { token, sequence };

// A column whose value is what `pattern` finds in another.
struct DerivedColumn {
  std::string name;
  std::string from;
  std::string pattern;

  bool operator==(const DerivedColumn&) const = default;
};

struct GrpoRecipe {
  std::int64_t num_generations = 8;  // Divides step_scheduler.global_batch_size.
  std::int64_t max_prompt_length = 1024;
  std::int64_t max_completion_length = 512;
  double temperature = 1;
  double top_p = 1;
  std::int64_t top_k = 0;  // 0 means off; never negative.
  double min_p = 0;
  std::vector<std::string> stop;
  bool include_stop = false;
  LossType loss_type = LossType::dapo;
  double epsilon = 0.2;
  double epsilon_high = 0.2;
  double sapo_temperature_pos = 1;
  double sapo_temperature_neg = 1.05;
  std::int64_t num_iterations = 1;
  ScaleRewards scale_rewards = ScaleRewards::group;
  ImportanceLevel importance_sampling_level = ImportanceLevel::token;
  std::optional<bool> importance_sampling_correction;  // Unless it is set, only in FP8.
  bool mask_truncated_completions = false;
  double beta = 0;
  std::optional<double> max_kl;
  std::vector<RewardRecipe> rewards;  // At least one, unless the environment has its own.
  std::vector<DerivedColumn> derived_columns;
  std::vector<ProgramRecipe> tools;
  std::optional<ProgramRecipe> environment;
  std::int64_t max_turns = 8;
  std::int64_t max_result_length = 1024;
  std::int64_t overlap_tokens = 128;

  bool has_episodes() const { return !tools.empty() || environment; }

  bool operator==(const GrpoRecipe&) const = default;
};

enum class DpoLoss {
  sigmoid,
  sigmoid_norm,
  hinge,
  ipo,
  robust,
  apo_zero,
  apo_down,
  orpo,
  simpo,
  sft
};

struct DpoRecipe {
  std::vector<DpoLoss> loss_type{DpoLoss::sigmoid};  // At least one, and none twice.
  std::vector<double> loss_weights;                  // One for each; empty means that all are 1.
  double beta = 0.1;
  double label_smoothing = 0;
  double simpo_gamma = 0.5;
  double cpo_alpha = 0;

  bool operator==(const DpoRecipe&) const = default;
};

enum class KtoLoss { kto, apo_zero_unpaired };

struct KtoRecipe {
  KtoLoss loss_type = KtoLoss::kto;
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;

  bool operator==(const KtoRecipe&) const = default;
};

struct DistillRecipe {
  std::string teacher;  // As ModelRecipe::name.
  std::string teacher_revision = "main";
  Quantization teacher_quantization = Quantization::automatic;
  bool teacher_random_weights = false;
  double beta = 0;
  double temperature = 1;
  std::optional<double> on_policy;  // Empty means 0, until the rows turn out to have no replies.
  std::optional<std::int64_t> max_prompt_length;  // Empty means what model.max_seq_length leaves.
  std::int64_t max_completion_length = 512;
  double top_p = 1;
  std::int64_t top_k = 0;

  bool operator==(const DistillRecipe&) const = default;
};

struct Recipe {
  Path output_dir;  // As given: a relative path starts at the working directory.
  std::int64_t seed = 42;
  std::string device = "auto";  // auto, cpu, cuda or cuda:N.
  ModelRecipe model;
  std::optional<LoraRecipe> lora;
  std::optional<RowRepairRecipe> embedding_row_repair;
  std::optional<MtpRecipe> mtp;
  std::optional<NeftuneRecipe> neftune;
  DatasetRecipe dataset;
  std::optional<ValidationRecipe> validation_dataset;
  EvaluationRecipe evaluation;
  StepSchedulerRecipe step_scheduler;
  OptimizerRecipe optimizer;
  LrSchedulerRecipe lr_scheduler;
  CheckpointRecipe checkpoint;
  std::optional<VerifyRecipe> verify;
  GuardRecipe guard;
  MemoryRecipe memory;
  DistributedRecipe distributed;
  DistEnvRecipe dist_env;
  LoggingRecipe logging;
  // The objective. With none of these, it is supervised fine-tuning.
  std::optional<GrpoRecipe> grpo;
  std::optional<DpoRecipe> dpo;
  std::optional<KtoRecipe> kto;
  std::optional<DistillRecipe> distill;

  bool operator==(const Recipe&) const = default;
};

}  // namespace ftune
