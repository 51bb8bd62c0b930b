// What recipes resolve to. test_refusals.py has those that are refused.
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>

#include "recipe/load.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

using Words = std::vector<std::string>;

// Four lines, which end inside the dataset section.
constexpr const char* least = "model:\n  name: owner/model\ndataset:\n  path: train.jsonl\n";

// A working directory with data in it.
class Project {
 public:
  Project() {
    std::filesystem::current_path(scratch_.path());
    write("train.jsonl");
    write("held.jsonl");
  }
  Project(const Project&) = delete;
  Project& operator=(const Project&) = delete;
  ~Project() {
    std::error_code ignored;
    std::filesystem::current_path(before_, ignored);
  }

  Path write(const Path& name, const std::string& bytes = "") const {
    return std::filesystem::canonical(scratch_.write(name, bytes));
  }

  // Every recipe that a test loads must also survive being written and read again.
  Recipe load(const std::string& text, const Words& overrides = {},
              const Path& file = "recipe.yaml") const {
    write(file, text);
    Recipe recipe = load_recipe(file, overrides);
    const std::string resolved = to_yaml(recipe);
    INFO(resolved);
    CHECK(load_recipe(write("run/resolved.yaml", resolved)) == recipe);
    return recipe;
  }

  Recipe with(const std::string& more, const Words& overrides = {}) const {
    return load(least + more, overrides);
  }

 private:
  Scratch scratch_;
  Path before_ = std::filesystem::current_path();
};

TEST_CASE_METHOD(Project, "a model and data make a recipe") {
  CHECK(with("") == Recipe{.output_dir = "runs/recipe",
                           .model = {.name = "owner/model"},
                           .dataset = {.path = {write("train.jsonl")}}});
  CHECK(load("", {"--model.name=owner/model", "--dataset.path=train.jsonl"}) == with(""));
}

TEST_CASE_METHOD(Project, "every key reaches its field") {
  const Recipe recipe = load(R"(
output_dir: out
seed: 7
device: cuda:1
model: {name: a/b, revision: v2, precision: fp32, max_seq_length: 64, random_weights: true}
lora: {rank: 4, alpha: 6, dropout: 0.1, targets: [q, v], rslora: true, also_train: [lm_head]}
dataset:
  path: [train.jsonl, held.jsonl]
  format: chat
  columns: {messages: turns}
  system_prompt: Be brief.
  chat_template: none
  template_args: {think: false}
  response_marker: "### Reply:\n"
  train_on: last_turn
  too_long: drop
  bad_rows: skip
  shuffle: false
  limit: 9
step_scheduler: {global_batch_size: 6, local_batch_size: 2, gradient_accumulation_steps: 3,
                 num_epochs: 2, max_steps: 11, val_every_steps: epoch, log_every_steps: 5}
optimizer: {name: adamw, lr: 0.5, betas: [0.1, 0.2], eps: 0.3, weight_decay: 0.4, max_grad_norm: 2}
lr_scheduler: {type: cosine, warmup_steps: 3, start_lr: 0.125, min_lr: 0.25}
)");
  CHECK(recipe.output_dir == "out");
  CHECK(recipe.seed == 7);
  CHECK(recipe.device == "cuda:1");
  CHECK(recipe.model == ModelRecipe{"a/b", "v2", {}, Precision::fp32, {}, 64, true});
  CHECK(recipe.lora == LoraRecipe{4, 6, 0.1, {"q", "v"}, true, {"lm_head"}});
  CHECK(recipe.dataset == DatasetRecipe{.path = {write("train.jsonl"), write("held.jsonl")},
                                        .format = DatasetFormat::chat,
                                        .columns = {{"messages", "turns"}},
                                        .system_prompt = "Be brief.",
                                        .chat_template = "none",
                                        .template_args = R"({"think": false})",
                                        .response_marker = "### Reply:\n",
                                        .train_on = TrainOn::last_turn,
                                        .too_long = TooLong::drop,
                                        .bad_rows = BadRows::skip,
                                        .shuffle = false,
                                        .limit = 9});
  CHECK(recipe.step_scheduler ==
        StepSchedulerRecipe{6, {}, 2, 3, 2, 11, {}, {.steps = 100}, {.each_epoch = true}, 5});
  CHECK(recipe.optimizer == OptimizerRecipe{OptimizerName::adamw, 0.5, {0.1, 0.2}, 0.3, 0.4, 2});
  CHECK(recipe.lr_scheduler == LrSchedulerRecipe{LrCurve::cosine, 3, {}, 0.125, 0.25});
}

TEST_CASE_METHOD(Project, "the schema gives a value its type, however it is spelled") {
  for (const char* rate : {"3e-5", "'3e-5'", "3.0E-05", "+0.00003", ".000_03", "!!float 3e-5"}) {
    CHECK(with(fmt::format("optimizer: {{lr: {}}}", rate)).optimizer.lr == 3e-5);
  }
  for (const char* count : {"1e3", "1_000", "\"1000\"", "1000.0", "01000"}) {
    CHECK(with(fmt::format("  limit: {}", count)).dataset.limit == 1000);
  }
  for (const char* no : {"False", "no", "OFF", "'false'", "0"}) {
    CHECK_FALSE(with(fmt::format("  shuffle: {}", no)).dataset.shuffle);
  }
  for (const char* none : {"0", "null", "~", "None", ""}) {
    CHECK_FALSE(with(fmt::format("optimizer:\n  max_grad_norm: {}", none)).optimizer.max_grad_norm);
  }
  CHECK(with("", {"--model.revision=1.10"}).model.revision == "1.10");
  CHECK(with("seed: 9223372036854775807").seed == INT64_MAX);
}

TEST_CASE_METHOD(Project, "template arguments keep their types and their order") {
  CHECK(with("  template_args: {z: False, b: '1', c: 2, d: 1e-5, e: [~, x], f: {g: 2.0}, h: none}")
            .dataset.template_args ==
        R"({"z": false, "b": "1", "c": 2, "d": 1.0e-05, "e": [null, "x"], "f": {"g": 2.0}, )"
        R"("h": "none"})");
}

TEST_CASE_METHOD(Project, "any text survives being written") {
  for (const char* text : {"null", "None", "auto", "true", "~", " a: b # c ", "1e3", "${HOME}",
                           "$${x} ${{ y }} $", "two\nlines\r\n\t\"\\\x1b\x7f", "é\u00a0\u2028😀"}) {
    Recipe recipe = with("");
    recipe.dataset.system_prompt = recipe.dataset.columns["text"] = text;
    recipe.dataset.chat_template = std::string("{{ x }}") + text;
    recipe.dataset.template_args = R"({"${a}": "$${b}"})";
    CHECK(load(to_yaml(recipe)) == recipe);
  }
}

TEST_CASE_METHOD(Project, "lora is switched on and off, and the rate follows") {
  for (const char* on : {"lora:", "lora: {}", "lora: true", "lora:\nseed: 42"}) {
    CHECK(with(on).lora == LoraRecipe{});
  }
  for (const char* off : {"lora: false", "lora: null", "lora: ~ # all"}) CHECK(!with(off).lora);
  CHECK(with("", {"--lora"}).lora == LoraRecipe{});
  CHECK(with("lora: {rank: 8}", {"--lora"}).lora == LoraRecipe{.rank = 8, .alpha = 16});
  CHECK(with("lora: false", {"--lora.rank=8"}).lora == LoraRecipe{.rank = 8, .alpha = 16});
  CHECK(with("lora:", {"--optimizer.lr=auto"}).optimizer.lr == 2e-4);
  CHECK(with("lora: {rank: 8}", {"--lora=null"}) == with(""));
  CHECK(with("lora: {rank: 8}", {"--lora", "false"}).optimizer.lr == 2e-5);

  const Path adapter = write("adapter/adapter_config.json").parent_path();
  const Recipe continued = with("", {"--model.adapter=adapter/"});
  CHECK(continued.model.adapter == adapter);
  CHECK(continued.optimizer.lr == 2e-4);
}

TEST_CASE_METHOD(Project, "validation rows are read as the training rows are") {
  const std::string training = "  columns: {prompt: q}\n  train_on: all\n  limit: 5\n";
  CHECK(with(training + "validation_dataset: {path: held.jsonl, too_long: drop}")
            .validation_dataset == ValidationRecipe{.dataset = {.path = {write("held.jsonl")},
                                                                .split = "validation",
                                                                .columns = {{"prompt", "q"}},
                                                                .train_on = TrainOn::all,
                                                                .too_long = TooLong::drop,
                                                                .shuffle = false}});
  CHECK(with("validation_dataset: {fraction: 0.1}").validation_dataset.value().fraction == 0.1);
  CHECK(with("validation_dataset:") == with(""));
}

TEST_CASE_METHOD(Project, "accumulation fixes the size of an update") {
  CHECK(with("step_scheduler: {local_batch_size: 4, gradient_accumulation_steps: 8}")
            .step_scheduler.global_batch_size == 32);
}

TEST_CASE_METHOD(Project, "overrides mean what the file would") {
  CHECK(with("  columns: {completion: a}\nseed: 1",
             {"--seed=2", "--seed", "3", "--lora.rslora", "--lora.targets=q,v", "--optimizer.betas",
              "[0.8, 0.9]", "--dataset.columns.prompt=q", "--dataset.template_args.a.b=false",
              "--dataset.template_args.c='5'", "--dataset.system_prompt=[Note]: a=b # c",
              "--dataset.chat_template={{ x }}", "--lr_scheduler={type: cosine}"}) == with(R"(
  columns: {prompt: q, completion: a}
  template_args: {a: {b: false}, c: "5"}
  system_prompt: "[Note]: a=b # c"
  chat_template: "{{ x }}"
seed: 3
lora: {rslora: true, targets: [q, v]}
optimizer: {betas: [0.8, 0.9]}
lr_scheduler: {type: cosine})"));
}

TEST_CASE_METHOD(Project, "an override displaces the key that it excludes") {
  CHECK(with("lr_scheduler: {warmup_steps: 5}", {"--lr_scheduler.warmup_ratio=0.1"}) ==
        with("lr_scheduler: {warmup_steps: 0, warmup_ratio: 0.1}"));
  CHECK(with("lr_scheduler: {warmup_ratio: 0.1}", {"--lr_scheduler.warmup_steps=0"}) == with(""));
  CHECK(with("validation_dataset: {path: held.jsonl}", {"--validation_dataset.fraction=0.5"}) ==
        with("validation_dataset: {fraction: 0.5}"));
}

TEST_CASE_METHOD(Project, "anchors, merge keys and variables expand") {
  setenv("FTUNE_TEST_SET", "12", 1);
  setenv("FTUNE_TEST_EMPTY", "", 1);
  const Recipe recipe = load(R"(
model: {name: a/b}
seed: &count ${FTUNE_TEST_SET}
output_dir: runs/${FTUNE_TEST_UNSET:-a${FTUNE_TEST_SET}}-${FTUNE_TEST_EMPTY:-b}
dataset: &data {path: train.jsonl, limit: *count, system_prompt: "$${HOME}"}
validation_dataset:
  path: held.jsonl
  <<: *data
)");
  CHECK(recipe.output_dir == "runs/a12-b");
  CHECK(recipe.dataset.system_prompt == "${HOME}");
  CHECK(recipe.validation_dataset.value().dataset.limit == 12);
  CHECK(recipe.validation_dataset.value().dataset.path == std::vector{write("held.jsonl")});
}

TEST_CASE_METHOD(Project, "inputs are looked for from the working directory, then the recipe's") {
  write("sub/train.jsonl");
  const Path beside = write("sub/more.jsonl");
  const Path model = write("sub/tiny/config.json").parent_path();
  const Path chat = write("sub/chat.jinja");
  const Recipe recipe = load(
      "model: {name: tiny}\ndataset: {path: [train.jsonl, more.jsonl], chat_template: chat.jinja}",
      {}, "sub/r.yaml");
  CHECK(recipe.dataset.path == std::vector{write("train.jsonl"), beside});
  CHECK(recipe.model.name == model);
  CHECK(recipe.dataset.chat_template == chat);
}

TEST_CASE_METHOD(Project, "a file reads alike however an editor saved it") {
  const std::string text = std::string(least) + "  system_prompt: |\n    one\n    two\nlora:\n";
  std::string windows = "\xef\xbb\xbf";
  std::string wide = "\xff\xfe";
  for (const char letter : text) {
    windows += letter == '\n' ? "\r\n" : std::string{letter};
    wide += {letter, '\0'};
  }
  CHECK(load(text).dataset.system_prompt == "one\ntwo\n");
  CHECK(load(windows) == load(text));
  CHECK(load(wide) == load(text));
  CHECK(load("---\n" + text + "---\n") == load(text));
}

}  // namespace
}  // namespace ftune
