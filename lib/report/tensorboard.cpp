// TensorBoard's event files: TFRecords that each hold an Event of TensorFlow's event.proto. The few
// fields that are needed are encoded here, which spares a dependency on protobuf.
#include <bit>
#include <chrono>
#include <ctime>
#include <fstream>

#include "report/sinks.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEnding = ".ftune";

template <typename Number>
std::string bytes_of(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// CRC-32C, masked as TFRecords have it.
std::string checksum(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82f63b78U);
  }
  return bytes_of(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

// Protobuf's fields, each with the wire type for its value.
std::string field(int number, std::int64_t value) { return varint(8 * number) + varint(value); }
std::string field(int number, double value) { return varint(8 * number + 1) + bytes_of(value); }
std::string field(int number, float value) { return varint(8 * number + 5) + bytes_of(value); }
std::string field(int number, const std::string& value) {
  return varint(8 * number + 2) + varint(value.size()) + value;
}

enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum InnerField { kSummaryValue = 1, kValueTag = 1, kSimpleValue = 2, kSessionStatus = 1 };
constexpr std::int64_t kSessionStart = 1;

class EventFile : public Sink {
 public:
  EventFile(const RunFiles& run, const Past& past) {
    fs::create_directories(run.tensorboard());
    const std::size_t earlier = event_files(run).size();
    // TensorBoard reads files in the order of their names.
    path_ = run.tensorboard() /
            fmt::format("events.out.tfevents.{}.{:04}{}", std::time(nullptr), earlier, kEnding);
    file_.open(path_, std::ios::binary);
    write(0, field(kFileVersion, std::string("brain.Event:2")));
    // This makes it forget what a killed run logged after its last checkpoint.
    write(earlier > 0 ? past.step + 1 : 0,
          field(kSessionLog, field(kSessionStatus, kSessionStart)));
    if (earlier > 0) return;
    for (const Scalars& scalars : past.steps()) write(scalars);
  }

  void add(const Scalars& scalars) override { write(scalars); }

 private:
  void write(const Scalars& scalars) {
    std::string summary;
    for (const auto& [name, value] : scalars.values) {
      summary += field(kSummaryValue,
                       field(kValueTag, name) + field(kSimpleValue, static_cast<float>(value)));
    }
    write(scalars.step, field(kSummary, summary));
  }

  void write(std::int64_t step, const std::string& content) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const std::string event = field(kWallTime, now.count()) + field(kStep, step) + content;
    const std::string size = bytes_of<std::uint64_t>(event.size());
    if (!(file_ << size << checksum(size) << event << checksum(event) << std::flush))
      throw Error("{}: can't write it: {}", path_.string(), last_system_error());
  }

  Path path_;
  std::ofstream file_;
};

}  // namespace

std::vector<Path> event_files(const RunFiles& run) {
  std::vector<Path> files;
  std::error_code missing;
  for (const Path& file : fs::directory_iterator(run.tensorboard(), missing)) {
    if (file.extension() == kEnding) files.push_back(file);
  }
  return files;
}

std::unique_ptr<Sink> tensorboard_sink(const RunFiles& run, const Past& past) {
  return std::make_unique<EventFile>(run, past);
}

}  // namespace ftune
