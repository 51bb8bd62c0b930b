#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "recipe/recipe.hpp"
#include "support/json.hpp"
#include "support/random.hpp"
#include "tools/call_syntax.hpp"

namespace ftune::tools {

class Server;

// What an episode starts from.
struct Opening {
  Json row;         // As Dataset::row gives it.
  RandomKey group;  // With `member`, it decides what the environment draws.
  std::int64_t member = 0;
  // By the index of a message of the prompt, where the text of an earlier `reset` starts in it.
  std::map<std::size_t, std::size_t> observed;
};

// What a call gave, or else its error in TRL's form. Either is for the model to read.
struct Result {
  std::string text;
  bool failed = false;
};

// What an environment says at the end of an episode.
struct Report {
  std::map<std::string, double> rewards;
  Json for_rewards;  // Its `state`, and any `link` through which a Python reward reaches it.
};

// A recipe's tools and environment, each running in its processes. Work starts at once, and
// `Pending::get` waits for it. That throws Error for a failure that isn't the model's to hear of.
class Toolbox {
 public:
  template <typename Value>
  struct Pending {
    std::future<Json> reply;
    std::function<Value(const Json&)> read;

    Value get() { return read(reply.get()); }
  };

  // Starts the programs, and asks for their schemas. Throws InputError.
  Toolbox(const std::vector<ProgramRecipe>& tools, const std::optional<ProgramRecipe>& environment);
  ~Toolbox();

  bool has_environment() const { return environment_ != nullptr; }
  // The names of the environment's own rewards.
  const std::vector<std::string>& rewards() const { return rewards_; }
  // As Rewards::file_hashes.
  const std::map<std::string, std::string>& file_hashes() const { return file_hashes_; }

  // Those of a row's episodes; null if there are none. Throws InputError if the environment has
  // several kinds, and the row names none of them.
  const Json& schemas_for(const Json& row) const;

  // An episode's number may be used again once its rewards are known. The first gives the text to
  // append to the prompt.
  Pending<std::string> reset(std::int64_t episode, const Opening& opening) const;
  Pending<Result> call(std::int64_t episode, const Call& call, const Json& schemas) const;
  Pending<Report> finish(std::int64_t episode) const;

 private:
  Server& start(const std::vector<ProgramRecipe>& entries, bool is_environment);
  void describe_environment();

  std::vector<std::unique_ptr<Server>> servers_;
  std::map<std::string, Server*> by_tool_;  // All but the environment's.
  Server* environment_ = nullptr;
  Json schemas_;
  std::map<std::string, Json> schemas_by_kind_;
  std::vector<std::string> rewards_;
  std::map<std::string, std::string> file_hashes_;
};

}  // namespace ftune::tools
