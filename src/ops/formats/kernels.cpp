#include "ops/formats/kernels.h"

#include <limits>

#include "ops/parameters.h"
#include "ops/rows.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

constexpr int kThreads = 128;
constexpr int kPerBlock = 2048;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// What a group's values are coded with.
struct Grid {
  Expr scale, zero, inverse;
};

/// Sixteen steps that reach from `-below` to `above`, one of which is exactly zero.
Grid int4_grid(Type type, const Expr& below, const Expr& above) {
  const Expr step = ieee_add(ieee_div(below, 15.0), ieee_div(above, 15.0));
  const Expr rounded = cast(f32, cast(type, max(step, type == f16 ? 0x1p-24 : 0x1p-126)));
  const Expr scale = let("scale", select(is_finite(step), rounded, kNan));
  const Expr inverse = let("inverse", ieee_div(1.0, scale));
  return {scale, clamp(round(below * inverse) - 8.0, -8.0, 7.0), inverse};
}

Grid nvfp4_grid(const Expr& amax, const Expr& outer) {
  const Expr scale = let("scale", cast(f32, cast(e4m3, ieee_div(amax, 6.0 * outer))));
  return {scale, 0.0, select(scale == 0.0, 0.0, ieee_div(1.0, scale * outer))};
}

}  // namespace

Kernel MeasureRecipe::build() const {
  KernelBuilder kernel("measure");
  const Expr rows = kernel.dynamic("rows");
  const Expr columns = kernel.dynamic("columns");
  const Tensor x = declare_rows(kernel, "x", input, rows, columns);
  const Tensor out = kernel.input("out", f32, {rows});
  const Expr divisor = kernel.scalar("divisor", f32);
  const Expr least = kernel.scalar("least", f32);
  const Type type = sums ? f32 : i32;

  LiveRows(kernel, rows, counts_rows)
      .launch(kThreads, std::identity(), [&](const Expr& row, const Expr& /*live*/) {
        const Tile partial = fragment("partial", type, {kPerBlock});
        const Tile whole = fragment("whole", type, {1});
        clear(partial);
        for (const Expr& pass : serial(ceil_div(columns, kPerBlock))) {
          for (const Expr& j : parallel(kPerBlock)) {
            const Expr size = Scheme::magnitude(x(row, pass * kPerBlock + j));
            partial(j) = sums ? partial(j) + reinterpret(f32, size) : max(partial(j), size);
          }
        }
        sums ? reduce_sum(partial, whole) : reduce_max(partial, whole);
        for (const Expr& i : parallel(1)) {
          const Expr size = reinterpret(f32, whole(i));
          out(row) = select(is_finite(size), max(ieee_div(size, divisor), least), kNan);
        }
      });
  return kernel.finish();
}

Kernel EncodeRecipe::build() const {
  KernelBuilder kernel(std::string("encode_") += traits(format).name);
  const Type code = format == Format::Ternary ? i8 : traits(format).code;
  const Expr rows = kernel.dynamic("rows");
  const Expr columns = kernel.dynamic("columns");
  const Expr across = ceil_div(columns, group);
  const Tensor x = declare_rows(kernel, "x", input, rows, columns);
  const Tensor codes = kernel.input("codes", code, {rows, columns});
  const Tensor scales = kernel.input("scales", scale, {rows, across});
  const Tensor zeros = kernel.input("zeros", i8, {rows, across});
  const Tensor outer = kernel.input("outer", f32, {kernel.dynamic("matrices")});
  const Expr matrix_rows = kernel.scalar("matrix_rows", i32);
  const Rows work(group, kThreads, 16);
  const Expr passes = ceil_div(across, work.height());

  const auto encode = [&](const Expr& block, const Expr& /*live*/) {
    const Expr row = let("row", trunc_div(block, passes));
    const Expr first = let("first", trunc_mod(block, passes) * work.height());
    const Rows::Value held = work.in_registers(
        "held", [&](const Expr& i, const Expr& j) { return x(row, (first + i) * group + j); });
    const auto largest = [&](const std::string& name, double without_sign) {
      const Tile bits = work.max(name, [&](const Expr& i, const Expr& j) {
        return select(held(i, j) * without_sign > 0.0, 0, Scheme::magnitude(held(i, j)));
      });
      return [bits](const Expr& i) { return reinterpret(f32, bits(i)); };
    };
    std::function<Grid(const Expr&)> grid_of;
    const Expr of_row = format == Format::Int4 ? 1.0 : let("of_row", outer(row / matrix_rows));
    if (format == Format::Int4) {
      grid_of = [&, below = largest("below", 1), above = largest("above", -1)](const Expr& i) {
        return int4_grid(scale, below(i), above(i));
      };
    } else if (format == Format::Nvfp4) {
      grid_of = [&, amax = largest("amax", 0)](const Expr& i) {
        return nvfp4_grid(amax(i), of_row);
      };
    } else {
      grid_of = [&](const Expr&) { return Grid{{}, 0.0, ieee_div(1.0, of_row)}; };
    }

    const Tile inverse = fragment("inverses", f32, {work.height()});
    const Tile zero = fragment("zero", f32, {work.height()});
    const Tile step = fragment("step", f32, {work.height()});
    for (const Expr& i : parallel(work.height())) {
      const Grid own = grid_of(i);
      inverse(i) = own.inverse, zero(i) = own.zero;
      if (own.scale.defined()) step(i) = own.scale;
    }
    work.for_each([&](const Expr& i, const Expr& j) {
      const Expr scaled = held(i, j) * inverse(i);
      const double top = format == Format::Int4 ? 7 : 1;
      const double bottom = format == Format::Int4 ? -8 : -1;
      codes(row, (first + i) * group + j) =
          code.is_float() ? scaled : cast(i32, clamp(round(scaled) + zero(i), bottom, top));
    });
    if (traits(format).group == 0) return;
    for (const Expr& i : parallel(work.height())) {
      scales(row, first + i) = step(i);
      if (format == Format::Int4) zeros(row, first + i) = zero(i);
    }
  };
  LiveRows(kernel, rows, counts_rows)
      .launch(
          kThreads, [&](const Expr& live) { return live * passes; }, encode);
  return kernel.finish();
}

Kernel DecodeRecipe::build() const {
  KernelBuilder kernel("decode");
  const Expr rows = kernel.dynamic("rows");
  const Expr columns = kernel.dynamic("columns");
  const Tensor codes = kernel.input("codes", code, {rows, columns});
  const Scales scales(kernel, "scales", scale.value_or(f32));
  const Scales zeros(kernel, "zeros", i8);
  const Tensor result = kernel.input("result", out, {rows, columns});
  const Expr passes = ceil_div(columns, kPerBlock);

  const auto decode = [&](const Expr& block, const Expr& /*live*/) {
    const Expr row = let("row", trunc_div(block, passes));
    const Expr first = let("first", trunc_mod(block, passes) * kPerBlock);
    for (const Expr& j : parallel(kPerBlock)) {
      Expr value = codes(row, first + j);
      if (scale) {
        const Expr own = (first + j) / group;
        value = cast(f32, value);
        if (has_zeros) value = value - cast(f32, zeros.memory()(zeros.position(row, own)));
        value = value * cast(f32, scales.memory()(scales.position(row, own)));
      }
      result(row, first + j) = value;
    }
  };
  LiveRows(kernel, rows, counts_rows)
      .launch(
          kThreads, [&](const Expr& live) { return live * passes; }, decode);
  return kernel.finish();
}

Kernel TransposeRecipe::build() const {
  constexpr int kSide = 128;
  KernelBuilder kernel("transpose_codes");
  const Expr rows = kernel.dynamic("rows");
  const Expr columns = kernel.dynamic("columns");
  const Tensor codes = kernel.input("codes", code, {rows, columns});
  const Tensor result = kernel.input("result", i8, {columns, rows});
  const Expr across = ceil_div(columns, kSide);
  for (const Expr& block : grid({ceil_div(rows, kSide) * across}, {.threads = 256})) {
    const Expr top = let("top", trunc_div(block, across) * kSide);
    const Expr left = let("left", trunc_mod(block, across) * kSide);
    const Tile tile = shared("tile", i8, {kSide, kSide});
    allow_next_launch();
    wait_for_previous_launch();
    copy(codes.at(top, left), tile);
    for (auto [j, i] : parallel(kSide, kSide)) result(left + j, top + i) = tile(i, j);
  }
  return kernel.finish();
}

}  // namespace tilewright::ops
