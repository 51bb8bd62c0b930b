#include <algorithm>
#include <array>
#include <ctime>
#include <iostream>
#include <vector>

#include <ATen/ops/empty.h>
#include <unistd.h>

#include "data/generated.hpp"
#include "data/prompt.hpp"
#include "rollout/rollout.hpp"
#include "run/result.hpp"
#include "run/trained.hpp"
#include "setup/devices.hpp"
#include "setup/model_source.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// A file's answers are printed after each batch of this many.
constexpr std::size_t kRowsAtOnce = 256;

class Generator {
 public:
  Generator(Model model, const ModelSource& source, const Tokenizer& tokenizer,
            const GenerateRequest& request)
      : model_(std::move(model)),
        meta_model_(make_meta_model(source, model_.head.weight.scalar_type(), Purpose::inference)
                        .split_like(model_.partitions())),
        tokenizer_(&tokenizer),
        sampling_{.max_new_tokens = request.max_new_tokens.value_or(256),
                  .temperature = request.temperature,
                  .top_k = request.top_k,
                  .top_p = request.top_p,
                  .min_p = request.min_p,
                  .stop_ids = source.stop_ids,
                  .stop_strings = request.stop,
                  .shows_special = true},
        key_(RandomKey(request.seed).with("sampling")) {
    if (const auto eos = tokenizer.eos()) sampling_.stop_ids.push_back(*eos);
  }

  Request ask(std::vector<std::int32_t> prompt) {
    if (const std::int32_t id = std::ranges::max(prompt); id >= model_.description.vocabulary) {
      throw InputError(
          "the prompt has the token {}, which the model's vocabulary of {} lacks. Check "
          "that the tokenizer is this model's",
          tokenizer_->piece(id), model_.description.vocabulary);
    }
    return {.prompt = std::move(prompt), .key = key_.with(asked_++)};
  }

  Completions answer(std::span<const Request> requests, const Listener& listener = {}) const {
    const std::int64_t most_together = model_.device().is_cuda() ? 64 : 16;
    RolloutShape shape{.most_sequences = std::min(std::ssize(requests), most_together),
                       .longest_completion = sampling_.max_new_tokens};
    for (const Request& request : requests) {
      shape.longest_prompt = std::max(shape.longest_prompt, std::ssize(request.prompt));
    }
    Rollout rollout(model_, meta_model_, shape, memory_for(shape), tokenizer_);
    return rollout.generate(requests, sampling_, {}, listener).value_or(Completions());
  }

  // The reply goes to standard output as it is made.
  std::string say(std::vector<std::int32_t> prompt) {
    const auto print = [](std::int64_t /*request*/, std::int64_t /*member*/,
                          std::string_view text) { std::cout << printable(text) << std::flush; };
    const Completion reply = answer(std::array{ask(std::move(prompt))}, print).front().front();
    std::cout << '\n' << std::flush;
    if (!reply.finished) log::info("(cut off at --max_new_tokens {})", sampling_.max_new_tokens);
    return reply.text;
  }

 private:
  // Half of what there is leaves room for the libraries, and on the host for the weights.
  std::vector<Tensor> memory_for(const RolloutShape& shape) const {
    const std::vector<Partition>& partitions = model_.partitions();
    const Footprint footprint(meta_model_, shape);
    std::vector<std::int64_t> rooms;
    for (const std::int64_t least : footprint.shares(footprint.least_pages)) {
      const at::Device device = partitions[rooms.size()].device;
      const std::int64_t available =
          (device.is_cuda() ? free_memory(device) : total_memory(device)) /
          std::ranges::count(partitions, device, &Partition::device);
      if (least > available) {
        throw InputError(
            "a prompt of {} tokens and a reply of {} need {} of memory, but there is {}. Lower "
            "--max_new_tokens, or shorten the prompt",
            human_count(shape.longest_prompt), human_count(shape.longest_completion),
            human_bytes(least), human_bytes(available));
      }
      rooms.push_back(available / 2);
    }
    std::vector<Tensor> memory;
    for (const std::int64_t bytes : footprint.shares(footprint.pages_within(rooms)))
      memory.push_back(
          at::empty({bytes}, at::dtype(at::kByte).device(partitions[memory.size()].device)));
    return memory;
  }

  Model model_;
  Model meta_model_;
  const Tokenizer* tokenizer_;
  Sampling sampling_;
  RandomKey key_;
  std::int64_t asked_ = 0;
};

// One that says no more than where to run.
Recipe recipe_for(const GenerateRequest& request) {
  Recipe recipe;
  recipe.model.precision = request.precision;
  if (request.devices.size() == 1) {
    recipe.device = request.devices.front();
    return recipe;
  }
  recipe.distributed.strategy = Strategy::split_layers;
  for (const std::string& name : request.devices) {
    if (name == "auto") throw InputError("--device lists auto; expected cpu or cuda:N in a list");
    recipe.distributed.devices.push_back(open_device(name, request.precision).device().str());
  }
  return recipe;
}

// Prompts are put as they were in training. `rows` says how the run read its columns.
DatasetRecipe wording_for(const GenerateRequest& request, const ModelSource& source,
                          DatasetRecipe rows) {
  const ResultSettings settings = source.inheritance.settings.value_or(ResultSettings());
  const auto unless_empty = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  rows.chat_template =
      settings.plain_text ? "none" : source.inheritance.chat_template.value_or("auto");
  rows.template_args = settings.template_args;
  rows.system_prompt = unless_empty(request.system_prompt.value_or(settings.system_prompt));
  rows.prompt_pattern = unless_empty(request.prompt_pattern.value_or(settings.prompt_pattern));
  return rows;
}

// How the run read the columns of rows like those of `--input`.
DatasetRecipe reading_for(const GenerateRequest& request, const DatasetRecipe& trained_on) {
  DatasetRecipe rows = request.input ? source_for(*request.input, trained_on) : trained_on;
  if (!request.column_names.empty()) rows.column_names = request.column_names;
  return rows;
}

// The first names that no row has.
ReplyColumns reply_columns_for(std::span<const PromptRow> rows) {
  for (int number = 1;; ++number) {
    ReplyColumns columns(number);
    const bool is_free = std::ranges::all_of(rows, [&](const PromptRow& row) {
      Json values = Json::parse(row.json);
      return columns.is_free_in(values);
    });
    if (!is_free) continue;
    if (number > 1)
      log::info("The rows keep their own columns, so replies are in {}", columns.reply);
    return columns;
  }
}

void answer_rows(Generator& generator, std::span<const PromptRow> rows) {
  const ReplyColumns columns = reply_columns_for(rows);
  while (!rows.empty()) {
    std::vector<Request> requests;
    for (const PromptRow& row : rows.first(std::min(rows.size(), kRowsAtOnce))) {
      requests.push_back(generator.ask(row.ids));
    }
    for (const std::vector<Completion>& replies : generator.answer(requests)) {
      Json line = Json::parse(rows.front().json);
      columns.write(line, replies.front().text, replies.front().finished);
      std::cout << line.dump(-1, ' ', /*ensure_ascii=*/isatty(STDOUT_FILENO) == 1) << '\n'
                << std::flush;
      rows = rows.subspan(1);
    }
  }
}

void chat(Generator& generator, const Prompter& prompter) {
  const bool typed = isatty(STDIN_FILENO) == 1;
  if (typed) log::info("Type a message; Ctrl-D ends the chat");
  std::vector<Turn> turns;
  for (std::string line; std::cerr << (typed ? "> " : ""), std::getline(std::cin, line);) {
    if (line.empty()) continue;
    turns.push_back({"user", line});
    const auto prompt = prompter.has_template() ? prompter.encode(turns) : prompter.encode(line);
    turns.push_back({"assistant", generator.say(prompt)});
  }
}

}  // namespace

void generate(const GenerateRequest& request) {
  const std::optional<Trained> trained =
      request.trained ? std::optional(find_trained(*request.trained)) : std::nullopt;
  const Recipe run = trained ? trained->recipe() : Recipe();
  ModelSource source =
      trained ? find_result(*trained, run.model) : find_model({.name = request.model});
  const Prompter prompter(source.text_folder,
                          wording_for(request, source, reading_for(request, run.dataset)),
                          std::time(nullptr));
  const auto rows = request.input ? prompter.read(*request.input) : std::vector<PromptRow>();

  const Recipe where = recipe_for(request);
  const at::TensorOptions options = open_devices(where);
  source.settle_tie(/*fetch=*/true);
  const Parallelism parallelism{.partitions = partitions_for_inference(source, where, options)};
  Generator generator(load_model(source, options, Purpose::inference, run.seed, parallelism),
                      source, prompter.tokenizer(), request);
  if (request.input) {
    answer_rows(generator, rows);
  } else if (request.prompt) {
    generator.say(prompter.encode(*request.prompt));
  } else {
    chat(generator, prompter);
  }
}

}  // namespace ftune
