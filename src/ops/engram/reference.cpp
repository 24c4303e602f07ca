#include "ops/engram/reference.h"

#include "ops/inexact.h"

namespace tilewright::ops {
namespace {

/// The elements of one weight's partial gradients on the largest machine, and those by which short
/// rows are made up to whole blocks.
constexpr double kMostPartialSums = 0x1p22;
constexpr double kMostPadding = 2048;

using Table = std::function<Inexact(int64_t row, int64_t column)>;
using OfRows = std::function<Inexact(int64_t row)>;

/// The score of each row, and its gradients.
class Scores {
 public:
  Scores(Table x, Table k, Table w, int64_t width, double eps)
      : x_(std::move(x)), k_(std::move(k)), w_(std::move(w)), width_(static_cast<double>(width)) {
    const auto factors = [=](const Table& of) {
      return remembering([=](int64_t row) {
        return inverse_rms(
            width, [&](int64_t j) { return of(row, j); }, eps);
      });
    };
    x_factor_ = factors(x_), k_factor_ = factors(k_);
    sum_ = remembering([x = x_, k = k_, w = w_, width](int64_t row) {
      return inexact_sum(width, [&](int64_t j) { return x(row, j) * k(row, j) * w(row, j); });
    });
  }

  Inexact operator()(int64_t row) const { return sum_(row) * unit(row); }

  // Each for a gradient of 1 of the row's score.
  Inexact dx(int64_t row, int64_t j) const { return across(x_, k_, x_factor_(row), row, j); }
  Inexact dk(int64_t row, int64_t j) const { return across(k_, x_, k_factor_(row), row, j); }
  Inexact dw(int64_t row, int64_t j) const { return unit(row) * x_(row, j) * k_(row, j); }

 private:
  Inexact unit(int64_t row) const {
    return x_factor_(row) * k_factor_(row) * (1 / std::sqrt(width_));
  }
  Inexact across(const Table& own, const Table& other, const Inexact& factor, int64_t row,
                 int64_t j) const {
    const Inexact along = sum_(row) * factor * factor * (1 / width_);
    return unit(row) * (other(row, j) * w_(row, j) - own(row, j) * along);
  }

  Table x_, k_, w_;
  double width_;
  OfRows x_factor_, k_factor_, sum_;
};

/// The gradients of `x` and `k`, where `direct` adds to the first.
std::vector<Outcome> through_scores(const Matrix& like, const Scores& scores, const OfRows& d_score,
                                    const MaybeMatrix& direct) {
  const auto dx = [=](int64_t row, int64_t j) {
    return d_score(row) * scores.dx(row, j) + (direct ? direct->at(row, j) : 0);
  };
  const auto dk = [=](int64_t row, int64_t j) { return d_score(row) * scores.dk(row, j); };
  return {{like.type, like.shape, dx}, {like.type, like.shape, dk}};
}

double partial_bytes(const Matrix& x, const Matrix& weight) {
  const double padding = kMostPadding * weight.elements() / static_cast<double>(x.columns() + 1);
  return (std::min(x.elements(), kMostPartialSums + weight.elements()) + 2 * padding) *
         sizeof(float);
}

/// A row is one stream of one token.
struct Gates {
  explicit Gates(const KnownGate& g)
      : streams(extent_from_end(g.x, 1)),
        floor(g.options.floor),
        scores(
            g.x.at, g.k.at,
            [g, c = streams](int64_t row, int64_t j) {
              return g.x_weight.at(row % c, j) * g.k_weight.at(row % c, j);
            },
            g.x.columns(), g.options.eps) {}

  Inexact logit(int64_t row) const {
    const Inexact z = scores(row);
    const auto root = [&](double at) {
      return at == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(at), floor)), at);
    };
    const double middle = root(z.value);
    return {middle, std::max(middle - root(z.value - z.slack), root(z.value + z.slack) - middle)};
  }
  /// Of the logit, which jumps to zero under the floor.
  Inexact slope(int64_t row) const {
    const Inexact z = scores(row);
    const auto at = [](double size) { return 0.5 / std::sqrt(size); };
    if (z.size() < floor) return 0;
    const double least = std::abs(z.value) - z.slack;
    const double middle = std::abs(z.value) < floor || z.value == 0 ? 0 : at(std::abs(z.value));
    return Inexact(middle, least > floor ? at(least) - middle : at(floor)).rounded();
  }

  int64_t streams;
  double floor;
  Scores scores;
};

/// A row is one token.
struct Convolved {
  Convolved(const KnownConv& known, const Table& k, Table values)
      : c(known),
        v(std::move(values)),
        scores(
            c.x.at, k, [w = c.gate_weight.at](int64_t, int64_t j) { return w(0, j) * w(0, j); },
            c.x.columns(), c.options.eps),
        gate(remembering([z = scores](int64_t row) { return inexact_sigmoid(z(row)); })),
        factor(remembering([c = c, v = v, gate = gate](int64_t row) {
          const auto gated = [&, a = gate(row)](int64_t j) { return a * v(row, j); };
          return inverse_rms(c.x.columns(), gated, c.options.eps);
        })) {}

  int64_t reach(int64_t tap) const { return (c.taps.rows() - 1 - tap) * c.options.dilation; }
  int64_t length() const { return extent_from_end(c.x, 1); }
  Inexact unit(int64_t row, int64_t j) const { return gate(row) * v(row, j) * factor(row); }
  Inexact normalised(int64_t row, int64_t j) const {
    return unit(row, j) * c.value_weight.at(0, j);
  }
  /// What a tap reads for a token of a whole sequence.
  Inexact seen(int64_t row, int64_t tap, int64_t j) const {
    return row % length() < reach(tap) ? 0 : normalised(row - reach(tap), j);
  }
  Inexact convolve(int64_t j, const OfRows& of_tap) const {
    return inexact_sum(c.taps.rows(), [&](int64_t tap) { return of_tap(tap) * c.taps.at(tap, j); });
  }
  Inexact result(int64_t row, int64_t j, const OfRows& of_tap) const {
    const Inexact sum = convolve(j, of_tap);
    return sum * inexact_sigmoid(sum) + gate(row) * v(row, j);
  }
  double factor_bytes() const { return static_cast<double>(c.x.rows()) * 2 * sizeof(float); }

  KnownConv c;
  Table v;
  Scores scores;
  OfRows gate, factor;
};

/// A table whose rows are each worked out once, and whole.
Table by_rows(int64_t width, const Table& table) {
  const auto rows = remembering([=](int64_t row) {
    const auto all = std::make_shared<std::vector<Inexact>>();
    for (int64_t j = 0; j < width; ++j) all->push_back(table(row, j));
    return all;
  });
  return [rows](int64_t row, int64_t j) { return (*rows(row))[j]; };
}

}  // namespace

Reference gate_reference(const KnownGate& g) {
  const auto y = [g, gates = Gates(g)](int64_t row, int64_t j) {
    return inexact_sigmoid(gates.logit(row)) * g.v.at(row / gates.streams, j) + g.x.at(row, j);
  };
  return {{{g.x.type, g.x.shape, y}}};
}

Reference gate_backward_reference(const KnownGate& g, const Matrix& dy) {
  const Gates gates(g);
  const int64_t c = gates.streams;
  const OfRows d_score = remembering([=](int64_t row) {
    const Inexact logit = gates.logit(row);
    const auto term = [&](int64_t j) { return dy.at(row, j) * g.v.at(row / c, j); };
    return inexact_sum(dy.columns(), term) * inexact_sigmoid(logit) * inexact_sigmoid(-logit) *
           gates.slope(row);
  });
  const auto dv = [=](int64_t token, int64_t j) {
    return inexact_sum(c, [&](int64_t i) {
      return inexact_sigmoid(gates.logit(token * c + i)) * dy.at(token * c + i, j);
    });
  };
  const auto to_weight = [=](const Matrix& other) -> Outcome {
    return {f32, other.shape, [=](int64_t i, int64_t j) {
              const auto term = [&](int64_t token) {
                return d_score(token * c + i) * gates.scores.dw(token * c + i, j);
              };
              return inexact_sum(g.v.rows(), term) * other.at(i, j);
            }};
  };
  Reference reference{through_scores(g.x, gates.scores, d_score, dy)};
  reference.outcomes.insert(
      reference.outcomes.end(),
      {{g.x.type, g.v.shape, dv}, to_weight(g.k_weight), to_weight(g.x_weight)});
  reference.workspace_bytes =
      2 * partial_bytes(g.x, g.x_weight) + static_cast<double>(g.x.rows()) * sizeof(float);
  return reference;
}

Reference conv_reference(const KnownConv& conv, const Matrix& k, const Matrix& v) {
  const Convolved e(conv, k.at, v.at);
  const auto y = [e](int64_t row, int64_t j) {
    return e.result(row, j, [&](int64_t tap) { return e.seen(row, tap, j); });
  };
  return {.outcomes = {{conv.x.type, conv.x.shape, y}}, .workspace_bytes = e.factor_bytes()};
}

Reference conv_backward_reference(const KnownConv& conv, const Matrix& k, const Matrix& v,
                                  const Matrix& dy) {
  const Convolved e(conv, k.at, v.at);
  const int64_t width = conv.x.columns();
  const Table dc = by_rows(width, [=](int64_t row, int64_t j) {
    const Inexact sum = e.convolve(j, [&](int64_t tap) { return e.seen(row, tap, j); });
    return inexact_sigmoid(sum) * (1 + sum * inexact_sigmoid(-sum)) * dy.at(row, j);
  });
  const auto dn = [=](int64_t row, int64_t j) {
    return e.convolve(j, [&](int64_t tap) {
      return row % e.length() + e.reach(tap) < e.length() ? dc(row + e.reach(tap), j) : 0;
    });
  };
  const OfRows along = remembering([=](int64_t row) {
    const auto term = [&](int64_t j) { return dn(row, j) * e.normalised(row, j); };
    return inexact_sum(width, term) * (1 / static_cast<double>(width));
  });
  const auto du = [=](int64_t row, int64_t j) {
    const Inexact across = dn(row, j) * conv.value_weight.at(0, j) - e.unit(row, j) * along(row);
    return e.factor(row) * across + dy.at(row, j);
  };
  const OfRows d_score = remembering([=](int64_t row) {
    return inexact_sum(width, [&](int64_t j) { return du(row, j) * v.at(row, j); }) * e.gate(row) *
           inexact_sigmoid(-e.scores(row));
  });
  const auto over_tokens = [count = conv.x.rows()](const Matrix& like, auto term) -> Outcome {
    return {f32, like.shape, [=](int64_t i, int64_t j) {
              return inexact_sum(count, [&](int64_t row) { return term(row, i, j); });
            }};
  };
  const auto dv = [=](int64_t row, int64_t j) { return e.gate(row) * du(row, j); };
  const auto to_gate_weight = [=](int64_t row, int64_t, int64_t j) {
    return d_score(row) * e.scores.dw(row, j) * (2 * conv.gate_weight.at(0, j));
  };
  const auto to_value_weight = [=](int64_t row, int64_t, int64_t j) {
    return dn(row, j) * e.unit(row, j);
  };
  const auto to_taps = [=](int64_t row, int64_t tap, int64_t j) {
    return dc(row, j) * e.seen(row, tap, j);
  };

  Reference reference{through_scores(conv.x, e.scores, d_score, {})};
  reference.outcomes.insert(reference.outcomes.end(),
                            {{conv.x.type, conv.x.shape, dv},
                             over_tokens(conv.gate_weight, to_gate_weight),
                             over_tokens(conv.value_weight, to_value_weight),
                             over_tokens(conv.taps, to_taps)});
  reference.workspace_bytes =
      2 * e.factor_bytes() + conv.x.elements() * sizeof(float) +
      partial_bytes(conv.x, conv.gate_weight) * static_cast<double>(2 + conv.taps.rows());
  return reference;
}

Reference decode_reference(const KnownConv& conv, const Matrix& embedding, const Matrix& state,
                           const Matrix& k_projection, const Matrix& v_projection) {
  const auto projected = [&](const Matrix& by) {
    return by_rows(conv.x.columns(), [=](int64_t row, int64_t j) {
      const auto term = [&](int64_t i) { return embedding.at(row, i) * by.at(i, j); };
      return inexact_sum(by.rows(), term, 0x1p-23 * (4 + std::sqrt(by.rows())));
    });
  };
  const Convolved e(conv, projected(k_projection), projected(v_projection));
  const int64_t kept = extent_from_end(state, 1);
  const auto history = [=](int64_t row, int64_t back, int64_t j) {
    return back == 0 ? e.normalised(row, j) : state.at((row + 1) * kept - back, j);
  };
  const auto y = [=](int64_t row, int64_t j) {
    return e.result(row, j, [&](int64_t tap) { return history(row, e.reach(tap), j); });
  };
  const auto next = [=](int64_t row, int64_t j) {
    return history(row / kept, kept - 1 - row % kept, j);
  };
  Reference reference{{{conv.x.type, conv.x.shape, y}, {conv.x.type, state.shape, next}},
                      4 * conv.x.elements() * static_cast<double>(embedding.columns()),
                      conv.x.type,
                      e.factor_bytes() + 2 * conv.x.elements() * sizeof(float)};
  // Each token costs as much as both projections.
  reference.affordable_rows = [last = conv.x.rows() - 1, kept](size_t outcome) {
    if (last < 0) return std::vector<int64_t>();
    if (outcome == 0) return std::vector<int64_t>{0, last};
    return std::vector<int64_t>{0, kept - 1, last * kept, last * kept + kept - 1};
  };
  return reference;
}

}  // namespace tilewright::ops
