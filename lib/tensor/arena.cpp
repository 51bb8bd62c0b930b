#include "tensor/arena.hpp"

#include <algorithm>
#include <utility>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kAlignment = 512;

// What `scratch` does while a pass is being recorded or run.
class Source {
 public:
  Source() : outer_(std::exchange(current, this)) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() { current = outer_; }

  // Makes room for tensor number `time`, or lets go of one.
  virtual void* take(std::int64_t bytes, at::Device device) = 0;
  virtual void give_back(std::int64_t number) = 0;
  virtual bool computes() const = 0;
  // Goes on from the time at which that tensor was gone in the recording.
  virtual void skip_past(std::int64_t /*number*/) {}

  static inline thread_local Source* current = nullptr;
  std::int64_t time = 0;
  std::int64_t partition = 0;

 private:
  Source* outer_;
};

class Recorder final : public Source {
 public:
  void* take(std::int64_t bytes, at::Device /*device*/) override {
    lifetimes.push_back({.bytes = bytes, .partition = partition});
    return nullptr;
  }
  void give_back(std::int64_t number) override { lifetimes[number].end = time; }
  bool computes() const override { return false; }

  std::vector<Lifetime> lifetimes;
};

class Player final : public Source {
 public:
  Player(const Layout& layout, at::TensorList memory) : layout_(&layout), memory_(memory) {}

  void* take(std::int64_t bytes, at::Device device) override {
    const auto overdue = [&](std::int64_t number) {
      return layout_->lifetimes[number].end <= time;
    };
    if (time >= std::ssize(layout_->lifetimes) || bytes > layout_->lifetimes[time].bytes ||
        partition != layout_->lifetimes[time].partition || device != memory_[partition].device() ||
        std::ranges::any_of(alive_, overdue)) {
      throw Error("a pass strayed from its memory plan at tensor {}. This is a fault in ftune",
                  time);
    }
    alive_.push_back(time);
    return static_cast<std::byte*>(memory_[partition].data_ptr()) + layout_->offsets[time];
  }
  void give_back(std::int64_t number) override { std::erase(alive_, number); }
  bool computes() const override { return true; }
  void skip_past(std::int64_t number) override { time = layout_->lifetimes[number].end; }

 private:
  const Layout* layout_;
  at::TensorList memory_;
  std::vector<std::int64_t> alive_;
};

}  // namespace

Tensor scratch(at::IntArrayRef shape, const at::TensorOptions& options) {
  Source* source = Source::current;
  if (source == nullptr) return at::empty(shape, options);
  const auto bytes =
      c10::multiply_integers(shape) * static_cast<std::int64_t>(options.dtype().itemsize());
  void* memory = source->take(round_up(bytes, kAlignment), options.device());
  return at::for_blob(memory, shape)
      .deleter([source, number = source->time++](void* /*memory*/) { source->give_back(number); })
      .options(options)
      .target_device(options.device())
      .make_tensor();
}

void for_each_tile(std::int64_t rows, std::int64_t tile_rows,
                   const std::function<void(Tile)>& body) {
  Source* source = Source::current;
  const std::int64_t start = source != nullptr ? source->time : 0;
  for (std::int64_t first = 0; first < rows; first += tile_rows) {
    if (source != nullptr) source->time = start;
    body({first, std::min(tile_rows, rows - first)});
    if (source != nullptr && !source->computes()) break;
  }
}

// A tensor that lives as long as the part marks its end in the recording.
void run_or_skip(bool is_needed, at::Device device, const std::function<void()>& part) {
  Source* source = Source::current;
  const Tensor mark = scratch({1}, at::dtype(at::kByte).device(device));
  if (is_needed || (source != nullptr && !source->computes())) return part();
  if (source != nullptr) source->skip_past(source->time - 1);
}

void outside_arena(const std::function<void()>& work) {
  Source* const running = std::exchange(Source::current, nullptr);
  const auto go_on = c10::make_scope_exit([&] { Source::current = running; });
  work();
}

std::vector<Lifetime> record_scratch(const std::function<void()>& pass) {
  Recorder recorder;
  pass();
  return std::move(recorder.lifetimes);
}

void use_scratch_of(std::int64_t partition) {
  if (Source::current != nullptr) Source::current->partition = partition;
}

std::int64_t scratch_count() { return Source::current->time; }

void skip_scratch_to(std::int64_t drawn) { Source::current->time = drawn; }

void Arena::run(const Layout& layout, const std::function<void()>& pass) const {
  // A pass makes thousands of views, and autograd's bookkeeping would double the cost of each.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  Player player(layout, memory_);
  pass();
}

}  // namespace ftune
