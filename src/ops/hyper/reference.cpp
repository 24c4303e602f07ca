#include "ops/hyper/reference.h"

#include "ops/hyper/pre_gradients.h"
#include "ops/hyper/projection.h"
#include "ops/inexact.h"

namespace tilewright::ops {
namespace {

/// Of a product with the weight in two parts of 8 bits, beside the magnitudes of its terms.
constexpr double kProjectionLoss = 0x1p-17;
/// Of `comb`, beside itself: for each iteration, and for an error of 1 in the logits.
constexpr double kIterationLoss = 0x1p-20;
constexpr double kSensitivity = 8;
/// The multiprocessors of the largest machine, by which workspaces grow.
constexpr int kMostProcessors = 512;

using Row = std::vector<Inexact>;
using TokenRows = std::function<Row(int64_t token)>;

template <class Term>
Row tabulate(int64_t count, const Term& term) {
  Row row;
  for (int64_t i = 0; i < count; ++i) row.push_back(term(i));
  return row;
}

Mixes with_streams(int64_t streams, bool is_last_step = false) {
  return {static_cast<int>(std::clamp<int64_t>(streams, 1, kMostStreams)), is_last_step};
}

/// The divisions that make one token's `comb`, with the matrix after each.
class Sinkhorn {
 public:
  Sinkhorn(const Row& logits, int size, const SinkhornOptions& options) : size_(size) {
    const auto own = std::span(logits).last(static_cast<size_t>(size) * size);
    std::vector<double> y;
    for (int place = 0; place < size * size; ++place) {
      const auto row = own.subspan(static_cast<size_t>(place - place % size), size);
      y.push_back(std::exp(own[place].value - std::ranges::max(row, {}, &Inexact::value).value));
      loss_ = std::max(loss_, kSensitivity * own[place].rounded().slack);
    }
    loss_ = std::expm1(std::min(loss_, 64.0)) +
            kIterationLoss * static_cast<double>(options.iterations + 2);
    divide(y, 0);
    for (double& each : y) each += options.eps;
    while (std::ssize(steps_) < 2 * options.iterations) divide(y, options.eps);
  }

  Row comb() const {
    return tabulate(std::ssize(steps_[0].result), [&](int64_t place) {
      const double value = steps_.back().result[place];
      return Inexact(value, value * loss_).rounded();
    });
  }

  Row to_logits(std::vector<double> g) const {
    double largest = 0;
    for (const double each : g) largest = std::max(largest, std::abs(each));
    for (size_t step = steps_.size(); step-- > 0;) {
      const auto& [result, divisors] = steps_[step];
      std::vector<double> along(size_);
      for (size_t place = 0; place < g.size(); ++place)
        along[line(step, place)] += g[place] * result[place];
      for (size_t place = 0; place < g.size(); ++place) {
        g[place] -= along[line(step, place)];
        g[place] *= step == 0 ? result[place] : 1 / divisors[line(step, place)];
      }
    }
    return tabulate(std::ssize(g),
                    [&](int64_t place) { return Inexact(g[place], largest * loss_); });
  }

 private:
  struct Step {
    std::vector<double> result, divisors;
  };

  /// The softmax and every other step divide rows, and the rest columns.
  size_t line(size_t step, size_t place) const {
    return step % 2 == 0 ? place / size_ : place % size_;
  }
  void divide(std::vector<double>& y, double eps) {
    std::vector<double> divisors(size_, eps);
    for (size_t place = 0; place < y.size(); ++place)
      divisors[line(steps_.size(), place)] += y[place];
    for (size_t place = 0; place < y.size(); ++place)
      y[place] /= divisors[line(steps_.size(), place)];
    steps_.push_back({y, divisors});
  }

  size_t size_;
  double loss_ = 0;
  std::vector<Step> steps_;
};

/// The split of any token. `like` is a tensor whose last `own` extents are a token's.
struct Split {
  Mixes mixes;
  KnownSplit known;
  TokenRows mix;
  Matrix like;
  size_t own;

  std::vector<int64_t> shape(const std::vector<int64_t>& last) const {
    return with_last(like, own, last);
  }
  int64_t tokens() const { return Matrix{f32, shape({1})}.rows(); }
  double scale(int64_t n) const { return known.scale.at(0, mixes.part_of(static_cast<int>(n))); }
  Row logits(int64_t token) const {
    const Row m = mix(token);
    return tabulate(mixes.count(),
                    [&](int64_t n) { return m[n] * scale(n) + known.base.at(0, n); });
  }
  Inexact pre(int64_t token, int64_t i) const {
    return inexact_sigmoid(logits(token)[i]) + known.options.eps;
  }

  std::vector<Outcome> outcomes() const {
    const int64_t c = mixes.streams;
    const auto post = [c, s = *this](int64_t token, int64_t j) {
      return inexact_sigmoid(s.logits(token)[c + j]) * s.known.options.post_factor;
    };
    const auto comb = [c, s = *this](int64_t row, int64_t j) {
      return Sinkhorn(s.logits(row / c), s.mixes.streams, s.known.options).comb()[row % c * c + j];
    };
    return {{f32, shape({c}), [s = *this](int64_t token, int64_t i) { return s.pre(token, i); }},
            {f32, shape({mixes.targets()}), post},
            {f32, shape({mixes.targets(), mixes.targets()}), comb}};
  }

  /// `more` adds to the gradient of `pre`.
  TokenRows logit_gradients(const KnownMixingGradients& given, const TokenRows& more) const {
    return remembering([given, more, s = *this](int64_t token) {
      const int c = s.mixes.streams;
      const Row z = s.logits(token);
      const auto slope = [&](int n) { return inexact_sigmoid(z[n]) * inexact_sigmoid(-z[n]); };
      Row dz = more ? more(token) : Row();
      dz.resize(z.size());
      for (int i = 0; i < c; ++i) {
        dz[i] = (dz[i] + (given.pre ? given.pre->at(token, i) : 0)) * slope(i);
        if (given.post)
          dz[c + i] = slope(c + i) * given.post->at(token, i) * s.known.options.post_factor;
      }
      if (!given.comb) return dz;
      std::vector<double> g;
      for (int place = 0; place < c * c; ++place)
        g.push_back(given.comb->at(token * c + place / c, place % c));
      std::ranges::copy(Sinkhorn(z, c, s.known.options).to_logits(g), dz.end() - std::ssize(g));
      return dz;
    });
  }

  /// Adds the gradients of the scale and the base.
  void add_parameters(Reference& reference, const TokenRows& dz) const {
    const auto to_scale = [dz, s = *this](int64_t, int64_t part) {
      return inexact_sum(s.tokens(), [&](int64_t token) {
        const Row gradients = dz(token);
        const Row m = s.mix(token);
        return inexact_sum(s.mixes.count(), [&](int64_t n) {
          return s.mixes.part_of(static_cast<int>(n)) == part ? gradients[n] * m[n] : Inexact();
        });
      });
    };
    const auto to_base = [dz, count = tokens()](int64_t, int64_t n) {
      return inexact_sum(count, [&](int64_t token) { return dz(token)[n]; });
    };
    reference.outcomes.push_back({f32, {mixes.parts()}, to_scale});
    reference.outcomes.push_back({f32, {mixes.count()}, to_base});
    const double divisors = 2 * static_cast<double>(known.options.iterations) * mixes.streams;
    reference.workspace_bytes +=
        static_cast<double>(tokens()) * (divisors + mixes.count() + 3) * sizeof(float);
  }
};

TokenRows rows_in(const Matrix& matrix) {
  return [matrix](int64_t row) {
    return tabulate(matrix.columns(), [&](int64_t n) { return matrix.at(row, n); });
  };
}

Split split_of(const Matrix& mixes, const KnownSplit& known) {
  const auto streams = std::llround(std::sqrt(static_cast<double>(mixes.columns()) + 1)) - 1;
  return {with_streams(streams), known, rows_in(mixes), mixes, 1};
}

Mixes mixes_of(const KnownPre& p) {
  return with_streams(extent_from_end(p.x, 1), p.weight.rows() == extent_from_end(p.x, 1));
}

/// A token's streams as one row.
Entries flattened(const Matrix& x) {
  return [x, c = extent_from_end(x, 1), d = x.columns()](int64_t token, int64_t k) {
    return x.at(token * c + k / d, k % d);
  };
}

auto norm_factors(const KnownPre& p) {
  return remembering([x = flattened(p.x), n = p.weight.columns(), eps = p.eps](int64_t token) {
    return inverse_rms(
        n, [&](int64_t k) { return x(token, k); }, eps);
  });
}

Inexact dot(const Matrix& a, int64_t a_row, const Matrix& b, int64_t b_row) {
  return inexact_sum(a.columns(), [&](int64_t j) { return a.at(a_row, j) * b.at(b_row, j); });
}

}  // namespace

Reference split_reference(const Matrix& mixes, const KnownSplit& split) {
  return {split_of(mixes, split).outcomes()};
}

Reference split_backward_reference(const KnownMixingGradients& given, const Matrix& mixes,
                                   const KnownSplit& split) {
  const Split s = split_of(mixes, split);
  const TokenRows dz = s.logit_gradients(given, {});
  const auto d_mixes = [=](int64_t token, int64_t n) { return dz(token)[n] * s.scale(n); };
  Reference reference{{{f32, mixes.shape, d_mixes}}};
  s.add_parameters(reference, dz);
  return reference;
}

Reference pre_reference(const KnownPre& p) {
  const auto mix = remembering([p, r = norm_factors(p), x = flattened(p.x)](int64_t token) {
    std::vector<double> row(p.weight.columns());
    for (int64_t k = 0; k < std::ssize(row); ++k) row[k] = x(token, k);
    return tabulate(p.weight.rows(), [&](int64_t n) {
      const auto term = [&](int64_t k) { return row[k] * p.weight.at(n, k); };
      return inexact_sum(std::ssize(row), term, kProjectionLoss) * r(token);
    });
  });
  const Split s{mixes_of(p), p.split, mix, p.x, 2};
  const auto y = [s, c = s.mixes.streams](int64_t token, int64_t j) {
    return inexact_sum(c, [&](int64_t i) { return s.pre(token, i) * s.like.at(token * c + i, j); });
  };
  Reference reference{s.outcomes(), 2 * p.x.elements() * s.mixes.count(), bf16};
  reference.outcomes.insert(reference.outcomes.begin(), {p.x.type, s.shape({p.x.columns()}), y});
  reference.outcomes.push_back(
      {f32, s.shape({s.mixes.count()}), [mix](int64_t token, int64_t n) { return mix(token)[n]; }});
  reference.workspace_bytes = ProjectionRecipe::kMostParts * static_cast<double>(s.tokens()) *
                              s.mixes.sum_columns() * sizeof(float);
  return reference;
}

Reference pre_backward_reference(const KnownPre& p, const Matrix& mixes, const Matrix& dy,
                                 const KnownMixingGradients& given, const MaybeMatrix& d_mixes) {
  const Split s{mixes_of(p), p.split, rows_in(mixes), p.x, 2};
  const int c = s.mixes.streams;
  const TokenRows dz = s.logit_gradients(given, [=](int64_t token) {
    return tabulate(c, [&](int64_t i) { return dot(p.x, token * c + i, dy, token); });
  });
  const auto r = norm_factors(p);
  const auto d_product = [=](int64_t token, int64_t n) {
    return (dz(token)[n] * s.scale(n) + (d_mixes ? d_mixes->at(token, n) : 0)) * r(token);
  };
  const auto dx = [=](int64_t row, int64_t j) {
    const int64_t token = row / c;
    const Inexact shrink =
        r(token) * p.x.at(row, j) * (1 / static_cast<double>(p.weight.columns()));
    return s.pre(token, row % c) * dy.at(token, j) + inexact_sum(s.mixes.count(), [&](int64_t n) {
             const double weight = p.weight.at(n, row % c * p.x.columns() + j);
             return d_product(token, n) * (weight - shrink * mixes.at(token, n));
           });
  };
  const auto dw = [=, x = flattened(p.x)](int64_t n, int64_t k) {
    return inexact_sum(s.tokens(),
                       [&](int64_t token) { return d_product(token, n) * x(token, k); });
  };
  Reference reference{{{p.x.type, p.x.shape, dx}, {f32, p.weight.shape, dw}}};
  s.add_parameters(reference, dz);
  const auto tokens = static_cast<double>(s.tokens());
  const PreGradientsRecipe recipe{{p.x.type, c, std::max<int64_t>(p.x.columns(), 1)}, s.mixes};
  const auto groups = static_cast<double>(recipe.groups(s.tokens(), kMostProcessors));
  reference.workspace_bytes +=
      (groups * p.weight.elements() + tokens * (4 * s.mixes.count() + 5)) * sizeof(float);
  return reference;
}

Reference post_reference(const KnownPost& p) {
  const auto out = [p, c = extent_from_end(p.x, 1)](int64_t row, int64_t k) {
    const int64_t first = row - row % c;
    const auto term = [&](int64_t i) {
      return p.comb.at(first + i, row % c) * p.x.at(first + i, k);
    };
    return inexact_sum(c, term) + p.post.at(row / c, row % c) * p.f.at(row / c, k);
  };
  return {{{p.x.type, p.x.shape, out}}};
}

Reference post_backward_reference(const KnownPost& p, const Matrix& d_out) {
  const int64_t c = extent_from_end(p.x, 1);
  const auto mixed = [=](const Matrix& shares, int64_t row, int64_t token, int64_t k) {
    return inexact_sum(c,
                       [&](int64_t j) { return shares.at(row, j) * d_out.at(token * c + j, k); });
  };
  const auto df = [=](int64_t token, int64_t k) { return mixed(p.post, token, token, k); };
  const auto dx = [=](int64_t row, int64_t k) { return mixed(p.comb, row, row / c, k); };
  const auto d_post = [=](int64_t token, int64_t j) {
    return dot(p.f, token, d_out, token * c + j);
  };
  const auto d_comb = [=](int64_t row, int64_t j) {
    return dot(p.x, row, d_out, row - row % c + j);
  };
  return {{{p.x.type, p.f.shape, df},
           {p.x.type, p.x.shape, dx},
           {f32, p.post.shape, d_post},
           {f32, p.comb.shape, d_comb}}};
}

}  // namespace tilewright::ops
