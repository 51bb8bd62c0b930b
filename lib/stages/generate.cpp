#include <algorithm>
#include <ctime>
#include <iostream>
#include <map>
#include <memory>
#include <system_error>
#include <vector>

#include <fmt/ranges.h>
#include <unistd.h>

#include "data/files/headerless.hpp"
#include "data/generated.hpp"
#include "data/json_text.hpp"
#include "data/messages.hpp"
#include "data/prompt.hpp"
#include "rewards/trust.hpp"
#include "run/result.hpp"
#include "run/trained.hpp"
#include "setup/devices.hpp"
#include "setup/model_source.hpp"
#include "stages/commands.hpp"
#include "stages/generator.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

// A file's answers are printed after each batch of this many.
constexpr std::size_t kRowsAtOnce = 256;

Sampling sampling_for(const GenerateRequest& request, const Agent* agent) {
  const std::int64_t usual = agent != nullptr ? agent->recipe().max_completion_length : 256;
  return {.max_new_tokens = request.max_new_tokens.value_or(usual),
          .temperature = request.temperature,
          .top_k = request.top_k,
          .top_p = request.top_p,
          .min_p = request.min_p,
          .stop_strings = request.stop,
          .shows_special = true};
}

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

// The usual advice is about a recipe, and this command has none.
std::vector<PromptRow> read_prompts(const Prompter& prompter, const Path& file) {
  try {
    return prompter.read(file);
  } catch (const MissingHeader& missing) {
    std::vector<std::string> names = missing.column_names();
    std::ranges::replace(names, std::string("text"), std::string("prompt"));
    throw InputError(
        "{}: the table has no header that names a prompt. If its first line is a row, name its "
        "columns, as in `--column_names {}`",
        file.filename().string(), fmt::join(names, ","));
  }
}

// What is known of a dialogue's first prompt before the model is loaded, if it has pictures.
std::vector<PromptRow> opening_of(const GenerateRequest& request, const Prompter& prompter,
                                  const ModelDescription& model) {
  if (request.images.empty()) return {};
  if (!model.tower)
    throw InputError("--image: this model has no vision tower that ftune can run. Leave it out");
  for (const Path& image : request.images) {
    if (std::error_code unreadable; !is_regular_file(image, unreadable))
      throw InputError("--image: there is no file {}", printable(image.string()));
  }
  try {
    const Turn turn{"user", request.prompt.value_or("")};
    PromptRow row = prompter.encode({&turn, 1}, request.images);
    row.source = "--image";
    return {std::move(row)};
  } catch (const InputError& error) {
    throw InputError("--image: {}", error.what());
  }
}

// Null unless the run had tools. They get prompts that are put as `wording` says.
std::unique_ptr<Agent> agent_for(const GenerateRequest& request, Recipe run,
                                 const DatasetRecipe& wording, const ModelText& model) {
  if (!request.tools || tools_in(run).empty()) return nullptr;
  try {
    std::vector<ProgramRecipe> programs;
    for (const ProgramRecipe* program : tools_in(run)) programs.push_back(*program);
    if (!request.trust_code) require_trusted({}, programs);
    run.dataset = wording;
    run.dataset.sources.clear();
    run.validation_dataset.reset();
    auto agent = std::make_unique<Agent>(run, model);
    std::ranges::for_each(programs, record_as_trusted);
    return agent;
  } catch (const InputError& error) {
    throw InputError("{}\nTo reply without the run's tools, pass --tools=false", error.what());
  }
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

std::vector<Played> reply_to(Generator& generator, const Agent* agent,
                             std::span<const PromptRow> rows) {
  if (agent == nullptr) return generator.reply(rows);
  std::vector<tools::Opening> openings;
  for (const PromptRow& row : rows) {
    openings.push_back({Json::parse(row.json), RandomKey()});
    openings.back().row["prompt"] = Json::parse(row.prompt);
  }
  return generator.reply(*agent, std::move(openings));
}

void answer_rows(Generator& generator, const Agent* agent, std::span<const PromptRow> rows) {
  const ReplyColumns columns = reply_columns_for(rows);
  while (!rows.empty()) {
    for (const auto& [completion, episode] :
         reply_to(generator, agent, rows.first(std::min(rows.size(), kRowsAtOnce)))) {
      Json line = Json::parse(rows.front().json);
      if (episode) {
        columns.write(line, episode->last_content(), episode->ending == "reply");
        Json& whole = line[columns.episode] = episode->summary();
        whole["tools"] = episode->schemas;
        if (agent->toolbox().has_environment()) whole["reset_text"] = episode->observation;
      } else {
        columns.write(line, completion.text, completion.finished);
      }
      std::cout << line.dump(-1, ' ', /*ensure_ascii=*/isatty(STDOUT_FILENO) == 1) << '\n'
                << std::flush;
      rows = rows.subspan(1);
    }
  }
}

// All but the answer, which is for standard output.
void log_message(const Json& message) {
  if (!is_reply(message))
    return log::info("{} gave: {}", message.value("name", ""), content_of(message));
  for (const char* key : {"reasoning_content", "thinking"}) {
    if (message.contains(key)) log::info("Reasoning: {}", message.value(key, ""));
  }
  if (!message.contains("tool_calls")) return;
  if (!content_of(message).empty()) log::info("{}", content_of(message));
  for (const Json& call : message["tool_calls"]) {
    const Json& function = call["function"];
    log::info("Calling {} with {}", function.value("name", ""),
              to_spaced_text(function["arguments"]));
  }
}

// What was said so far, and the model's side of what comes next.
class Dialogue {
 public:
  Dialogue(Generator& generator, const Prompter& prompter, const Agent* agent,
           std::span<const Path> images)
      : generator_(&generator), prompter_(&prompter), agent_(agent), images_(images) {}

  // The reply goes to standard output; without tools, as it is made.
  void say(const std::string& text) { agent_ != nullptr ? play_episode(text) : stream_reply(text); }

 private:
  void stream_reply(const std::string& text) {
    turns_.push_back({"user", text});
    const auto print = [](std::int64_t /*request*/, std::int64_t /*member*/,
                          std::string_view part) { std::cout << printable(part) << std::flush; };
    const PromptRow prompt = prompter_->has_template() ? prompter_->encode(turns_, images_)
                                                       : PromptRow{.ids = prompter_->encode(text)};
    const Completion reply = generator_->reply({&prompt, 1}, print).front().completion;
    std::cout << '\n' << std::flush;
    if (!reply.finished) note_cut_off();
    turns_.push_back({"assistant", reply.text});
  }

  void play_episode(const std::string& text) {
    const Json asked = prompter_->messages_for(text);
    messages_.insert(messages_.end(), asked.end() - (messages_.empty() ? std::ssize(asked) : 1),
                     asked.end());
    const tools::Opening opening{Json{{"prompt", messages_}}, RandomKey(), 0, observed_};
    const Episode episode =
        generator_->reply(*agent_, {opening}, log_message).front().episode.value();
    std::cout << printable(episode.last_content()) << '\n' << std::flush;
    if (episode.ending == "max_completion_length") note_cut_off();
    if (episode.ending == "max_turns")
      log::info("(cut off at the run's grpo.max_turns, {})", episode.turns);

    observed_[messages_.size() - 1] = content_of(messages_.back()).size();
    // Templates may refuse a result without its call, or a call without its result.
    messages_ = episode.prompt;
    if (episode.ending != "reply" || episode.errors > 0)
      return messages_.push_back(make_message("assistant", episode.last_content()));
    messages_.insert(messages_.end(), episode.messages.begin(), episode.messages.end());
    messages_ = read_messages(std::move(messages_), "messages");
  }

  void note_cut_off() const {
    log::info("(cut off at --max_new_tokens {})", generator_->max_new_tokens());
  }

  Generator* generator_;
  const Prompter* prompter_;
  const Agent* agent_;
  std::span<const Path> images_;                 // Of the first message.
  std::vector<Turn> turns_;                      // Without tools,
  Json messages_ = Json::array();                // and with them.
  std::map<std::size_t, std::size_t> observed_;  // As in tools::Opening.
};

void chat(Dialogue& dialogue) {
  const bool typed = isatty(STDIN_FILENO) == 1;
  if (typed) log::info("Type a message; Ctrl-D ends the chat");
  for (std::string line; std::cerr << (typed ? "> " : ""), std::getline(std::cin, line);) {
    if (!line.empty()) dialogue.say(line);
  }
}

}  // namespace

void generate(const GenerateRequest& request) {
  const std::optional<Trained> trained =
      request.trained ? std::optional(find_trained(*request.trained)) : std::nullopt;
  const Recipe run = trained ? trained->recipe() : Recipe();
  ModelSource source =
      trained ? find_result(*trained, run.model) : find_model({.name = request.model});
  const DatasetRecipe wording = wording_for(request, source, reading_for(request, run.dataset));
  const ModelText text{.folder = source.text_folder, .now = std::time(nullptr)};
  const PictureTokens pictures(
      source.base_folder, source.inheritance.settings.value_or(ResultSettings()).processor_args);
  const Prompter prompter(text.folder, wording, text.now, pictures);
  const auto rows = request.input ? read_prompts(prompter, *request.input)
                                  : opening_of(request, prompter, source.description);
  const std::unique_ptr<Agent> agent = agent_for(request, run, wording, text);
  for (const PromptRow& row : rows) {
    for (const Picture& picture : row.pictures) {
      if (agent) throw InputError("{}: ftune takes no pictures with tools", row.source);
      for (const PictureView& view : picture.views)
        source.see_pictures(pictures.processor(), view.size.area());
    }
  }

  const Recipe where = recipe_for(request);
  const at::TensorOptions options = open_devices(where);
  source.settle_tie(/*fetch=*/true);
  const Parallelism parallelism = parallelism_for_inference(source, where, options);
  Generator generator(load_model(source, options, Purpose::inference, run.seed, parallelism),
                      source, prompter.tokenizer(), sampling_for(request, agent.get()),
                      request.seed);
  if (request.input) return answer_rows(generator, agent.get(), rows);
  Dialogue dialogue(generator, prompter, agent.get(), request.images);
  request.prompt ? dialogue.say(*request.prompt) : chat(dialogue);
}

}  // namespace ftune
