#include "tests/kernels/gated_delta/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>

#include "kernels/seeded_normal.h"
#include "tests/kernels/gated_delta/bf16.h"

namespace temper::kernels {
namespace {

using Vector = std::array<double, kDim>;
using Matrix = std::array<Vector, kDim>;  // [key, value]

// The backward pass keeps a state every so many tokens, and rebuilds those between.
constexpr int64_t kStretch = 32;

double Dot(const Vector& x, const Vector& y) {
  std::array<double, 4> sums{};
  for (int i = 0; i < kDim; i += 4) {
    for (int n = 0; n < 4; ++n) sums[n] += x[i + n] * y[i + n];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void AddScaled(Vector& sum, double factor, const Vector& x) {
  for (int i = 0; i < kDim; ++i) sum[i] += factor * x[i];
}

Vector Scaled(double factor, Vector x) {
  for (double& element : x) element *= factor;
  return x;
}

// m^T key
Vector Read(const Matrix& m, const Vector& key) {
  Vector sum{};
  for (int i = 0; i < kDim; ++i) AddScaled(sum, key[i], m[i]);
  return sum;
}

Vector Get(const Numbers& numbers, int64_t row) {
  Vector x;
  std::copy_n(&numbers[row * kDim], kDim, x.begin());
  return x;
}

void Add(Numbers& numbers, int64_t row, const Vector& x) {
  for (int i = 0; i < kDim; ++i) numbers[row * kDim + i] += x[i];
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Normalised {
  explicit Normalised(const Vector& x)
      : factor(1 / std::sqrt(Dot(x, x) + 1e-6)), unit(Scaled(factor, x)) {}

  Vector Backward(Vector d_unit) const {
    AddScaled(d_unit, -Dot(d_unit, unit), unit);
    return Scaled(factor, d_unit);
  }

  double factor;
  Vector unit;
};

// One token in one value head.
class Token {
 public:
  Token(const DeltaCase& c, int64_t token, int64_t head)
      : c_(c),
        head_(head),
        row_(token * c.value_heads + head),
        key_row_(token * c.key_heads + head / (c.value_heads / c.key_heads)),
        q_(Get(c.in.q, key_row_)),
        k_(Get(c.in.k, key_row_)),
        rate_(-std::exp(c.in.a_log[head])),
        step_(c.in.a[row_] + c.in.dt_bias[head]),
        log_decay_(rate_ * (std::max(step_, 0.0) + std::log1p(std::exp(-std::abs(step_))))),
        decay_(std::exp(log_decay_)),
        beta_(Sigmoid(c.in.b[row_])) {}

  // `after` may be `before`.
  void Advance(const Matrix& before, Matrix& after) const {
    const Vector miss = Miss(before);
    for (int i = 0; i < kDim; ++i) {
      after[i] = Scaled(decay_, before[i]);
      AddScaled(after[i], beta_ * k_.unit[i], miss);
    }
  }

  // Adds the output and the gradients, and takes d_state from after this token to before it.
  void Finish(const Matrix& before, const Matrix& after, Matrix& d_state, DeltaResult& out) const {
    const double scale = 1 / std::sqrt(kDim);
    Add(out.y, row_, Scaled(scale, Read(after, q_.unit)));
    const Vector dy = Scaled(scale, Get(c_.dy, row_));
    for (int i = 0; i < kDim; ++i) AddScaled(d_state[i], q_.unit[i], dy);

    const Vector miss = Miss(before);
    const Vector d_update = Read(d_state, k_.unit);
    const Vector dv = Scaled(beta_, d_update);
    Vector dq, dk;
    double d_log_decay = 0;
    for (int i = 0; i < kDim; ++i) {
      dq[i] = Dot(after[i], dy);
      dk[i] = beta_ * Dot(d_state[i], miss) - decay_ * Dot(before[i], dv);
      AddScaled(d_state[i], -k_.unit[i], dv);
      d_state[i] = Scaled(decay_, d_state[i]);
      d_log_decay += Dot(d_state[i], before[i]);
    }
    Add(out.d.q, key_row_, q_.Backward(dq));
    Add(out.d.k, key_row_, k_.Backward(dk));
    Add(out.d.v, row_, dv);
    out.d.a[row_] = d_log_decay * rate_ * Sigmoid(step_);
    out.d.b[row_] = Dot(d_update, miss) * beta_ * (1 - beta_);
    out.d.a_log[head_] += d_log_decay * log_decay_;
    out.d.dt_bias[head_] += out.d.a[row_];
  }

 private:
  // v, less what the decayed state recalls for k.
  Vector Miss(const Matrix& before) const {
    Vector miss = Get(c_.in.v, row_);
    AddScaled(miss, -decay_, Read(before, k_.unit));
    return miss;
  }

  const DeltaCase& c_;
  int64_t head_, row_, key_row_;
  Normalised q_, k_;
  double rate_, step_, log_decay_, decay_, beta_;
};

void RunExample(const DeltaCase& c, int64_t start, int64_t end, int64_t head, DeltaResult& out) {
  std::vector<Matrix> kept;
  std::vector<Matrix> states(std::min(kStretch, end - start) + 1);
  for (int64_t t = start; t < end; ++t) {
    if ((t - start) % kStretch == 0) kept.push_back(states[0]);
    Token(c, t, head).Advance(states[0], states[0]);
  }
  Matrix d_state{};
  for (; !kept.empty(); kept.pop_back()) {
    const int64_t first = start + (std::ssize(kept) - 1) * kStretch;
    const int64_t count = std::min(kStretch, end - first);
    states[0] = kept.back();
    for (int64_t n = 0; n < count; ++n) Token(c, first + n, head).Advance(states[n], states[n + 1]);
    for (int64_t n = count - 1; n >= 0; --n) {
      Token(c, first + n, head).Finish(states[n], states[n + 1], d_state, out);
    }
  }
}

}  // namespace

DeltaCase RandomCase(int key_heads, int value_heads, const std::vector<int>& lengths) {
  DeltaCase c{.key_heads = key_heads, .value_heads = value_heads, .bounds = {0}};
  for (const int length : lengths) c.bounds.push_back(c.bounds.back() + length);
  auto normal = [seed = uint64_t{0}](int64_t count) mutable {
    Numbers numbers(count);
    ++seed;
    for (int64_t i = 0; i < count; ++i) numbers[i] = FromBf16(ToBf16(SeededNormal(seed, i)));
    return numbers;
  };
  const int64_t rows = c.tokens() * value_heads;
  c.in = {.q = normal(c.tokens() * key_heads * kDim),
          .k = normal(c.tokens() * key_heads * kDim),
          .v = normal(rows * kDim),
          .a = normal(rows),
          .b = normal(rows),
          .dt_bias = normal(value_heads)};
  for (int head = 0; head < value_heads; ++head) {
    c.in.a_log.push_back(std::log(0.01F) * (1 - head / std::max(value_heads - 1.0F, 1.0F)));
  }
  c.dy = normal(rows * kDim);
  return c;
}

DeltaResult RunReference(const DeltaCase& c) {
  const auto zeros = [](const Numbers& like) { return Numbers(like.size()); };
  DeltaResult out{zeros(c.dy),
                  {zeros(c.in.q), zeros(c.in.k), zeros(c.in.v), zeros(c.in.a), zeros(c.in.b),
                   zeros(c.in.a_log), zeros(c.in.dt_bias)}};
  const int64_t group = c.value_heads / c.key_heads;
  std::vector<std::jthread> threads;
  threads.reserve(c.key_heads);
  for (int64_t first = 0; first < c.value_heads; first += group) {
    threads.emplace_back([&, first] {
      for (int64_t head = first; head < first + group; ++head) {
        for (size_t e = 0; e + 1 < c.bounds.size(); ++e) {
          RunExample(c, c.bounds[e], c.bounds[e + 1], head, out);
        }
      }
    });
  }
  threads.clear();
  return out;
}

}  // namespace temper::kernels
