#include "pictures/loader.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "pictures/decode.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/threads.hpp"

namespace ftune {
namespace {

using SharedPatches = std::shared_ptr<const Patches>;

std::size_t value_count(const Picture& picture, const PictureProcessor& processor) {
  std::size_t count = 0;
  for (const PictureView& view : picture.views)
    count += processor.patch_count(view.size) * processor.patch_width();
  return count;
}

}  // namespace

Patches load_patches(const Picture& picture, const PictureProcessor& processor) {
  const std::string bytes = picture.path.empty() ? picture.bytes : read_file(picture.path);
  if (Hash().add(bytes).hex() != picture.digest) {
    throw InputError("{}: the picture has changed since the run began. Put the old one back",
                     picture.path);
  }
  const std::vector<Pixels> views = processor.views(decode_picture(bytes));
  if (!std::ranges::equal(views, picture.views, {}, &Pixels::size, &PictureView::size))
    throw Error("{} got its tokens from another processor than its pixels", picture.name);
  Patches patches(value_count(picture, processor));
  std::span<float> rest(patches);
  for (const Pixels& view : views) {
    const std::size_t count = processor.patch_count(view.size) * processor.patch_width();
    processor.write_patches(view, rest.first(count));
    rest = rest.subspan(count);
  }
  return patches;
}

// The caller's thread decides what is held. The workers share only `jobs` with it.
struct PictureLoader::State {
  struct Held {
    std::shared_future<SharedPatches> patches;
    std::size_t bytes = 0;
    bool was_given = false;
  };
  struct Job {
    std::string digest;
    std::packaged_task<SharedPatches()> task;
  };

  State(PictureProcessor given, std::size_t most_bytes)
      : processor(std::move(given)), budget(most_bytes) {
    for (std::size_t i = usable_cores(); i > 0; --i)
      workers.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }

  void work(const std::stop_token& stop) {
    while (true) {
      std::unique_lock lock(mutex);
      has_job.wait(lock, stop, [this] { return !jobs.empty(); });
      if (stop.stop_requested()) return;
      Job job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job.task();
    }
  }

  bool has_room(std::size_t bytes) const {
    for (const auto& entry : held) bytes += entry.second.bytes;
    return held.empty() || bytes <= budget;
  }

  // Starts on waiting pictures while there is room, which those that were given out make.
  void start_more() {
    for (; !waiting.empty(); waiting.pop_front()) {
      const std::string digest = waiting.front().digest;
      const std::size_t bytes = value_count(waiting.front(), processor) * sizeof(float);
      if (!has_room(bytes))
        std::erase_if(held, [](const auto& entry) { return entry.second.was_given; });
      if (!has_room(bytes)) return;
      std::packaged_task<SharedPatches()> task([this, picture = std::move(waiting.front())] {
        return std::make_shared<const Patches>(load_patches(picture, processor));
      });
      held[digest] = {task.get_future().share(), bytes};
      const std::scoped_lock lock(mutex);
      jobs.push_back({digest, std::move(task)});
      has_job.notify_one();
    }
  }

  PictureProcessor processor;
  std::size_t budget;
  std::deque<Picture> waiting;  // None of them is held.
  std::map<std::string, Held> held;
  std::mutex mutex;
  std::condition_variable_any has_job;
  std::deque<Job> jobs;
  std::vector<std::jthread> workers;  // Last, so that they end first.
};

PictureLoader::PictureLoader(PictureProcessor processor, std::size_t budget)
    : state_(std::make_unique<State>(std::move(processor), budget)) {}

PictureLoader::~PictureLoader() = default;

const PictureProcessor& PictureLoader::processor() const { return state_->processor; }

void PictureLoader::prefetch(std::span<const Picture> upcoming) {
  State& state = *state_;
  std::set<std::string> wanted;
  state.waiting.clear();
  for (const Picture& picture : upcoming) {
    if (wanted.insert(picture.digest).second && !state.held.contains(picture.digest))
      state.waiting.push_back(picture);
  }
  std::erase_if(state.held, [&](const auto& entry) { return !wanted.contains(entry.first); });
  for (auto& entry : state.held) entry.second.was_given = false;
  {
    const std::scoped_lock lock(state.mutex);
    std::erase_if(state.jobs, [&](const State::Job& job) { return !wanted.contains(job.digest); });
  }
  state.start_more();
}

std::shared_ptr<const Patches> PictureLoader::get(const Picture& picture) {
  State& state = *state_;
  const auto found = state.held.find(picture.digest);
  if (found == state.held.end()) {
    std::erase_if(state.waiting, [&](const Picture& one) { return one.digest == picture.digest; });
    return std::make_shared<const Patches>(load_patches(picture, state.processor));
  }
  SharedPatches patches = found->second.patches.get();
  found->second.was_given = true;
  state.start_more();
  return patches;
}

}  // namespace ftune
