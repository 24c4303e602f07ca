// A micro-kernel keeps a few rows of one panel of C in registers while it runs along K. Each step
// loads one row of B's panel, and multiplies it by one word of each row of A.
#include <algorithm>
#include <numeric>

#include "cpu/caches.h"
#include "cpu/packing.h"
#include "cpu/vectors.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

constexpr int64_t kMostRows = 12;
/// Many prefetches at once wait for each other, so a long micro-kernel makes them in pauses.
constexpr int64_t kProductsBetweenPauses = 192;
constexpr int64_t kFewestPauses = 12;
constexpr int64_t kQueueLength = 128;

/// `lanes` elements, from `distance` past an address.
Expr vector_at(Op op, const Expr& address, const Expr& distance, int lanes) {
  return make_expr(op, address->buffer->type.with_lanes(lanes),
                   {cast(i64, address->args[0]) + distance}, address->buffer);
}

/// Covers `total` by pieces of `size`, and a last one that may be smaller.
Block in_pieces(const char* name, int64_t total, int64_t size, const Loc& loc,
                FunctionRef<Block(const Expr& start, int64_t size)> piece) {
  const Expr number = make_var(name, i64);
  Block block;
  if (total >= size)
    block.emplace_back(
        For{number, make_int(i64, total / size), piece(number * size, size), LoopKind::Rolled},
        loc);
  if (total % size != 0) append(block, piece(make_int(i64, total / size * size), total % size));
  return block;
}

class Multiplier {
 public:
  Multiplier(const Call& call, Cpu cpu, Block prologue, Loc loc)
      : args_(call.args),
        form_(call.matrix),
        cpu_(cpu),
        prologue_(std::move(prologue)),
        loc_(std::move(loc)),
        lanes_(lanes_of(form_.accumulator, cpu)),
        words_(constant(args_[5])),
        width_(panel_width(constant(args_[4]), form_.accumulator, cpu)) {}

  int64_t count() const {
    const int64_t columns = constant(args_[4]);
    const auto in_panel = [&](int64_t width) {
      return pieces(constant(args_[3]), rows_for(width / lanes_));
    };
    return columns / width_ * in_panel(width_) +
           (columns % width_ == 0 ? 0 : in_panel(columns % width_));
  }

  Block expand() const {
    return in_pieces(
        "panel", constant(args_[4]), width_, loc_, [&](const Expr& left, int64_t columns) {
          const int64_t vectors = columns / lanes_;
          Block block;
          const std::vector<Expr> excess =
              is_biased(form_, cpu_) ? sum_bias(left, vectors, block) : std::vector<Expr>();
          append(block, in_pieces("rows", constant(args_[3]), rows_for(vectors), loc_,
                                  [&](const Expr& top, int64_t height) {
                                    return micro_kernel(top, height, left, vectors, excess);
                                  }));
          return block;
        });
  }

 private:
  /// Beside the sums, there must be room for the row of B, a word of A and a product.
  int64_t rows_for(int64_t vectors) const {
    const int64_t most = std::min((cpu_.vector_registers() - vectors - 2) / vectors, kMostRows);
    return pieces(constant(args_[3]), pieces(constant(args_[3]), most));
  }

  /// With few registers a step is so short that the loop's own instructions would count.
  Stmt repeat(const Expr& k, int64_t count, Block step) const {
    const int64_t together = cpu_.vector_registers() < 32 ? std::gcd(count, 4) : 1;
    const Expr turn = make_var("turn", i64);
    step = {{For{turn, make_int(i64, together), substitute(step, {{k, k * together + turn}}),
                 LoopKind::Unrolled},
             loc_}};
    return {For{k, make_int(i64, count / together), std::move(step), LoopKind::Rolled}, loc_};
  }

  /// `step` for each `k`, and the prologue's prefetches. If C is too large to stay in the cache,
  /// the pauses also fetch as much of its next matrix as this micro-kernel has, after the `done`
  /// elements of those before it.
  void along_k(const Expr& k, const Block& step, const Expr& done, int64_t rows, int64_t vectors,
               Block& start) const {
    int64_t steps = pieces(kProductsBetweenPauses, rows * vectors);
    while (steps < words_ && words_ % steps != 0) ++steps;
    const int64_t pauses = words_ / steps;
    if (prologue_.empty() || pauses < kFewestPauses) {
      start.insert(start.begin(), prologue_.begin(), prologue_.end());
      start.push_back(repeat(k, words_, step));
      return;
    }

    const Buffer queue = make_scratch("queue", u64, Scope::Local, {kQueueLength}, loc_);
    const Expr queued = make_load(make_scratch("queued", i64, Scope::Local, {1}, loc_), {0});
    Block fill{
        {Allocate{queue}, loc_}, {Allocate{queued->buffer}, loc_}, make_store(queued, 0, loc_)};
    append(fill, rewrite(prologue_, [&](const Stmt& stmt) -> Replacement {
             if (!is_call(stmt, Intrinsic::Prefetch)) return std::nullopt;
             return Block{make_store(make_address(queue, {queued % kQueueLength}),
                                     stmt.as<Call>()->args[0], loc_),
                          make_store(queued, queued + 1, loc_)};
           }));
    start.insert(start.begin(), fill.begin(), fill.end());

    const Expr pause = make_var("pause", i64);
    Block part;
    for (const Expr& place : {pause, pause + pauses}) {
      const Stmt fetch =
          make_call(Intrinsic::Prefetch, {make_load(queue, {place % kQueueLength})}, loc_);
      part.emplace_back(If{place < queued, {fetch}}, loc_);
    }
    if (storage(args_[0]->buffer)->bytes() > kSecondCacheBytes / 4) {
      const Expr next = cast(i64, args_[0]->args[0]) + args_[3] * args_[6] + done;
      part.push_back(
          prefetch(args_[0]->buffer, next + pause * pieces(rows * vectors * lanes_, pauses), loc_));
    }
    part.push_back(repeat(k, steps, substitute(step, {{k, pause * steps + k}})));
    start.emplace_back(For{pause, make_int(i64, pauses), std::move(part), LoopKind::Rolled}, loc_);
  }

  Expr zero() const { return splat(make_zero(form_.accumulator), lanes_); }

  /// The address of a new register.
  Expr allocate(const Expr& value, Block& block) const {
    BufferNode node = *make_scratch("sum", form_.accumulator, Scope::Local, {1}, loc_);
    node.type = value.type();
    Expr address = make_expr(Op::Address, node.type, {0}, std::make_shared<BufferNode>(node));
    append(block, {{Allocate{address->buffer}, loc_}, {Store{address, value}, loc_}});
    return address;
  }

  Stmt add_product(const Expr& sum, const Expr& a, const Expr& b) const {
    const Expr old = load_of(sum);
    const Type type = old.type();
    Expr result;
    if (form_.a.bits < 32) {
      const Op of_bytes = cpu_.is_x86() ? Op::DotU8I8 : Op::DotI8;
      result =
          make_expr(form_.a.bits == 8 ? of_bytes : (form_.a == bf16 ? Op::DotBf16 : Op::DotI16),
                    type, {old, a, b});
    } else if (type.is_float() && cpu_.variant != Cpu::Scalar) {
      result = make_expr(Op::Fma, type, {a, b, old});
    } else {
      result = operate(Op::Add, old, operate(Op::Mul, a, b));
    }
    return {Store{sum, result}, loc_};
  }

  std::vector<Expr> row_of_b(const Expr& left, const Expr& k, int64_t vectors, Block& block) const {
    std::vector<Expr> row;
    for (int64_t v = 0; v < vectors; ++v) {
      const Expr distance = left * round_up(words_, lanes_) + k * width_ + v * lanes_;
      row.push_back(bind_new("b", vector_at(Op::Load, args_[2], distance, lanes_), block, loc_));
    }
    return row;
  }

  /// What the 128 in each byte of A adds to every row.
  std::vector<Expr> sum_bias(const Expr& left, int64_t vectors, Block& block) const {
    const Expr k = make_var("k", i64);
    Block step;
    std::vector<Expr> sums;
    for (const Expr& b : row_of_b(left, k, vectors, step)) {
      sums.push_back(allocate(zero(), block));
      step.push_back(add_product(sums.back(), splat(make_int(u32, 0x80808080), lanes_), b));
    }
    block.emplace_back(For{k, make_int(i64, words_), std::move(step), LoopKind::Rolled}, loc_);
    return sums;
  }

  Block micro_kernel(const Expr& top, int64_t rows, const Expr& left, int64_t vectors,
                     const std::vector<Expr>& excess) const {
    const Expr k = make_var("k", i64);
    Block start{make_call(Intrinsic::FreeRegisters, {}, loc_)};
    Block step;
    Block end;
    const std::vector<Expr> b = row_of_b(left, k, vectors, step);
    for (int64_t row = 0; row < rows; ++row) {
      const Expr word = vector_at(Op::Load, args_[1], (top + row) * args_[7] + k * args_[8], 1);
      const Expr a = bind_new("a", splat(word, lanes_), step, loc_);
      for (int64_t v = 0; v < vectors; ++v) {
        const Expr distance = (top + row) * args_[6] + left + v * lanes_;
        Expr old = vector_at(Op::Load, args_[0], distance, lanes_);
        old = fold(Op::Select, old.type(), {args_[9], zero(), old});
        const Expr sum =
            allocate(excess.empty() ? old : operate(Op::Sub, old, load_of(excess[v])), start);
        step.push_back(add_product(sum, a, b[v]));
        end.emplace_back(Store{vector_at(Op::Address, args_[0], distance, lanes_), load_of(sum)},
                         loc_);
      }
    }
    along_k(k, step, left * args_[3] + top * (vectors * lanes_), rows, vectors, start);
    append(start, end);
    return start;
  }

  const std::vector<Expr>& args_;
  const MatrixForm& form_;
  Cpu cpu_;
  Block prologue_;  ///< Runs before each micro-kernel.
  Loc loc_;
  int lanes_;
  int64_t words_;
  int64_t width_;
};

/// Each round exchanges one bit of the row's number with that bit of the lane's.
Block transpose(const Call& call, Cpu cpu, const Loc& loc) {
  const int lanes = lanes_of(call.args[0]->buffer->type, cpu);
  Block block;
  std::vector<Expr> rows;
  for (int i = 0; i < lanes; ++i)
    rows.push_back(
        bind_new("row", vector_at(Op::Load, call.args[2], i * call.args[3], lanes), block, loc));
  for (int bit = 1; bit < lanes; bit *= 2) {
    for (int i = 0; i < lanes; ++i) {
      if ((i & bit) != 0) continue;
      const Expr upper = rows[i];
      const Expr lower = rows[i + bit];
      const auto first = [&](int lane) { return (lane & bit) == 0 ? lane : lanes + lane - bit; };
      rows[i] = bind_new("row", shuffle(upper, lower, first), block, loc);
      rows[i + bit] = bind_new(
          "row", shuffle(upper, lower, [&](int lane) { return first(lane) + bit; }), block, loc);
    }
  }
  for (int i = 0; i < lanes; ++i)
    block.emplace_back(
        Store{vector_at(Op::Address, call.args[0], i * call.args[1], lanes), rows[i]}, loc);
  return block;
}

Block expand(const Block& block, const Block& prologue, Cpu cpu) {
  Block result;
  for (const Stmt& stmt : block) {
    if (const auto* together = stmt.as<Parallel>()) {
      Block longer = prologue;
      longer.insert(longer.end(), together->body.begin(), together->body.end() - 1);
      append(result, expand({together->body.back()}, longer, cpu));
    } else if (is_call(stmt, Intrinsic::Multiply)) {
      append(result, Multiplier(*stmt.as<Call>(), cpu, prologue, stmt.loc()).expand());
    } else if (is_call(stmt, Intrinsic::Transpose)) {
      append(result, transpose(*stmt.as<Call>(), cpu, stmt.loc()));
    } else {
      result.push_back(
          map_blocks(stmt, [&](const Block& inner) { return expand(inner, {}, cpu); }));
    }
  }
  return result;
}

}  // namespace

int64_t micro_kernels_in(const Call& multiply, Cpu cpu) {
  return Multiplier(multiply, cpu, {}, Loc::unknown()).count();
}

Block expand_micro_kernels(const Block& body, Cpu cpu) { return expand(body, {}, cpu); }

}  // namespace tilewright::cpu
