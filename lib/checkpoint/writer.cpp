#include "checkpoint/writer.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "checkpoint/manifest.hpp"
#include "parallel/output.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"
#include "tensor/transfer.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ManifestEntry, name, bytes, sha256)

namespace {

// A ring of bytes from one thread to another. Positions count from the start of the first file.
class Pipe {
 public:
  explicit Pipe(Tensor buffer) : buffer_(std::move(buffer)) {}

  // Waits for room. Once the pipe is broken, it drops the bytes.
  void write(Tensor bytes) {
    while (bytes.numel() > 0) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return broken_ || written_ - read_ < capacity(); });
      if (broken_) return;
      const Tensor room =
          window(written_, std::min(bytes.numel(), capacity() - (written_ - read_)));
      lock.unlock();
      room.copy_(bytes.slice(0, 0, room.numel()));
      bytes = bytes.slice(0, room.numel());
      update([&] { written_ += room.numel(); });
    }
  }

  void end_file() {
    update([&] { file_ends_.push_back(written_); });
  }

  // Hands all of file `number` to `take`, as it arrives. Throws if the pipe breaks.
  void read_file(std::size_t number, const std::function<void(std::string_view)>& take) {
    while (true) {
      std::unique_lock lock(mutex_);
      const auto ended = [&] { return number < file_ends_.size(); };
      changed_.wait(lock, [&] { return broken_ || ended() || read_ < written_; });
      if (broken_) throw Error("the save was abandoned");
      const Tensor ready = window(read_, (ended() ? file_ends_[number] : written_) - read_);
      lock.unlock();
      if (ready.numel() == 0) return;
      take({static_cast<const char*>(ready.const_data_ptr()), ready.nbytes()});
      update([&] { read_ += ready.numel(); });
    }
  }

  // Runs one side's work, and releases the other side if it fails.
  void or_break(const std::function<void()>& work) {
    try {
      work();
    } catch (...) {
      update([&] { broken_ = true; });
      throw;
    }
  }

 private:
  std::int64_t capacity() const { return buffer_.numel(); }

  // Up to `count` bytes: none past the ring's end, and few enough to keep both sides busy.
  Tensor window(std::int64_t position, std::int64_t count) const {
    constexpr std::int64_t kMost = 8 << 20;
    const std::int64_t first = position % capacity();
    return buffer_.slice(0, first, first + std::min(count, kMost));
  }

  void update(const std::function<void()>& change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  Tensor buffer_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t written_ = 0;
  std::int64_t read_ = 0;
  std::vector<std::int64_t> file_ends_;
  bool broken_ = false;
};

void write_files(const Path& folder, std::vector<ManifestEntry>& entries, Pipe& pipe) {
  for (std::size_t number = 0; number < entries.size(); ++number) {
    ManifestEntry& entry = entries[number];
    AtomicFile file(folder / entry.name);
    Hash hash;
    pipe.read_file(number, [&](std::string_view bytes) {
      hash.add(bytes);
      file.write(bytes);
      entry.bytes += std::ssize(bytes);
    });
    file.commit();
    entry.sha256 = hash.hex();
  }
}

void write_checkpoint(const Path& folder, std::vector<ManifestEntry> entries, Pipe& pipe,
                      const World& world) {
  std::optional<AtomicFolder> output;
  const Path draft = world.from_leader([&] { return output.emplace(folder).draft().string(); });
  world.together([&] { write_files(draft, entries, pipe); });
  std::vector<ManifestEntry> all;
  for (const std::string& listed : world.all_gather(nlohmann::json(entries).dump())) {
    for (const auto& entry : nlohmann::json::parse(listed)) all.push_back(entry);
  }
  world.on_leader([&] {
    write_file(draft / kManifestFile, manifest_text(all));
    output.value().commit();
  });
}

}  // namespace

std::int64_t CheckpointWriter::buffer_bytes(std::int64_t state_bytes) {
  constexpr std::int64_t kOtherFiles = 32 << 20;
  constexpr std::int64_t kMost = 1 << 30;
  return std::min(state_bytes + kOtherFiles, kMost);
}

CheckpointWriter::CheckpointWriter(std::int64_t buffer_bytes, at::Device device, const World& world)
    : world_(world.aside()), buffer_(host_buffer(buffer_bytes, device)) {}

void CheckpointWriter::save(const Path& folder, const OutputFolder& all_files,
                            std::function<void()> then) {
  wait();
  const OutputFolder files = own_files(all_files, world_);
  std::vector<ManifestEntry> entries;
  for (const OutputFile& file : files) entries.push_back({file.name});
  const auto pipe = std::make_shared<Pipe>(buffer_);
  writing_ = std::async(std::launch::async, [=, world = world_, then = std::move(then)] {
    try {
      pipe->or_break([&] { write_checkpoint(folder, entries, *pipe, world); });
    } catch (const Error& error) {
      throw Error("{} could not be saved: {}. Earlier checkpoints are whole; make room, and resume",
                  folder.filename().string(), error.what());
    }
    if (then && world.leads()) then();
  });
  pipe->or_break([&] {
    for (const OutputFile& file : files) {
      stream_file(file, [&](const Tensor& bytes) { pipe->write(bytes); });
      pipe->end_file();
    }
  });
}

void CheckpointWriter::wait() {
  if (writing_.valid()) writing_.get();
}

bool CheckpointWriter::is_idle() {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    wait();
  return !writing_.valid();
}

}  // namespace ftune
