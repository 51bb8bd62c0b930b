#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <future>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "rewards/command.hpp"
#include "support/json.hpp"

namespace ftune::tools {

// The processes of one program of tools, or of an environment. They speak the JSON lines of
// docs/tools.md, each with a thread of its own, so nobody waits until a reply is needed.
class Server {
 public:
  // `label` starts messages, as in "tool search".
  Server(std::string label, ProgramRecipe program, rewards::Command command);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  const std::string& label() const { return label_; }
  double timeout() const { return program_.timeout_s; }

  // Requests with the same `episode` go to the same process, one after another. A call that hangs
  // its process gets {"timed_out": true}, and the process starts again. Once a process has died,
  // broken the protocol, or hung with an episode or in any other request, every reply is an Error.
  std::future<Json> ask(Json request);

 private:
  struct Request {
    Json message;
    std::promise<Json> reply;
  };
  class Worker;

  void work(std::int64_t number);
  bool hand_out(Worker& worker);

  std::string label_;
  ProgramRecipe program_;
  rewards::Command command_;

  std::mutex mutex_;  // Guards the next three.
  std::deque<Request> queue_;
  std::exception_ptr failure_;
  bool is_closing_ = false;
  std::condition_variable has_news_;
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace ftune::tools
