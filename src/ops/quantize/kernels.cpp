#include "ops/quantize/kernels.h"

#include "ops/parameters.h"
#include "ops/rows.h"
#include "support/integers.h"
#include "tilewright/expert.h"

namespace tilewright::ops {
namespace {

constexpr int kMostHeld = 64;
/// With more rows, most blocks start when the previous kernel has long ended.
constexpr int kMostPrefetchedRows = 256;

/// The groups of a matrix, numbered row by row, and where their codes and scales go.
class Groups {
 public:
  Groups(KernelBuilder& kernel, const Scheme& scheme, const Expr& rows, int64_t columns)
      : scheme_(scheme),
        across_(pieces(columns, scheme.group)),
        codes_(kernel.input("codes", scheme.decoded.value_or(scheme.code), {rows, columns})),
        scales_(kernel, "scales", scheme.scale),
        least_amax_(kernel.scalar("least_amax", f32)) {}

  int64_t length() const { return scheme_.group * scheme_.group_rows; }
  int64_t across() const { return across_; }
  Expr count(const Expr& rows) const { return ceil_div(rows, scheme_.group_rows) * across_; }

  /// Quantises the groups from `first` on, as many as `work` has rows but not beyond `end`. `value`
  /// is of the matrix, and zero outside it. Given `in_place`, the result goes there as floats.
  void quantize(const Rows& work, const Expr& first, const Expr& end, const Rows::Value& value,
                const Tensor* in_place = nullptr) const {
    const Rows::Value x = work.in_registers("values", [&](const Expr& i, const Expr& j) {
      return value(row(first + i, j), column(first + i, j));
    });
    const Tile largest = work.max(
        "largest", [&](const Expr& i, const Expr& j) { return Scheme::magnitude(x(i, j)); });

    const Tile scale = fragment("scale", f32, {work.height()});
    const Tile inverse = fragment("inverse", f32, {work.height()});
    for (const Expr& i : parallel(work.height())) {
      scale(i) = scheme_.scale_for(largest(i), least_amax_);
      inverse(i) = scheme_.inverse_for(largest(i), least_amax_);
    }
    const bool applies_scales = in_place != nullptr || scheme_.applies_scales();
    const Tensor& out = in_place != nullptr ? *in_place : codes_;
    work.for_each([&](const Expr& i, const Expr& j) {
      const Expr code = scheme_.encode(x(i, j), inverse(i));
      for (Taken _ : when(first + i < end))
        out(row(first + i, j), column(first + i, j)) =
            applies_scales ? cast(f32, code) * scale(i) : code;
    });
    if (applies_scales) return;
    for (const Expr& i : parallel(work.height())) {
      for (Taken _ : when(first + i < end))
        scales_((first + i) / across_, (first + i) % across_) = scale(i);
    }
  }

  /// Only rounds them.
  void store(const Rows& work, const Expr& first, const Rows::Value& value) const {
    work.for_each([&](const Expr& i, const Expr& j) {
      codes_(row(first + i, j), column(first + i, j)) =
          value(row(first + i, j), column(first + i, j));
    });
  }

 private:
  // Of a group's element `j`.
  Expr row(const Expr& group, const Expr& j) const {
    return group / across_ * scheme_.group_rows + j / scheme_.group;
  }
  Expr column(const Expr& group, const Expr& j) const {
    return group % across_ * scheme_.group + j % scheme_.group;
  }

  Scheme scheme_;
  int64_t across_;
  Tensor codes_;
  Scales scales_;
  Expr least_amax_;
};

/// Bounds `x`, and keeps a NaN.
Expr at_most(const Expr& x, const Expr& limit) { return select(x > limit, limit, x); }

}  // namespace

Kernel QuantizeRecipe::build() const {
  KernelBuilder kernel("quantize");
  const Expr rows = kernel.dynamic("rows");
  const Tensor x = declare_rows(kernel, "x", input, rows, columns);
  const Groups groups(kernel, scheme, rows, columns);
  const Rows work = Rows::fitting(groups.length(), kMostHeld);

  for (const Expr& block :
       grid({ceil_div(groups.count(rows), work.height())}, {.threads = work.threads()})) {
    const Expr first = block * work.height();
    allow_next_launch();
    for (Taken _ : when(rows <= kMostPrefetchedRows && scheme.group_rows == 1)) {
      const Expr last = first + work.height() - 1;
      prefetch(x.at(Slice{first / groups.across(), last / groups.across() + 1}, all));
    }
    wait_for_previous_launch();
    groups.quantize(
        work, first, groups.count(rows), [&](const Expr& i, const Expr& j) { return x(i, j); },
        in_place ? &x : nullptr);
  }
  return kernel.finish();
}

Kernel NormQuantizeRecipe::build() const {
  KernelBuilder kernel("rms_norm_quantize");
  const Expr rows = kernel.dynamic("rows");
  const Tensor x = declare_rows(kernel, "x", input, rows, columns);
  const MaybeVector w(kernel, "weight", weight, columns);
  const Expr eps = kernel.scalar("eps", f32);
  const Groups groups(kernel, scheme, rows, columns);
  const Rows whole = Rows::fitting(columns, kMostHeld);
  const Rows work(groups.length(), whole.threads(), kMostHeld);

  for (const Expr& block : grid({ceil_div(rows, whole.height())}, {.threads = whole.threads()})) {
    const Expr top = block * whole.height();
    allow_next_launch();
    wait_for_previous_launch();
    const Rows::Value held =
        whole.in_shared("held", [&](const Expr& i, const Expr& j) { return x(top + i, j); });
    const Tile square =
        whole.mean("square", [&](const Expr& i, const Expr& j) { return held(i, j) * held(i, j); });
    const Tile factor = shared("factor", f32, {whole.height()});
    for (const Expr& i : parallel(whole.height())) factor(i) = rsqrt(square(i) + eps);

    const auto normalised = [&](const Expr& row, const Expr& j) {
      const Expr i = min(row - top, whole.height() - 1);
      return select(j < columns, held(i, j) * factor(i) * w.value_or(j, 1), 0.0);
    };
    const Expr end = min(top + whole.height(), rows) * groups.across();
    for (const Expr& pass : serial(pieces(whole.height() * groups.across(), work.height())))
      groups.quantize(work, top * groups.across() + pass * work.height(), end, normalised);
  }
  return kernel.finish();
}

Kernel SwigluRecipe::build() const {
  KernelBuilder kernel(scheme ? "swiglu_quantize" : "swiglu", {.fast_math = true});
  const Expr rows = kernel.dynamic("rows");
  const Tensor gates = declare_rows(kernel, "gates", input, rows, columns);
  const Tensor ups = declare_rows(kernel, "ups", input, rows, columns);
  const MaybeVector weights(kernel, "row_weights", row_weights, rows);
  const Expr limit = kernel.scalar("limit", f32);
  const LiveRows live(kernel, rows, counts_rows);
  const Groups groups(kernel, scheme.value_or(Scheme{.code = input}), rows, columns);
  const Rows work = Rows::fitting(groups.length(), kMostHeld);

  const auto activated = [&](const Expr& i, const Expr& j) {
    Expr gate = cast(f32, gates(i, j));
    Expr up = cast(f32, ups(i, j));
    if (is_limited) gate = at_most(gate, limit), up = -at_most(-at_most(up, limit), limit);
    return gate / (1.0 + exp(-gate)) * up * weights.value_or(i, 1);
  };
  live.launch(
      work.threads(), [&](const Expr& n) { return ceil_div(groups.count(n), work.height()); },
      [&](const Expr& block, const Expr& n) {
        const Expr first = block * work.height();
        scheme ? groups.quantize(work, first, groups.count(n), activated)
               : groups.store(work, first, activated);
      });
  return kernel.finish();
}

}  // namespace tilewright::ops
