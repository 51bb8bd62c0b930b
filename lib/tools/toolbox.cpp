#include "tools/toolbox.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "data/json_text.hpp"
#include "rewards/protocol.hpp"
#include "support/hash.hpp"
#include "text/jinja/printing.hpp"
#include "tools/server.hpp"

namespace ftune {

extern const char* const kToolWorker;  // scripts/bridges/tool_worker.py
extern const char* const kToolRunner;  // scripts/bridges/ftune_tool_runner.py
extern const char* const kToolSchema;  // scripts/bridges/ftune_tool_schema.py
extern const char* const kUserCode;    // scripts/bridges/ftune_user_code.py

namespace tools {
namespace {

// Functions of one file share its processes, and so its globals, unless their keys differ.
std::vector<std::vector<ProgramRecipe>> by_process(const std::vector<ProgramRecipe>& tools) {
  std::vector<std::vector<ProgramRecipe>> groups;
  for (const ProgramRecipe& tool : tools) {
    const auto found = std::ranges::find_if(groups, [&](const std::vector<ProgramRecipe>& group) {
      ProgramRecipe first = group.front();
      first.function = tool.function;
      return tool.run.empty() && first == tool;
    });
    (found == groups.end() ? groups.emplace_back() : *found).push_back(tool);
  }
  return groups;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_spaced_text(value);
}

// The entry of a reply that must be of `fallback`'s type, if it is there at all.
Json entry_of(const Json& reply, const char* key, const Json& fallback, const Server& server) {
  if (const Json error = reply.value("error", Json()); !error.is_null())
    throw Error("{} failed: {}", server.label(), text_of(error));
  Json value = reply.value(key, Json());
  if (value.is_null()) return fallback;
  if (value.type() == fallback.type()) return value;
  throw Error("{} gave {} as its {}; expected a JSON {}", server.label(),
              rewards::excerpt(value.dump()), key, fallback.type_name());
}

bool has_tool(const Json& schemas, const Json& name) {
  return std::ranges::any_of(schemas,
                             [&](const Json& each) { return each["function"]["name"] == name; });
}

// `all` with the schemas of `more`, each in OpenAI's form.
Json joined(Json all, const Json& more, const Server& server) {
  for (Json schema : more) {
    if (!schema.contains("function")) schema = Json{{"type", "function"}, {"function", schema}};
    const Json& function = schema["function"];
    if (!function.contains("name") || !function["name"].is_string()) {
      throw Error(
          "{} described a tool as {}; expected an object with a name, a description and parameters",
          server.label(), rewards::excerpt(function.dump()));
    }
    if (has_tool(all, function["name"]))
      throw Error("{}: there is already a tool named {}; rename one", server.label(),
                  function["name"].dump());
    all.push_back(std::move(schema));
  }
  return all;
}

Result failure(const std::string& message) {
  return {fmt::format("{{'error': {}}}", jinja::repr(message)), /*failed=*/true};
}

Toolbox::Pending<Result> failed_at_once(const std::string& message) {
  std::promise<Json> nothing;
  nothing.set_value({});
  return {nothing.get_future(), [message](const Json&) { return failure(message); }};
}

}  // namespace

Toolbox::Toolbox(const std::vector<ProgramRecipe>& tools,
                 const std::optional<ProgramRecipe>& environment) {
  try {
    for (const std::vector<ProgramRecipe>& entries : by_process(tools)) start(entries, false);
    if (environment) environment_ = &start({*environment}, true);
    for (const std::unique_ptr<Server>& server : servers_) {
      if (server.get() == environment_) continue;
      const Json own =
          entry_of(server->ask({{"op", "describe"}}).get(), "tools", Json::array(), *server);
      if (own.empty()) throw Error("{} described no tools", server->label());
      schemas_ = joined(schemas_, own, *server);
      for (const Json& schema : schemas_)
        by_tool_.try_emplace(schema["function"]["name"].get<std::string>(), server.get());
    }
    if (environment) describe_environment();
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
}

Toolbox::~Toolbox() = default;

Server& Toolbox::start(const std::vector<ProgramRecipe>& entries, bool is_environment) {
  const ProgramRecipe& program = entries.front();
  std::vector<std::string> names(entries.size());
  std::ranges::transform(entries, names.begin(), &ProgramRecipe::function);
  rewards::Bridge bridge;
  if (program.run.empty()) {
    bridge = {kToolWorker,
              {is_environment ? "factory" : "function", program.file,
               std::to_string(program.concurrency.value_or(1))},
              {{"ftune_user_code", kUserCode},
               {"ftune_tool_runner", kToolRunner},
               {"ftune_tool_schema", kToolSchema}}};
    bridge.arguments.insert(bridge.arguments.end(), names.begin(), names.end());
  } else {
    names = {Path(program.run.front()).filename()};
  }
  std::string label =
      fmt::format("{} {}", is_environment ? "environment" : "tool", fmt::join(names, ", "));
  rewards::Command command(program, label, bridge);
  for (const auto& [word, file] : command.files()) {
    if (file.is_absolute()) file_hashes_[word] = hash_file(file);
  }
  return *servers_.emplace_back(
      std::make_unique<Server>(std::move(label), program, std::move(command)));
}

void Toolbox::describe_environment() {
  const Server& server = *environment_;
  const Json reply = environment_->ask({{"op", "describe"}}).get();
  schemas_ = joined(schemas_, entry_of(reply, "tools", Json::array(), server), server);
  const Json kinds = entry_of(reply, "environments", Json::object(), server);
  for (const auto& kind : kinds.items())
    schemas_by_kind_[kind.key()] = joined(schemas_, kind.value(), server);
  for (const Json& name : entry_of(reply, "rewards", Json::array(), server))
    rewards_.push_back(text_of(name));
}

const Json& Toolbox::schemas_for(const Json& row) const {
  if (schemas_by_kind_.empty()) return schemas_;
  const Json kind = row.value("environment", Json());
  const auto found =
      kind.is_string() ? schemas_by_kind_.find(kind.get<std::string>()) : schemas_by_kind_.end();
  if (found != schemas_by_kind_.end()) return found->second;
  throw InputError("the column \"environment\" is {}; expected one of {}", show(kind),
                   fmt::join(std::views::keys(schemas_by_kind_), ", "));
}

Toolbox::Pending<std::string> Toolbox::reset(std::int64_t episode, const Opening& opening) const {
  // NumPy takes no more than 32 bits, and some libraries want them signed.
  const auto seed_of = [](RandomKey key) { return key.value() >> 33U; };
  const RandomKey key = opening.group.with("reset");
  return {
      environment_->ask({{"op", "reset"},
                         {"episode", episode},
                         {"row", opening.row},
                         {"seed", seed_of(key.with(opening.member))},
                         {"group_seed", seed_of(key)}}),
      [this](const Json& reply) { return text_of(entry_of(reply, "text", "", *environment_)); }};
}

Toolbox::Pending<Result> Toolbox::call(std::int64_t episode, const Call& call,
                                       const Json& schemas) const {
  if (!call.problem.empty())
    return failed_at_once(fmt::format("The call is malformed: {}.", call.problem));
  if (!has_tool(schemas, call.name))
    return failed_at_once(fmt::format("Tool {} not found.", call.name));
  const auto found = by_tool_.find(call.name);
  Server* const server = found == by_tool_.end() ? environment_ : found->second;
  Json request{{"op", "call"},
               {"name", call.name},
               {"arguments", call.arguments},
               {"timeout_s", server->timeout()}};
  if (server == environment_) request["episode"] = episode;
  const auto read = [server](const Json& reply) -> Result {
    if (const Json fatal = reply.value("fatal", Json()); !fatal.is_null())
      throw Error("{} failed: {}", server->label(), text_of(fatal));
    if (reply.value("timed_out", Json()) == true)
      return failure(fmt::format("The call timed out after {} s.", server->timeout()));
    if (const Json error = reply.value("error", Json()); !error.is_null())
      return failure(text_of(error));
    if (reply.contains("result")) return {text_of(reply["result"])};
    throw Error("{} answered a call with {}; expected a result or an error", server->label(),
                rewards::excerpt(reply.dump()));
  };
  return {server->ask(std::move(request)), read};
}

Toolbox::Pending<Report> Toolbox::finish(std::int64_t episode) const {
  const auto read = [this](const Json& reply) {
    const Server& server = *environment_;
    Report report{.for_rewards = {{"state", entry_of(reply, "state", Json::object(), server)}}};
    if (reply.contains("link")) report.for_rewards["link"] = reply["link"];
    const Json scores = entry_of(reply, "rewards", Json::object(), server);
    for (const auto& score : scores.items()) {
      if (score.value().is_null()) continue;
      if (!score.value().is_number() || std::ranges::count(rewards_, score.key()) == 0) {
        throw Error("{} gave the rewards {}; expected numbers, under the names that it described",
                    server.label(), rewards::excerpt(scores.dump()));
      }
      report.rewards[score.key()] = score.value().get<double>();
    }
    return report;
  };
  return {environment_->ask({{"op", "finish"}, {"episode", episode}}), read};
}

}  // namespace tools
}  // namespace ftune
