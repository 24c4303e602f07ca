#include "ops/experts/permutation.h"
#include "ops/product/left_side.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

/// One of the layer's two products, and how its activations are coded.
struct Stage {
  Multiplication work;
  std::optional<Coding> coding;

  Stage(Call& call, const std::string& name, const Weight& weight, Type floats,
        std::string_view x_format)
      : work(Multiplication::with_weight(read_weight(call, name, weight), floats, x_format)) {
    if (!work.b.experts) call.refuse(format("`{}` must have a matrix for each expert", name));
    coding = coding_for(call, work, floats, x_format, {});
    work.product.out = floats;
  }

  Strided run(Call& call, const LeftSide& rows, Grouping& grouping) {
    work.set_left(rows);
    work.grouping = &grouping;
    const Strided out = call.workspace(work.product.out, rows.values.rows(), work.b.rows);
    work.run(call, out);
    return out;
  }
};

/// Where a quantiser can follow the activation in one kernel, nothing is rounded between them.
LeftSide activate(Call& call, const Swiglu& swiglu, const Stage& next) {
  const Product& product = next.work.product;
  const Strided& x = swiglu.gates;
  const int64_t width = next.work.b.columns;
  if (const auto request = next.coding ? next.coding->request(width) : std::nullopt) {
    const Coded coded = allocate_coded(call, *next.coding, x.type, x.rows(), width);
    swiglu.run(call, request, coded.codes, requested_scales(coded));
    return left_side(call, product, coded);
  }
  const Strided floats = call.workspace(x.type, x.rows(), width);
  swiglu.run(call, std::nullopt, floats);
  return left_side(call, product, floats, next.coding, swiglu.live_rows);
}

}  // namespace

Array moe(const TensorView& x, const Weight& gate_up, const Weight& down, const TensorView& weights,
          const TensorView& experts, const MoeOptions& options, const LaunchOptions& launch,
          const Loc& loc) {
  Call call("moe", x, launch, loc);
  const Strided tokens = call.rows("x", x, std::array{bf16, f16});
  Stage first(call, "gate_up", gate_up, x.type, options.x_format);
  Stage second(call, "down", down, x.type, options.x_format);
  const Matrices& in = first.work.b;
  const Matrices& out = second.work.b;
  const int64_t count = *in.experts;
  if (out.experts != count || in.rows != 2 * out.columns || out.rows != in.columns) {
    call.refuse(
        format("`gate_up` must be E x 2I x H and `down` E x H x I, but they are {} x {} x {} "
               "and {} x {} x {}",
               count, in.rows, in.columns, *out.experts, out.rows, out.columns));
  }
  const Shape shape = with_columns(x, in.columns);
  call.expect_shape("x", x, shape, "to match the weights' H");
  const Strided slots = read_slots(call, "experts", experts, x);
  const Strided factors = read_like(call, "weights", weights, with_columns(x, slots.columns()));
  const Strided added = read_like(call, "add", options.add, shape);
  check_expert_range(call, options.first_expert, count);
  const int64_t total = options.total_experts.value_or(options.first_expert + count);
  call.expect_within("total_experts", total, options.first_expert + count, kLongestSide);
  call.expect_not_negative("limit", options.limit.value_or(0));
  Array result = call.output(x.type, shape);
  if (tokens.is_empty()) return result;

  const Permutation order{call.workspace(i32, slots.rows(), slots.columns()),
                          call.workspace(i32, 1, count), call.workspace(i32, 1, 1)};
  Grouping grouping{count, pieces(slots.rows() * slots.columns(), total), order.counts};
  order.sort(call, slots, options.first_expert);
  // A token is quantised once, however many experts it has.
  const LeftSide coded = left_side(call, first.work.product, tokens, first.coding);
  const LeftSide rows{order.spread(call, coded.values), order.spread(call, coded.scales),
                      order.spread(call, coded.factors)};
  Swiglu swiglu = Swiglu::of_halves(first.run(call, rows, grouping));
  swiglu.limit = options.limit, swiglu.live_rows = order.live_rows;
  const Strided results = second.run(call, activate(call, swiglu, second), grouping);
  order.combine(call, results, factors, added, as_matrix(result));
  return result;
}

}  // namespace tilewright::ops
