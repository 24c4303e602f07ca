// The tile language in C++. It spells the same operations as TileLang, over the same builder.
//
// The code that builds a kernel runs once and records what the kernel will do. Plain `int`, `if`
// and `for` act while it is built; `Expr`, `when` and the ranges below act when it runs. The body
// of a range-for over one of those ranges runs once, and must run to its end.
#pragma once

#include <array>
#include <concepts>
#include <iterator>
#include <utility>
#include <vector>

#include "tilewright/error.h"
#include "tilewright/expr.h"

namespace tilewright {

struct BufferNode;
struct Operand;
struct Program;

inline namespace language {

// Buffers

/// One element. As an `Expr` it is read by the statement that uses it; assigning to it stores, with
/// a cast. `let` keeps the value that it has now.
class Element : public Expr {
 public:
  Element(const Expr& load, const Loc& loc) : Expr(load), loc_(loc) {}
  Element(const Element&) = default;

  void operator=(const Expr& value) const;
  void operator=(const Element& value) const { *this = Expr(value); }
  void operator+=(const Expr& value) const { *this = *this + value; }
  void operator-=(const Expr& value) const { *this = *this - value; }
  void operator*=(const Expr& value) const { *this = *this * value; }
  void operator/=(const Expr& value) const { *this = *this / value; }

 private:
  Loc loc_;
};

/// The indices from `low` up to `high`. An end that is left out is the buffer's.
struct Slice {
  Expr low;
  Expr high;
};
inline const Slice all;

/// The first of several operands. It notes the caller's line, which cannot follow a variadic list.
template <class Value>
struct Leading {
  template <std::convertible_to<Value> Given>
  Leading(const Given& value, const Loc& loc = {}) : value(value), loc(loc) {}

  Value value;
  Loc loc;
};

struct Index {
  template <std::convertible_to<Expr> Given>
  Index(const Given& index) : range{index, {}} {}
  Index(const Slice& slice) : range(slice), is_slice(true) {}

  Slice range;
  bool is_slice = false;
};

class Tile;

/// What a tile operation takes: a whole buffer, a region, or a point. A point is the corner of a
/// region shaped like the other operand.
class Part {
 public:
  Part(const Tile& whole);
  Part(const Element& point);
  Part(const Tile& of, const std::vector<Index>& index, const Loc& loc);
  const Operand& operand() const { return *operand_; }

 private:
  std::shared_ptr<const Operand> operand_;
};

/// A handle to a buffer. Outside a global buffer, reads give zero and writes are dropped.
class Tile {
 public:
  explicit Tile(std::shared_ptr<const BufferNode> buffer) : buffer_(std::move(buffer)) {}

  template <class... Rest>
  Element operator()(const Leading<Expr>& first, const Rest&... rest) const {
    return element({first.value, Expr(rest)...}, first.loc);
  }
  /// A point, or a region if any index is a `Slice`: `q.at(batch, Slice{row, row + 64}, head,
  /// all)`.
  template <class... Rest>
  Part at(const Leading<Index>& first, const Rest&... rest) const {
    return {*this, {first.value, Index(rest)...}, first.loc};
  }
  /// An alias of the same row-major bits.
  Tile view(Type type, std::vector<Expr> shape, const Loc& loc = {}) const;

  Type type() const;
  const std::vector<Expr>& shape() const;
  const std::shared_ptr<const BufferNode>& buffer() const { return buffer_; }

 private:
  Element element(std::vector<Expr> index, const Loc& loc) const;

  std::shared_ptr<const BufferNode> buffer_;
};

/// A buffer in global memory.
using Tensor = Tile;

/// One for each block, in shared memory. Barriers between its accesses are implicit.
Tile shared(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
/// One for each block, spread over the registers of its threads.
Tile fragment(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
/// One for each thread.
Tile local(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
/// The tensor at an address that is a multiple of 16. Its shape is known before the launch.
Tensor tensor_at(std::string name, const Expr& address, Type type, std::vector<Expr> shape,
                 std::vector<Expr> strides = {}, const Loc& loc = {});
/// A mutable scalar of each thread.
Element var(std::string name, Type type, const Expr& initial = 0, const Loc& loc = {});
/// Evaluates `value` here, once.
Expr let(std::string name, const Expr& value, const Loc& loc = {});

// Kernels

/// A finished tile program, which `compile` takes.
class Kernel {
 public:
  explicit Kernel(std::shared_ptr<const Program> program) : program_(std::move(program)) {}
  operator const Program&() const { return *program_; }
  std::string str() const;

 private:
  std::shared_ptr<const Program> program_;
};

struct KernelOptions {
  bool fast_math = false;         ///< Allows approximate division and transcendentals.
  bool implicit_barriers = true;  ///< Without them, the kernel synchronises by hand.
  bool portable_math = false;     ///< A GPU gives the CPU's bits for `exp` and its kin.
};

/// From its construction until `finish`, it records the statements that this thread makes.
class KernelBuilder {
 public:
  explicit KernelBuilder(std::string name, KernelOptions options = {}, const Loc& loc = {});
  ~KernelBuilder();

  /// A size that each call binds from the shapes and strides of its tensors.
  Expr dynamic(std::string name, Type type = i32) const;

  /// Calls give the parameters in the order of these declarations. An input may be updated in
  /// place. Its strides count elements; none means row-major.
  Tensor input(std::string name, Type type, std::vector<Expr> shape, std::vector<Expr> strides = {},
               const Loc& loc = {});
  Tensor output(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
  Expr scalar(std::string name, Type type, const Loc& loc = {});
  /// An address, for `tensor_at`. A call gives a number, or a tensor.
  Expr pointer(std::string name, const Loc& loc = {});

  /// Scratch that the launches of one call share.
  Tensor workspace(std::string name, Type type, std::vector<Expr> shape, const Loc& loc = {});
  Tensor cleared_workspace(std::string name, Type type, std::vector<Expr> shape,
                           const Loc& loc = {});

  Kernel finish();

  struct Recording;

 private:
  std::unique_ptr<Recording> recording_;
};

// Control flow

/// An open launch, loop or branch, as a range with one item.
class OpenScope {
 public:
  OpenScope(const OpenScope&) = delete;
  ~OpenScope();

 protected:
  OpenScope(bool may_have_else, const Loc& loc) : may_have_else_(may_have_else), loc_(loc) {}
  void close();
  bool open_ = true;

 private:
  bool may_have_else_;
  Loc loc_;
};

template <class Item>
class [[nodiscard]] Once : OpenScope {
 public:
  Once(Item item, const Loc& loc, bool may_have_else = false)
      : OpenScope(may_have_else, loc), item_(std::move(item)) {}

  struct Iterator {
    Once* range;
    const Item& operator*() const { return range->item_; }
    void operator++() { range->close(); }
    bool operator==(std::default_sentinel_t) const { return !range->open_; }
  };
  Iterator begin() { return {this}; }
  std::default_sentinel_t end() const { return {}; }

 private:
  Item item_;
};

/// The item of a range that has no index: `for (Taken _ : when(i < n))`.
struct [[maybe_unused]] Taken {};

/// One index is an `Expr`, and several are for a structured binding.
template <size_t N>
using Indices = std::conditional_t<N == 1, Expr, std::array<Expr, N>>;

struct GridOptions {
  int threads = 128;
  std::array<int, 3> cluster{1, 1, 1};  ///< Each extent of the grid must be a multiple of its own.
  int min_blocks = 0;  ///< A hint: leave registers for so many on a multiprocessor.
};

namespace detail {

std::vector<Expr> open_grid(std::vector<Expr> extents, const GridOptions& options, const Loc& loc);
std::vector<Expr> open_parallel(std::vector<Expr> extents, const Loc& loc);

template <size_t... I>
Once<Indices<sizeof...(I)>> once(const std::vector<Expr>& indices, const Loc& loc,
                                 std::index_sequence<I...>) {
  return {Indices<sizeof...(I)>{indices[I]...}, loc};
}

}  // namespace detail

/// A launch. Every thread of each block runs the body, and they share the work of tile operations.
template <size_t N>
Once<Indices<N>> grid(const Expr (&extents)[N], GridOptions options = {}, const Loc& loc = {}) {
  return detail::once(detail::open_grid(std::vector(extents, extents + N), options, loc), loc,
                      std::make_index_sequence<N>());
}

/// The threads share the iterations, each of which runs once, in any order.
template <class... Rest>
Once<Indices<1 + sizeof...(Rest)>> parallel(const Leading<Expr>& first, const Rest&... rest) {
  return detail::once(detail::open_parallel({first.value, Expr(rest)...}, first.loc), first.loc,
                      std::make_index_sequence<1 + sizeof...(Rest)>());
}

struct PipelineOptions {
  int stages = 2;
};

Once<Expr> serial(const Expr& trips, const Loc& loc = {});
Once<Expr> serial(const Expr& start, const Expr& stop, const Expr& step, const Loc& loc = {});
Once<Expr> unrolled(const Expr& trips, const Loc& loc = {});
Once<Expr> vectorized(const Expr& trips, const Loc& loc = {});
/// A serial loop whose loads may run `stages` trips ahead.
Once<Expr> pipelined(const Expr& trips, PipelineOptions options = {}, const Loc& loc = {});
/// The elements that `condition` reads are read again before each trip.
Once<Taken> repeat_while(const Expr& condition, const Loc& loc = {});
Once<Taken> when(const Expr& condition, const Loc& loc = {});
/// The other side of the `when` that has just ended.
Once<Taken> otherwise(const Loc& loc = {});
void break_loop(const Loc& loc = {});
void continue_loop(const Loc& loc = {});

// Tile operations

/// Casts to the type of `to`. Dimensions of extent 1 are dropped from both sides.
void copy(const Part& from, const Part& to, const Loc& loc = {});
void fill(const Part& target, const Expr& value, const Loc& loc = {});
void clear(const Part& target, const Loc& loc = {});
void transpose(const Part& from, const Part& to, const Loc& loc = {});

struct GemmOptions {
  /// A hint: how the warps divide the accumulator.
  enum Warps : uint8_t { Square, ByRows, ByColumns };

  bool transpose_a = false;
  bool transpose_b = false;
  Expr clear = false;
  Warps warps = Square;
  bool async = false;  ///< It only starts, and closes a group for `wait_for_gemms` to count.
};

/// `c += a * b`, or `c = a * b` where `clear` holds. `c` is a fragment.
void gemm(const Part& a, const Part& b, const Part& c, const GemmOptions& options = {},
          const Loc& loc = {});

struct ReduceOptions {
  int axis = -1;
  bool clear = true;  ///< If not, the old result takes part once.
  bool propagate_nan = false;
};

void reduce_sum(const Part& from, const Part& to, ReduceOptions options = {}, const Loc& loc = {});
void reduce_max(const Part& from, const Part& to, ReduceOptions options = {}, const Loc& loc = {});
void reduce_min(const Part& from, const Part& to, ReduceOptions options = {}, const Loc& loc = {});
void reduce_absmax(const Part& from, const Part& to, ReduceOptions options = {},
                   const Loc& loc = {});

struct ScanOptions {
  int axis = 0;
  bool reverse = false;
};

/// Each element of `to` combines those of `from` up to its own. They may be the same.
void cumsum(const Part& from, const Part& to, ScanOptions options = {}, const Loc& loc = {});
void cummax(const Part& from, const Part& to, ScanOptions options = {}, const Loc& loc = {});

enum class Combine : uint8_t { Sum, Max, Min };

/// A fragment that the iterations of parallel loops may update, as in `r(i) += x`, from a `fill` of
/// it until `finalize`.
Tile reducer(std::string name, Type type, std::vector<Expr> shape, Combine by = Combine::Sum,
             const Loc& loc = {});
void finalize(const Tile& reducer, const Loc& loc = {});

/// Relaxed atomics. On an element they give its old value.
Expr atomic_add(const Element& target, const Expr& value, const Loc& loc = {});
Expr atomic_max(const Element& target, const Expr& value, const Loc& loc = {});
Expr atomic_min(const Element& target, const Expr& value, const Loc& loc = {});
void atomic_add_tile(const Part& target, const Part& values, const Loc& loc = {});

// Thread-level code

Expr thread_index(const Loc& loc = {});
void sync_threads(const Loc& loc = {});
/// Barrier `id`, which `threads` threads must reach.
void sync_threads(const Expr& id, int threads, const Loc& loc = {});
void sync_warp(const Loc& loc = {});
/// Over all the blocks, which must fit on the device at once.
void sync_grid(const Loc& loc = {});
void exit_thread(const Loc& loc = {});

/// All 32 lanes of the warp take part.
Expr shuffle(const Expr& value, const Expr& lane, const Loc& loc = {});
Expr shuffle_xor(const Expr& value, const Expr& mask, const Loc& loc = {});
Expr shuffle_up(const Expr& value, const Expr& distance, const Loc& loc = {});
Expr shuffle_down(const Expr& value, const Expr& distance, const Loc& loc = {});
Expr warp_sum(const Expr& value, const Loc& loc = {});
Expr warp_max(const Expr& value, const Loc& loc = {});
Expr warp_min(const Expr& value, const Loc& loc = {});

/// A promise, which lets the compiler drop checks.
void assume(const Expr& condition, const Loc& loc = {});
/// Stops the kernel if the condition is false; outside a launch, refuses the call.
void require(const Expr& condition, std::string message, const Loc& loc = {});
void print(std::string message, std::vector<Expr> values, const Loc& loc = {});

}  // namespace language
}  // namespace tilewright
