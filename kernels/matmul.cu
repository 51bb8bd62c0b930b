// Matrix products, on cuBLAS. Sums are fp32 throughout: no TF32, and no 16-bit partial sums when
// cuBLAS splits the inner dimension. Its results repeat bit for bit, in a graph as outside one.
#include <array>
#include <map>
#include <optional>
#include <utility>

#include <cublasLt.h>
#include <cublas_v2.h>

#include "kernels/device.cuh"
#include "kernels/matmul.hpp"

namespace ftune::kernels {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("matmul: ") + cublasGetStatusString(status));
  }
}

// All that the choice of an algorithm depends on.
using Shape = std::array<int64_t, 11>;
Shape shape_of(const BiasedMatmul& job) {
  return {job.output.columns,
          job.right.stored.rows * job.right.stored.columns,
          job.output.stride,
          job.addend.stride,
          job.left.stored.stride,
          job.right.stored.stride,
          int64_t{job.left.transposed},
          int64_t{job.right.transposed},
          job.bias.columns,
          int64_t{job.gelu},
          static_cast<int64_t>(job.output.type)};
}

// One for each thread and card, so a thread's products must not run on two streams at once. It is
// never destroyed: at exit that races with CUDA's own teardown.
class Handle {
 public:
  Handle() {
    check(cublasCreate(&handle_));
    check(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    cudaMalloc(&workspace_, bytes_);
    check_launch("matmul");
  }

  // Left to itself, cuBLAS would have each graph allocate a workspace. A new stream resets it.
  cublasHandle_t on(Stream stream) {
    if (std::exchange(stream_, stream) != stream) {
      check(cublasSetStream(handle_, stream));
      check(cublasSetWorkspace(handle_, workspace_, bytes_));
    }
    return handle_;
  }

  // A handle of cuBLAS has one of cuBLASLt within it.
  cublasLtHandle_t light() const { return reinterpret_cast<cublasLtHandle_t>(handle_); }
  void* workspace() const { return workspace_; }
  std::size_t workspace_bytes() const { return bytes_; }

  // cuBLASLt's choice for each shape so far. Choosing takes as long as a tower's product does.
  std::map<Shape, cublasLtMatmulAlgo_t>& algorithms() { return algorithms_; }

 private:
  cublasHandle_t handle_ = nullptr;
  std::optional<Stream> stream_;
  std::map<Shape, cublasLtMatmulAlgo_t> algorithms_;
  void* workspace_ = nullptr;
  // As cuBLAS's manual advises.
  std::size_t bytes_ = (card_attribute(cudaDevAttrComputeCapabilityMajor) >= 9 ? 32 : 4) << 20;
};

Handle& current_handle() {
  thread_local std::map<int, Handle> handles;
  int device = 0;
  cudaGetDevice(&device);
  return handles[device];
}

cudaDataType type_of(const Matrix& matrix) {
  if (matrix.type == Type::fp16) return CUDA_R_16F;
  return matrix.type == Type::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

cublasOperation_t operation(const Factor& factor) {
  return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// By columns, as cuBLAS sees it: the transpose.
cublasLtMatrixLayoutOpaque_t layout_of(const Matrix& matrix) {
  cublasLtMatrixLayoutOpaque_t layout;
  check(cublasLtMatrixLayoutInit(&layout, type_of(matrix), matrix.columns, matrix.rows,
                                 matrix.stride));
  return layout;
}

cublasLtMatmulDescOpaque_t description_of(const BiasedMatmul& job) {
  cublasLtMatmulDescOpaque_t product;
  check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value),
                                         sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, operation(job.right));
  set(CUBLASLT_MATMUL_DESC_TRANSB, operation(job.left));
  if (job.bias.data != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        job.gelu ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, job.bias.data);
  } else if (job.gelu) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU);
  }
  return product;
}

// It promises the least alignment, so that no bit depends on where the matrices lie.
cublasLtMatmulPreferenceOpaque_t preference_for(std::size_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
    set(matrix, std::uint32_t{16});
  return preference;
}

// As for this many rows, however many there are, and with no split of the inner dimension. So no
// bit of a row depends on the others.
cublasLtMatmulAlgo_t choose(BiasedMatmul job, const Handle& handle) {
  constexpr int64_t kUsualRows = 12'544;
  if (!job.left.transposed) job.left.stored.rows = job.addend.rows = job.output.rows = kUsualRows;
  auto product = description_of(job);
  auto left = layout_of(job.left.stored);
  auto right = layout_of(job.right.stored);
  auto addend = layout_of(job.addend.data != nullptr ? job.addend : job.output);
  auto output = layout_of(job.output);
  auto preference = preference_for(handle.workspace_bytes());
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle.light(), &product, &right, &left, &addend, &output,
                                       &preference, 1, &best, &found));
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED);
  return best.algo;
}

}  // namespace

// cuBLAS is column-major, so it is asked for outputᵀ = rightᵀ · leftᵀ.
void matmul(const Matmul& job, Stream stream) {
  const Matrix& left = job.left.stored;
  const Matrix& right = job.right.stored;
  const Matrix& output = job.output;
  const int64_t inner = job.left.transposed ? left.rows : left.columns;
  check(cublasGemmEx_64(current_handle().on(stream), operation(job.right), operation(job.left),
                        output.columns, output.rows, inner, &job.scale,  //
                        right.data, type_of(right), right.stride,        //
                        left.data, type_of(left), left.stride, &job.keep, output.data,
                        type_of(output), output.stride,  //
                        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

void biased_matmul(const BiasedMatmul& job, Stream stream) {
  Handle& handle = current_handle();
  const bool adds = job.addend.data != nullptr;
  const Matrix& start = adds ? job.addend : job.output;
  const float scale = 1;
  const float keep = adds ? 1 : 0;
  auto product = description_of(job);
  auto left = layout_of(job.left.stored);
  auto right = layout_of(job.right.stored);
  auto addend = layout_of(start);
  auto output = layout_of(job.output);
  const Shape shape = shape_of(job);
  if (!handle.algorithms().contains(shape)) handle.algorithms().emplace(shape, choose(job, handle));
  check(cublasLtMatmul(handle.light(), &product, &scale, job.right.stored.data, &right,
                       job.left.stored.data, &left, &keep, start.data, &addend, job.output.data,
                       &output, &handle.algorithms().at(shape), handle.workspace(),
                       handle.workspace_bytes(), stream));
}

}  // namespace ftune::kernels
