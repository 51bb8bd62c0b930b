#include "checkpoint/writer.hpp"

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "checkpoint/manifest.hpp"
#include "checkpoint/pipes.hpp"
#include "parallel/output.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"

namespace ftune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ManifestEntry, name, bytes, sha256)

namespace {

using Entries = std::vector<ManifestEntry>;

// The readers of a file's pipe.
constexpr std::size_t kWriter = 0;
constexpr std::size_t kHasher = 1;

constexpr std::string_view kExport = "the step's export";

void saving(std::string_view what, const std::function<void()>& write) {
  try {
    write();
  } catch (const Error& error) {
    throw Error("{} could not be saved: {}. Earlier checkpoints are whole; make room, and resume",
                what, error.what());
  }
}

Entries entries_of(const OutputFolder& files) {
  Entries entries;
  entries.reserve(files.size());
  for (const OutputFile& file : files) entries.push_back({file.name});
  return entries;
}

void write_from(Pipes& pipes, std::size_t number, const Path& path) {
  AtomicFile file(path);
  pipes.read(number, kWriter, [&](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

void hash_from(Pipes& pipes, std::size_t number, ManifestEntry& entry) {
  Hash hash;
  pipes.read(number, kHasher, [&](std::string_view bytes) {
    hash.add(bytes);
    entry.bytes += std::ssize(bytes);
  });
  entry.sha256 = hash.hex();
}

// With a thread for each reader of each file.
void drain(Pipes& pipes, const Path& folder, Entries& entries) {
  std::vector<std::future<void>> threads;
  const auto start = [&](const std::function<void()>& work) {
    threads.push_back(std::async(std::launch::async, [&pipes, work] { pipes.or_break(work); }));
  };
  pipes.or_break([&] {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      start([&, i] { write_from(pipes, i, folder / entries[i].name); });
      if (pipes.readers() > kHasher) start([&, i] { hash_from(pipes, i, entries[i]); });
    }
  });
  for (std::future<void>& thread : threads) thread.get();
}

void write_checkpoint(const Path& folder, Entries entries, Pipes& pipes, const World& world) {
  std::optional<AtomicFolder> output;
  const Path draft = world.from_leader([&] { return output.emplace(folder).draft().string(); });
  world.together([&] { drain(pipes, draft, entries); });
  Entries all;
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
  return std::min(state_bytes + kOtherFiles, SaveBuffer::kAssuredBytes);
}

CheckpointWriter::CheckpointWriter(std::int64_t buffer_bytes, at::Device device, const World& world)
    : world_(world.aside()), buffer_(buffer_bytes, device) {}

void CheckpointWriter::save(const Path& folder, const OutputFolder& all_files,
                            std::function<void()> then) {
  wait();
  const OutputFolder files = own_files(all_files, world_);
  const auto pipes = std::make_shared<Pipes>(files.size(), kHasher + 1);
  auto write = [folder, pipes, entries = entries_of(files), world = world_,
                then = std::move(then)] {
    saving(folder.filename().string(),
           [&] { pipes->or_break([&] { write_checkpoint(folder, entries, *pipes, world); }); });
    if (then && world.leads()) then();
  };
  writing_ = std::async(std::launch::async, std::move(write));
  pipes->or_break([&] { pipes->fill(files, buffer_); });
}

void CheckpointWriter::add_export(const Path& folder, const OutputFolder& files,
                                  std::function<void()> then) {
  const auto pipes = std::make_shared<Pipes>(files.size(), kWriter + 1);
  auto write = [folder, pipes, entries = entries_of(files), checkpoint = std::move(writing_),
                then = std::move(then)]() mutable {
    pipes->or_break([&] {
      if (checkpoint.valid()) checkpoint.get();
      saving(kExport, [&] {
        AtomicFolder output(folder);
        drain(*pipes, output.draft(), entries);
        output.commit();
      });
    });
    saving(kExport, then);
  };
  writing_ = std::async(std::launch::async, std::move(write));
  pipes->or_break([&] { pipes->fill(files, buffer_); });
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
