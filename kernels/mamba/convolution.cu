// The causal convolution of x, B and C.
#include "kernels/mamba/elements.cuh"
#include "kernels/recurrent/convolution.cuh"

namespace ftune::kernels::scan {

void convolve(const Mamba& job, Stream stream) {
  launch_by_width<convolution::kChannelsEach>(
      "mamba's convolution", job,
      [&]<typename T, int kWidth> { convolution::start<T, kWidth>(job, stream); });
}

void convolve_backward(const MambaBackward& job, Stream stream) {
  launch_by_width<convolution::kChannelsEach>(
      "mamba's convolution", job,
      [&]<typename T, int kWidth> { convolution::start_backward<T, kWidth>(job, stream); });
}

}  // namespace ftune::kernels::scan
