#include "ops/formats/kernels.h"

#include <limits>

#include "ops/parameters.h"
#include "ops/rows.h"
#include "support/integers.h"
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

Expr outer_scale(const Expr& size, const Expr& divisor, const Expr& least) {
  return select(is_finite(size), max(ieee_div(size, divisor), least), kNan);
}

/// Groups that are coded at once. Each is a row of `work`.
class Batch {
 public:
  Batch(const Rows& work, Format format, Type scale, const Rows::Value& value,
        const std::function<Expr(const Expr& group)>& outer)
      : step(fragment("step", f32, {work.height()})),
        zero(fragment("zero", f32, {work.height()})),
        format_(format),
        held_(work.in_registers("held", value)),
        inverse_(fragment("inverses", f32, {work.height()})) {
    const auto largest = [&](const std::string& name, double without_sign) {
      const Tile bits = work.max(name, [&](const Expr& i, const Expr& j) {
        const Expr size = Scheme::magnitude(held_(i, j));
        return without_sign == 0 ? size : select(held_(i, j) * without_sign > 0.0, 0, size);
      });
      return [bits](const Expr& i) { return reinterpret(f32, bits(i)); };
    };
    std::function<Grid(const Expr&)> grid_of;
    if (format == Format::Int4) {
      grid_of = [&, below = largest("below", 1), above = largest("above", -1)](const Expr& i) {
        return int4_grid(scale, below(i), above(i));
      };
    } else if (format == Format::Nvfp4) {
      grid_of = [&, amax = largest("amax", 0)](const Expr& i) {
        return nvfp4_grid(amax(i), outer(i));
      };
    } else {
      grid_of = [&](const Expr& i) { return Grid{1.0, 0.0, ieee_div(1.0, outer(i))}; };
    }
    for (const Expr& i : parallel(work.height())) {
      const Grid own = grid_of(i);
      step(i) = own.scale, zero(i) = own.zero, inverse_(i) = own.inverse;
    }
  }

  Expr code(const Expr& i, const Expr& j) const {
    const Expr scaled = held_(i, j) * inverse_(i);
    if (const Type type = traits(format_).code; type.is_float()) return cast(type, scaled);
    const double top = format_ == Format::Int4 ? 7 : 1;
    const double bottom = format_ == Format::Int4 ? -8 : -1;
    return cast(i32, clamp(round(scaled) + zero(i), bottom, top));
  }

  Expr decoded(const Expr& i, const Expr& j) const {
    const Expr steps = cast(f32, code(i, j));
    return (format_ == Format::Int4 ? steps - zero(i) : steps) * step(i);
  }

  Tile step, zero;

 private:
  Format format_;
  Rows::Value held_;
  Tile inverse_;
};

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

  launch_dependent(rows, kThreads, [&](const Expr& row) {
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
    for (const Expr& i : parallel(1))
      out(row) = outer_scale(reinterpret(f32, whole(i)), divisor, least);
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
  const Tensor codes = kernel.input("codes", decoded.value_or(code), {rows, columns});
  const Tensor scales = kernel.input("scales", scale, {rows, across});
  const Tensor zeros = kernel.input("zeros", i8, {rows, across});
  const Tensor outer = kernel.input("outer", f32, {kernel.dynamic("matrices")});
  const Expr matrix_rows = kernel.scalar("matrix_rows", i32);
  const Rows work(group, kThreads, 16);
  const Expr passes = ceil_div(across, work.height());

  const auto encode = [&](const Expr& block, const Expr& /*live*/) {
    const Expr row = let("row", trunc_div(block, passes));
    const Expr first = let("first", trunc_mod(block, passes) * work.height());
    const Batch batch(
        work, format, scale,
        [&](const Expr& i, const Expr& j) { return x(row, (first + i) * group + j); },
        [&](const Expr& /*group*/) { return outer(row / matrix_rows); });
    work.for_each([&](const Expr& i, const Expr& j) {
      codes(row, (first + i) * group + j) = decoded ? batch.decoded(i, j) : batch.code(i, j);
    });
    if (traits(format).group == 0 || decoded) return;
    for (const Expr& i : parallel(work.height())) {
      scales(row, first + i) = batch.step(i);
      if (format == Format::Int4) zeros(row, first + i) = batch.zero(i);
    }
  };
  LiveRows(kernel, rows, counts_rows)
      .launch(
          kThreads, [&](const Expr& live) { return live * passes; }, encode);
  return kernel.finish();
}

Kernel RoundToNvfp4Recipe::build() const {
  KernelBuilder kernel("round_to_nvfp4");
  const Traits& nvfp4 = traits(Format::Nvfp4);
  const Expr rows = kernel.dynamic("rows");
  const Tensor x = declare_rows(kernel, "x", input, rows, columns);
  const Tensor values = kernel.input("values", bf16, {rows, columns});
  const Tensor outer = kernel.input("outer", f32, {rows});
  const Expr least = kernel.scalar("least", f32);
  const Rows whole = Rows::fitting(columns, nvfp4.group);
  const Rows work(nvfp4.group, whole.threads(), nvfp4.group);
  const int64_t across = pieces(columns, nvfp4.group);

  const auto round = [&](const Expr& block, const Expr& /*live*/) {
    const Expr top = block * whole.height();
    const Tile largest = whole.max(
        "largest", [&](const Expr& i, const Expr& j) { return Scheme::magnitude(x(top + i, j)); });
    const Tile of_rows = shared("of_rows", f32, {whole.height()});
    for (const Expr& i : parallel(whole.height())) {
      of_rows(i) = outer_scale(reinterpret(f32, largest(i)), nvfp4.outer_range, least);
      outer(top + i) = of_rows(i);
    }
    for (const Expr& pass : serial(pieces(whole.height() * across, work.height()))) {
      const auto group = [&](const Expr& i) { return pass * work.height() + i; };
      const auto row = [&](const Expr& i) { return min(group(i) / across, whole.height() - 1); };
      const auto at = [&](const Tensor& matrix, const Expr& i, const Expr& j) {
        return matrix(top + row(i), (group(i) - row(i) * across) * nvfp4.group + j);
      };
      const Batch batch(
          work, Format::Nvfp4, e4m3, [&](const Expr& i, const Expr& j) { return at(x, i, j); },
          [&](const Expr& i) { return of_rows(row(i)); });
      work.for_each([&](const Expr& i, const Expr& j) { at(values, i, j) = batch.decoded(i, j); });
    }
  };
  LiveRows(kernel, rows, counts_rows)
      .launch(
          whole.threads(), [&](const Expr& live) { return ceil_div(live, whole.height()); }, round);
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

  launch_dependent(rows * passes, kThreads, [&](const Expr& block) {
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
  });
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
  launch_dependent(ceil_div(rows, kSide) * across, 256, [&](const Expr& block) {
    const Expr top = let("top", trunc_div(block, across) * kSide);
    const Expr left = let("left", trunc_mod(block, across) * kSide);
    const Tile tile = shared("tile", i8, {kSide, kSide});
    copy(codes.at(top, left), tile);
    for (auto [j, i] : parallel(kSide, kSide)) result(left + j, top + i) = tile(i, j);
  });
  return kernel.finish();
}

}  // namespace tilewright::ops
