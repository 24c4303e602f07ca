// The operator library. Each operator runs where its tensors are: on their GPU, or on the CPU.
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
  MaybeTensor extra = {};  ///< The zeros of `int4`, or the outer scales of `nvfp4`.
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

/// The same unquantised, in the type of its two arguments.
Array swiglu(const TensorView& gate, const TensorView& up, const SwigluOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

// Norms

Array rms_norm(const TensorView& x, const MaybeTensor& weight, const NormOptions& = {},
               const LaunchOptions& = {}, const Loc& = {});

struct LayerNormOptions {
  double eps = 1e-5;
};

Array layer_norm(const TensorView& x, const MaybeTensor& weight, const MaybeTensor& bias,
                 const LayerNormOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

/// Those of the parameters are `f32`, and summed in a fixed order. RMS norm has none for a bias.
struct NormGradients {
  Array x, weight, bias;
};

NormGradients rms_norm_backward(const TensorView& dy, const TensorView& x,
                                const MaybeTensor& weight, const NormOptions& = {},
                                const LaunchOptions& = {}, const Loc& = {});
NormGradients layer_norm_backward(const TensorView& dy, const TensorView& x,
                                  const MaybeTensor& weight, const LayerNormOptions& = {},
                                  const LaunchOptions& = {}, const Loc& = {});

// Products

/// The result is `activation(product + bias)`, computed in `f32` and rounded once.
struct MatmulOptions {
  bool transpose_b = false;       ///< Whether `b` is N x K.
  MaybeTensor bias;               ///< One row, or a matrix shaped like the result.
  std::string_view activation;    ///< `relu`, `gelu`, `gelu_tanh` or `silu`.
  std::optional<Type> out_dtype;  ///< By default the operands' type; `i32` for integers.
  bool allow_tf32 = false;        ///< Lets `f32` operands be cut to 11 bits, for the tensor cores.
};

/// Of floats, of `i8`, or of pairs of `i4`.
Array matmul(const TensorView& a, const TensorView& b, const MatmulOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

/// Its tensors must not be written to: a kernel reads them before the one ahead of it has ended.
/// They may be stored, since a format's name stands for one layout in every release.
struct PreparedWeight {
  std::string format;
  int64_t columns = 0;  ///< K.
  Array codes, scales, extra;
};

/// N x K, or E x N x K with a matrix for each expert: floats, codes with scales, or prepared.
struct Weight {
  Weight(const TensorView& floats) : values(floats) {}
  Weight(const Array& floats) : values(floats) {}
  Weight(const QuantizedView& w) : values(w.codes), scales(w.scales), extra(w.extra) {}
  Weight(const Quantized& w) : values(w.codes), scales(w.scales) {}
  Weight(const PreparedWeight& w)
      : values(w.codes), scales(w.scales), extra(w.extra), format(w.format), columns(w.columns) {}

  TensorView values;
  MaybeTensor scales, extra;
  std::string_view format;  ///< Empty unless it is prepared.
  int64_t columns = 0;
};

struct PrepareOptions {
  std::optional<int64_t> group;  ///< For `int4`: 32, 64 or 128, which is the usual one.
};

/// Quantises floats, or copies anything else. The formats are `fp8_block`, `fp8_tensor`, `fp8_row`,
/// `int8`, `ternary`, `int4`, `mxfp4` and `nvfp4`. Those of GGUF, such as `gguf_q4_k`, take N rows
/// of bytes.
PreparedWeight prepare_weight(const Weight& weight, std::string_view format,
                              const PrepareOptions& = {}, const LaunchOptions& = {},
                              const Loc& = {});

/// Floats, or codes with scales.
struct Activations {
  Activations(const TensorView& floats) : values(floats) {}
  Activations(const Array& floats) : values(floats) {}
  Activations(const QuantizedView& x) : values(x.codes), scales(x.scales), extra(x.extra) {}
  Activations(const Quantized& x) : values(x.codes), scales(x.scales) {}

  TensorView values;
  MaybeTensor scales, extra;
};

struct LinearOptions {
  MaybeTensor bias;  ///< As in `MatmulOptions`, like the next.
  std::string_view activation;
  std::optional<Type> out_dtype;  ///< By default `bf16`, unless `x` is `f16`.
  /// What floats are quantised to. By default it is what suits the weight: nothing, if that has 4
  /// bits.
  std::string_view x_format;
  std::optional<double> amax_floor;  ///< For that quantiser.
};

/// `x` times the transposed weight. That is prepared; or FP8 that may have just been computed; or
/// 16-bit floats, to which an `x` of `f32` is rounded.
Array linear(const Activations& x, const Weight& weight, const LinearOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

// Experts. Their numbers and counts are `i32` or `i64`, and the host never reads them.

/// One of the first two is given.
struct GroupedOptions {
  /// The rows of each expert: back to back if `x` is M x K, or the first of its own if E x M x K.
  MaybeTensor counts;
  MaybeTensor row_experts;               ///< The expert of each row of `x`, or -1.
  std::optional<int64_t> expected_rows;  ///< A hint: how many an expert usually has.
  std::optional<Type> out_dtype;         ///< As in `LinearOptions`, like the rest.
  std::string_view x_format;
  std::optional<double> amax_floor;
};

/// Each row of `x` times its expert's transposed weight, which may also be floats. A row that has
/// no expert is not written.
Array grouped_linear(const Activations& x, const Weight& weight, const GroupedOptions&,
                     const LaunchOptions& = {}, const Loc& = {});

struct RouteOptions {
  std::string_view scoring = "softmax";  ///< Or `sigmoid`, or `sqrt_softplus`.
  MaybeTensor bias;                      ///< It steers the choice, and enters no weight.
  int64_t groups = 1;                    ///< Equal runs of experts,
  std::optional<int64_t> top_groups;     ///< of which only the best so many are chosen from.
  /// How many of its experts' ranks a group adds up: 2 by default if there is a bias, else 1.
  std::optional<int64_t> group_top;
  bool rank_logits = false;       ///< Ranks `logit + bias` rather than `score + bias`.
  std::optional<bool> normalize;  ///< By default, all but `softmax` do.
  double scale = 1;
  MaybeTensor mask;     ///< A token for which it is false gets no expert.
  MaybeTensor experts;  ///< The choice, if it is already made.
};

/// `f32` and `i32`, best first. A slot for which no expert is left has 0 and -1.
struct Routing {
  Array weights, experts;
};

/// Ties go to the lower number. Every target gives the same bits.
Routing route(const TensorView& logits, int64_t k, const RouteOptions& = {},
              const LaunchOptions& = {}, const Loc& = {});

struct Permuted {
  Array rows;    ///< One for each slot, by expert and then by token. Spare ones are not written.
  Array counts;  ///< For each expert.
  Array places;  ///< Shaped like the experts: the row that each slot got, or -1.
};

/// Copies each token for each of its experts that is among `count` from `first_expert` on.
Permuted permute(const TensorView& x, const TensorView& experts, int64_t count,
                 int64_t first_expert = 0, const LaunchOptions& = {}, const Loc& = {});

/// For each token, `add` plus the weighted rows at its places, summed in `f32` in that order.
Array combine(const TensorView& rows, const TensorView& places, const MaybeTensor& weights = {},
              const MaybeTensor& add = {}, const LaunchOptions& = {}, const Loc& = {});

struct MoeOptions {
  MaybeTensor add;                       ///< As for `combine`: a shared expert's result, say.
  std::optional<double> limit;           ///< As in `SwigluOptions`.
  int64_t first_expert = 0;              ///< The number of the first that the weights hold.
  std::optional<int64_t> total_experts;  ///< A hint: how many all the ranks hold.
  std::string_view x_format;             ///< As in `LinearOptions`, for both products.
};

/// Each token's experts' `down(swiglu(gate_up(x)))`, weighted and summed. The weights are
/// E x 2I x H and E x H x I.
Array moe(const TensorView& x, const Weight& gate_up, const Weight& down, const TensorView& weights,
          const TensorView& experts, const MoeOptions& = {}, const LaunchOptions& = {},
          const Loc& = {});

// Attention. Lengths, starts and page numbers are `i32` or `i64`, and the host never reads them.

struct AttentionOptions {
  bool causal = false;            ///< A sequence's last query stands at its last key.
  std::optional<int64_t> window;  ///< A query sees the keys that are fewer than so many away.
  std::optional<double> scale;    ///< By default, one over the root of the columns of `q`.
  std::optional<double> softcap;  ///< A logit becomes `softcap * tanh(logit / softcap)`.
  MaybeTensor sinks;              ///< For each head, the logit of a key whose value is zero.
  /// With these, a tensor has no batch: its sequences lie back to back, from one start to the next.
  MaybeTensor query_starts, key_starts;
  MaybeTensor key_lengths;  ///< How many of its rows in `k` and `v` each sequence uses.
  /// Sequences x pages. Then the batch of `k` and `v` is a pool of pages, which this numbers.
  MaybeTensor page_table;
  /// `f32` factors, none negative, that broadcast to sequences x heads of `k`.
  MaybeTensor q_descale, k_descale, v_descale;
  std::optional<Type> out_dtype;  ///< By default `bf16`, unless `q` is `f16`.
  /// Into how many runs the keys are divided. By default, as many as keep the device busy.
  std::optional<int64_t> splits;
};

/// A query that sees no key gets zeros and minus infinity.
struct Attended {
  Array out;
  Array lse;  ///< For each query and head, in `f32`: ln of the sum of e^logit, without the sink.
};

/// Each is batch x rows x heads x columns, in `bf16`, `f16` or `e4m3`. Neighbouring heads of `q`
/// share one of `k` and `v`, which have its type or are `e4m3`.
Attended attention(const TensorView& q, const TensorView& k, const TensorView& v,
                   const AttentionOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

/// That of the sinks is `f32`, and empty if there are none.
struct AttentionGradients {
  Array q, k, v, sinks;
};

/// `out` and `lse` are what `attention` gave for these options. There is none for FP8 or for pages.
AttentionGradients attention_backward(const TensorView& d_out, const TensorView& q,
                                      const TensorView& k, const TensorView& v,
                                      const TensorView& out, const TensorView& lse,
                                      const AttentionOptions& = {}, const MaybeTensor& d_lse = {},
                                      const LaunchOptions& = {}, const Loc& = {});

// Latent attention. All heads share one row for each key, whose first `value_dim` columns are its
// value. `q` is batch x queries x heads x columns, and the results are as for `attention`.

struct LatentOptions {
  bool causal = false;  ///< As in `AttentionOptions`, like the next four.
  std::optional<double> scale;
  MaybeTensor sinks, key_lengths, page_table;
  MaybeTensor q_descale, kv_descale;  ///< One `f32` each, not negative.
  /// Whether a query's keys may be divided among blocks. By default, if that ends sooner.
  std::optional<bool> split_keys;
};

/// `kv` is batch x keys x columns, or a pool of pages. It has the type of `q`, or is `e4m3`.
Attended latent_attention(const TensorView& q, const TensorView& kv, int64_t value_dim = 512,
                          const LatentOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

struct SparseOptions {
  bool causal = false;  ///< As in `LatentOptions`, like all but the lengths.
  std::optional<double> scale;
  MaybeTensor sinks;
  MaybeTensor lengths;  ///< How many of its indices each query uses: batch x queries, or batch.
  std::optional<bool> split_keys;
};

/// Each query sees the rows of `kv` that its indices name, and passes over those out of range. `kv`
/// is batch x keys x columns and `indices` batch x queries x slots. Both may have one more
/// dimension before the last, for groups of neighbouring heads.
Attended sparse_attention(const TensorView& q, const TensorView& kv, const TensorView& indices,
                          int64_t value_dim = 512, const SparseOptions& = {},
                          const LaunchOptions& = {}, const Loc& = {});

struct SparseGradients {
  Array q, kv, sinks;
};

/// As `attention_backward`. That of `kv` is summed in `f32`, in no fixed order.
SparseGradients sparse_attention_backward(const TensorView& d_out, const TensorView& q,
                                          const TensorView& kv, const TensorView& indices,
                                          const TensorView& out, const TensorView& lse,
                                          const SparseOptions& = {}, const MaybeTensor& d_lse = {},
                                          const LaunchOptions& = {}, const Loc& = {});

struct SparseDecodeOptions {
  std::optional<double> scale;  ///< As in `SparseOptions`, like the next three.
  MaybeTensor sinks, lengths;
  std::optional<bool> split_keys;
  /// More keys for the same softmax, from a cache of the same format.
  MaybeTensor extra_cache, extra_indices, extra_lengths;
};

/// `sparse_attention` over pages x rows x columns, whose rows the indices number. A cache of bytes
/// has DeepSeek's FP8 format: V3.2's with 656 in a row, and V4's with 584.
Attended sparse_decode(const TensorView& q, const TensorView& cache, const TensorView& indices,
                       int64_t value_dim = 512, const SparseDecodeOptions& = {},
                       const LaunchOptions& = {}, const Loc& = {});

// Selection. Bounds and page numbers are `i32` or `i64`, and the host never reads them.

/// For each query, the keys that count: from its start up to its end. By default, all.
struct KeyBounds {
  MaybeTensor starts, ends;
};

struct IndexOptions {
  KeyBounds bounds;
  /// Sequences x pages. Then the batch of `k` is a pool of pages, which this numbers.
  MaybeTensor page_table;
};

/// For each query and key, in `f32`: the sum over heads of `weight * relu(q . k)`, or minus
/// infinity out of bounds. `q` is queries x heads x columns and `k` is keys x columns, both perhaps
/// with a batch. They are `e4m3` or `bf16`, with at most one scale for a row, which applies after
/// the `relu`; or pairs of `e2m1` with a scale for each 32.
Array index_scores(const Activations& q, const Activations& k, const TensorView& weights,
                   const IndexOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

/// The `i32` positions of each row's `k` largest scores, rising, and then -1 if there are too few.
/// Ties go to the lower position. Minus infinity and NaN are never chosen.
Array top_k(const TensorView& scores, int64_t k, const KeyBounds& = {}, const LaunchOptions& = {},
            const Loc& = {});

// Hyper-connections. A token has C residual streams, so `x` is ... x C x d, in `bf16` or `f16`.
// All that mixes them is `f32`, and so are the gradients of parameters.

struct SinkhornOptions {
  int64_t iterations = 20;
  double eps = 1e-6;
  double post_factor = 2;
};

/// For each token: C, C, and C x C with a row for each source stream.
struct Mixing {
  Array pre, post, comb;
};

/// A token has C (C + 2) `mixes`. `base` has as many elements, and `scale` one for each result.
Mixing hc_split_sinkhorn(const TensorView& mixes, const TensorView& scale, const TensorView& base,
                         const SinkhornOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

/// The gradients of a `Mixing`. One that is left out is zero.
struct MixingGradientsView {
  MaybeTensor pre, post, comb;
};

struct SinkhornGradients {
  Array mixes, scale, base;
};

SinkhornGradients hc_split_sinkhorn_backward(const MixingGradientsView& d_mixing,
                                             const TensorView& mixes, const TensorView& scale,
                                             const TensorView& base, const SinkhornOptions& = {},
                                             const LaunchOptions& = {}, const Loc& = {});

/// `weight` is C (C + 2) x C d. For a model's last step it is C x C d, and `scale` has one element.
struct MhcParameters {
  TensorView weight, scale, base;
};

struct MhcInput {
  Array y;        ///< The sum of the streams, weighted by `pre`.
  Mixing mixing;  ///< In the last step, `post` and `comb` are empty.
  Array mixes;    ///< The RMS norm of all of a token's streams, times the transposed weight.
};

MhcInput mhc_pre(const TensorView& x, const MhcParameters&, const SinkhornOptions& = {},
                 const NormOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

struct MhcInputGradientsView {
  TensorView y;
  MixingGradientsView mixing = {};
  MaybeTensor mixes = {};
};

struct MhcPreGradients {
  Array x, weight, scale, base;
};

/// `mixes` is what `mhc_pre` gave.
MhcPreGradients mhc_pre_backward(const MhcInputGradientsView& d_input, const TensorView& x,
                                 const MhcParameters&, const TensorView& mixes,
                                 const SinkhornOptions& = {}, const NormOptions& = {},
                                 const LaunchOptions& = {}, const Loc& = {});

/// Stream `j` is `post[j] * f` plus the sum of `comb[i, j] * x[i]`. `f` is the layer's result.
Array mhc_post(const TensorView& f, const TensorView& x, const TensorView& post,
               const TensorView& comb, const LaunchOptions& = {}, const Loc& = {});

struct MhcPostGradients {
  Array f, x, post, comb;
};

MhcPostGradients mhc_post_backward(const TensorView& d_out, const TensorView& f,
                                   const TensorView& x, const TensorView& post,
                                   const TensorView& comb, const LaunchOptions& = {},
                                   const Loc& = {});

// Engrams: a value `v` is gated by how well its key `k` matches the hidden state `x`. Those three
// are `bf16` or `f16`, and the gradients of parameters are `f32`.

struct EngramGateOptions {
  double eps = 1e-20;
  double floor = 1e-6;  ///< The least that a score's magnitude counts as, unless it is zero.
};

/// `x + gate * v`, with a gate for each stream. `x` and `k` are ... x C x d, and the weights of
/// their norms C x d.
Array engram_gate(const TensorView& x, const TensorView& k, const TensorView& v,
                  const TensorView& x_weight, const TensorView& k_weight,
                  const EngramGateOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

struct EngramGateGradients {
  Array x, k, v, x_weight, k_weight;
};

EngramGateGradients engram_gate_backward(const TensorView& dy, const TensorView& x,
                                         const TensorView& k, const TensorView& v,
                                         const TensorView& x_weight, const TensorView& k_weight,
                                         const EngramGateOptions& = {}, const LaunchOptions& = {},
                                         const Loc& = {});

struct EngramConvParameters {
  TensorView gate_weight;   ///< Of the norms of both `x` and `k`.
  TensorView value_weight;  ///< Of the norm of the gated value.
  TensorView taps;          ///< W x d. The last is for the token itself.
};

struct EngramConvOptions {
  int64_t dilation = 1;
  double eps = 1e-6;
};

/// The gated value, plus `silu` of a causal convolution of its norm. Each is ... x tokens x d.
Array engram_conv(const TensorView& x, const TensorView& k, const TensorView& v,
                  const EngramConvParameters&, const EngramConvOptions& = {},
                  const LaunchOptions& = {}, const Loc& = {});

struct EngramConvGradients {
  Array x, k, v, gate_weight, value_weight, taps;
};

EngramConvGradients engram_conv_backward(const TensorView& dy, const TensorView& x,
                                         const TensorView& k, const TensorView& v,
                                         const EngramConvParameters&, const EngramConvOptions& = {},
                                         const LaunchOptions& = {}, const Loc& = {});

struct EngramStep {
  Array y, state;
};

/// `engram_conv` for one more token of each sequence, whose `k` and `v` are `embedding` times the
/// m x d projections. `state` is ... x L x d: the norms of the last gated values, oldest first.
EngramStep engram_decode(const TensorView& x, const TensorView& embedding, const TensorView& state,
                         const TensorView& k_projection, const TensorView& v_projection,
                         const EngramConvParameters&, const EngramConvOptions& = {},
                         const LaunchOptions& = {}, const Loc& = {});

// Around a decoder's layers. Tokens, positions and slots are `i32` or `i64`, and the host never
// reads them.

struct EmbeddingOptions {
  std::optional<Type> out_dtype;  ///< By default the table's type, or `f32` for blocks.
};

/// The row of `table` for each token, or NaN if it has none. It is floats, or a GGUF weight.
Array embedding(const TensorView& tokens, const Weight& table, const EmbeddingOptions& = {},
                const LaunchOptions& = {}, const Loc& = {});

struct RopeOptions {
  /// With `n` frequencies, pair `i` is columns `i` and `i + n`; or with this, `2 i` and `2 i + 1`.
  bool interleaved = false;
};

/// Turns each pair of a head by its `f32` frequency times the position. `x` is ... x heads x
/// columns, and `positions` may leave out its first dimensions. Columns beyond the pairs stay.
Array rope(const TensorView& x, const TensorView& positions, const TensorView& frequencies,
           const RopeOptions& = {}, const LaunchOptions& = {}, const Loc& = {});

/// Puts each row of `x` in its slot, counted through all the leading dimensions of `cache`. A slot
/// that does not exist is passed over, and one that is named twice may get parts of both.
void write_cache(const TensorView& cache, const TensorView& slots, const TensorView& x,
                 const LaunchOptions& = {}, const Loc& = {});

struct SampleOptions {
  double temperature = 1;        ///< With 0, the best token is taken, and no draws are needed.
  std::optional<int64_t> top_k;  ///< Only so many of the best may be drawn,
  double top_p = 1;              ///< and only the fewest that make up so much of their probability.
};

/// An `i32` token for each row, given a uniform `f32` from 0 to 1 for each. Minus infinity and NaN
/// are never chosen, and a row of nothing else gives -1.
Array sample(const TensorView& logits, const MaybeTensor& draws, const SampleOptions& = {},
             const LaunchOptions& = {}, const Loc& = {});

// Compiling ahead

/// Calls `calls`, in which this thread's operators give zeros and run nothing but
/// `prepare_weight`. Then it compiles, on all cores, what those calls would need for any number of
/// rows. Gives the remarks of those kernels.
std::vector<Remark> precompile(const std::function<void()>& calls);

}  // namespace tilewright::ops
