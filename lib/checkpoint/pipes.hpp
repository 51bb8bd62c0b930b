#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <string_view>
#include <vector>

#include "checkpoint/save_buffer.hpp"
#include "weights/folder.hpp"

namespace ftune {

// A folder's bytes on their way from the thread that trains to those that hash and write them. Each
// file has the same number of readers, and each reader gets all of its file.
class Pipes {
 public:
  Pipes(std::size_t files, std::size_t readers);

  std::size_t readers() const { return readers_; }

  // Copies the files in, through `buffer`, and so waits for the readers only when that is full.
  // Once the pipes are broken, it drops the bytes.
  void fill(const OutputFolder& files, SaveBuffer& buffer);

  // Hands the file to `take` as it arrives. If the pipes break, it throws what broke them.
  void read(std::size_t file, std::size_t reader,
            const std::function<void(std::string_view)>& take);

  // Runs one thread's work. If that fails, it breaks the pipes, which releases all other threads.
  void or_break(const std::function<void()>& work);

 private:
  struct Queue {
    std::deque<Tensor> pieces;  // An undefined one is the file's end.
    std::condition_variable changed;
  };

  // Whether the pipes are still whole.
  bool send(std::size_t file, const Tensor& piece);
  Tensor receive(Queue& queue);

  std::size_t readers_;
  std::mutex mutex_;
  std::vector<Queue> queues_;  // By file, then by reader.
  std::exception_ptr failure_;
};

}  // namespace ftune
