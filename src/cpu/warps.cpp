#include "cpu/warps.h"

#include "support/integers.h"

namespace tilewright::cpu {
namespace {

/// The element `steps` past the one that `access` names, in its storage read as an array of `type`.
Expr element_after(const Expr& access, Type type, const Expr& steps) {
  const Buffer& buffer = access->buffer;
  const Buffer flat = make_view(buffer, buffer->name, type,
                                {storage(buffer)->bytes() * 8 / type.total_bits()}, buffer->loc);
  const Expr position = cast(i32, flatten(indices(access), buffer->shape));
  return make_load(flat, {position * buffer->type.total_bits() / type.total_bits() + steps});
}

class Expander {
 public:
  Expander(const Call& call, const Place& place, int threads, Loc loc)
      : call_(call),
        args_(call.args),
        threads_(place.threads),
        thread_(place.thread),
        lane_(thread_ % kWarpSize),
        first_(thread_ - lane_),
        padded_(round_up(threads, kWarpSize)),
        loc_(std::move(loc)) {}

  Replacement expand() {
    using enum Intrinsic;
    switch (call_.intrinsic) {
      case ShuffleIndex:
      case ShuffleXor:
      case ShuffleUp:
      case ShuffleDown: shuffle(); break;
      case Ballot:
      case Match: vote(); break;
      case WarpReduce: reduce(); break;
      case BarrierAny: vote_in_block(); break;
      case Elect: give(lane_ == 0 || thread_ == threads_.begin); break;
      case LoadMatrix: load_matrices(); break;
      case StoreMatrix: store_matrices(); break;
      case Mma: multiply(); break;
      case CopyAsync: copy(); break;
      case CopyCommit:
      case CopyWait:
      case CopyArrive:
      case GemmWait:
      case WgmmaFence:
      case WgmmaCommit:
      case WgmmaWait:
      case TmaCommit:
      case TmaWait:
      case TmaWaitRead:
      case BarrierAddBytes:
      case FenceProxy:
      case FenceBarrierInit:
      case GrowRegisters:
      case ShrinkRegisters:
      case PinRegisters:
      case AwaitPrevious:
      case RereadThread:
      case AllowNext: break;
      default: return std::nullopt;
    }
    return std::move(block_);
  }

 private:
  /// A row for each thread.
  Buffer board(const char* name, Type type, int64_t columns = 1) const {
    return make_scratch(name, type, Scope::Shared, {padded_, columns}, loc_);
  }
  void store(const Expr& target, const Expr& value) {
    block_.push_back(make_store(target, value, loc_));
  }
  void sync() { block_.push_back(make_call(Intrinsic::SyncWarp, {-1}, loc_)); }
  void give(const Expr& value) {
    if (call_.result.defined())
      block_.emplace_back(Let{call_.result, cast(call_.result.type(), value)}, loc_);
  }
  void repeat(int64_t count, FunctionRef<Stmt(const Expr&)> body) {
    const Expr i = make_var("i");
    block_.emplace_back(For{i, count, {body(i)}, LoopKind::Unordered}, loc_);
  }
  /// Folds `count` terms into `start`.
  Expr fold_up(const Expr& start, int64_t count, FunctionRef<Expr(const Expr&, const Expr&)> step) {
    Expr total = make_load(make_scratch("total", start.type(), Scope::Local, {1}, loc_), {0});
    block_.emplace_back(Allocate{total->buffer}, loc_);
    store(total, start);
    repeat(count, [&](const Expr& i) { return make_store(total, step(total, i), loc_); });
    return total;
  }
  /// Likewise over the threads of the warp, but once for all of them.
  Expr fold_each_warp(const Expr& start, FunctionRef<Expr(const Expr&, const Expr&)> step) {
    const Buffer totals = board("totals", start.type());
    const Expr warp = make_var("warp");
    Block ahead = std::exchange(block_, {});
    const Expr total = fold_up(start, kWarpSize, [&](const Expr& so_far, const Expr& lane) {
      return step(so_far, warp * kWarpSize + lane);
    });
    store(make_address(totals, {warp, 0}), total);
    ahead.emplace_back(Parallel{{warp}, {padded_ / kWarpSize}, std::move(block_)}, loc_);
    block_ = std::move(ahead);
    return make_load(totals, {thread_ / kWarpSize, 0});
  }
  /// It keeps `blank` for each thread that does not come by, as one that has left.
  Buffer cleared_board(const char* name, const Expr& blank = 0) {
    Buffer cleared = board(name, blank.type());
    const Expr i = make_var("i");
    const Stmt clear = make_store(make_address(cleared, {i, 0}), blank, loc_);
    block_.emplace_back(Parallel{{i}, {padded_}, {clear}}, loc_);
    return cleared;
  }

  /// A source beyond the lane's own segment gives the lane's own value.
  void shuffle() {
    const Buffer values = board("shuffled", args_[0].type());
    store(make_address(values, {thread_, 0}), args_[0]);
    sync();
    const Expr operand = cast(i32, args_[1]) & (kWarpSize - 1);
    const Expr width = cast(i32, args_[2]);
    const Expr start = lane_ / width * width;
    Expr source = start + operand % width;
    if (call_.intrinsic == Intrinsic::ShuffleUp) {
      source = select(lane_ - operand >= start, lane_ - operand, lane_);
    } else if (call_.intrinsic != Intrinsic::ShuffleIndex) {
      source = call_.intrinsic == Intrinsic::ShuffleXor ? lane_ ^ operand : lane_ + operand;
      source = select(source < start + width, source, lane_);
    }
    give(make_load(values, {first_ + source, 0}));
  }

  void vote() {
    const bool matches = call_.intrinsic == Intrinsic::Match;
    const Type bits{Type::UInt, static_cast<uint8_t>(args_[0].type().total_bits())};
    const Buffer ayes = cleared_board("ayes");
    const Buffer values = board("values", bits);
    store(make_address(ayes, {thread_, 0}), matches ? true : args_[0]);
    if (matches) store(make_address(values, {thread_, 0}), reinterpret(bits, args_[0]));
    sync();
    give(args_[1] & fold_up(make_zero(u32), kWarpSize, [&](const Expr& total, const Expr& other) {
           const Expr agrees =
               make_load(values, {first_ + other, 0}) == make_load(values, {thread_, 0});
           const Expr aye = cast(u32, make_load(ayes, {first_ + other, 0}));
           return total | (matches ? aye & cast(u32, agrees) : aye) << other;
         }));
  }

  void reduce() {
    const Reduce operation{.kind = static_cast<Reduction>(constant(args_[1]))};
    const Expr blank = identity(operation.kind, args_[0].type());
    const Buffer terms = cleared_board("terms", blank);
    store(make_address(terms, {thread_, 0}), args_[0]);
    sync();
    give(fold_each_warp(blank, [&](const Expr& total, const Expr& thread) {
      return operation.combine(total, make_load(terms, {thread, 0}));
    }));
  }

  void vote_in_block() {
    const Buffer ayes = cleared_board("ayes");
    store(make_address(ayes, {thread_, 0}), args_[2]);
    sync();
    give(fold_up(0, padded_, [&](const Expr& total, const Expr& other) {
      return total | make_load(ayes, {other, 0});
    }));
  }

  /// PTX, "ldmatrix": lane `8 * matrix + r` names row `r`. This is where half `i` of the registers
  /// lies, among the rows that the threads name.
  Expr in_rows(const Buffer& rows, const Expr& i) const {
    Expr row = lane_ / 4;
    Expr column = lane_ % 4 * 2 + i % 2;
    if (!is_const(args_[3], 0)) std::swap(row, column);
    return make_load(rows, {first_ + i / 2 * 8 + row, column});
  }

  void move_rows(const Buffer& rows, bool loads) {
    const Expr i = make_var("i");
    const Expr held = make_load(rows, {thread_, i});
    const Expr named = element_after(args_[1], u16, i);
    const Stmt move = loads ? make_store(held, named, loc_) : make_store(named, held, loc_);
    block_.emplace_back(If{lane_ < 8 * args_[2], {{For{i, 8, {move}, LoopKind::Unordered}, loc_}}},
                        loc_);
  }

  void load_matrices() {
    const Buffer rows = board("rows", u16, 8);
    move_rows(rows, true);
    sync();
    repeat(2 * constant(args_[2]), [&](const Expr& i) {
      return make_store(element_after(args_[0], u16, i), in_rows(rows, i), loc_);
    });
  }

  void store_matrices() {
    const Buffer rows = board("rows", u16, 8);
    repeat(2 * constant(args_[2]), [&](const Expr& i) {
      return make_store(in_rows(rows, i), element_after(args_[0], u16, i), loc_);
    });
    sync();
    move_rows(rows, false);
  }

  /// PTX, "Matrix Fragments for mma.m16n8k16", which holds for every type when K is counted in
  /// words. A warp uses the first 16 of its rows for A, and the first 8 for B.
  void multiply() {
    const MatrixForm& form = call_.matrix;
    const Type sum = form.accumulator == i32 ? i32 : f32;
    const int per_word = 32 / form.a.bits;
    const Expr group = first_ + lane_ / 4;
    const auto publish = [&](const Expr& registers, Type type, int halves) {
      Buffer lines = board(halves == 2 ? "a_rows" : "b_columns", sum, int64_t{8} * per_word);
      repeat(int64_t{2} * halves * per_word, [&](const Expr& i) {
        const Expr word = i / per_word;
        const Expr k = (word / halves * 4 + lane_ % 4) * per_word + i % per_word;
        return make_store(make_address(lines, {group + word % halves * 8, k}),
                          element_after(registers, type, i), loc_);
      });
      return lines;
    };
    const Buffer a = publish(args_[1], form.a, 2);
    const Buffer b = publish(args_[2], form.b, 1);
    sync();
    for (int i = 0; i < 4; ++i) {
      const Expr c = element_after(args_[0], form.accumulator, i);
      store(c, fold_up(cast(sum, c), int64_t{8} * per_word, [&](const Expr& total, const Expr& k) {
              return total + make_load(a, {group + i / 2 * 8, k}) *
                                 make_load(b, {first_ + lane_ % 4 * 2 + i % 2, k});
            }));
    }
  }

  void copy() {
    const Buffer& tensor = args_[1]->buffer;
    const int64_t count = constant(args_[2]) * 8 / tensor->type.total_bits();
    repeat(count, [&](const Expr& i) {
      std::vector<Expr> index = args_[1]->args;
      index.back() = index.back() + i;
      const Expr value = select(args_[3], make_load(tensor, index), make_zero(tensor->type));
      return make_store(element_after(args_[0], tensor->type, i), value, loc_);
    });
  }

  const Call& call_;
  const std::vector<Expr>& args_;
  ThreadRange threads_;
  Expr thread_, lane_;
  Expr first_;  ///< The first thread of the warp.
  int64_t padded_;
  Loc loc_;
  Block block_;
};

}  // namespace

Block expand_instructions(const Block& body, const Context& context) {
  return rewrite(body, context.top, [&](const Stmt& stmt, const Place& place) -> Replacement {
    if (const auto* call = stmt.as<Call>())
      return Expander(*call, place, context.threads, stmt.loc()).expand();
    if (stmt.as<Parallel>() == nullptr) return std::nullopt;
    Parallel loop = *stmt.as<Parallel>();
    loop.barrier = loop.multicast = {};
    return Block{{std::move(loop), stmt.loc()}};
  });
}

}  // namespace tilewright::cpu
