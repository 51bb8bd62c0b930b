#include "tools/server.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "rewards/process.hpp"
#include "rewards/protocol.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace ftune::tools {
namespace {

constexpr double kGlance = 0.001;  // How soon a new request reaches a process that has others.
// A program that keeps time itself is given this long to say so.
constexpr double kGrace = 1;
// For what isn't a call, such as the imports.
constexpr double kLeastPatience = 300;

}  // namespace

// One process, and the requests that it has.
class Server::Worker {
 public:
  Worker(Server& server, std::int64_t number) : server_(&server), number_(number) { start(); }

  bool is_idle() const { return asked_.empty(); }

  bool accepts(const Json& message) const {
    const std::int64_t most =
        is_ready_ && !is_trying_one_ ? server_->program_.concurrency.value_or(offered_) : 0;
    if (std::ssize(asked_) >= most) return false;
    if (!message.contains("episode")) return true;
    const Json& episode = message["episode"];
    return episode.get<std::int64_t>() % server_->program_.workers == number_ &&
           std::ranges::none_of(asked_, [&](const auto& each) {
             return each.second.message.value("episode", Json()) == episode;
           });
  }

  void send(Request request) {
    request.message["id"] = next_id_;
    process_->send(
        request.message.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
    asked_.emplace(next_id_++, std::move(request));
    quiet_ = {};
  }

  void listen() {
    if (const std::optional<std::string> line = process_->receive(kGlance)) return settle(*line);
    const Json& oldest = asked_.begin()->second.message;
    const bool is_call = oldest["op"] == "call";
    const double limit = std::max(server_->timeout(), is_call ? 0 : kLeastPatience);
    if (quiet_.seconds() < limit + kGrace) return;
    // An environment's state would be lost with its process.
    if (!is_call || oldest.contains("episode")) process_->time_out(limit);
    start_again();
  }

  void fail(const std::exception_ptr& failure) {
    for (auto& [id, request] : asked_) request.reply.set_exception(failure);
    for (Request& request : suspects_) request.reply.set_exception(failure);
  }

 private:
  // Any one of several calls may have held up the rest, so a call is blamed only if it hangs alone.
  void start_again() {
    log::warn("{} hangs, so its process starts again", server_->label_);
    process_->dismiss();
    if (asked_.size() == 1) {
      asked_.begin()->second.reply.set_value({{"timed_out", true}});
    } else {
      for (auto& [id, request] : asked_) suspects_.push_back(std::move(request));
    }
    asked_.clear();
    start();
  }

  void try_next_suspect() {
    is_trying_one_ = !suspects_.empty();
    if (!is_trying_one_) return;
    send(std::move(suspects_.front()));
    suspects_.pop_front();
  }

  // It gets nothing else until it has answered this, so that its start takes no call's time.
  void start() {
    is_ready_ = false;
    process_ =
        std::make_unique<rewards::Process>(server_->label_, server_->program_, server_->command_);
    send({.message = {{"op", "describe"}}});
  }

  void settle(std::string_view line) {
    Json reply = rewards::parse_line(line, server_->command_);
    const Json id = reply.is_object() ? reply.value("id", Json()) : Json();
    if (!id.is_number_unsigned() || id >= next_id_) {
      throw Error(
          "it replied `{}`; expected one line of JSON with the request's id, such as {{\"id\": 1, "
          "\"result\": \"42\"}}. Other output belongs on standard error",
          rewards::excerpt(server_->command_.conceal(line)));
    }
    quiet_ = {};
    const auto found = asked_.find(id.get<std::int64_t>());
    if (found == asked_.end() || reply.contains("working")) return;
    if (!std::exchange(is_ready_, true)) {
      if (const Json error = reply.value("error", Json()); !error.is_null())
        throw Error("{}", error.is_string() ? error.get<std::string>() : error.dump());
      offered_ = rewards::concurrency_in(reply).value_or(1);
    }
    found->second.reply.set_value(std::move(reply));
    asked_.erase(found);
    try_next_suspect();
  }

  Server* server_;
  std::int64_t number_;
  std::unique_ptr<rewards::Process> process_;
  bool is_ready_ = false;
  std::int64_t offered_ = 1;
  std::int64_t next_id_ = 0;
  std::map<std::int64_t, Request> asked_;
  std::deque<Request> suspects_;  // The calls that a process had when it hung.
  bool is_trying_one_ = false;
  Stopwatch quiet_;  // Since the last line either way, as requests may queue within the process.
};

Server::Server(std::string label, ProgramRecipe program, rewards::Command command)
    : label_(std::move(label)), program_(std::move(program)), command_(std::move(command)) {
  for (std::int64_t number = 0; number < program_.workers; ++number)
    threads_.emplace_back(&Server::work, this, number);
}

Server::~Server() {
  const std::scoped_lock lock(mutex_);
  is_closing_ = true;
  has_news_.notify_all();
}

std::future<Json> Server::ask(Json request) {
  Request made{std::move(request)};
  std::future<Json> reply = made.reply.get_future();
  const std::scoped_lock lock(mutex_);
  if (failure_) {
    made.reply.set_exception(failure_);
  } else {
    queue_.push_back(std::move(made));
    has_news_.notify_all();
  }
  return reply;
}

// Returns false once the worker is to leave.
bool Server::hand_out(Worker& worker) {
  const auto is_accepted = [&](const Request& request) { return worker.accepts(request.message); };
  std::unique_lock lock(mutex_);
  has_news_.wait(lock, [&] {
    return is_closing_ || !worker.is_idle() || std::ranges::any_of(queue_, is_accepted);
  });
  for (auto request = queue_.begin(); request != queue_.end();) {
    if (!is_accepted(*request)) {
      ++request;
      continue;
    }
    worker.send(std::move(*request));
    request = queue_.erase(request);
  }
  return !is_closing_;
}

void Server::work(std::int64_t number) {
  std::optional<Worker> worker;
  try {
    for (worker.emplace(*this, number); hand_out(*worker);) worker->listen();
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::make_exception_ptr(Error("{} failed: {}", label_, error.what()));
    if (worker) worker->fail(failure_);
    for (Request& request : std::exchange(queue_, {})) request.reply.set_exception(failure_);
  }
}

}  // namespace ftune::tools
