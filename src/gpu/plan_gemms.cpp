#include "gpu/plan_gemms.h"

#include <numeric>

#include "layout/panels.h"
#include "support/check.h"
#include "support/formats.h"
#include "support/integers.h"
#include "target/tensor_cores.h"

namespace tilewright {
namespace {

bool is_fp8(Type type) { return type == e4m3 || type == e5m2; }
Type multiplied_as(Type stored) { return stored == f32 ? tf32 : stored; }

/// The type to which mma.sync's operands are converted, if there is one that loses nothing.
std::optional<Type> mma_type(Type a, Type b, Gpu gpu) {
  const auto widened = [&](Type type) {
    if (type.bits == 4 && type.is_integer()) return i8;
    const bool is_native = is_fp8(type) && a == b && gpu.has_fp8_mma();
    return (is_fp8(type) && !is_native) || type == e2m1 ? f16 : multiplied_as(type);
  };
  const Type x = widened(a);
  const Type y = widened(b);
  const auto is_operand = [](Type t) {
    return t == f16 || t == bf16 || t == tf32 || is_fp8(t) || t == i8 || t == u8;
  };
  if (!is_operand(x) || !is_operand(y)) return std::nullopt;
  if (x == y) return x;
  return x.is_float() || y.is_float() ? std::optional(tf32) : std::nullopt;
}

/// The type in which the tensor cores sum.
Type sum_type(Type operand, Type wanted) {
  if (operand.is_integer()) return i32;
  return operand == f16 && wanted == f16 ? f16 : f32;
}

Stmt loop_2d(int64_t rows, int64_t columns, FunctionRef<Stmt(const Expr&, const Expr&)> body) {
  const Expr i = make_var("i");
  const Expr j = make_var("j");
  Stmt inner = body(i, j);
  const Loc loc = inner.loc();
  return {Parallel{{i, j}, {rows, columns}, {std::move(inner)}}, loc};
}

class Planner {
 public:
  Planner(const Block& body, const Context& context, FragmentLayouts& pinned)
      : context_(context), pinned_(pinned) {
    // Whole rows in a warp let an accumulator be reduced by shuffles, and feed the next gemm.
    prefers_rows_ = any_stmt(body, [](const Stmt& stmt) {
      const auto* gemm = stmt.as<Gemm>();
      return stmt.as<Reduce>() != nullptr || (gemm != nullptr && !gemm->a.buffer()->in_memory());
    });
  }

  Block plan(Gemm gemm, const Place& place, const Loc& loc) {
    const Type a = gemm.a.buffer()->type;
    const Type b = gemm.b.buffer()->type;
    const std::optional<Type> type = mma_type(a, b, context_.gpu);
    if (!type || gemm.c.buffer()->type == f64 || place.threads.begin % kWarpSize != 0 ||
        place.threads.count < kWarpSize) {
      context_.remark(loc,
                      format("this gemm of {} and {} on {} threads does not use the tensor cores",
                             a.name(), b.name(), place.threads.count));
      context_.choose(loc, Form::ScalarGemm);
      Block block = catch_up(gemm, loc);
      block.push_back(by_scalars(gemm, loc));
      return block;
    }
    const auto earlier = plans_.find(storage(gemm.c.buffer()));
    const GemmPlan* given = earlier == plans_.end() ? nullptr : &earlier->second;
    const std::optional<GemmPlan> wgmma = plan_wgmma(gemm, place, given);
    gemm.plan = wgmma ? *wgmma : plan_mma(gemm, *type, place, given);
    if (!wgmma && context_.gpu.is_hopper() && context_.options.wgmma) {
      context_.remark(
          loc,
          "this gemm uses mma.sync: wgmma needs whole warpgroups, 64 rows, 32 bytes of K, "
          "B in shared memory, and K contiguous unless the type has 16 bits");
    }

    Block before = wgmma ? Block{} : catch_up(gemm, loc);
    Block after;
    const Gemm original = gemm;
    const Type sum = sum_type(*type, gemm.c.buffer()->type);
    const Layout layout = accumulator_layout(gemm.m(), gemm.n(), gemm.plan);
    if (!pin(gemm.c, sum, layout)) {
      const Buffer product = fresh(gemm.c.buffer()->name + "_sum", sum, layout, before, loc);
      context_.choose(loc, Form::SeparateSum);
      gemm.async = false;
      gemm.c = whole(product);
      gemm.clear = true;
      after.push_back(loop_2d(gemm.m(), gemm.n(), [&](const Expr& i, const Expr& j) {
        const Expr old = load_of(original.c_at(i, j));
        const Expr term = make_load(product, {i, j});
        return make_store(old, select(original.clear, term, old + term), loc);
      }));
    }
    plans_.try_emplace(storage(gemm.c.buffer()), gemm.plan);
    append(before, wgmma ? for_wgmma(gemm, place.facts, loc) : for_mma(gemm, *type, loc));
    append(before, after);
    return before;
  }

  const std::map<Buffer, Panels>& panels() const { return panels_; }

  /// A program's wait names no accumulator, so each is pinned where it is next read.
  Block pin_results(const Block& body) const {
    if (unawaited_.empty()) return body;
    return rewrite(body, [&](const Stmt& stmt) -> Replacement {
      if (stmt.as<Parallel>() == nullptr) return std::nullopt;
      Block block;
      const Effects touched = effects({stmt});
      for (const Buffer& sum : storages({stmt})) {
        if (unawaited_.contains(sum) && touched.reads.contains(sum))
          block.push_back(make_call(Intrinsic::PinRegisters, {whole(sum).corner, 0}, stmt.loc()));
      }
      const bool reads_result = !block.empty();
      block.push_back(stmt);
      // Left to sink below the next gemm, these reads would need a second set of its registers.
      for (const Buffer& total : storages({stmt})) {
        if (reads_result && total->scope == Scope::Fragment && touched.writes.contains(total))
          block.push_back(make_call(Intrinsic::PinRegisters, {whole(total).corner, 0}, stmt.loc()));
      }
      return block;
    });
  }

 private:
  /// A gemm that closes no group would upset the program's count of the earlier ones.
  Block catch_up(const Gemm& gemm, const Loc& loc) const {
    if (!gemm.async || !context_.gpu.is_hopper()) return {};
    return {make_call(Intrinsic::GemmWait, {0}, loc)};
  }

  static Stmt by_scalars(const Gemm& gemm, const Loc& loc) {
    return loop_2d(gemm.m(), gemm.n(), [&](const Expr& i, const Expr& j) {
      const Expr k = make_var("k");
      const Expr c = load_of(gemm.c_at(i, j));
      const Type wide = summed_as(c.type());
      const Buffer total = make_scratch("total", wide, Scope::Local, {1}, loc);
      const Expr sum = make_load(total, {0});
      const Expr term = cast(wide, load_of(gemm.a_at(i, k))) * cast(wide, load_of(gemm.b_at(k, j)));
      return Stmt(If{true,
                     {{Allocate{total}, loc},
                      make_store(sum, select(gemm.clear, make_zero(c.type()), c), loc),
                      {For{k, gemm.k(), {make_store(sum, sum + term, loc)}}, loc},
                      make_store(c, sum, loc)}},
                  loc);
    });
  }

  bool pin(const Region& region, Type type, const Layout& layout) {
    const Buffer& buffer = region.buffer();
    if (buffer->scope != Scope::Fragment || !region.is_whole() ||
        multiplied_as(buffer->type) != multiplied_as(type))
      return false;
    return pinned_.try_emplace(storage(buffer), layout).first->second == layout;
  }

  Buffer fresh(const std::string& name, Type type, const Layout& layout, Block& into,
               const Loc& loc) {
    Buffer fragment = make_scratch(name, type, Scope::Fragment, layout.shape, loc);
    pinned_[fragment] = layout;
    into.emplace_back(Allocate{fragment}, loc);
    return fragment;
  }

  GemmPlan split_for_mma(const Gemm& gemm, int warps) const {
    GemmPlan best;
    std::tuple<int64_t, int64_t, int> least{INT64_MAX, 0, 0};
    for (int down = 1; down <= warps; ++down) {
      for (int across = 1; down * across <= warps; ++across) {
        const int64_t rows = pieces(gemm.m(), int64_t{16} * down);
        const int64_t columns = pieces(gemm.n(), int64_t{8} * across);
        const bool by_rows = prefers_rows_ || gemm.policy == WarpPolicy::FullRow;
        const std::tuple cost{rows * columns, by_rows ? across : 2 * rows + columns, down * across};
        if (cost < least) {
          least = cost;
          best = {GemmPlan::Mma, down, across};
        }
      }
    }
    return best;
  }

  GemmPlan plan_mma(const Gemm& gemm, Type type, const Place& place, const GemmPlan* given) const {
    if (given != nullptr)
      return {GemmPlan::Mma, given->warps_m, given->warps_n, 8, false, given->woven};
    GemmPlan plan = split_for_mma(gemm, place.threads.count / kWarpSize);
    plan.woven = type == tf32 && !gemm.transpose_b && !prefers_rows_ &&
                 gemm.n() % (kWovenColumns * plan.warps_n) == 0 &&
                 !pinned_.contains(storage(gemm.c.buffer()));
    return plan;
  }

  /// The panels in which wgmma could read `region`, `piece` elements of M or N at a time.
  std::optional<Panels> panels_to_read(const Region& region, bool mn_major, int64_t piece,
                                       const Facts& facts) const {
    const Buffer& view = region.buffer();
    const int last = view->rank() - 1;
    const int bytes = view->type.bytes();
    if (view->scope != Scope::Shared || region.axes(2) != std::vector{last - 1, last} ||
        (mn_major && bytes != 2) || !facts.proves_multiple(region.corner->args[last - 1], 8)) {
      return std::nullopt;
    }
    const auto known = panels_.find(storage(view));
    for (int width = known == panels_.end() ? 128 : known->second.width_bytes; width >= 32;
         width /= 2) {
      const Panels panels = panels_for(*view, width);
      const int unit = (mn_major ? panels.width_bytes : 32) / bytes;
      if (panels.width_bytes == 0) break;
      if (known != panels_.end() &&
          (panels.rows != known->second.rows || panels.row_bytes != known->second.row_bytes))
        break;
      if (facts.proves_multiple(region.corner->args[last], unit) &&
          (!mn_major || piece % unit == 0))
        return panels;
    }
    return std::nullopt;
  }

  std::optional<GemmPlan> plan_wgmma(const Gemm& gemm, const Place& place, const GemmPlan* given) {
    const Type a = multiplied_as(gemm.a.buffer()->type);
    const Type b = multiplied_as(gemm.b.buffer()->type);
    const bool has_form = (a == b && (a == f16 || a == bf16 || a == tf32 || a == i8 || a == u8)) ||
                          (is_fp8(a) && is_fp8(b));
    if (!context_.gpu.is_hopper() || !context_.options.wgmma || !has_form ||
        gemm.k() % k_step(a) != 0 || gemm.m() % 64 != 0 || gemm.n() % 8 != 0 ||
        place.threads.begin % kWarpgroupSize != 0 || (given != nullptr && given->woven)) {
      return std::nullopt;
    }
    // Every warpgroup reads its part of B for each 64 rows, so wide parts are the cheap ones.
    const int groups = place.threads.count / kWarpgroupSize;
    GemmPlan plan{GemmPlan::Wgmma, 0, 0};
    for (int down = groups; down >= 1; --down) {
      for (int across = groups / down; across >= 1; --across) {
        const bool agrees =
            given == nullptr || (given->warps_m == 4 * down && given->warps_n == across);
        if (agrees && gemm.m() / 64 % down == 0 && gemm.n() / 8 % across == 0 &&
            4 * down * across > plan.warps_m * plan.warps_n) {
          plan = {GemmPlan::Wgmma, 4 * down, across};
        }
      }
    }
    if (plan.warps_m == 0) return std::nullopt;
    // FP8 sums keep only 14 bits on Hopper, so they must not run on from one gemm to the next.
    plan.promote = is_fp8(a) && !is_const(gemm.clear, 1) && !gemm.async;
    const int64_t width = gemm.n() / plan.warps_n;
    // ptxas holds each instruction against the registers of the launch, whatever setmaxnreg adds.
    const int room =
        2 * (Gpu::registers(context_.threads + (context_.by_hand ? 0 : kWarpgroupSize)) -
             kRegistersBesideWgmma);
    for (plan.n = std::min(plan.promote ? 128 : 256, room);
         width % plan.n != 0 || (a.is_integer() && plan.n > 24 && plan.n % 16 != 0);) {
      plan.n -= 8;
    }
    const auto b_panels = panels_to_read(gemm.b, !gemm.transpose_b, plan.n, place.facts);
    if (!b_panels) return std::nullopt;
    panels_[storage(gemm.b.buffer())] = *b_panels;
    return plan;
  }

  /// A may be some whole instructions' worth of a fragment's columns.
  bool pin_with_all_of_k(const Gemm& gemm, Type type) {
    const Buffer& a = gemm.a.buffer();
    if (a->rank() != 2 || a->scope != Scope::Fragment) return false;
    const int64_t first = gemm.a.corner->args[1].as_int().value_or(-1);
    const int64_t columns = a->extents()[1];
    return a->extents()[0] == gemm.m() && is_const(gemm.a.corner->args[0], 0) && first >= 0 &&
           first + gemm.k() <= columns && first % k_step(type) == 0 &&
           columns % k_step(type) == 0 &&
           pin(whole(a), type, a_layout(gemm.m(), columns, type, gemm.plan));
  }

  /// Makes A a fragment in the tensor cores' layout, padded to whole instructions.
  Region a_in_registers(const Gemm& gemm, Type type, Block& into, const Loc& loc) {
    const int64_t depth = round_up(gemm.k(), k_step(type));
    const Layout layout = a_layout(gemm.m(), depth, type, gemm.plan);
    if (!gemm.transpose_a && depth == gemm.k() && pin_with_all_of_k(gemm, type)) return gemm.a;
    const Buffer operand = fresh(gemm.a.buffer()->name + "_operand", type, layout, into, loc);
    into.push_back(loop_2d(gemm.m(), depth, [&](const Expr& i, const Expr& k) {
      return make_store(make_address(operand, {i, k}),
                        select(k < gemm.k(), cast(type, load_of(gemm.a_at(i, k))), make_zero(type)),
                        loc);
    }));
    return whole(operand);
  }

  Block for_wgmma(Gemm gemm, const Facts& facts, const Loc& loc) {
    Block block;
    if (const auto panels = panels_to_read(gemm.a, gemm.transpose_a, 64, facts)) {
      panels_[storage(gemm.a.buffer())] = *panels;
    } else {
      gemm.a = a_in_registers(gemm, gemm.a.buffer()->type, block, loc);
      gemm.async &= block.empty();  // A copy of A would not outlive this statement.
      gemm.transpose_a = false;
    }
    context_.choose(
        loc, gemm.a.buffer()->in_memory() ? Form::WgmmaFromShared : Form::WgmmaFromRegisters);
    if (gemm.plan.promote) context_.choose(loc, Form::PromotedSum);
    if (gemm.async) unawaited_.insert(storage(gemm.c.buffer()));
    block.emplace_back(std::move(gemm), loc);
    return block;
  }

  /// One instruction's depth at a time: load both operands, then multiply.
  Block for_mma(const Gemm& gemm, Type type, const Loc& loc) {
    Block block;
    const Stmt zero = loop_2d(gemm.m(), gemm.n(), [&](const Expr& i, const Expr& j) {
      return make_store(gemm.c_at(i, j), make_zero(gemm.c.buffer()->type), loc);
    });
    block.emplace_back(If{gemm.clear, {zero}}, loc);
    const int64_t depth = k_step(type);
    const Expr step = make_var("step");
    Block body;
    const auto load = [&](const Region& source, const Layout& layout,
                          FunctionRef<Expr(const Expr&, const Expr&)> at) {
      const Buffer operand = fresh(source.buffer()->name + "_operand", type, layout, body, loc);
      body.push_back(loop_2d(layout.shape[0], depth, [&](const Expr& row, const Expr& column) {
        const Expr k = step * depth + column;
        return make_store(make_address(operand, {row, column}),
                          select(k < gemm.k(), cast(type, load_of(at(row, k))), make_zero(type)),
                          loc);
      }));
      return whole(operand);
    };
    Gemm one{.c = gemm.c, .transpose_b = true, .plan = gemm.plan};
    if (gemm.a.buffer()->in_memory()) {
      one.a = load(gemm.a, a_layout(gemm.m(), depth, type, gemm.plan),
                   [&](const Expr& m, const Expr& k) { return gemm.a_at(m, k); });
    } else {
      const Region a = a_in_registers(gemm, type, block, loc);
      one.a = {make_address(a.buffer(), {0, a.corner->args[1] + step * depth}), {gemm.m(), depth}};
    }
    one.b = load(gemm.b, b_layout(gemm.n(), type, gemm.plan),
                 [&](const Expr& n, const Expr& k) { return gemm.b_at(k, n); });
    body.emplace_back(std::move(one), loc);
    // ptxas interleaves a woven gemm that is written out with the code around it, and spills.
    block.emplace_back(For{step, pieces(gemm.k(), depth), std::move(body),
                           gemm.plan.woven ? LoopKind::Rolled : LoopKind::Unrolled},
                       loc);
    return block;
  }

  const Context& context_;
  FragmentLayouts& pinned_;
  bool prefers_rows_;
  std::map<Buffer, GemmPlan> plans_;  ///< By accumulator.
  std::map<Buffer, Panels> panels_;
  std::set<Buffer> unawaited_;  ///< The accumulators of the program's asynchronous gemms.
};

/// The shared buffers whose columns some parallel loop walks with neighbouring threads.
std::set<Buffer> read_across_rows(const Block& body) {
  std::set<Buffer> found;
  walk(body, [&](const Stmt& stmt) {
    const auto* loop = stmt.as<Parallel>();
    if (loop == nullptr) return;
    for (const Access& access : accesses(loop->body)) {
      const auto index = indices(access.element);
      if (index.size() > 1 && uses(index[index.size() - 2], loop->vars.back()))
        found.insert(storage(access.buffer()));
    }
  });
  return found;
}

/// The shared buffers whose bytes foreign code sees.
std::set<Buffer> exposed(const Block& body) {
  std::set<Buffer> found;
  walk(body, [&](const Stmt& stmt) {
    if (!is_call(stmt, Intrinsic::Foreign)) return;
    for (const Expr& arg : stmt.as<Call>()->args) {
      if (arg->op == Op::Address) found.insert(storage(arg->buffer));
    }
  });
  return found;
}

/// Those that the program states. Without any, a gemm's operand is swizzled and the rest are not.
Panels exposed_panels(const Buffer& tile, const Launch& kernel, const Panels* required) {
  const auto stated = std::ranges::find(kernel.annotations, tile, &Annotation::buffer);
  const bool is_operand = any_stmt(kernel.body, [&](const Stmt& stmt) {
    return stmt.as<Gemm>() != nullptr && effects({stmt}).touches(tile);
  });
  const int width =
      stated != kernel.annotations.end() ? stated->swizzle_bytes : (is_operand ? 128 : 0);
  const Panels panels = panels_for(*tile, width);
  if (width != Annotation::kOwnOrder &&
      (required == nullptr || required->width_bytes == panels.width_bytes)) {
    return required != nullptr ? *required : panels;
  }
  throw CompileError(tile->loc, format("foreign code sees the bytes of `{}`, and they cannot be in "
                                       "the layout that the program states",
                                       tile->name))
      .hint("leave it row-major, or use a swizzled layout that suits its gemms");
}

}  // namespace

Block plan_gemms(const Launch& kernel, const Context& context, FragmentLayouts& pinned) {
  const Block& original = kernel.body;
  Planner planner(original, context, pinned);
  Block body =
      rewrite(original, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
        const auto* gemm = stmt.as<Gemm>();
        if (gemm == nullptr) return std::nullopt;
        return planner.plan(*gemm, place, stmt.loc());
      });
  // The tensor cores' layouts put 8 rows in a warp, so with a gemm any tile may be read that way.
  const bool has_gemm = contains<Gemm>(body);
  const std::set<Buffer> transposed = read_across_rows(body);
  const std::set<Buffer> seen = exposed(body);
  body = planner.pin_results(body);
  for (const Buffer& buffer : storages(body)) {
    if (buffer->scope != Scope::Shared) continue;
    const auto found = planner.panels().find(buffer);
    const Panels* required = found != planner.panels().end() ? &found->second : nullptr;
    BufferNode node = *buffer;
    if (seen.contains(buffer)) {
      node.panels = exposed_panels(buffer, kernel, required);
    } else if (required != nullptr) {
      node.panels = *required;
    } else if ((has_gemm || transposed.contains(buffer)) && node.ordering != Ordering::Protocol) {
      node.panels = panels_for(node);
    }
    if (node.panels.width_bytes != 0)
      body = replace_storage(body, buffer, std::make_shared<BufferNode>(node));
  }
  return body;
}

}  // namespace tilewright
