// Starting a small batch's kernels one by one takes the host longer than the GPU takes to run them.
// So on a GPU such batches are filled up to a few lengths, and for each of those the layer loop's
// two passes are captured as graphs. The head between them is not, as its targets vary in number.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <tuple>

#include "model/model.hpp"
#include "plan/plan.hpp"
#include "tensor/graph.hpp"

namespace ftune {

// Lengthens the last example of a small batch, with tokens that are no targets. Nothing attends to
// them but they themselves, so they change only rounding; and for that reason it must not depend on
// whether the batch is replayed.
void fill_up(std::span<Example> examples, const Chunking& chunking);

// The passes for batches of one shape, in one arena. Each is captured when it is first asked for.
class Replay {
 public:
  explicit Replay(Batch batch);

  // The copy of `batch` that the passes are to read. It has no targets.
  const Batch& hold(const Batch& batch) const;

  Stream forward(const std::function<Stream()>& pass);
  void backward(const std::function<void()>& pass) { run(backward_, pass); }

 private:
  struct Captured {
    Graph graph;
    std::int64_t scratch_count;  // By the pass, at its end.
  };
  void run(std::optional<Captured>& captured, const std::function<void()>& pass);

  Batch held_;
  std::optional<Captured> forward_;
  std::optional<Captured> backward_;
  Stream stream_;  // Where the forward pass leaves it.
};

// Decides which training passes are replayed. That changes no bit.
class Replays {
 public:
  Replays(const Model& model, const Plan& plan);

  // Calls `pass` with the replay for `batch`, or with null.
  void run(const Batch& batch, const std::function<void(Replay*)>& pass);

  std::int64_t size() const { return std::ssize(captured_); }

 private:
  using Shape = std::tuple<std::int64_t, std::size_t, bool>;  // Tokens, segments, and any noise.

  Chunking chunking_;
  std::int64_t most_ = 0;
  std::set<Shape> rehearsed_;  // These have run once, and on kernels alone.
  std::map<Shape, Replay> captured_;
};

}  // namespace ftune
