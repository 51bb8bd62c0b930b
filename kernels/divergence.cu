// The divergence of a student's distribution q from a teacher's p, from one chunk of each output
// layer's products. With z the student's logits:
//
//   β = 0      D = KL(p ‖ q)                        dD/dz = q − p
//   β = 1      D = KL(q ‖ p)                        dD/dz = q·(log(q/p) − D)
//   between    D = β·KL(p ‖ m) + (1 − β)·KL(q ‖ m)  dD/dz = (1 − β)·q·(log(q/m) − KL(q ‖ m))
//
// where m = β·p + (1 − β)·q. A thread block takes a row of both. Forward, it reads them for their
// normalizers and again for the sums; backward, it reads them and overwrites the student's. Memory
// bandwidth is the bound.
#include <cstdint>

#include "kernels/divergence.hpp"
#include "kernels/logits.cuh"

namespace ftune::kernels {
namespace {

enum class Direction : std::uint8_t { forward, reverse, both };

// One row of both models. `kCapped` is whether either has a cap.
template <typename T, Direction kDirection, bool kCapped>
struct Rows {
  const Divergence& job;
  int64_t row = blockIdx.x;
  float log_teacher_share = logf(job.beta);
  float log_student_share = log1pf(-job.beta);

  __device__ static Logit logit_in(const Divergence::Logits& model, float product) {
    if (kCapped && model.cap > 0) return logit<true>(product, model.scale, model.cap);
    return logit<false>(product, model.scale, model.cap);
  }

  __device__ float log_mixture(float log_q, float log_p) const {
    if constexpr (kDirection == Direction::forward) return log_q;
    if constexpr (kDirection == Direction::reverse) return log_p;
    const float a = log_q + log_student_share;
    const float b = log_p + log_teacher_share;
    return fmaxf(a, b) + __logf(1 + __expf(-fabsf(a - b)));
  }

  __device__ float log_normalizer(const Divergence::Logits& model) const {
    SumOfExponentials all;
    for_own_columns(
        model.products.columns,
        [&](int64_t column) {
          const Pack x = load<T>(model.products, row, column);
          all.add(make_pack([&](int i) { return logit_in(model, x[i]).value; }));
        },
        [&](int64_t column) {
          all.add(logit_in(model, *element<T>(model.products, row, column)).value);
        });
    all.join();
    return all.peak + logf(all.sum);
  }

  // Calls `visit` with the two products of each of this thread's columns. With `kOverwrites`, what
  // it returns replaces the student's.
  template <bool kOverwrites, typename Visit>
  __device__ void for_each_column(Visit visit) const {
    const Matrix& student = job.student.products;
    const Matrix& teacher = job.teacher.products;
    for_own_columns(
        student.columns,
        [&](int64_t column) {
          const Pack x = load<T>(student, row, column);
          const Pack y = load<T>(teacher, row, column);
          const Pack results = make_pack([&](int i) { return visit(x[i], y[i]); });
          if (kOverwrites) store<T>(student, row, column, results);
        },
        [&](int64_t column) {
          T& x = *element<T>(student, row, column);
          const float result =
              visit(static_cast<float>(x), static_cast<float>(*element<T>(teacher, row, column)));
          if (kOverwrites) x = static_cast<T>(result);
        });
  }
};

template <typename T, Direction kDirection, bool kCapped>
__global__ void __launch_bounds__(kRowThreads) divergence_kernel(const Divergence job) {
  const Rows<T, kDirection, kCapped> rows{job};
  const float student_normalizer = rows.log_normalizer(job.student);
  const float teacher_normalizer = rows.log_normalizer(job.teacher);

  float teacher_kl = 0;  // From the mixture, as is the next.
  float student_kl = 0;
  rows.template for_each_column<false>([&](float x, float y) {
    const float log_q = rows.logit_in(job.student, x).value - student_normalizer;
    const float log_p = rows.logit_in(job.teacher, y).value - teacher_normalizer;
    const float log_m = rows.log_mixture(log_q, log_p);
    if (kDirection != Direction::reverse) teacher_kl += __expf(log_p) * (log_p - log_m);
    if (kDirection != Direction::forward) student_kl += __expf(log_q) * (log_q - log_m);
    return x;
  });
  teacher_kl = block_sum(teacher_kl);
  student_kl = block_sum(student_kl);
  if (threadIdx.x != 0) return;

  job.scores[rows.row] = kDirection == Direction::both
                             ? -(job.beta * teacher_kl + (1 - job.beta) * student_kl)
                             : -(teacher_kl + student_kl);
  float* kept = job.kept + rows.row * Divergence::kKept;
  kept[0] = student_normalizer;
  kept[1] = teacher_normalizer;
  kept[2] = student_kl;
}

template <typename T, Direction kDirection, bool kCapped>
__global__ void __launch_bounds__(kRowThreads)
    divergence_backward_kernel(const Divergence job, const float* token_gradients) {
  const Rows<T, kDirection, kCapped> rows{job};
  const float* kept = job.kept + rows.row * Divergence::kKept;
  const float student_normalizer = kept[0];
  const float teacher_normalizer = kept[1];
  const float student_kl = kept[2];
  const float upstream =
      -token_gradients[rows.row] * (kDirection == Direction::both ? 1 - job.beta : 1.0F);

  rows.template for_each_column<true>([&](float x, float y) {
    const Logit z = rows.logit_in(job.student, x);
    const float log_q = z.value - student_normalizer;
    const float log_p = rows.logit_in(job.teacher, y).value - teacher_normalizer;
    const float by_logit =
        kDirection == Direction::forward
            ? __expf(log_q) - __expf(log_p)
            : __expf(log_q) * (log_q - rows.log_mixture(log_q, log_p) - student_kl);
    return upstream * z.derivative * by_logit;
  });
}

// Calls `start<T, kDirection, kCapped>()` with those of `job`.
template <typename Start>
void launch_for(const char* name, const Divergence& job, Start start) {
  launch(name, job.student.products.type, [&]<typename T> {
    const auto in = [&]<Direction kDirection> {
      if (job.student.cap > 0 || job.teacher.cap > 0) {
        start.template operator()<T, kDirection, true>();
      } else {
        start.template operator()<T, kDirection, false>();
      }
    };
    if (job.beta == 0) {
      in.template operator()<Direction::forward>();
    } else if (job.beta == 1) {
      in.template operator()<Direction::reverse>();
    } else {
      in.template operator()<Direction::both>();
    }
  });
}

}  // namespace

void divergence(const Divergence& job, Stream stream) {
  launch_for("divergence", job, [&]<typename T, Direction kDirection, bool kCapped> {
    divergence_kernel<T, kDirection, kCapped>
        <<<job.student.products.rows, kRowThreads, 0, stream>>>(job);
  });
}

void divergence_backward(const Divergence& job, const float* token_gradients, Stream stream) {
  launch_for("divergence_backward", job, [&]<typename T, Direction kDirection, bool kCapped> {
    divergence_backward_kernel<T, kDirection, kCapped>
        <<<job.student.products.rows, kRowThreads, 0, stream>>>(job, token_gradients);
  });
}

}  // namespace ftune::kernels
