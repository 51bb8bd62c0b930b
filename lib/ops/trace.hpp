// Which path each op takes. The memory plan learns from it what references will need.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "kernels/code_path.hpp"

namespace ftune::ops {

using kernels::CodePath;

// On the CPU and the meta device, `path` says whether a GPU would run a kernel or the reference.
struct Dispatched {
  std::string_view op;
  CodePath path = CodePath::kernel;
  std::int64_t reference_bytes = 0;  // The most that it takes of a GPU, outside the arena.
};

// While it lives, its listener is told of each op that this thread has run.
class Trace {
 public:
  using Listener = std::function<void(const Dispatched&)>;

  explicit Trace(Listener listener);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static void note(const Dispatched& call);

 private:
  Listener listener_;
  const Trace* outer_;
};

// The highest `reference_bytes` among the ops of `pass`.
std::int64_t most_reference_bytes(const std::function<void()>& pass);

}  // namespace ftune::ops
