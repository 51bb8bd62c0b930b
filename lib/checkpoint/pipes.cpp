#include "checkpoint/pipes.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace ftune {

Pipes::Pipes(std::size_t files, std::size_t readers)
    : readers_(readers), queues_(files * readers) {}

void Pipes::fill(const OutputFolder& files, SaveBuffer& buffer) {
  Tensor room;  // What is left of the latest block.
  bool whole = true;
  for (std::size_t file = 0; file < files.size(); ++file) {
    stream_file(files[file], [&](Tensor bytes) {
      while (whole && bytes.numel() > 0) {
        if (!room.defined()) room = buffer.borrow();
        const std::int64_t count = std::min(bytes.numel(), room.numel());
        whole = send(file, room.slice(0, 0, count).copy_(bytes.slice(0, 0, count)));
        bytes = bytes.slice(0, count);
        room = count < room.numel() ? room.slice(0, count) : Tensor();
      }
    });
    send(file, Tensor());
  }
}

void Pipes::read(std::size_t file, std::size_t reader,
                 const std::function<void(std::string_view)>& take) {
  while (true) {
    const Tensor piece = receive(queues_[file * readers_ + reader]);
    if (!piece.defined()) return;
    take({static_cast<const char*>(piece.const_data_ptr()), piece.nbytes()});
  }
}

void Pipes::or_break(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    for (Queue& queue : queues_) {
      queue.pieces.clear();
      queue.changed.notify_one();
    }
    throw;
  }
}

bool Pipes::send(std::size_t file, const Tensor& piece) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return false;
  for (Queue& queue : std::span(queues_).subspan(file * readers_, readers_)) {
    queue.pieces.push_back(piece);
    queue.changed.notify_one();
  }
  return true;
}

Tensor Pipes::receive(Queue& queue) {
  std::unique_lock lock(mutex_);
  queue.changed.wait(lock, [&] { return failure_ || !queue.pieces.empty(); });
  if (failure_) std::rethrow_exception(failure_);
  Tensor piece = std::move(queue.pieces.front());
  queue.pieces.pop_front();
  return piece;
}

}  // namespace ftune
