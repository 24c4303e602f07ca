// Statements. One IR has two levels: a tile program holds the collective operations (`Parallel`,
// `Gemm`, `Reduce`), and lowering replaces them by what each thread does.
#pragma once

#include <variant>

#include "expr/node.h"
#include "ir/intrinsic.h"

namespace tilewright {

struct Layout;
struct ThreadMap;
struct StmtNode;

class Stmt {
 public:
  template <class Kind>
  Stmt(Kind kind, const Loc& loc);

  /// Null if the statement is of another kind.
  template <class Kind>
  const Kind* as() const;
  const Loc& loc() const;
  const StmtNode* get() const { return node_.get(); }
  const StmtNode* operator->() const { return node_.get(); }

 private:
  std::shared_ptr<const StmtNode> node_;
};

/// Statements in order. What one of them binds or allocates lives until the block ends.
using Block = std::vector<Stmt>;

/// Consecutive threads of a block, by linear index.
struct ThreadRange {
  int begin = 0;
  int count = 0;

  int end() const { return begin + count; }
  bool whole(int unit) const { return begin % unit == 0 && count % unit == 0; }
  bool contains(ThreadRange other) const { return begin <= other.begin && other.end() <= end(); }
  friend bool operator==(ThreadRange, ThreadRange) = default;
};

/// A box in a buffer.
struct Region {
  Expr corner;                ///< An `Op::Address`.
  std::vector<Expr> extents;  ///< One for each dimension of the buffer.

  const Buffer& buffer() const { return corner->buffer; }
  /// The dimensions whose extent is not the constant 1, padded from the right to `at_least`.
  std::vector<int> axes(int at_least = 0) const;
  /// The address that lies `steps[i]` from the corner along `along[i]`.
  Expr at(const std::vector<int>& along, std::span<const Expr> steps) const;
  bool is_whole() const;
};

Region whole(const Buffer& buffer);

struct Let {
  Expr var;
  Expr value;
  bool opaque = false;  ///< The value is never put in the variable's place.
};

/// Starts the life of a fragment or a local buffer, with undefined contents. Shared buffers need
/// none: they live as long as the block.
struct Allocate {
  Buffer buffer;
};

/// `value` has the buffer's type, or once lowered may pack several consecutive elements.
/// Until lowering, a global access out of bounds in any dimension reads zero or does nothing.
struct Store {
  Expr target;  ///< An `Op::Address`.
  Expr value;
};

struct Call {
  Intrinsic intrinsic;
  std::vector<Expr> args;
  Expr result;  ///< The variable that it binds, if any.
  std::string text;
  MatrixForm matrix;
  Eviction eviction = Eviction::Normal;
  bool by_hand = false;    ///< Of a TMA copy: the program orders it, so no barrier need.
  uint64_t read_only = 0;  ///< Of a foreign call: a bit for each address that it only reads.
};

struct If {
  Expr condition;
  Block then_body;
  Block else_body;
};

enum class LoopKind : uint8_t {
  Serial,
  Rolled,  ///< Not to be unrolled.
  Unrolled,
  Vectorized,
  Pipelined,
  Tiles,  ///< Each trip does the work of one block of the program's grid.
  /// Its trips may run in any order. Two of them meet only by adding to one element, or the like.
  Unordered,
};

/// `var` counts from 0 to `extent`, which is evaluated once. In order is right for every kind.
struct For {
  Expr var;
  Expr extent;
  Block body;
  LoopKind kind = LoopKind::Serial;
  int stages = 0;
};

struct While {
  Expr condition;
  Block body;
};

/// Leaves the innermost loop, or goes on to its next trip. A `Parallel` cannot be left.
struct Jump {
  bool leaves;
};

/// Only `threads` run the body, and the collective operations and barriers in it involve them
/// alone. Roles with no thread in common run concurrently.
struct Role {
  ThreadRange threads;
  Block body;
};

/// What a thread does for one lowered collective operation. No barrier goes inside.
struct Share {
  Block body;
  bool async = false;  ///< Its copies to shared memory may be left to a later `CopyWait`.
};

/// How a `Parallel` that is a copy says that it has finished.
enum class Completion : uint8_t {
  InOrder,    ///< Before the next statement that depends on it.
  CopyGroup,  ///< As `CopyAsync` does.
  Barrier,    ///< By TMA, counting its bytes on `Parallel::barrier`.
  // Those that programs ask for. Where TMA cannot do the copy, it ends before the next statement.
  OwnGroup,    ///< As `CopyGroup`. Unless a layout is given, threads take 16 bytes each in turn.
  OwnBarrier,  ///< One thread tells `Parallel::barrier` to expect the bytes, and starts TMA.
  StoreGroup,  ///< One thread starts a TMA store, and closes a group.
};

/// Runs the body once for each index in `extents`, in any order, shared among the threads. Copies,
/// fills and atomics on tiles are such loops.
struct Parallel {
  std::vector<Expr> vars;
  std::vector<Expr> extents;
  Block body;
  Completion completion = Completion::InOrder;
  Expr barrier;
  bool allow_tma = true;
  bool is_tile_operation = false;  ///< All threads must agree on the regions that it names.
  /// Which thread runs which iteration. Without one, lowering deals them out as it likes.
  std::shared_ptr<const Layout> layout;
  /// The program's own choice of that. Iterations that share a thread may then depend on each
  /// other.
  std::shared_ptr<const ThreadMap> given;
  Expr multicast;  ///< With `OwnBarrier`: the ranks of the blocks that all make this same copy.
  Eviction eviction = Eviction::Normal;
};

enum class WarpPolicy : uint8_t { Square, FullRow, FullCol };

/// How the tensor cores do a gemm.
struct GemmPlan {
  enum Unit : uint8_t { None, Mma, Wgmma };
  Unit unit = None;
  int warps_m = 1;
  int warps_n = 1;
  int n = 8;             ///< Of one instruction.
  bool promote = false;  ///< The products are summed apart, then added to the accumulator.
  bool woven = false;    ///< Four instructions take a column each in turn: see `column_of`.
};

/// `c += op(a) * op(b)`, or `c = ...` if `clear`. Each region's matrix is its `axes(2)`.
struct Gemm {
  Region a, b, c;
  bool transpose_a = false;
  bool transpose_b = false;
  Expr clear = false;
  WarpPolicy policy = WarpPolicy::Square;
  GemmPlan plan;
  bool async = false;  ///< It closes a group and does not wait: a `GemmWait` must follow.
  /// It must use the registers of the gemm before, even if it ignores their values.
  bool in_place = false;

  int64_t m() const { return constant(c.extents[c.axes(2)[0]]); }
  int64_t n() const { return constant(c.extents[c.axes(2)[1]]); }
  int64_t k() const { return constant(a.extents[a.axes(2)[transpose_a ? 0 : 1]]); }
  /// The addresses of op(a)[m, k], op(b)[k, n] and c[m, n].
  Expr a_at(const Expr& m, const Expr& k) const;
  Expr b_at(const Expr& k, const Expr& n) const;
  Expr c_at(const Expr& m, const Expr& n) const;
};

enum class Reduction : uint8_t { Sum, Max, Min, AbsSum, AbsMax, BitAnd, BitOr, BitXor };

Expr identity(Reduction kind, Type type);

/// Combines `source` along `axis`, in the type of `result`, which has the source's other elements
/// in row-major order. Both are whole fragments. Unless `clear`, the old result takes part once.
/// A local source is combined across the threads instead, element by element.
struct Reduce {
  Buffer source;
  Buffer result;
  int axis;
  Reduction kind;
  bool clear = true;
  bool propagate_nan = false;

  Expr identity() const { return tilewright::identity(kind, result->type); }
  /// What an element of the source contributes.
  Expr term(const Expr& element) const;
  Expr combine(const Expr& a, const Expr& b) const;
};

struct StmtNode {
  std::variant<Let, Allocate, Store, Call, If, For, While, Jump, Role, Share, Parallel, Gemm,
               Reduce>
      kind;
  Loc loc;
};

template <class Kind>
Stmt::Stmt(Kind kind, const Loc& loc) : node_(new StmtNode{std::move(kind), loc}) {}

template <class Kind>
const Kind* Stmt::as() const {
  return std::get_if<Kind>(&node_->kind);
}

inline const Loc& Stmt::loc() const { return node_->loc; }

Stmt make_call(Intrinsic intrinsic, std::vector<Expr> args, const Loc& loc, Expr result = {});
/// Casts `value` to the type of the element.
Stmt make_store(const Expr& access, const Expr& value, const Loc& loc);
/// A loop for each variable, the first outermost.
Block serial_nest(const std::vector<Expr>& vars, const std::vector<Expr>& extents, Block body,
                  LoopKind kind, const Loc& loc);
void append(Block& block, const Block& more);

}  // namespace tilewright
