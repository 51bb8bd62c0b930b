#include "tools/episodes.hpp"

#include <chrono>
#include <utility>

#include "data/messages.hpp"
#include "support/stopwatch.hpp"

namespace ftune {

using tools::Toolbox;

std::string Episode::last_content() const {
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    if (is_reply(*message)) return std::string(content_of(*message));
  }
  return "";
}

Json Episode::summary() const {
  return {{"messages", messages},
          {"turns", turns},
          {"tool_calls", calls},
          {"tool_errors", errors},
          {"ending", ending}};
}

Attempt Episode::attempt(std::string_view row, std::vector<TokenId> ids) const {
  return {row, last_content(), std::move(ids), messages.dump(),
          environment.is_null() ? "" : environment.dump()};
}

template <typename Value>
Value Episodes::await(Toolbox::Pending<Value>& pending) {
  const Stopwatch waited;
  // Also after it: a scheduler's signal reaches every process of a job, and may have ended the
  // tool.
  for (bool is_ready = false; !is_ready;) {
    is_ready = pending.reply.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
    if (rules_.check) rules_.check();
  }
  seconds_waited_ += waited.seconds();
  return pending.get();
}

Episodes::Episodes(const Agent& agent, std::vector<tools::Opening> openings, Rules rules)
    : agent_(&agent),
      chat_(&agent.chat(rules.for_validation)),
      rules_(std::move(rules)),
      plays_(openings.size()) {
  const Toolbox& toolbox = agent.toolbox();
  std::vector<Conversation> conversations;
  std::vector<Toolbox::Pending<std::string>> resets;
  for (tools::Opening& opening : openings) {
    opening.row = agent.with_derived_columns(opening.row);
    conversations.push_back(agent.conversation_of(opening.row));
    if (toolbox.has_environment()) resets.push_back(toolbox.reset(std::ssize(resets), opening));
  }

  tools::Context context;
  std::string observation;
  for (std::size_t i = 0; i < openings.size(); ++i) {
    const std::string before = std::exchange(observation, resets.empty() ? "" : await(resets[i]));
    auto& [messages, schemas, arguments] = conversations[i];
    auto& last = messages.back()["content"].get_ref<std::string&>();
    openings[i].observed[messages.size() - 1] = last.size();
    last += observation;
    if (i == 0 || observation != before || openings[i].row != openings[i - 1].row)
      context = chat_->prompt(conversations[i], openings[i].observed);
    plays_[i] = {{context.ids, messages, observation, schemas}, arguments, context.thought};
  }
}

void Episodes::add_message(Play& play, Json message) const {
  if (rules_.witness) rules_.witness(message);
  play.episode.messages.push_back(std::move(message));
}

void Episodes::add_reply(Play& play, const tools::Reply& reply) const {
  Json message = make_message("assistant", reply.content);
  if (!reply.reasoning.empty())
    message[chat_->syntax().name == "Harmony" ? "thinking" : "reasoning_content"] = reply.reasoning;
  for (const auto& [name, arguments, problem] : reply.calls) {
    if (!problem.empty()) continue;
    const Json function{{"name", name}, {"arguments", arguments}};
    message["tool_calls"].push_back({{"type", "function"}, {"function", function}});
  }
  add_message(play, std::move(message));
  ++play.episode.turns;
}

bool Episodes::hear(std::int64_t index, std::span<const TokenId> ids) {
  Play& play = plays_[index];
  const std::size_t start = std::exchange(play.length, ids.size());
  const tools::Reply reply =
      chat_->read(ids.subspan(start, ids.size() - start - 1), play.episode.schemas, play.thought);
  add_reply(play, reply);
  if (reply.calls.empty() || play.episode.turns == agent_->recipe().max_turns) {
    play.episode.ending = reply.calls.empty() ? "reply" : "max_turns";
    return false;
  }
  for (const tools::Call& call : reply.calls)
    play.calls.emplace_back(call.problem.empty() ? call.name : "unknown",
                            agent_->toolbox().call(index, call, play.episode.schemas));
  return true;
}

std::vector<TokenId> Episodes::answer(std::int64_t index) {
  Play& play = plays_[index];
  Episode& episode = play.episode;
  Json results = Json::array();
  for (auto& [name, pending] : std::exchange(play.calls, {})) {
    const auto [text, failed] = await(pending);
    ++episode.calls;
    if (failed) ++episode.errors;
    results.push_back({{"role", "tool"},
                       {"name", name},
                       {"content", chat_->cut(text, agent_->recipe().max_result_length)}});
  }
  tools::Context context = chat_->results(results, play.template_arguments);
  if (std::cmp_greater(play.length + context.ids.size(), rules_.max_tokens)) return {};
  for (Json& message : results) add_message(play, std::move(message));
  play.length += context.ids.size();
  play.thought = context.thought;
  return std::move(context.ids);
}

void Episodes::end(std::int64_t index, std::span<const TokenId> ids,
                   std::optional<std::string_view> text) {
  Play& play = plays_[index];
  if (ids.size() == play.length) return;
  add_reply(play,
            text ? tools::read_reply(*text, chat_->syntax(), play.episode.schemas, play.thought)
                 : chat_->read(ids.subspan(play.length), play.episode.schemas, play.thought));
  if (text) play.episode.ending = "reply";
}

std::vector<Episode> Episodes::finish() {
  const Toolbox& toolbox = agent_->toolbox();
  std::vector<Toolbox::Pending<tools::Report>> reports;
  while (toolbox.has_environment() && reports.size() < plays_.size())
    reports.push_back(toolbox.finish(std::ssize(reports)));
  std::vector<Episode> all;
  for (Play& play : plays_) {
    Episode& episode = all.emplace_back(std::move(play.episode));
    if (reports.empty()) continue;
    tools::Report report = await(reports[all.size() - 1]);
    episode.rewards = std::move(report.rewards);
    episode.environment = std::move(report.for_rewards);
    episode.environment["prompt"] = episode.prompt;
  }
  return all;
}

void try_environment(const Agent& agent, Rewards* rewards, std::string_view row) {
  try {
    const std::int64_t count = agent.recipe().num_generations;
    std::vector<tools::Opening> openings;
    while (std::ssize(openings) < count)
      openings.push_back({Json::parse(row), RandomKey(), std::ssize(openings)});
    const std::vector<TokenId> ids{0, 1, 2, 3};
    Episodes episodes(agent, std::move(openings), {});
    for (std::int64_t i = 0; i < count; ++i) episodes.end(i, ids, "This is a trial reply: 1");
    std::vector<Attempt> attempts;
    for (const Episode& episode : episodes.finish()) attempts.push_back(episode.attempt(row, ids));
    if (rewards != nullptr) rewards->score(attempts, 0);
  } catch (const Error& error) {
    throw InputError("in a trial episode, {}", error.what());
  }
}

}  // namespace ftune
