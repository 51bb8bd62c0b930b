#include "ops/trace.hpp"

#include <algorithm>
#include <utility>

namespace ftune::ops {
namespace {

thread_local const Trace* innermost = nullptr;

}  // namespace

Trace::Trace(Listener listener)
    : listener_(std::move(listener)), outer_(std::exchange(innermost, this)) {}

Trace::~Trace() { innermost = outer_; }

void Trace::note(const Dispatched& call) {
  for (const Trace* trace = innermost; trace != nullptr; trace = trace->outer_)
    trace->listener_(call);
}

std::int64_t most_reference_bytes(const std::function<void()>& pass) {
  std::int64_t most = 0;
  const Trace trace([&](const Dispatched& call) { most = std::max(most, call.reference_bytes); });
  pass();
  return most;
}

}  // namespace ftune::ops
