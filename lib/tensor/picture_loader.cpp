#include "tensor/picture_loader.hpp"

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
#include "support/strings.hpp"
#include "support/threads.hpp"
#include "tensor/picture_views.hpp"

namespace ftune {
namespace {

using SharedViews = std::shared_ptr<const std::vector<Pixels>>;

std::size_t bytes_of_views(const Picture& picture) {
  std::size_t bytes = 0;
  for (const PictureView& view : picture.views) bytes += 3 * view.size.area();
  return bytes;
}

// The whole picture, with room for its file and the first pass of resizing.
std::size_t bytes_to_decode(const Picture& picture) { return 5 * picture.size.area(); }

}  // namespace

std::vector<Pixels> load_views(const Picture& picture, const PictureProcessor& processor) {
  const std::string bytes = picture.read_bytes();
  if (Hash().add(bytes).hex() != picture.digest) {
    throw InputError("{}: the picture has changed since the run began. Put the old one back",
                     printable(picture.path));
  }
  std::vector<Pixels> views = views_of(decode_picture(bytes), processor);
  if (!std::ranges::equal(views, picture.views, {}, &Pixels::size, &PictureView::size))
    throw Error("{} got its tokens from another processor than its pixels", picture.name);
  return views;
}

class PictureLoader::State {
 public:
  State(PictureProcessor processor, std::size_t budget)
      : processor_(std::move(processor)), budget_(budget) {
    for (std::size_t i = usable_cores(); i > 0; --i)
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }

  const PictureProcessor& processor() const { return processor_; }

  // The next step's pictures leave room for any that turn out to be needed before them.
  void prefetch(std::vector<Picture> pictures, Needed when) {
    const std::scoped_lock lock(mutex_);
    if (when == Needed::next_step) std::swap(next_step_, pictures);
    now_ = std::move(pictures);
    waiting_.clear();
    std::set<std::string> wanted;
    const auto want = [&](const std::vector<Picture>& list, std::size_t limit) {
      for (const Picture& picture : list) {
        if (wanted.insert(picture.digest).second && !held_.contains(picture.digest))
          waiting_.push_back({&picture, limit});
      }
    };
    want(now_, budget_);
    want(next_step_, budget_ / 4 * 3);
    std::erase_if(held_, [&](const auto& entry) { return !wanted.contains(entry.first); });
    for (auto& entry : held_) entry.second.was_given = false;
    wake_workers();
  }

  SharedViews get(const Picture& picture) {
    std::unique_lock lock(mutex_);
    std::shared_future<SharedViews> views;
    if (const auto found = held_.find(picture.digest); found != held_.end()) {
      views = found->second.views;
    } else {
      std::erase_if(waiting_,
                    [&](const Waiting& each) { return each.picture->digest == picture.digest; });
      make_room({&picture, budget_});
      views = load(picture, lock);
    }
    held_.at(picture.digest).was_given = true;
    wake_workers();
    lock.unlock();
    return views.get();
  }

 private:
  struct Waiting {
    const Picture* picture;
    std::size_t limit;  // Of all bytes, with its own.
  };
  struct Held {
    std::shared_future<SharedViews> views;
    std::size_t bytes = 0;
    bool was_given = false;  // Only such a one makes way for another.
  };

  void wake_workers() {
    if (!waiting_.empty()) changed_.notify_all();
  }

  bool make_room(const Waiting& next) {
    const auto fits = [&] {
      std::size_t taken = decoding_bytes_;
      for (const auto& entry : held_) taken += entry.second.bytes;
      return taken == 0 ||
             taken + bytes_of_views(*next.picture) + bytes_to_decode(*next.picture) <= next.limit;
    };
    if (fits()) return true;
    std::erase_if(held_, [](const auto& entry) { return entry.second.was_given; });
    return fits();
  }

  // It lets go of the lock meanwhile.
  std::shared_future<SharedViews> load(const Picture& picture, std::unique_lock<std::mutex>& lock) {
    std::packaged_task<SharedViews()> task([&] {
      return std::make_shared<const std::vector<Pixels>>(load_views(picture, processor_));
    });
    std::shared_future<SharedViews> views = task.get_future().share();
    held_[picture.digest] = {views, bytes_of_views(picture)};
    decoding_bytes_ += bytes_to_decode(picture);
    lock.unlock();
    task();
    lock.lock();
    decoding_bytes_ -= bytes_to_decode(picture);
    wake_workers();
    return views;
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto has_job = [this] { return !waiting_.empty() && make_room(waiting_.front()); };
    while (changed_.wait(lock, stop, has_job) && !stop.stop_requested()) {
      const Picture picture = *waiting_.front().picture;  // Its list may be replaced meanwhile.
      waiting_.pop_front();
      load(picture, lock);
    }
  }

  PictureProcessor processor_;
  std::size_t budget_;
  std::mutex mutex_;  // For all that follows.
  std::condition_variable_any changed_;
  std::vector<Picture> now_;
  std::vector<Picture> next_step_;
  std::deque<Waiting> waiting_;  // Those of the two lists that aren't held.
  std::map<std::string, Held> held_;
  std::size_t decoding_bytes_ = 0;
  std::vector<std::jthread> workers_;  // Last, so that they end first.
};

PictureLoader::PictureLoader(PictureProcessor processor, std::size_t budget)
    : state_(std::make_unique<State>(std::move(processor), budget)) {}

PictureLoader::~PictureLoader() = default;

const PictureProcessor& PictureLoader::processor() const { return state_->processor(); }

void PictureLoader::prefetch(std::vector<Picture> pictures, Needed when) {
  state_->prefetch(std::move(pictures), when);
}

SharedViews PictureLoader::get(const Picture& picture) { return state_->get(picture); }

}  // namespace ftune
