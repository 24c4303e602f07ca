#include "ops/quantize/quantize.h"

#include "ops/quantize/kernels.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

void check_group_count(const Checker& call, const Scheme& scheme, int64_t rows, int64_t columns) {
  constexpr int64_t kMostGroups = INT32_MAX - (1 << 20);
  if (rows * pieces(columns, scheme.group) > kMostGroups)
    call.refuse(format("there would be more than {} groups", kMostGroups));
}

Request read_request(const Checker& call, std::string_view name, const QuantizeOptions& options,
                     int64_t rows, int64_t columns) {
  struct Usual {
    Type code;
    int64_t group;
    std::string_view scale;
    double floor;
  };
  static constexpr std::array kUsual{Usual{e4m3, 128, "ue8m0", 1e-4}, Usual{e2m1, 32, "ue8m0", 0},
                                     Usual{i8, QuantizeOptions::kWholeRow, "fp32", 1e-4}};
  const Usual& usual = kUsual[call.choose("format", name, {"e4m3", "e2m1", "int8"})];
  const std::string_view scale = options.scale.empty() ? usual.scale : options.scale;
  call.choose("scale", scale, {"ue8m0", "pow2", "fp32"});
  int64_t group = options.group.value_or(usual.group);
  if (group < 1 && group != QuantizeOptions::kWholeRow)
    call.refuse(format("`group` must be positive, or -1 for whole rows, but is {}", group));
  if (group < 1 || group > columns) group = std::max<int64_t>(columns, 1);
  if (usual.code == e2m1 && columns > 0 && (columns % 2 != 0 || group % 2 != 0))
    call.refuse(format("e2m1 codes come in pairs, but rows have {} and groups {}", columns, group));
  const double floor = options.amax_floor.value_or(usual.floor);
  call.expect_not_negative("amax_floor", floor);

  const Scheme scheme{usual.code, scale == "ue8m0" ? e8m0 : f32, scale != "fp32", group};
  check_group_count(call, scheme, rows, columns);
  return {scheme, scheme.least_amax(floor)};
}

Quantized allocate(Call& call, const Scheme& scheme, const TensorView& x, int64_t columns) {
  Array codes = call.output(scheme.code, with_columns(x, columns));
  return {std::move(codes),
          call.output(scheme.scale, with_columns(x, pieces(columns, scheme.group)))};
}

Swiglu with_options(Call& call, Swiglu work, const TensorView& like, const SwigluOptions& options) {
  call.expect_not_negative("limit", options.limit.value_or(0));
  work.limit = options.limit;
  if (options.row_weights) {
    call.expect_shape("row_weights", *options.row_weights, rows_of(like));
    work.row_weights =
        call.dense(call.matrix("row_weights", *options.row_weights, std::array{f32}));
  }
  return work;
}

}  // namespace

Request request_for(int64_t columns, std::string_view format, const QuantizeOptions& options) {
  return read_request(Checker("quantize", Loc::unknown()), format, options, 0, columns);
}

void quantize_into(Call& call, const Scheme& scheme, double amax_floor, const Strided& x,
                   const Strided& codes, const Strided& scales) {
  if (x.is_empty()) return;
  check_group_count(call, scheme, x.rows(), x.columns());
  call.launch(QuantizeRecipe{scheme, x.type, x.columns()},
              {x, codes, scales.flat(), scales.strides[0], scales.strides[1],
               scheme.least_amax(amax_floor)});
}

Swiglu Swiglu::of_halves(const Strided& x) {
  Swiglu work{x};
  work.gates.shape[1] /= 2;
  work.ups = work.gates;
  if (!x.is_empty()) work.ups.data = static_cast<char*>(x.data) + x.columns() / 2 * x.type.bytes();
  return work;
}

void Swiglu::run(Call& call, const std::optional<Request>& request, const Strided& codes,
                 const Strided& scales) const {
  if (gates.is_empty()) return;
  const int64_t columns = gates.columns();
  check_group_count(call, request ? request->scheme : Scheme(), gates.rows(), columns);
  call.launch(
      SwigluRecipe{request ? std::optional(request->scheme) : std::nullopt, gates.type, columns,
                   row_weights.maybe_type(), limit.has_value(), !live_rows.is_absent()},
      {gates, ups, row_weights.flat(), limit.value_or(0), live_rows.flat(), codes, scales.flat(),
       scales.strides[0], scales.strides[1], request ? request->least_amax : 0.0});
}

Quantized quantize(const TensorView& x, std::string_view format, const QuantizeOptions& options,
                   const LaunchOptions& launch, const Loc& loc) {
  Call call("quantize", x, launch, loc);
  const Strided rows = call.rows("x", x, kFloats);
  const auto [scheme, least] = read_request(call, format, options, rows.rows(), rows.columns());
  Quantized result = allocate(call, scheme, x, rows.columns());
  quantize_into(call, scheme, least, rows, as_matrix(result.codes), as_matrix(result.scales));
  return result;
}

void quantize_in_place(const TensorView& x, std::string_view format, const QuantizeOptions& options,
                       const LaunchOptions& launch, const Loc& loc) {
  Call call("quantize_in_place", x, launch, loc);
  const Strided rows = call.rows("x", x, kFloats);
  const auto [scheme, least] = read_request(call, format, options, rows.rows(), rows.columns());
  if (rows.is_empty()) return;
  const std::optional<Strided> given = join_rows(x);
  if (!given) call.refuse("`x` has too irregular strides to be changed in place");
  if (may_overlap(*given)) call.refuse("elements of `x` may share memory");
  call.launch(QuantizeRecipe{scheme, x.type, rows.columns(), true},
              {rows, Strided(), Strided(), int64_t{0}, int64_t{0}, least});
  if (rows.data != x.data) call.scatter(rows, *given);
}

Quantized rms_norm_quantize(const TensorView& x, const MaybeTensor& weight, std::string_view format,
                            const QuantizeOptions& options, const NormOptions& norm,
                            const LaunchOptions& launch, const Loc& loc) {
  Call call("rms_norm_quantize", x, launch, loc);
  const Strided rows = call.rows("x", x, kFloats);
  const Strided w = call.vector("weight", weight, rows.columns());
  const auto [scheme, least] = read_request(call, format, options, rows.rows(), rows.columns());
  call.expect_not_negative("eps", norm.eps);
  Quantized result = allocate(call, scheme, x, rows.columns());
  if (rows.is_empty()) return result;
  const Strided scales = as_matrix(result.scales);
  call.launch(NormQuantizeRecipe{scheme, x.type, rows.columns(), w.maybe_type()},
              {rows, w, norm.eps, as_matrix(result.codes), scales.flat(), scales.strides[0],
               scales.strides[1], least});
  return result;
}

Quantized swiglu_quantize(const TensorView& x, std::string_view format,
                          const QuantizeOptions& options, const SwigluOptions& swiglu,
                          const LaunchOptions& launch, const Loc& loc) {
  Call call("swiglu_quantize", x, launch, loc);
  const Strided rows = call.rows("x", x, kFloats);
  if (rows.columns() % 2 != 0) {
    call.refuse(
        fmt::format("the rows of `x` must have two halves, but have {} elements", rows.columns()));
  }
  const Swiglu work = with_options(call, Swiglu::of_halves(rows), x, swiglu);
  const int64_t columns = work.gates.columns();
  const Request request = read_request(call, format, options, rows.rows(), columns);
  Quantized result = allocate(call, request.scheme, x, columns);
  work.run(call, request, as_matrix(result.codes), as_matrix(result.scales));
  return result;
}

Array swiglu(const TensorView& gate, const TensorView& up, const SwigluOptions& options,
             const LaunchOptions& launch, const Loc& loc) {
  Call call("swiglu", gate, launch, loc);
  const Strided gates = call.rows("gate", gate, kFloats);
  const Shape shape = with_columns(gate, gates.columns());
  call.expect_shape("up", up, shape, "like `gate`");
  const Swiglu work =
      with_options(call, {gates, call.rows("up", up, std::array{gate.type})}, gate, options);
  Array result = call.output(gate.type, shape);
  work.run(call, std::nullopt, as_matrix(result));
  return result;
}

}  // namespace tilewright::ops
