#include "tensor/graph.hpp"

#include <map>
#include <utility>

#if FTUNE_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace ftune {

#if FTUNE_WITH_CUDA
struct Graph::Captured {
  at::cuda::CUDAGraph graph;
};

Graph::Graph(at::Device device, std::function<void()> work) : work_(std::move(work)) {
  if (!device.is_cuda()) return;
  // The default stream can't be captured. All graphs share another, as each costs a cuBLAS handle.
  thread_local std::map<at::DeviceIndex, c10::cuda::CUDAStream> streams;
  const c10::cuda::CUDAStream side =
      streams.try_emplace(device.index(), c10::cuda::getStreamFromPool()).first->second;
  c10::cuda::getCurrentCUDAStream().synchronize();
  const c10::cuda::CUDAStreamGuard on_side(side);
  work_();  // Libraries set themselves up on first use, which they can't during a capture.
  side.synchronize();

  captured_ = std::make_shared<Captured>();
  // Other threads, such as one that saves a checkpoint, stay free to use the device.
  captured_->graph.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  work_();
  captured_->graph.capture_end();
}

void Graph::run() const { captured_ ? captured_->graph.replay() : work_(); }
#else
Graph::Graph(at::Device /*device*/, std::function<void()> work) : work_(std::move(work)) {}
void Graph::run() const { work_(); }
#endif

}  // namespace ftune
