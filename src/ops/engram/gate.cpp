// The engram gate. A block keeps to one stream, so that its weights stay in registers. The blocks
// of a token's streams run side by side, and so share its value in the L2 cache.
#include "ops/engram/match.h"
#include "ops/engram/sweep.h"
#include "ops/hyper/streams.h"
#include "ops/norm/kernels.h"
#include "ops/parameters.h"

namespace tilewright::ops {
namespace {

struct Gate {
  Streams streams;
  Type x_weight, k_weight;

  bool operator==(const Gate&) const = default;
};

/// The parameters with which the kernels of both passes start.
struct GateTensors {
  GateTensors(KernelBuilder& kernel, const Gate& gate)
      : tokens(kernel.dynamic("tokens")),
        x(gate.streams.declare(kernel, "x", tokens)),
        k(gate.streams.declare(kernel, "k", tokens)),
        v(declare_rows(kernel, "v", gate.streams.type, tokens, gate.streams.width)),
        x_weight(kernel.input("x_weight", gate.x_weight, {gate.streams.count, gate.streams.width})),
        k_weight(kernel.input("k_weight", gate.k_weight, x_weight.shape())),
        eps(kernel.scalar("eps", f32)),
        floor(kernel.scalar("floor", f32)) {}

  Rows::Value weights(const Rows& rows, const Expr& stream) const {
    return rows.in_registers("weights", [this, stream](const Expr&, const Expr& j) {
      return cast(f32, x_weight(stream, j)) * cast(f32, k_weight(stream, j));
    });
  }
  /// A NaN stays one.
  Expr logit(const Expr& score) const {
    return select(abs(score) > 0, copysign(sqrt(max(abs(score), floor)), score), score);
  }

  Expr tokens;
  Tensor x, k, v, x_weight, k_weight;
  Expr eps, floor;
};

/// A dependent launch, in which a block starts at token `first` of its stream.
void launch_streams(const Sweep& sweep, const Expr& stride, int streams,
                    const std::function<void(const Expr& first, const Expr& stream)>& action) {
  const int height = sweep.rows().height();
  for (const Expr& block : grid({stride / height * streams}, sweep.options())) {
    allow_next_launch();
    wait_for_previous_launch();
    action(block / streams * height, block % streams);
  }
}

/// After `GateTensors`, takes the sweep's stride and `y`.
struct GateRecipe {
  Gate gate;
  int stages;

  Kernel build() const {
    KernelBuilder kernel("engram_gate");
    const GateTensors t(kernel, gate);
    const Expr stride = kernel.scalar("stride", i32);
    const Tensor y = gate.streams.declare(kernel, "y", t.tokens);
    const Sweep sweep(gate.streams.width);
    const Rows& rows = sweep.rows();
    launch_streams(sweep, stride, gate.streams.count, [&](const Expr& first, const Expr& stream) {
      const Rows::Value w = t.weights(rows, stream);
      const auto gate_rows = [&](const Expr& top, const std::vector<Rows::Value>& loaded) {
        const Rows::Value& x = loaded[0];
        const Rows::Value& v = loaded[2];
        const Match match(rows, x, loaded[1], w, t.eps);
        const Tile g =
            for_rows(rows, "gate", [&](const Expr& i) { return sigmoid(t.logit(match.score(i))); });
        rows.for_each([&](const Expr& i, const Expr& j) {
          y(top + i, stream, j) = fma(g(i), v(i, j), x(i, j));
        });
      };
      sweep.run({t.x, t.k, t.v}, stream, first, stride, stages, gate_rows);
    });
    return kernel.finish();
  }
  bool operator==(const GateRecipe&) const = default;
};

/// After `GateTensors`, takes `dy`, `dx`, `dk`, the gates, from which `dv` follows, and the partial
/// gradients of both weights. Those have as many rows as the sweep's stride.
struct GateBackwardRecipe {
  Gate gate;
  int stages;

  Kernel build() const {
    const Streams& s = gate.streams;
    KernelBuilder kernel("engram_gate_backward");
    const GateTensors t(kernel, gate);
    const Expr stride = kernel.dynamic("stride");
    const Tensor all_dy = s.declare(kernel, "dy", t.tokens);
    const Tensor dx = s.declare(kernel, "dx", t.tokens);
    const Tensor dk = s.declare(kernel, "dk", t.tokens);
    const Tensor gates = kernel.input("gates", f32, {t.tokens, s.count});
    const Tensor to_x_weight = kernel.input("to_x_weight", f32, {stride, s.columns()});
    const Tensor to_k_weight = kernel.input("to_k_weight", f32, {stride, s.columns()});
    const Sweep sweep(s.width);
    const Rows& rows = sweep.rows();
    launch_streams(sweep, stride, s.count, [&](const Expr& first, const Expr& stream) {
      const Rows::Value w = t.weights(rows, stream);
      const PartialSums dw(rows, to_x_weight, first, stream * s.width);
      const auto differentiate = [&](const Expr& top, const std::vector<Rows::Value>& loaded) {
        const Rows::Value& v = loaded[2];
        const Rows::Value& dy = loaded[3];
        const Match match(rows, loaded[0], loaded[1], w, t.eps);
        const Tile d_gate =
            rows.mean("d_gate", [&](const Expr& i, const Expr& j) { return dy(i, j) * v(i, j); });
        const Tile e = for_rows(rows, "d_sum", [&](const Expr& i) {
          const Expr size = let("size", abs(match.score(i)));
          const Expr logit = let("logit", t.logit(match.score(i)));
          gates(top + i, stream) = sigmoid(logit);
          const Expr slope = sigmoid(logit) * sigmoid(-logit) / (2 * abs(logit));
          const Expr d_score = d_gate(i) * static_cast<double>(s.width) * slope;
          return select(size < t.floor || size == 0, 0.0, match.d_sum(i, d_score));
        });
        rows.for_each([&](const Expr& i, const Expr& j) {
          for (Taken _ : when(top + i < t.tokens)) {
            dx(top + i, stream, j) = dy(i, j) + match.dx(i, j, e(i));
            dk(top + i, stream, j) = match.dk(i, j, e(i));
            dw(i, j) += match.dw(i, j, e(i));
          }
        });
      };
      sweep.run({t.x, t.k, t.v, all_dy}, stream, first, stride, stages, differentiate);
      rows.for_each([&](const Expr& i, const Expr& j) {
        const Expr sum = let("sum", dw(i, j));
        to_x_weight(first + i, stream * s.width + j) = sum * cast(f32, t.k_weight(stream, j));
        to_k_weight(first + i, stream * s.width + j) = sum * cast(f32, t.x_weight(stream, j));
      });
    });
    return kernel.finish();
  }
  bool operator==(const GateBackwardRecipe&) const = default;
};

/// The arguments that both passes have, checked.
struct GateArguments {
  GateArguments(Call& call, const TensorView& x, const TensorView& k, const TensorView& v,
                const TensorView& x_weight, const TensorView& k_weight,
                const EngramGateOptions& options)
      : gate{streams_of(call, "x", x), x_weight.type, k_weight.type},
        own{gate.streams.count, gate.streams.width},
        tokens(call, "x", x, 2),
        operands{read("x", x),
                 read("k", k),
                 tokens.rows("v", v, x.type, {own[1]}),
                 read_parameter(call, "x_weight", x_weight, own),
                 read_parameter(call, "k_weight", k_weight, own),
                 options.eps,
                 options.floor} {
    call.expect_not_negative("eps", options.eps);
    call.expect_not_negative("floor", options.floor);
  }

  Strided read(std::string_view name, const TensorView& tensor) const {
    return by_stream(tokens.rows(name, tensor, gate.streams.type, own), gate.streams);
  }
  Strided result(const Array& array) const { return by_stream(tokens.rows(array), gate.streams); }
  int64_t stride(const Machine& machine) const {
    return Sweep(gate.streams.width).stride(tokens.count(), machine, gate.streams.count);
  }

  Gate gate;
  Shape own;  ///< Of one token.
  Tokens tokens;
  std::vector<Operand> operands;  ///< For `GateTensors`.
};

}  // namespace

Array engram_gate(const TensorView& x, const TensorView& k, const TensorView& v,
                  const TensorView& x_weight, const TensorView& k_weight,
                  const EngramGateOptions& options, const LaunchOptions& launch, const Loc& loc) {
  Call call("engram_gate", x, launch, loc);
  GateArguments a(call, x, k, v, x_weight, k_weight, options);
  Array y = call.output(x.type, a.tokens.shape(a.own));
  if (a.tokens.count() == 0) return y;
  a.operands.insert(a.operands.end(), {a.stride(call.machine()), a.result(y)});
  call.launch(GateRecipe{a.gate, Sweep(a.own[1]).stages(3, call.machine())}, a.operands);
  return y;
}

EngramGateGradients engram_gate_backward(const TensorView& dy, const TensorView& x,
                                         const TensorView& k, const TensorView& v,
                                         const TensorView& x_weight, const TensorView& k_weight,
                                         const EngramGateOptions& options,
                                         const LaunchOptions& launch, const Loc& loc) {
  Call call("engram_gate_backward", x, launch, loc);
  GateArguments a(call, x, k, v, x_weight, k_weight, options);
  const Streams& s = a.gate.streams;
  const Strided gradient = a.read("dy", dy);
  EngramGateGradients d{call.output(s.type, a.tokens.shape(a.own)),
                        call.output(s.type, a.tokens.shape(a.own)),
                        call.output(s.type, a.tokens.shape({s.width})), call.output(f32, a.own),
                        call.output(f32, a.own)};
  if (a.tokens.count() == 0) {
    call.clear(as_matrix(d.x_weight));
    call.clear(as_matrix(d.k_weight));
    return d;
  }

  const Strided gates = call.workspace(f32, a.tokens.count(), s.count);
  const Strided to_x_weight = call.workspace(f32, a.stride(call.machine()), s.columns());
  const Strided to_k_weight = call.workspace(f32, to_x_weight.rows(), s.columns());
  a.operands.insert(a.operands.end(),
                    {gradient, a.result(d.x), a.result(d.k), gates, to_x_weight, to_k_weight});
  call.launch(GateBackwardRecipe{a.gate, Sweep(s.width).stages(4, call.machine())}, a.operands);
  call.launch(CollapseRecipe{s}, {gradient, gates, a.tokens.rows(d.v)});
  call.launch(SumRowsRecipe(), {to_x_weight, as_matrix(d.x_weight).flat()});
  call.launch(SumRowsRecipe(), {to_k_weight, as_matrix(d.k_weight).flat()});
  return d;
}

}  // namespace tilewright::ops
