// The builder: the one way to make a tile program, from C++ or from Python. It holds every rule
// about shapes and scopes, and the message for breaking it.
#pragma once

#include <unordered_map>

#include <map>
#include "ir/program.h"

namespace tilewright {

/// One subscript: an index, or a slice whose omitted ends are undefined.
struct Subscript {
  Expr low;
  Expr high;
  bool is_slice = false;
};

/// What a tile operation takes: a region, or a point, which has a corner but no extents.
struct Operand {
  Expr corner;
  std::vector<Expr> extents;
  bool is_buffer = false;  ///< The program named it without subscripts.

  Operand(const Buffer& buffer) : Operand(whole(buffer)) { is_buffer = true; }
  // cppcheck-suppress passedByValue ; its parts are moved.
  Operand(Region region) : corner(std::move(region.corner)), extents(std::move(region.extents)) {}
  /// `element` is a load or an address.
  explicit Operand(const Expr& element) : corner(address_of(element)) {}

  bool is_point() const { return extents.empty(); }
  const Buffer& buffer() const { return corner->buffer; }
};

/// Part of a buffer as a nest of loops sees it: each steps along an axis, or along none.
struct Window {
  static constexpr int kNone = -1;

  Expr corner;
  std::vector<int> axes;

  const Buffer& buffer() const { return corner->buffer; }
  Expr at(std::span<const Expr> steps) const;
};

/// What a step of such a nest has at hand.
struct WindowStep {
  Expr target;
  std::vector<Expr> values;
  std::vector<Expr> index;
};

struct GemmFlags {
  bool transpose_a = false;
  bool transpose_b = false;
  Expr clear = false;
  WarpPolicy policy = WarpPolicy::Square;
  bool async = false;  ///< It does not wait, unless wgmma cannot do it as it stands.
};

/// As in `Parallel`.
struct CopyFlags {
  bool allow_tma = true;
  Completion completion = Completion::InOrder;
  Expr barrier;
  Expr multicast;
  Eviction eviction = Eviction::Normal;
  std::shared_ptr<const ThreadMap> threads;
};

/// An argument of a foreign function: a value, or an address.
struct ForeignArgument {
  Expr value;
  bool read_only = false;
};

struct ReduceFlags {
  int axis = -1;
  bool clear = true;
  bool propagate_nan = false;
};

/// A size that each call binds. It belongs to no builder.
Expr dynamic_size(std::string name, Type type = i32);
/// A global buffer that a builder can take as a parameter. No strides means contiguous.
Buffer make_tensor(std::string name, Type type, std::vector<Expr> shape, std::vector<Expr> strides,
                   const Loc& loc);
/// An alias of the same row-major bits.
Buffer view(const Buffer& buffer, Type type, std::vector<Expr> shape, const Loc& loc);
/// `thread` and `slot` are functions of `index` and `replica`, which are variables that belong to
/// no builder. `slot` may be undefined.
std::shared_ptr<const ThreadMap> map_threads(const std::vector<Expr>& shape, int64_t replicas,
                                             const std::vector<Expr>& index, const Expr& replica,
                                             const Expr& thread, const Expr& slot, const Loc& loc);
/// Gives a buffer or variable the name that the user binds it to, unless it has one.
void suggest_name(const Buffer& buffer, std::string_view name);
void suggest_name(const Expr& var, std::string_view name);

/// Statements go to the innermost open scope. Each `open_` call is matched by one `close`.
class Builder {
 public:
  Builder(std::string name, const Loc& loc);

  // The signature, in order of declaration.
  void add_tensor(const Buffer& tensor, bool output = false);
  Expr add_scalar(std::string name, Type type, const Loc& loc);
  Expr add_pointer(std::string name, const Loc& loc);
  Buffer add_workspace(std::string name, Type type, std::vector<Expr> shape, bool cleared,
                       const Loc& loc);
  /// CUDA C++ for `call_foreign`. A text that is added twice counts once.
  void add_foreign_source(const std::string& text);

  /// Gives the block's index in each dimension. `threads` has up to three extents, x first.
  std::vector<Expr> open_kernel(std::vector<Expr> grid, std::vector<int> threads, const Loc& loc);
  /// A launch whose blocks have units in place of threads. Gives the block's index, and that of the
  /// vector unit.
  std::vector<Expr> open_npu_kernel(std::vector<Expr> grid, const Loc& loc);
  /// `units` is `kCubeUnit` or `kVectorUnits`.
  void open_scope(ThreadRange units, const Loc& loc);
  /// Gives the value that goes from `start` towards `stop`. A dynamic step must be positive.
  Expr open_loop(const Expr& start, const Expr& stop, const Expr& step, LoopKind kind, int stages,
                 const Loc& loc);
  std::vector<Expr> open_parallel(std::vector<Expr> extents, const Loc& loc);
  /// Says which thread runs each iteration of the parallel loop that has just been opened.
  void place_iterations(std::shared_ptr<const ThreadMap> threads, const Loc& loc);
  /// Visits tiles `index`, `index + wave`, ... of `domain`, in groups along its last dimension.
  std::vector<Expr> open_persistent(std::vector<Expr> domain, const Expr& wave, const Expr& index,
                                    const Expr& group, const Loc& loc);
  void open_while(const Expr& condition, const Loc& loc);
  void open_if(const Expr& condition, const Loc& loc);
  /// Ends the `then` side of the innermost scope and starts the other. One `close` ends both.
  void open_else();
  void close();

  bool in_kernel() const { return frames_.size() > 1; }
  bool in_npu_kernel() const { return in_kernel() && program_.kernels.back().is_npu; }
  bool in_parallel() const;
  Expr thread_index(int dimension, const Loc& loc) const;
  Expr linear_thread_index(const Loc& loc) const;
  Expr block_index(int dimension, const Loc& loc) const;
  int thread_extent(int dimension, const Loc& loc) const;
  Expr block_extent(int dimension, const Loc& loc) const;
  /// A hint for the open kernel: visit the grid in bands this wide.
  void set_panel(int width, const Loc& loc);
  /// Also a hint: leave registers for this many blocks on a multiprocessor.
  void set_min_blocks(int blocks, const Loc& loc);
  /// Groups the blocks of the open kernel. Each extent of the grid must be a multiple of its own.
  void set_cluster(std::vector<int> extents, const Loc& loc);
  Expr rank_in_cluster(const Loc& loc) const;
  int cluster_size(const Loc& loc) const;

  /// An empty name may be filled in by `suggest_name`.
  Buffer allocate(std::string name, Type type, Scope scope, std::vector<Expr> shape,
                  const Loc& loc);
  /// In other launches it is shared memory, or for `L0C` a fragment.
  Buffer allocate_in(NpuMemory memory, Type type, std::vector<Expr> shape, const Loc& loc);
  /// A fragment in which the iterations of parallel loops accumulate, from a `fill` of it until
  /// `finalize`. Meanwhile its elements are each thread's own partial results.
  Buffer allocate_reducer(std::string name, Type type, std::vector<Expr> shape, Reduction kind,
                          const Loc& loc);
  /// A shared tile that gets no barriers or fences.
  Buffer allocate_by_hand(std::string name, Type type, std::vector<Expr> shape, const Loc& loc);
  /// An mbarrier for each count of arrivals. They are ready when the kernel starts.
  Buffer allocate_barriers(std::string name, const std::vector<int64_t>& arrivals, const Loc& loc);
  /// The tensor at a byte address. Its shape and strides must be known before the launch.
  Buffer tensor_at(const Expr& address, Type type, std::vector<Expr> shape,
                   std::vector<Expr> strides, const Loc& loc);
  void annotate(Annotation annotation, const Loc& loc);
  /// What reading outside `tensor` gives in the open kernel, in place of zero.
  void set_padding(const Buffer& tensor, const Expr& value, const Loc& loc);

  /// Evaluates `value` here, once. Constants, and arithmetic outside a kernel, stay as they are.
  Expr bind(std::string name, const Expr& value, const Loc& loc);
  /// Sees through the names that were bound to pure integers.
  Expr resolve(const Expr& e) const;
  /// A load. An index that is provably negative counts from the end.
  Expr element(const Buffer& buffer, std::vector<Expr> index, const Loc& loc) const;
  Region region(const Buffer& buffer, const std::vector<Subscript>& index, const Loc& loc) const;
  /// `element` is what `element()` gave.
  void store(const Expr& element, const Expr& value, const Loc& loc);
  void jump(bool leaves, const Loc& loc);

  void copy(const Operand& from, const Operand& to, bool allow_tma, const Loc& loc);
  void copy_as(const Operand& from, const Operand& to, const CopyFlags& flags, const Loc& loc);
  /// To the shared memory of a block in the cluster. Then one thread arrives at that block's
  /// `barrier`, if it is defined.
  void copy_to_block(const Operand& from, const Operand& to, const Expr& rank, const Expr& barrier,
                     const Loc& loc);
  /// A hint: brings part of a tensor into the L2 cache.
  void prefetch(const Operand& part, const Loc& loc);
  void fill(const Operand& target, const Expr& value, const Loc& loc);
  /// A parallel loop that reads all of `sources` before it acts on `target`. They give zero outside
  /// their buffers, and nothing is done outside the target's.
  void sweep(const std::vector<Expr>& extents, Window target, std::vector<Window> sources,
             FunctionRef<Stmt(const WindowStep&)> action, const Loc& loc);
  void transpose(const Operand& from, const Operand& to, const Loc& loc);
  void gemm(const Operand& a, const Operand& b, const Operand& c, const GemmFlags& flags,
            const Loc& loc);
  void reduce(Reduction kind, const Operand& source, const Operand& result,
              const ReduceFlags& flags, const Loc& loc);
  /// Fills a reducer with `start`, or if that is undefined, with what changes no result.
  void start_reducer(const Buffer& reducer, const Expr& start, const Loc& loc);
  /// `element` is one of a filled reducer's.
  void update_reducer(const Expr& element, const Expr& value, const Loc& loc);
  void finalize(const Buffer& reducer, const Loc& loc);
  /// Each element of `result` combines those of `source` up to its own, along `axis`.
  void scan(Reduction kind, const Operand& source, const Operand& result, int axis, bool reverse,
            const Loc& loc);

  /// `kind` is one of the atomics. On an element it gives the old value.
  Expr atomic(Intrinsic kind, const Expr& element, const Expr& value, MemoryOrder order,
              const Loc& loc);
  void atomic_tile(Intrinsic kind, const Operand& target, const Operand& values, MemoryOrder order,
                   const Loc& loc);
  void atomic_fill(Intrinsic kind, const Operand& target, const Expr& value, MemoryOrder order,
                   const Loc& loc);

  /// `kind` is one of the four shuffles. It happens here, and the result is a variable.
  Expr shuffle(Intrinsic kind, const Expr& value, const Expr& lane, const Expr& width,
               const Expr& mask, const Loc& loc);
  /// Every lane gets the result. `kind` is `Sum`, `Max` or `Min`.
  Expr warp_reduce(Reduction kind, const Expr& value, const Loc& loc);
  void sync_threads(const Loc& loc);
  void sync_threads(const Expr& id, const Expr& threads, const Loc& loc);
  void sync_warp(const Expr& mask, const Loc& loc);
  void sync_grid(const Loc& loc);
  /// `kind` is `SetFlag` or `WaitFlag`.
  void use_flag(Intrinsic kind, const Expr& flag, const Loc& loc);
  void exit_thread(const Loc& loc);
  /// One of the intrinsics that experts write, with the operands that it lists. An element stands
  /// for its address. Gives the result, if there is one.
  Expr instruct(Intrinsic intrinsic, std::vector<Expr> operands, const Loc& loc);
  /// Grows or shrinks, as the registers that a thread of this launch starts with require.
  void set_register_budget(int registers, const Loc& loc);
  /// One thread's cp.async of `count` elements. Where `condition` fails it writes zeros.
  void copy_async(const Expr& to, const Expr& from, int64_t count, const Expr& condition,
                  const Loc& loc);
  /// A warp's m16n8 product over 32 bytes of K. Each element starts a run of a local buffer.
  void mma(const Expr& c, const Expr& a, const Expr& b, Type a_type, Type b_type, const Loc& loc);
  /// Keeps the CUDA compiler from moving the uses of a fragment or a local buffer past this point.
  void pin(const Buffer& registers, const Loc& loc);
  /// `result` is nothing for a function that gives no value.
  Expr call_foreign(std::string name, const std::vector<ForeignArgument>& arguments,
                    std::optional<Type> result, const Loc& loc);
  void assume(const Expr& condition, const Loc& loc);
  /// Stops the kernel if the condition is false; outside a kernel, refuses the call.
  void require(const Expr& condition, std::string message, const Loc& loc);
  void print(std::string message, std::vector<Expr> values, const Loc& loc);

  /// The caller may still reorder the parameters, mark outputs and set the options.
  Program finish();

 private:
  /// An open scope. `shell` is its statement, with an empty body.
  struct Frame {
    std::optional<Stmt> shell;
    Block body;
    std::optional<Block> then_body;  ///< Set once the other side of a branch is open.
    std::vector<const void*> defined;
    bool closes_parent = false;
  };

  struct Reducer {
    Buffer partial;
    Reduction kind;
    size_t depth = 0;  ///< How many scopes were open when it was filled; 0 if it is not filled.

    bool is_filled() const { return depth > 0; }
  };
  /// A tensor that `tensor_at` has made. `binding` gives `first`, its address in elements, a value.
  struct Pointer {
    Expr first;
    Block binding;  ///< Empty if a kernel holds it.
  };

  void count_statement(const Loc& loc);
  void open(Stmt shell);
  void emit(Stmt stmt);
  Expr emit_call(Intrinsic intrinsic, std::vector<Expr> args, Type result, const Loc& loc);
  Expr define(Expr var);
  void define(const Buffer& buffer);
  void check_visible(const Expr& e, const Loc& loc) const;
  const Launch& kernel(std::string_view what, const Loc& loc) const;
  Launch& kernel(std::string_view what, const Loc& loc);
  void close_kernel(Block body);
  Block follow_pointers(const Block& body) const;
  Expr mbarrier(const Expr& element, const Loc& loc) const;
  Reducer& as_reducer(const Buffer& buffer, const Loc& loc);
  /// A filled reducer may only be updated, and only by its own operation.
  void check_reducers(const Stmt& stmt) const;
  Buffer scratch(std::string name, Type type, Scope scope, const std::vector<int64_t>& shape,
                 const Loc& loc);
  std::optional<Expr> call_builtin(std::string_view name, const std::vector<Expr>& args,
                                   const Loc& loc);
  void check_collective(std::string_view what, const Loc& loc) const;
  bool in_scope() const;
  Expr settle(const Expr& e, const Loc& loc);
  Expr host_value(std::string_view what, const Expr& e, const Loc& loc) const;
  Expr resolve_index(const Buffer& buffer, int dimension, const Expr& index, const Loc& loc) const;

  using ElementWise = FunctionRef<Stmt(const Expr& target, const Expr& value)>;
  void pair_up(std::string_view what, const Operand& from, const Operand& to, bool allow_tma,
               ElementWise action, const Loc& loc);
  void for_each_element(const Operand& target, const Expr& value, ElementWise action,
                        const Loc& loc);
  void emit_nest(const std::vector<Expr>& vars, const std::vector<Expr>& extents, Stmt body,
                 bool per_thread, bool allow_tma);
  Window set_aside(const Window& source, const std::vector<Expr>& extents, const Loc& loc);
  Region settled(Region region, const Loc& loc);
  Region matrix(const Operand& operand, const Loc& loc);
  Buffer as_fragment(const Region& region, Type type, bool filled, const Loc& loc);
  void reduce_in_thread(const Reduce& op, const Region& from, const Region& to, const Loc& loc);

  Program program_;
  std::vector<Frame> frames_;
  std::vector<int> thread_extents_;
  int statements_ = 0;
  std::map<Buffer, Reducer> reducers_;
  std::map<Buffer, Pointer> pointers_;
  // Of the open kernel.
  Block barrier_setup_;
  std::map<Buffer, Expr> paddings_;
  Buffer grid_arrivals_;
  /// The variables and buffers that kernels have defined, and whether each is still in scope.
  std::unordered_map<const void*, bool> visible_;
  std::vector<std::shared_ptr<const void>> kept_;  ///< So that no key above is ever reused.
  std::unordered_map<const ExprNode*, Expr> pure_values_;
};

}  // namespace tilewright
