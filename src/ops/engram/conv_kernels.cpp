#include "ops/engram/conv_kernels.h"

#include <algorithm>

#include "ops/hyper/streams.h"
#include "ops/parameters.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

enum Factor : uint8_t { kGate, kNorm };

struct ConvTensors {
  ConvTensors(KernelBuilder& kernel, const Convolution& conv)
      : count(conv.count),
        tokens(kernel.dynamic("tokens")),
        x(declare_rows(kernel, "x", conv.hidden, tokens, conv.width)),
        k(declare_rows(kernel, "k", conv.value, tokens, conv.width)),
        v(declare_rows(kernel, "v", conv.value, tokens, conv.width)),
        gate_weight(kernel.input("gate_weight", conv.gate_weight, {conv.width})),
        value_weight(kernel.input("value_weight", conv.value_weight, {conv.width})),
        taps(kernel.input("taps", conv.taps, {conv.count, conv.width})),
        eps(kernel.scalar("eps", f32)),
        dilation(kernel.scalar("dilation", i32)),
        length(kernel.scalar("length", i32)),
        factors(kernel.input("factors", f32, {tokens, 2})) {}

  /// How many tokens back a tap looks.
  Expr reach(int tap) const { return (count - 1 - tap) * dilation; }
  /// The row that a tap reads for a token. Before its sequence, one that reads as zeros.
  Expr source(const Expr& token, int tap) const {
    if (tap == count - 1) return token;
    return computed_once("source",
                         select(trunc_mod(token, length) >= reach(tap), token - reach(tap), -1));
  }
  /// The row for which a tap reads a token, likewise.
  Expr target(const Expr& token, int tap) const {
    return select(trunc_mod(token, length) + reach(tap) < length, token + reach(tap), -1);
  }

  Match match(const Rows& rows, const Expr& top) const {
    const auto squared = [this](const Expr&, const Expr& j) {
      return cast(f32, gate_weight(j)) * cast(f32, gate_weight(j));
    };
    return {rows, hold(rows, "x_held", x, top), hold(rows, "k_held", k, top), squared, eps};
  }
  static Rows::Value hold(const Rows& rows, const std::string& name, const Tensor& from,
                          const Expr& top) {
    return rows.in_registers(name, [=](const Expr& i, const Expr& j) { return from(top + i, j); });
  }

  /// A fragment with a piece of the norm of a token's gated value.
  Tile normalised(const Expr& token, const Expr& left) const {
    Tile piece = fragment("normalised", f32, {kPieceColumns});
    const Expr factor = let("factor", factors(token, int{kNorm}));
    for (const Expr& j : parallel(kPieceColumns))
      piece(j) = cast(f32, v(token, left + j)) * factor * cast(f32, value_weight(left + j));
    return piece;
  }
  /// Those that the taps read.
  std::vector<Tile> window(const Expr& token, const Expr& left) const {
    std::vector<Tile> all;
    for (int tap = 0; tap < count; ++tap) all.push_back(normalised(source(token, tap), left));
    return all;
  }
  Expr convolve(const std::vector<Tile>& window, const Expr& left, const Expr& j) const {
    Expr sum = 0.0;
    for (int tap = 0; tap < count; ++tap)
      sum = fma(cast(f32, taps(tap, left + j)), cast(f32, window[tap](j)), sum);
    return let("convolved", sum);
  }
  void store_result(const std::vector<Tile>& window, const Tensor& y, const Expr& token,
                    const Expr& left) const {
    const Expr gate = let("gate", factors(token, int{kGate}));
    for (const Expr& j : parallel(kPieceColumns)) {
      const Expr c = convolve(window, left, j);
      y(token, left + j) = c * sigmoid(c) + gate * cast(f32, v(token, left + j));
    }
  }

  /// Declares a weight's partial gradients, and opens a grid that does `action` for all rows.
  void sweep(
      KernelBuilder& kernel,
      const std::function<void(const Rows&, const Expr& top, const PartialSums&)>& action) const {
    const Expr stride = kernel.dynamic("stride");
    const Tensor to_weight = kernel.input("to_weight", f32, {stride, x.shape()[1]});
    const Rows rows = Sweep(*x.shape()[1].as_int()).rows();
    for (const Expr& block : grid({stride / rows.height()}, {.threads = rows.threads()})) {
      const Expr first = block * rows.height();
      const PartialSums d_weight(rows, to_weight, first);
      for (const Expr& trip : serial(ceil_div(tokens - first, stride)))
        action(rows, trip * stride + first, d_weight);
      d_weight.write();
    }
  }

  int count;
  Expr tokens;
  Tensor x, k, v, gate_weight, value_weight, taps;
  Expr eps, dilation, length;
  Tensor factors;
};

}  // namespace

Kernel ConvFactorsRecipe::build() const {
  KernelBuilder kernel("engram_conv_factors");
  const ConvTensors t(kernel, conv);
  const Rows rows = Rows::fitting(conv.width, 16);
  launch_dependent(ceil_div(t.tokens, rows.height()), rows.threads(), [&](const Expr& block) {
    const Expr top = block * rows.height();
    const Rows::Value v = ConvTensors::hold(rows, "v_held", t.v, top);
    const Match match = t.match(rows, top);
    const Tile squares = mean_square(rows, "squares", v);
    for (const Expr& i : parallel(rows.height())) {
      const Expr gate = let("gate", sigmoid(match.score(i)));
      t.factors(top + i, int{kGate}) = gate;
      t.factors(top + i, int{kNorm}) = gate * rsqrt(gate * gate * squares(i) + t.eps);
    }
  });
  return kernel.finish();
}

Kernel ConvRecipe::build() const {
  KernelBuilder kernel("engram_conv");
  const ConvTensors t(kernel, conv);
  const Tensor y = kernel.input("y", conv.hidden, {t.tokens, conv.width});
  launch_pieces(t.tokens, conv.width, [&](const Expr& token, const Expr& left) {
    t.store_result(t.window(token, left), y, token, left);
  });
  return kernel.finish();
}

Kernel ConvStepRecipe::build() const {
  KernelBuilder kernel("engram_decode");
  const ConvTensors t(kernel, conv);
  const Expr kept = kernel.dynamic("kept");
  const Tensor state = kernel.input("state", conv.hidden, {t.tokens, kept, conv.width},
                                    {kernel.dynamic("state_stride", i64), conv.width, 1});
  const Tensor next = kernel.input("next", conv.hidden, state.shape());
  const Tensor y = kernel.input("y", conv.hidden, {t.tokens, conv.width});
  launch_pieces(t.tokens, conv.width, [&](const Expr& token, const Expr& left) {
    const auto earlier = [&](const Expr& row) {
      Tile piece = fragment("earlier", conv.hidden, {kPieceColumns});
      copy(state.at(token, row, left), piece);
      return piece;
    };
    std::vector<Tile> window;
    for (int tap = 0; tap + 1 < conv.count; ++tap) window.push_back(earlier(kept - t.reach(tap)));
    window.push_back(t.normalised(token, left));
    t.store_result(window, y, token, left);
    for (const Expr& row : serial(kept - 1)) copy(earlier(row + 1), next.at(token, row, left));
    copy(window.back(), next.at(token, kept - 1, left));
  });
  return kernel.finish();
}

int64_t TapGradientsRecipe::groups(int64_t tokens, int processors) const {
  constexpr int64_t kBlocksPerProcessor = 4;
  return std::min(pieces(kBlocksPerProcessor * processors, pieces(conv.width, kPieceColumns)),
                  tokens);
}

Kernel TapGradientsRecipe::build() const {
  KernelBuilder kernel("engram_tap_gradients");
  const ConvTensors t(kernel, conv);
  const Expr groups = kernel.dynamic("groups");
  const Tensor dy = declare_rows(kernel, "dy", conv.hidden, t.tokens, conv.width);
  const Tensor dc = kernel.input("dc", f32, {t.tokens, conv.width});
  const Tensor d_taps = kernel.input("d_taps", f32, {groups, conv.count, conv.width});
  launch_pieces(groups, conv.width, [&](const Expr& group, const Expr& left) {
    std::vector<Tile> sums;
    for (int tap = 0; tap < conv.count; ++tap) {
      sums.push_back(fragment("sums", f32, {kPieceColumns}));
      clear(sums.back());
    }
    for (const Expr& trip : serial(ceil_div(t.tokens - group, groups))) {
      const Expr token = trip * groups + group;
      const std::vector<Tile> window = t.window(token, left);
      for (const Expr& j : parallel(kPieceColumns)) {
        const Expr c = t.convolve(window, left, j);
        const Expr s = let("s", sigmoid(c));
        const Expr gradient = let("dc", cast(f32, dy(token, left + j)) * s * (1 + c * (1 - s)));
        dc(token, left + j) = gradient;
        for (int tap = 0; tap < conv.count; ++tap) sums[tap](j) += gradient * window[tap](j);
      }
    }
    for (int tap = 0; tap < conv.count; ++tap) copy(sums[tap], d_taps.at(group, tap, left));
  });
  return kernel.finish();
}

Kernel ValueGradientsRecipe::build() const {
  KernelBuilder kernel("engram_value_gradients");
  const ConvTensors t(kernel, conv);
  const Tensor dy = declare_rows(kernel, "dy", conv.hidden, t.tokens, conv.width);
  const Tensor dc = kernel.input("dc", f32, {t.tokens, conv.width});
  const Tensor dv = kernel.input("dv", conv.hidden, dc.shape());
  const Tensor d_log_gate = kernel.input("d_log_gate", f32, {t.tokens});
  t.sweep(kernel, [&](const Rows& rows, const Expr& top, const PartialSums& d_weight) {
    const auto factor = [&](const Expr& i, Factor which) { return t.factors(top + i, int{which}); };
    const Rows::Value v = ConvTensors::hold(rows, "v_held", t.v, top);
    const Rows::Value dn = rows.in_registers("dn", [&](const Expr& i, const Expr& j) {
      Expr sum = 0.0;
      for (int tap = 0; tap < conv.count; ++tap)
        sum = fma(cast(f32, t.taps(tap, j)), dc(t.target(top + i, tap), j), sum);
      return sum;
    });
    const auto unit = [&](const Expr& i, const Expr& j) { return v(i, j) * factor(i, kNorm); };
    const auto d_unit = [&](const Expr& i, const Expr& j) {
      return dn(i, j) * cast(f32, t.value_weight(j));
    };
    const Tile squares = mean_square(rows, "squares", v);
    const Tile along =
        rows.mean("along", [&](const Expr& i, const Expr& j) { return unit(i, j) * d_unit(i, j); });
    const Tile direct = rows.mean("direct", [&](const Expr& i, const Expr& j) {
      return cast(f32, dy(top + i, j)) * v(i, j);
    });
    rows.for_each([&](const Expr& i, const Expr& j) {
      for (Taken _ : when(top + i < t.tokens)) {
        dv(top + i, j) = factor(i, kGate) * cast(f32, dy(top + i, j)) +
                         factor(i, kNorm) * (d_unit(i, j) - unit(i, j) * along(i));
        d_weight(i, j) += dn(i, j) * unit(i, j);
      }
    });
    // But for epsilon the norm would undo the gate, so the terms that cancel are left out.
    for (const Expr& i : parallel(rows.height())) {
      const Expr gate = let("gate", factor(i, kGate));
      const Expr remainder = t.eps / (gate * gate * squares(i) + t.eps);
      d_log_gate(top + i) =
          (gate * direct(i) + along(i) * remainder) * static_cast<double>(conv.width);
    }
  });
  return kernel.finish();
}

Kernel KeyGradientsRecipe::build() const {
  KernelBuilder kernel("engram_key_gradients");
  const ConvTensors t(kernel, conv);
  const Tensor d_log_gate = kernel.input("d_log_gate", f32, {t.tokens});
  const Tensor dx = kernel.input("dx", conv.hidden, {t.tokens, conv.width});
  const Tensor dk = kernel.input("dk", conv.hidden, dx.shape());
  t.sweep(kernel, [&](const Rows& rows, const Expr& top, const PartialSums& d_weight) {
    const Match match = t.match(rows, top);
    const Tile e = for_rows(rows, "d_sum", [&](const Expr& i) {
      return match.d_sum(i, d_log_gate(top + i) * sigmoid(-match.score(i)));
    });
    rows.for_each([&](const Expr& i, const Expr& j) {
      for (Taken _ : when(top + i < t.tokens)) {
        dx(top + i, j) = match.dx(i, j, e(i));
        dk(top + i, j) = match.dk(i, j, e(i));
        d_weight(i, j) += match.dw(i, j, 2 * e(i)) * cast(f32, t.gate_weight(j));
      }
    });
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
