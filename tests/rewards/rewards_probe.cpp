// rewards_probe RECIPE: answers each JSON line of its input with one of its own, with the signal
// handling of a run.
//
//   {"try": [ROW...]}                                    tries the rewards, and describes them
//   {"attempts": [{"row", "bytes", "ids"}...], "step"}   scores them
#include <iostream>
#include <string>
#include <vector>

#include "recipe/load.hpp"
#include "rewards/rewards.hpp"
#include "support/json.hpp"
#include "support/process.hpp"

namespace ftune {
namespace {

constexpr std::int64_t max_steps = 50;

Json answer(Rewards& rewards, const Json& request, const StopRequests& stop) {
  if (request.contains("try")) {
    const auto rows = request["try"].get<std::vector<std::string>>();
    rewards.try_on({.count = std::ssize(rows),
                    .at = [&](std::int64_t i) { return std::string_view(rows[i]); },
                    .source = [](std::int64_t i) { return std::to_string(i); }});
    return {{"names", rewards.names()},
            {"weights", rewards.weights()},
            {"hashes", rewards.file_hashes()}};
  }
  std::vector<Attempt> attempts;
  for (const Json& attempt : request["attempts"]) {
    const std::vector<unsigned char> bytes = attempt["bytes"];
    attempts.push_back({.row = attempt["row"].get_ref<const std::string&>(),
                        .text = {bytes.begin(), bytes.end()},
                        .ids = attempt["ids"]});
  }
  const auto scores =
      rewards.score(attempts, request["step"], [&] { return stop.signal().has_value(); });
  if (!scores) return {{"abandoned", true}};
  Json reply{{"metrics", rewards.metrics()}, {"extras", rewards.extras()}};
  for (const auto& of_reward : *scores) {
    Json& list = reply["scores"].emplace_back(Json::array());
    for (const auto& score : of_reward) list.push_back(score ? Json(*score) : Json());
  }
  return reply;
}

void serve(const Path& recipe) {
  outlive_terminal();
  const StopRequests stop;
  Rewards rewards(objective_of(load_recipe(recipe)), max_steps);
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = answer(rewards, Json::parse(line), stop);
    } catch (const RewardError& error) {
      reply = {{"reward_error", error.what()}};
    }
    std::cout << reply << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace ftune

int main(int /*count*/, char** words) {
  try {
    ftune::serve(words[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
