// The operator library. Each operator runs where its tensors are: on their GPU, or on the
// simulator.
//
// A matrix may have more leading dimensions, which count as rows, and any strides. A call compiles
// the kernels that it is the first to need, puts them on the stream, and does not wait. A tensor
// of the wrong shape or type is an `ArgumentError`. Results take their memory from the `Caller`,
// by their position, or else from the device, in the order of the stream.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tilewright/error.h"
#include "tilewright/launch.h"

namespace tilewright::ops {

/// A row-major result. Four-bit elements are counted in pairs, as in a `TensorView`.
struct Array {
  void* data = nullptr;
  Type type;
  std::vector<int64_t> shape;
  DeviceId device;
  Handle memory;  ///< Null if the caller allocated it. Drop it before the stream that made it.

  operator TensorView() const { return {data, type, shape, nullptr, device}; }
};

using MaybeTensor = std::optional<TensorView>;

// Quantisers

/// What is left out is the usual choice for the format.
struct QuantizeOptions {
  static constexpr int64_t kWholeRow = -1;

  std::optional<int64_t> group;  ///< How many neighbours in a row share a scale.
  /// `fp32`; or a power of two, stored in a byte by `ue8m0` and as an `f32` by `pow2`.
  std::string_view scale;
  std::optional<double> amax_floor;  ///< The least that a group's largest magnitude counts as.
};

/// Each value is about its code times its group's scale.
struct QuantizedView {
  TensorView codes, scales;
};

struct Quantized {
  Array codes, scales;

  operator QuantizedView() const { return {codes, scales}; }
};

/// `format` is `e4m3`, `e2m1` or `int8`. A group with a NaN or an infinity gets the scale NaN.
Quantized quantize(const TensorView& x, std::string_view format, const QuantizeOptions& = {},
                   const LaunchOptions& = {}, const Loc& = {});
/// Replaces each value by its code times its scale.
void quantize_in_place(const TensorView& x, std::string_view format, const QuantizeOptions& = {},
                       const LaunchOptions& = {}, const Loc& = {});

struct NormOptions {
  double eps = 1e-6;
};

/// Quantises `rms_norm(x, weight)` without rounding it first.
Quantized rms_norm_quantize(const TensorView& x, const MaybeTensor& weight, std::string_view format,
                            const QuantizeOptions& = {}, const NormOptions& = {},
                            const LaunchOptions& = {}, const Loc& = {});

struct SwigluOptions {
  std::optional<double> limit;  ///< Bounds the gate from above, and the other half both ways.
  MaybeTensor row_weights;      ///< An `f32` factor for each row.
};

/// Quantises `silu(gate) * up`, which are the first and the second half of each row.
Quantized swiglu_quantize(const TensorView& x, std::string_view format, const QuantizeOptions& = {},
                          const SwigluOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

// Norms

Array rms_norm(const TensorView& x, const MaybeTensor& weight, const NormOptions& = {},
               const LaunchOptions& = {}, const Loc& = {});
Array layer_norm(const TensorView& x, const MaybeTensor& weight, const MaybeTensor& bias,
                 const NormOptions& = {1e-5}, const LaunchOptions& = {}, const Loc& = {});

/// Those of the parameters are `f32`, and summed in a fixed order. RMS norm has none for a bias.
struct NormGradients {
  Array x, weight, bias;
};

NormGradients rms_norm_backward(const TensorView& dy, const TensorView& x,
                                const MaybeTensor& weight, const NormOptions& = {},
                                const LaunchOptions& = {}, const Loc& = {});
NormGradients layer_norm_backward(const TensorView& dy, const TensorView& x,
                                  const MaybeTensor& weight, const NormOptions& = {1e-5},
                                  const LaunchOptions& = {}, const Loc& = {});

// Products

/// The result is `activation(product + bias)`, computed in `f32` and rounded once.
struct MatmulOptions {
  bool transpose_b = false;     ///< Whether `b` is N x K.
  MaybeTensor bias;             ///< One row, or a matrix shaped like the result.
  std::string_view activation;  ///< `relu`, `gelu`, `gelu_tanh` or `silu`.
  std::optional<Type> out;      ///< By default the operands' type.
  bool allow_tf32 = false;      ///< Lets `f32` operands be cut to 11 bits, for the tensor cores.
};

Array matmul(const TensorView& a, const TensorView& b, const MatmulOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

/// Its tensors must not be written to: a kernel reads them before the one ahead of it has ended.
struct PreparedWeight {
  std::string format;
  Array codes, scales;
};

/// From N x K floats. The format `fp8_block` is `e4m3` with a power of two for each 128 x 128.
PreparedWeight prepare_weight(const TensorView& weight, std::string_view format,
                              const LaunchOptions& = {}, const Loc& = {});
/// Copies a checkpoint's codes, and its scale for each 128 x 128 or each 1 x 128 of them.
PreparedWeight prepare_weight(const QuantizedView& weight, std::string_view format,
                              const LaunchOptions& = {}, const Loc& = {});

/// Floats, or `e4m3` codes with an `f32` or `e8m0` scale for each 128 in a row.
struct Activations {
  Activations(const TensorView& floats) : values(floats) {}
  Activations(const Array& floats) : values(floats) {}
  Activations(const QuantizedView& x) : values(x.codes), scales(x.scales) {}
  Activations(const Quantized& x) : values(x.codes), scales(x.scales) {}

  TensorView values;
  MaybeTensor scales;
};

struct LinearOptions {
  MaybeTensor bias;  ///< As in `MatmulOptions`, like the next.
  std::string_view activation;
  Type out = bf16;
  double amax_floor = 1e-4;  ///< For activations that are floats.
};

/// `x` times the transposed weight. Floats are first quantised as `quantize(x, "e4m3")` does.
Array linear(const Activations& x, const PreparedWeight& weight, const LinearOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});
/// With a weight that may have just been computed, as in a weight's gradient.
Array linear(const Activations& x, const QuantizedView& weight, const LinearOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

// Compiling ahead

/// Calls `calls`, in which this thread's operators give zeros and run nothing but
/// `prepare_weight`. Then it compiles, on all cores, what those calls would need for any number of
/// rows. Gives the remarks of those kernels.
std::vector<Remark> precompile(const std::function<void()>& calls);

}  // namespace tilewright::ops
