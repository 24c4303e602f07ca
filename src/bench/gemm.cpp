#include <algorithm>

#include "bench/case_types.h"
#include "ops/call.h"
#include "support/integers.h"

namespace tilewright::bench {
namespace {

constexpr int64_t kGroup = 128;
/// OperatorX's quantiser has this floor.
constexpr double kAmaxFloor = 1e-10;

struct Scale {
  std::string dtype;
  bool is_static;
  std::vector<int64_t> group;

  bool has_rows(int64_t rows) const { return group == std::vector{rows, kGroup}; }
  bool is_known() const { return dtype == "ue8m0" || dtype == "fp32"; }
  std::string str() const {
    return format("{} {} {}x{}", is_static ? "static" : "dynamic", dtype, group[0], group[1]);
  }
};

struct Operand {
  std::string dtype;
  std::optional<Scale> scale;
  std::string input = "bf16";  ///< The type in which one that is quantised arrives.
  bool is_plain = true;        ///< Symmetric, and with at most one level of scales.

  std::string str() const { return scale ? format("{}, {}", dtype, scale->str()) : dtype; }
};

struct Gemm {
  int64_t m, n, k;
  Operand a, b;
  std::string out;
  bool has_bias = false;
  std::string activation;
};

Scale read_scale(Fields fields) {
  Scale scale{fields.dtype("dtype"), fields.flag("static"), fields.integers("group", 2)};
  fields.finish();
  return scale;
}

Operand read_descriptor(Fields fields) {
  Operand operand{fields.dtype("dtype")};
  if (fields.has("scale")) operand.scale = read_scale(fields.object("scale"));
  if (fields.has("scale2")) fields.value("scale"), read_scale(fields.object("scale2"));
  operand.is_plain = fields.flag("symmetric", true) && !fields.has("scale2");
  operand.input = fields.dtype("input", "bf16");
  fields.finish();
  return operand;
}

/// A flat `fp8` names no scales, and gets those of DeepSeek's models.
Operand read_flat(Fields& args, const std::string& name, const Scale& of_fp8) {
  const std::string dtype = args.flat_dtype(name, "bf16");
  return dtype == "fp8" ? Operand{"e4m3", of_fp8} : Operand{dtype};
}

Gemm read_gemm(Fields& args) {
  Gemm gemm{};
  if (args.has("a") || args.has("b")) {
    gemm.a = read_descriptor(args.object("a"));
    gemm.b = read_descriptor(args.object("b"));
    gemm.out = args.dtype("out", "bf16");
  } else {
    gemm.a = read_flat(args, "dtype_a", {"ue8m0", false, {1, kGroup}});
    gemm.b = read_flat(args, "dtype_b", {"ue8m0", true, {kGroup, kGroup}});
    gemm.out = args.flat_dtype("dtype_out", "bf16");
  }
  gemm.has_bias = args.flag("bias", false);
  gemm.activation = args.word("activation", "none");
  gemm.n = args.positive("n");
  gemm.k = args.positive("k");
  gemm.m = args.positive("m");
  args.finish();
  return gemm;
}

std::optional<Type> as_float(std::string_view dtype) {
  const std::optional<Type> type = type_named(dtype);
  return std::ranges::count(ops::kFloats, type) > 0 ? type : std::nullopt;
}

[[noreturn]] void refuse_operands(const Gemm& gemm, const char* reason) {
  throw Refusal{
      reason,
      format("the library has no product of `a` in {} and `b` in {}{}", gemm.a.str(), gemm.b.str(),
             gemm.a.is_plain && gemm.b.is_plain ? "" : ", with `scale2` or offsets")};
}

Job of_floats(const Gemm& gemm, Type type) {
  if (gemm.a.scale || gemm.b.scale) refuse_operands(gemm, "scale_semantics_not_implemented");
  if (gemm.a.input != "bf16" && gemm.a.input != gemm.a.dtype) {
    throw Refusal{"operand_format_not_implemented",
                  format("`a.input` is {}, but `matmul` converts no operand", gemm.a.input)};
  }
  return {{Step("matmul", {{"a", Input{type, {gemm.m, gemm.k}}},
                           {"b", Input{type, {gemm.n, gemm.k}}},
                           {"transpose_b", true}})}};
}

Input scales_of(const Scale& scale, int64_t rows, int64_t columns) {
  return {f32,
          {pieces(rows, scale.group[0]), pieces(columns, kGroup)},
          scale.dtype == "ue8m0" ? Input::Powers : Input::Scales};
}

Job of_fp8(const Gemm& gemm) {
  const std::optional<Scale>& of_a = gemm.a.scale;
  const std::optional<Scale>& of_b = gemm.b.scale;
  if (!of_a || !of_b) refuse_operands(gemm, "operand_format_not_implemented");
  if (!of_a->is_known() || !of_a->has_rows(1) || !of_b->is_known() || !of_b->is_static ||
      !(of_b->has_rows(1) || of_b->has_rows(kGroup)))
    refuse_operands(gemm, "scale_semantics_not_implemented");
  const std::string& input = gemm.a.input;
  if (of_a->is_static ? input != "e4m3" : !as_float(input)) {
    throw Refusal{"scale_semantics_not_implemented",
                  format("`a.input` is {}, but the library takes e4m3 with a static scale, and "
                         "floats with a dynamic one",
                         input)};
  }

  // A prepared weight keeps its scales as `f32`.
  const Input x{*type_named(input), {gemm.m, gemm.k}};
  Step linear("linear", {{"x", x},
                         {"weight", Input{e4m3, {gemm.n, gemm.k}}},
                         {"weight_scales", scales_of(*of_b, gemm.n, gemm.k)},
                         {"is_prepared", true},
                         {"amax_floor", kAmaxFloor}});
  if (of_a->is_static) {
    Input scales = scales_of(*of_a, gemm.m, gemm.k);
    scales.type = *type_named(of_a->dtype);
    linear["x_scales"] = scales;
  }
  if (of_a->is_static || of_a->dtype == "ue8m0") return {{linear}};
  linear["x"] = linear["x_scales"] = Input{.fill = Input::Earlier};
  return {{Step("quantize", {{"x", x},
                             {"format", std::string("e4m3")},
                             {"scale", std::string("fp32")},
                             {"amax_floor", kAmaxFloor}}),
           linear}};
}

}  // namespace

Job gemm_job(Fields& args) {
  const Gemm gemm = read_gemm(args);
  const std::optional<Type> floats = as_float(gemm.a.dtype);
  if (gemm.a.dtype != gemm.b.dtype || !gemm.a.is_plain || !gemm.b.is_plain ||
      (!floats && gemm.a.dtype != "e4m3"))
    refuse_operands(gemm, "operand_format_not_implemented");
  Job job = floats ? of_floats(gemm, *floats) : of_fp8(gemm);
  job.scheme = format("{}; {}", gemm.a.str(), gemm.b.str());

  const std::optional<Type> out = as_float(gemm.out);
  if (!out)
    throw Refusal{"output_not_implemented", format("no product gives its result in {}", gemm.out)};
  Step& product = job.steps.back();
  product["out_dtype"] = *out;
  if (gemm.has_bias) product["bias"] = Input{*out, {gemm.n}};
  if (gemm.activation == "none" || gemm.activation.empty()) return job;
  if (std::ranges::count(std::array{"relu", "gelu", "gelu_tanh", "silu"}, gemm.activation) == 0) {
    throw Refusal{"epilogue_not_implemented",
                  format("`activation` is {}, but the library has relu, gelu, gelu_tanh and silu",
                         printable(gemm.activation))};
  }
  product["activation"] = gemm.activation;
  return job;
}

}  // namespace tilewright::bench
