#include <algorithm>

#include "bench/case_types.h"
#include "ops/formats/format.h"
#include "support/integers.h"

namespace tilewright::bench {
namespace {

using ops::Format;

constexpr int64_t kWhole = -1;
/// OperatorX's quantiser has this floor.
constexpr double kAmaxFloor = 1e-10;

struct Scale {
  std::string dtype;
  bool is_static;
  std::vector<int64_t> group;

  bool has_rows(int64_t rows) const {
    return group == std::vector<int64_t>{rows, ops::kScaleGroup};
  }
  bool is_known() const { return dtype == "ue8m0" || dtype == "fp32"; }
  std::string str() const {
    return format("{} {} {}x{}", is_static ? "static" : "dynamic", dtype, group[0], group[1]);
  }
};

struct Operand {
  std::string dtype;
  std::optional<Scale> scale, outer;
  std::string input = "bf16";  ///< The type in which one that is quantised arrives.
  bool is_symmetric = true;

  std::string str() const {
    return dtype + (scale ? ", " + scale->str() : "") + (outer ? " and " + outer->str() : "") +
           (is_symmetric ? "" : ", with zeros");
  }
  /// The library's name for it, unless that is FP8 in blocks.
  std::optional<Format> format(bool is_weight) const {
    const auto is = [](const std::optional<Scale>& given, std::string_view type, int64_t rows,
                       int64_t columns) {
      return given && given->dtype == type && given->group == std::vector{rows, columns};
    };
    if (dtype == "int4" && !outer) {
      for (const int64_t group : {128, 64, 32}) {
        const bool fits = is(scale, "bf16", 1, group) || (is_weight && is(scale, "fp16", 1, group));
        if (fits && (is_weight || (group == 128 && !is_symmetric))) return Format::Int4;
      }
    }
    if (!is_symmetric) return std::nullopt;
    if (dtype == "e2m1" && is(scale, "e4m3", 1, 16) && outer && outer->is_static == is_weight &&
        is(outer, "fp32", is_weight ? kWhole : 1, kWhole))
      return Format::Nvfp4;
    if (outer) return std::nullopt;
    if (dtype == "e2m1" && is(scale, "ue8m0", 1, 32)) return Format::Mxfp4;
    if (dtype == "e4m3" && is(scale, "fp32", kWhole, kWhole)) return Format::Fp8Tensor;
    if (dtype == "e4m3" && is(scale, "fp32", 1, kWhole)) return Format::Fp8Row;
    if (dtype == "int8" && is(scale, "fp32", 1, kWhole)) return Format::Int8;
    return std::nullopt;
  }
  bool is_plain() const { return is_symmetric && !outer; }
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
  if (fields.has("scale2"))
    fields.value("scale"), operand.outer = read_scale(fields.object("scale2"));
  operand.is_symmetric = fields.flag("symmetric", true);
  operand.input = fields.dtype("input", "bf16");
  fields.finish();
  return operand;
}

/// A flat dtype names no scales, and gets those that models have.
Operand usual_operand(const std::string& dtype, bool is_weight) {
  const auto scale = [&](const char* type, int64_t rows, int64_t columns) {
    return Scale{type, is_weight, {rows, columns}};
  };
  if (dtype == "fp8")
    return {"e4m3", scale("ue8m0", is_weight ? ops::kScaleGroup : 1, ops::kScaleGroup)};
  if (dtype == "mxfp4" || dtype == "fp4") return {"e2m1", scale("ue8m0", 1, 32)};
  if (dtype == "nvfp4")
    return {"e2m1", scale("e4m3", 1, 16), scale("fp32", is_weight ? kWhole : 1, kWhole)};
  if (dtype == "int4") return {"int4", scale("bf16", 1, 128), {}, "bf16", false};
  if (dtype == "int8") return {"int8", scale("fp32", 1, kWhole)};
  return {dtype};
}

Gemm read_gemm(Fields& args) {
  Gemm gemm{};
  if (args.has("a") || args.has("b")) {
    gemm.a = read_descriptor(args.object("a"));
    gemm.b = read_descriptor(args.object("b"));
    gemm.out = args.dtype("out", "bf16");
  } else {
    const std::string a = args.flat_dtype("dtype_a", "bf16");
    const std::string b = args.flat_dtype("dtype_b", "bf16");
    const bool are_integers = a == b && a.starts_with("int");
    gemm.a = are_integers ? Operand{a} : usual_operand(a, false);
    gemm.b = are_integers ? Operand{b} : usual_operand(b, true);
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
  throw Refusal{reason, format("the library has no product of `a` in {} and `b` in {}",
                               gemm.a.str(), gemm.b.str())};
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

Job of_integers(const Gemm& gemm) {
  const int64_t each = gemm.a.dtype == "int4" ? 2 : 1;
  if (gemm.k % each != 0)
    throw Refusal{"invalid_dimensions", "`k` must be even, as int4 comes in pairs"};
  return {{Step("matmul", {{"a", Input{i8, {gemm.m, gemm.k / each}}},
                           {"b", Input{i8, {gemm.n, gemm.k / each}}},
                           {"transpose_b", true},
                           {"in_dtype", *type_named(gemm.a.dtype)}})}};
}

/// The activations are floats that are quantised as they come, or stay floats; or FP8 with a
/// static scale.
Job of_format(const Gemm& gemm, Format weight) {
  const Operand& a = gemm.a;
  const bool has_four_bits = ops::traits(weight).code.bits == 4;
  std::optional<Format> format = a.format(false);
  if (a.dtype == "e4m3" && a.is_plain() && a.scale && a.scale->dtype == "ue8m0" &&
      a.scale->has_rows(1))
    format = Format::Fp8Block;
  const bool stays = !a.scale && has_four_bits &&
                     (a.dtype == "bf16" || (a.dtype == "fp16" && weight == Format::Int4));
  if (!stays && (!a.scale || (!has_four_bits && a.dtype != gemm.b.dtype)))
    refuse_operands(gemm, "operand_format_not_implemented");
  const bool is_given = format == Format::Fp8Tensor && a.scale->is_static && a.input == "e4m3";
  if (!gemm.b.scale->is_static ||
      (!stays && !is_given && (!format || a.scale->is_static || !as_float(a.input))))
    refuse_operands(gemm, "scale_semantics_not_implemented");

  Step linear("linear", {{"x", Input{*type_named(stays ? a.dtype : a.input), {gemm.m, gemm.k}}}});
  if (is_given) linear["x_scales"] = Input{f32, {1}, Input::Scales};
  if (!stays) linear["x_format"] = std::string(ops::traits(*format).name);
  set_weight(linear, "weight",
             {weight,
              {gemm.n, gemm.k},
              *type_named(gemm.b.scale->dtype),
              static_cast<int>(gemm.b.scale->group[1])});
  return {{linear}};
}

Input scales_of(const Scale& scale, int64_t rows, int64_t columns) {
  return {f32,
          {pieces(rows, scale.group[0]), pieces(columns, ops::kScaleGroup)},
          scale.dtype == "ue8m0" ? Input::Powers : Input::Scales};
}

Job of_fp8(const Gemm& gemm) {
  const std::optional<Scale>& of_a = gemm.a.scale;
  const std::optional<Scale>& of_b = gemm.b.scale;
  if (!of_a || !of_b) refuse_operands(gemm, "operand_format_not_implemented");
  if (!of_a->is_known() || !of_a->has_rows(1) || !of_b->is_known() || !of_b->is_static ||
      !(of_b->has_rows(1) || of_b->has_rows(ops::kScaleGroup)))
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
                         {"weight_format", std::string("fp8_block")},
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

Job of_operands(const Gemm& gemm) {
  if (const std::optional<Format> format = gemm.b.format(true)) return of_format(gemm, *format);
  const std::string& dtype = gemm.a.dtype;
  if (dtype == gemm.b.dtype && gemm.a.is_plain() && gemm.b.is_plain()) {
    if (const std::optional<Type> floats = as_float(dtype)) return of_floats(gemm, *floats);
    if (dtype == "e4m3") return of_fp8(gemm);
    if ((dtype == "int8" || dtype == "int4") && !gemm.a.scale && !gemm.b.scale)
      return of_integers(gemm);
  }
  refuse_operands(gemm, "operand_format_not_implemented");
}

}  // namespace

Job gemm_job(Fields& args) {
  const Gemm gemm = read_gemm(args);
  Job job = of_operands(gemm);
  job.scheme = format("{}; {}", gemm.a.str(), gemm.b.str());

  const bool is_exact = gemm.out == "int32" && !gemm.b.scale && !as_float(gemm.b.dtype) &&
                        !gemm.has_bias && gemm.activation == "none";
  const std::optional<Type> out = is_exact ? i32 : as_float(gemm.out);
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
