#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tools/agent.hpp"

namespace ftune {

struct Episode {
  std::vector<TokenId> prompt_ids;
  Json prompt;              // Messages, with what the environment added.
  std::string observation;  // That text.
  Json schemas;
  Json messages = Json::array();  // Those after the prompt, as TRL gives them to rewards.
  // "reply", or the limit that ended it: "max_turns" or "max_completion_length".
  std::string ending = "max_completion_length";
  std::int64_t turns = 0;
  std::int64_t calls = 0;                 // That were answered, malformed ones too,
  std::int64_t errors = 0;                // and those among them that failed.
  std::map<std::string, double> rewards;  // The environment's own.
  Json environment;  // What other rewards are told of it. Null if there is none.

  // Of its last reply, without reasoning or calls.
  std::string last_content() const;
  // What a line of completions.jsonl or of `ftune generate` says of it.
  Json summary() const;
  // As rewards take it. `ids` are its completion.
  Attempt attempt(std::string_view row, std::vector<TokenId> ids) const;
};

// Episodes that are played together, without the model: they hear its turns, and answer them.
// Methods throw Error if a tool's process dies, or if the environment fails outside a call.
class Episodes {
 public:
  using Witness = std::function<void(const Json& message)>;
  struct Rules {
    bool for_validation = false;
    std::int64_t max_tokens = 0;  // Of a completion.
    std::function<void()> check;  // Is called during every wait, and may throw to end it.
    Witness witness;              // Is shown each message as it is added.
  };

  // One for each opening, with its environment reset. `agent` must outlive it, and has one at a
  // time.
  Episodes(const Agent& agent, std::vector<tools::Opening> openings, Rules rules);

  const Agent& agent() const { return *agent_; }
  const tools::ToolChat& chat() const { return *chat_; }
  const Episode& operator[](std::int64_t index) const { return plays_[index].episode; }

  // `ids` are all of the completion so far, and end with a stop token. Starts the turn's calls, and
  // returns whether there will be an answer.
  bool hear(std::int64_t index, std::span<const TokenId> ids);
  // Waits for the calls. Gives the ids of their results, or none if they don't fit.
  std::vector<TokenId> answer(std::int64_t index);
  // Notes whatever of the whole completion wasn't heard. `text` is that, if a stop string cut it.
  void end(std::int64_t index, std::span<const TokenId> ids, std::optional<std::string_view> text);

  // Once all have ended.
  std::vector<Episode> finish();

  double seconds_waited() const { return seconds_waited_; }

 private:
  struct Play {
    Episode episode;
    Json template_arguments;
    const ThoughtTags* thought = nullptr;
    std::size_t length = 0;  // The ids of the completion that were heard or given.
    std::vector<std::pair<std::string, tools::Toolbox::Pending<tools::Result>>> calls;
  };

  template <typename Value>
  Value await(tools::Toolbox::Pending<Value>& pending);
  void add_message(Play& play, Json message) const;
  void add_reply(Play& play, const tools::Reply& reply) const;

  const Agent* agent_;
  const tools::ToolChat* chat_;
  Rules rules_;
  std::vector<Play> plays_;
  double seconds_waited_ = 0;
};

// Plays episodes of `row` in which the model calls nothing, and has any `rewards` score them.
// Throws InputError.
void try_environment(const Agent& agent, Rewards* rewards, std::string_view row);

}  // namespace ftune
