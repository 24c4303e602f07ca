// The engram with a convolution: over whole sequences, and one token at a time.
#include "ops/engram/conv_kernels.h"
#include "ops/hyper/streams.h"
#include "ops/norm/kernels.h"
#include "ops/product/multiply.h"
#include "support/check.h"

namespace tilewright::ops {
namespace {

/// So that a row's number, with the reach of any tap, fits in 32 bits.
constexpr int64_t kMostDilation = 1 << 16;

int count_taps(const Call& call, const TensorView& taps) {
  if (taps.shape.size() != 2 || taps.shape[0] < 1 || taps.shape[0] > Convolution::kMostTaps)
    call.refuse(format("`taps` must be a matrix of 1 to {} rows", Convolution::kMostTaps));
  return static_cast<int>(taps.shape[0]);
}

/// The arguments that all three operators have, checked.
class Convolver {
 public:
  Convolver(Call& call, const TensorView& x, Type value, const EngramConvParameters& p,
            const EngramConvOptions& options)
      : call_(call),
        tokens_(call, "x", x, 1),
        conv_{x.type,
              value,
              x.shape.back(),
              count_taps(call, p.taps),
              p.gate_weight.type,
              p.value_weight.type,
              p.taps.type},
        x_(call.rows("x", x, kStreamTypes)),
        gate_weight_(call.vector("gate_weight", p.gate_weight, conv_.width)),
        value_weight_(call.vector("value_weight", p.value_weight, conv_.width)),
        taps_(read_parameter(call, "taps", p.taps, {conv_.count, conv_.width})),
        options_(options) {
    call.expect_within("dilation", options.dilation, 1, kMostDilation);
    call.expect_not_negative("eps", options.eps);
  }

  const Convolution& conv() const { return conv_; }
  const Tokens& tokens() const { return tokens_; }
  Strided read(std::string_view name, const TensorView& tensor) const {
    return tokens_.rows(name, tensor, conv_.hidden, {conv_.width});
  }
  Array allocate() const { return call_.output(conv_.hidden, tokens_.shape({conv_.width})); }

  /// Launches the kernel of the factors, which must come before the others.
  void start(const Strided& k, const Strided& v, int64_t length) {
    first_ = {
        x_,     k,           v, gate_weight_, value_weight_, taps_, options_.eps, options_.dilation,
        length, workspace(2)};
    launch(ConvFactorsRecipe{conv_}, {});
  }
  template <class Recipe>
  void launch(const Recipe& recipe, std::initializer_list<Operand> rest) const {
    std::vector<Operand> operands = first_;
    operands.insert(operands.end(), rest);
    call_.launch(recipe, operands);
  }
  /// Of `f32`, with a row for each token.
  Strided workspace(int64_t columns) const {
    return call_.workspace(f32, tokens_.count(), columns);
  }

 private:
  Call& call_;
  Tokens tokens_;
  Convolution conv_;
  Strided x_, gate_weight_, value_weight_, taps_;
  EngramConvOptions options_;
  std::vector<Operand> first_;
};

int64_t sequence_length(const Call& call, const TensorView& x) {
  if (x.shape.size() < 2) call.refuse("`x` must be ... x tokens x width");
  return x.shape.last(2)[0];
}

/// `embedding * projection`, which stays in `f32`.
Multiplication projecting(Call& call, std::string_view name, const Strided& embedding,
                          const TensorView& projection, int64_t width) {
  call.expect_shape(name, projection, {embedding.columns(), width}, "from `embedding` to `x`");
  Multiplication work{{.operand = embedding.type, .out = f32}, {embedding}};
  work.b.rows = width, work.b.columns = embedding.columns();
  const Strided stored = call.matrix(name, projection, std::array{embedding.type});
  work.product.transpose_b = stored.strides[0] == 1 && stored.strides[1] > 1;
  work.b.values = call.rows(work.product.transpose_b ? stored.transposed() : stored);
  return work;
}

}  // namespace

Array engram_conv(const TensorView& x, const TensorView& k, const TensorView& v,
                  const EngramConvParameters& parameters, const EngramConvOptions& options,
                  const LaunchOptions& launch, const Loc& loc) {
  Call call("engram_conv", x, launch, loc);
  const int64_t length = sequence_length(call, x);
  Convolver c(call, x, x.type, parameters, options);
  const Strided keys = c.read("k", k);
  const Strided values = c.read("v", v);
  Array y = c.allocate();
  if (c.tokens().count() == 0) return y;
  c.start(keys, values, length);
  c.launch(ConvRecipe{c.conv()}, {as_matrix(y)});
  return y;
}

EngramConvGradients engram_conv_backward(const TensorView& dy, const TensorView& x,
                                         const TensorView& k, const TensorView& v,
                                         const EngramConvParameters& parameters,
                                         const EngramConvOptions& options,
                                         const LaunchOptions& launch, const Loc& loc) {
  Call call("engram_conv_backward", x, launch, loc);
  const int64_t length = sequence_length(call, x);
  Convolver c(call, x, x.type, parameters, options);
  const Convolution& conv = c.conv();
  const Strided keys = c.read("k", k);
  const Strided values = c.read("v", v);
  const Strided gradient = c.read("dy", dy);
  EngramConvGradients d{c.allocate(),
                        c.allocate(),
                        c.allocate(),
                        call.output(f32, {conv.width}),
                        call.output(f32, {conv.width}),
                        call.output(f32, {conv.count, conv.width})};
  const int64_t tokens = c.tokens().count();
  if (tokens == 0) {
    for (const Array* each : {&d.gate_weight, &d.value_weight, &d.taps})
      call.clear(as_matrix(*each));
    return d;
  }

  c.start(keys, values, length);
  const TapGradientsRecipe of_taps{conv};
  const Strided dc = c.workspace(conv.width);
  const Strided to_taps = call.workspace(f32, of_taps.groups(tokens, call.machine().processors),
                                         conv.count * conv.width);
  c.launch(of_taps, {gradient, dc, by_stream(to_taps, {f32, conv.count, conv.width})});
  const int64_t stride = Sweep(conv.width).stride(tokens, call.machine());
  const Strided to_gate_weight = call.workspace(f32, stride, conv.width);
  const Strided to_value_weight = call.workspace(f32, stride, conv.width);
  const Strided d_log_gate = c.workspace(1).flat();
  c.launch(ValueGradientsRecipe{conv}, {gradient, dc, as_matrix(d.v), d_log_gate, to_value_weight});
  c.launch(KeyGradientsRecipe{conv}, {d_log_gate, as_matrix(d.x), as_matrix(d.k), to_gate_weight});
  call.launch(SumRowsRecipe(), {to_gate_weight, as_matrix(d.gate_weight).flat()});
  call.launch(SumRowsRecipe(), {to_value_weight, as_matrix(d.value_weight).flat()});
  call.launch(SumRowsRecipe(), {to_taps, as_matrix(d.taps).flat()});
  return d;
}

EngramStep engram_decode(const TensorView& x, const TensorView& embedding, const TensorView& state,
                         const TensorView& k_projection, const TensorView& v_projection,
                         const EngramConvParameters& parameters, const EngramConvOptions& options,
                         const LaunchOptions& launch, const Loc& loc) {
  Call call("engram_decode", x, launch, loc);
  Convolver c(call, x, f32, parameters, options);
  const int64_t width = c.conv().width;
  const Strided embedded = call.rows("embedding", embedding, std::array{x.type});
  call.expect_shape("embedding", embedding, c.tokens().shape({embedded.columns()}),
                    "a row for each of `x`");
  if (embedded.columns() == 0) call.refuse("`embedding` must have at least one column");
  const Multiplication to_keys = projecting(call, "k_projection", embedded, k_projection, width);
  const Multiplication to_values = projecting(call, "v_projection", embedded, v_projection, width);

  const int64_t reach = std::max<int64_t>((c.conv().count - 1) * options.dilation, 1);
  const int64_t kept = state.shape.size() < 2 ? 0 : state.shape.last(2)[0];
  if (kept < reach) {
    call.refuse(
        format("`state` must have {} or more rows for each sequence, for these taps and "
               "this dilation, but has {}",
               reach, kept));
  }
  const Strided earlier = c.tokens().rows("state", state, x.type, {kept, width});
  EngramStep result{c.allocate(), call.output(x.type, c.tokens().shape({kept, width}))};
  if (c.tokens().count() == 0) return result;

  const Strided keys = c.workspace(width);
  const Strided values = c.workspace(width);
  to_keys.run(call, keys);
  to_values.run(call, values);
  c.start(keys, values, 1);
  const Streams rows{x.type, static_cast<int>(kept), width};
  c.launch(ConvStepRecipe{c.conv()},
           {by_stream(earlier, rows), by_stream(c.tokens().rows(result.state), rows),
            as_matrix(result.y)});
  return result;
}

}  // namespace tilewright::ops
