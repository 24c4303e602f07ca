#include "tilewright/language.h"

#include "ir/print.h"
#include "lang/builder.h"
#include "lang/recording.h"

namespace tilewright {
inline namespace language {

struct KernelBuilder::Recording {
  Builder builder;
  KernelOptions options;
  Recording* outer;
  /// The body of a `when` has ended, but its scope stays open in case `otherwise` comes next.
  bool awaits_else = false;
  std::optional<Loc> abandoned;
  bool finished = false;

  /// The builder, ready for the next statement.
  Builder& resume(const Loc& loc) {
    if (finished) throw CompileError(loc, "this kernel is already finished");
    if (abandoned) {
      throw CompileError(*abandoned, "the body of this range did not run to its end")
          .hint("to leave a loop when the kernel runs, call `break_loop`");
    }
    if (std::exchange(awaits_else, false)) builder.close();
    return builder;
  }
};

namespace {

using Recording = KernelBuilder::Recording;

thread_local Recording* innermost = nullptr;

Recording& recording(const Loc& loc) {
  if (innermost == nullptr) throw CompileError(loc, "no KernelBuilder is recording on this thread");
  return *innermost;
}

void stop_recording(const Recording* which) {
  Recording** link = &innermost;
  while (*link != nullptr && *link != which) link = &(*link)->outer;
  if (*link != nullptr) *link = which->outer;
}

Tile allocate(std::string name, Type type, Scope scope, std::vector<Expr> shape, const Loc& loc) {
  return Tile(
      builder(loc).allocate(std::move(name), type, scope, checked(std::move(shape), loc), loc));
}

Once<Expr> loop(const Expr& start, const Expr& stop, const Expr& step, LoopKind kind, int stages,
                const Loc& loc) {
  checked({start, stop, step}, loc);
  return {builder(loc).open_loop(start, stop, step, kind, stages, loc), loc};
}

void reduce(Reduction kind, const Part& from, const Part& to, ReduceOptions options,
            const Loc& loc) {
  builder(loc).reduce(kind, from.operand(), to.operand(),
                      {options.axis, options.clear, options.propagate_nan}, loc);
}

Expr atomic(Intrinsic kind, const Element& target, const Expr& value, const Loc& loc) {
  return builder(loc).atomic(kind, target, checked(value, loc), MemoryOrder::Relaxed, loc);
}

Expr shuffle_by(Intrinsic kind, const Expr& value, const Expr& lane, const Loc& loc) {
  return builder(loc).shuffle(kind, checked(value, loc), checked(lane, loc), 32, -1, loc);
}

Expr warp_reduce(Reduction kind, const Expr& value, const Loc& loc) {
  return builder(loc).warp_reduce(kind, checked(value, loc), loc);
}

Operand locate(const Buffer& buffer, const std::vector<Index>& index, const Loc& loc) {
  std::vector<Expr> corner;
  std::vector<Subscript> subscripts;
  for (const auto& [range, is_slice] : index) {
    if (!is_slice) corner.push_back(checked(range.low, loc));
    subscripts.push_back({range.low, range.high, is_slice});
  }
  if (corner.size() < index.size()) return builder(loc).region(buffer, subscripts, loc);
  return Operand(builder(loc).element(buffer, std::move(corner), loc));
}

}  // namespace

Builder& builder(const Loc& loc) { return recording(loc).resume(loc); }

const Expr& checked(const Expr& value, const Loc& loc) {
  if (!value.defined()) throw CompileError(loc, "an expression has no value");
  return value;
}

std::vector<Expr> checked(std::vector<Expr> values, const Loc& loc) {
  for (const Expr& value : values) checked(value, loc);
  return values;
}

// Buffers

void Element::operator=(const Expr& value) const {
  builder(loc_).store(*this, checked(value, loc_), loc_);
}

Part::Part(const Tile& whole) : operand_(std::make_shared<Operand>(whole.buffer())) {}
Part::Part(const Element& point) : operand_(std::make_shared<Operand>(Expr(point))) {}
Part::Part(const Tile& of, const std::vector<Index>& index, const Loc& loc)
    : operand_(std::make_shared<Operand>(locate(of.buffer(), index, loc))) {}

Tile Tile::view(Type type, std::vector<Expr> shape, const Loc& loc) const {
  return Tile(tilewright::view(buffer_, type, checked(std::move(shape), loc), loc));
}

Type Tile::type() const { return buffer_->type; }
const std::vector<Expr>& Tile::shape() const { return buffer_->shape; }

Element Tile::element(std::vector<Expr> index, const Loc& loc) const {
  return {builder(loc).element(buffer_, checked(std::move(index), loc), loc), loc};
}

Tile shared(std::string name, Type type, std::vector<Expr> shape, const Loc& loc) {
  return allocate(std::move(name), type, Scope::Shared, std::move(shape), loc);
}

Tile fragment(std::string name, Type type, std::vector<Expr> shape, const Loc& loc) {
  return allocate(std::move(name), type, Scope::Fragment, std::move(shape), loc);
}

Tile local(std::string name, Type type, std::vector<Expr> shape, const Loc& loc) {
  return allocate(std::move(name), type, Scope::Local, std::move(shape), loc);
}

Tensor tensor_at(std::string name, const Expr& address, Type type, std::vector<Expr> shape,
                 std::vector<Expr> strides, const Loc& loc) {
  const Buffer tensor =
      builder(loc).tensor_at(checked(address, loc), type, checked(std::move(shape), loc),
                             checked(std::move(strides), loc), loc);
  suggest_name(tensor, name);
  return Tensor(tensor);
}

Element var(std::string name, Type type, const Expr& initial, const Loc& loc) {
  const auto cell = local(std::move(name), type, {1}, loc);
  const Element variable = cell({0, loc});
  variable = initial;
  return variable;
}

Expr let(std::string name, const Expr& value, const Loc& loc) {
  return builder(loc).bind(std::move(name), checked(value, loc), loc);
}

// Kernels

std::string Kernel::str() const { return tilewright::print(*program_); }

KernelBuilder::KernelBuilder(std::string name, KernelOptions options, const Loc& loc)
    : recording_(new Recording{Builder(std::move(name), loc), options, innermost}) {
  innermost = recording_.get();
}

KernelBuilder::~KernelBuilder() { stop_recording(recording_.get()); }

Expr KernelBuilder::dynamic(std::string name, Type type) const {
  return dynamic_size(std::move(name), type);
}

Tensor KernelBuilder::input(std::string name, Type type, std::vector<Expr> shape,
                            std::vector<Expr> strides, const Loc& loc) {
  const Buffer tensor = make_tensor(std::move(name), type, checked(std::move(shape), loc),
                                    checked(std::move(strides), loc), loc);
  recording_->resume(loc).add_tensor(tensor);
  return Tensor(tensor);
}

Tensor KernelBuilder::output(std::string name, Type type, std::vector<Expr> shape, const Loc& loc) {
  const Buffer tensor = make_tensor(std::move(name), type, checked(std::move(shape), loc), {}, loc);
  recording_->resume(loc).add_tensor(tensor, true);
  return Tensor(tensor);
}

Expr KernelBuilder::scalar(std::string name, Type type, const Loc& loc) {
  return recording_->resume(loc).add_scalar(std::move(name), type, loc);
}

Expr KernelBuilder::pointer(std::string name, const Loc& loc) {
  return recording_->resume(loc).add_pointer(std::move(name), loc);
}

Tensor KernelBuilder::workspace(std::string name, Type type, std::vector<Expr> shape,
                                const Loc& loc) {
  return Tensor(recording_->resume(loc).add_workspace(std::move(name), type,
                                                      checked(std::move(shape), loc), false, loc));
}

Tensor KernelBuilder::cleared_workspace(std::string name, Type type, std::vector<Expr> shape,
                                        const Loc& loc) {
  return Tensor(recording_->resume(loc).add_workspace(std::move(name), type,
                                                      checked(std::move(shape), loc), true, loc));
}

Kernel KernelBuilder::finish() {
  auto program = std::make_shared<Program>(recording_->resume(Loc::unknown()).finish());
  program->options.fast_math = recording_->options.fast_math;
  program->options.portable_math = recording_->options.portable_math;
  program->options.implicit_barriers = recording_->options.implicit_barriers;
  recording_->finished = true;
  stop_recording(recording_.get());
  return Kernel(std::move(program));
}

// Control flow

OpenScope::~OpenScope() {
  if (open_ && innermost != nullptr && !innermost->abandoned) innermost->abandoned = loc_;
}

void OpenScope::close() {
  Builder& open = builder(loc_);
  open_ = false;
  if (may_have_else_) {
    innermost->awaits_else = true;
  } else {
    open.close();
  }
}

std::vector<Expr> detail::open_grid(std::vector<Expr> extents, const GridOptions& options,
                                    const Loc& loc) {
  Builder& open = builder(loc);
  std::vector<Expr> block =
      open.open_kernel(checked(std::move(extents), loc), {options.threads}, loc);
  open.set_cluster({options.cluster.begin(), options.cluster.end()}, loc);
  open.set_min_blocks(options.min_blocks, loc);
  return block;
}

std::vector<Expr> detail::open_parallel(std::vector<Expr> extents, const Loc& loc) {
  return builder(loc).open_parallel(checked(std::move(extents), loc), loc);
}

Once<Expr> serial(const Expr& trips, const Loc& loc) { return serial(0, trips, 1, loc); }

Once<Expr> serial(const Expr& start, const Expr& stop, const Expr& step, const Loc& loc) {
  return loop(start, stop, step, LoopKind::Serial, 0, loc);
}

Once<Expr> unrolled(const Expr& trips, const Loc& loc) {
  return loop(0, trips, 1, LoopKind::Unrolled, 0, loc);
}

Once<Expr> vectorized(const Expr& trips, const Loc& loc) {
  return loop(0, trips, 1, LoopKind::Vectorized, 0, loc);
}

Once<Expr> pipelined(const Expr& trips, PipelineOptions options, const Loc& loc) {
  return loop(0, trips, 1, LoopKind::Pipelined, options.stages, loc);
}

Once<Taken> repeat_while(const Expr& condition, const Loc& loc) {
  builder(loc).open_while(checked(condition, loc), loc);
  return {{}, loc};
}

Once<Taken> when(const Expr& condition, const Loc& loc) {
  builder(loc).open_if(checked(condition, loc), loc);
  return {{}, loc, true};
}

Once<Taken> otherwise(const Loc& loc) {
  if (!std::exchange(recording(loc).awaits_else, false)) {
    throw CompileError(loc, "`otherwise` must come directly after a `when`");
  }
  builder(loc).open_else();
  return {{}, loc};
}

void break_loop(const Loc& loc) { builder(loc).jump(true, loc); }
void continue_loop(const Loc& loc) { builder(loc).jump(false, loc); }

// Tile operations

void copy(const Part& from, const Part& to, const Loc& loc) {
  builder(loc).copy(from.operand(), to.operand(), true, loc);
}

void fill(const Part& target, const Expr& value, const Loc& loc) {
  builder(loc).fill(target.operand(), checked(value, loc), loc);
}

void clear(const Part& target, const Loc& loc) { fill(target, 0, loc); }

void transpose(const Part& from, const Part& to, const Loc& loc) {
  builder(loc).transpose(from.operand(), to.operand(), loc);
}

void gemm(const Part& a, const Part& b, const Part& c, const GemmOptions& options, const Loc& loc) {
  constexpr std::array kPolicies{WarpPolicy::Square, WarpPolicy::FullRow, WarpPolicy::FullCol};
  const GemmFlags flags{options.transpose_a, options.transpose_b, checked(options.clear, loc),
                        kPolicies.at(options.warps), options.async};
  builder(loc).gemm(a.operand(), b.operand(), c.operand(), flags, loc);
}

void reduce_sum(const Part& from, const Part& to, ReduceOptions options, const Loc& loc) {
  reduce(Reduction::Sum, from, to, options, loc);
}

void reduce_max(const Part& from, const Part& to, ReduceOptions options, const Loc& loc) {
  reduce(Reduction::Max, from, to, options, loc);
}

void reduce_min(const Part& from, const Part& to, ReduceOptions options, const Loc& loc) {
  reduce(Reduction::Min, from, to, options, loc);
}

void reduce_absmax(const Part& from, const Part& to, ReduceOptions options, const Loc& loc) {
  reduce(Reduction::AbsMax, from, to, options, loc);
}

void cumsum(const Part& from, const Part& to, ScanOptions options, const Loc& loc) {
  builder(loc).scan(Reduction::Sum, from.operand(), to.operand(), options.axis, options.reverse,
                    loc);
}

void cummax(const Part& from, const Part& to, ScanOptions options, const Loc& loc) {
  builder(loc).scan(Reduction::Max, from.operand(), to.operand(), options.axis, options.reverse,
                    loc);
}

Tile reducer(std::string name, Type type, std::vector<Expr> shape, Combine by, const Loc& loc) {
  constexpr std::array kKinds{Reduction::Sum, Reduction::Max, Reduction::Min};
  return Tile(builder(loc).allocate_reducer(std::move(name), type, checked(std::move(shape), loc),
                                            kKinds.at(static_cast<size_t>(by)), loc));
}

void finalize(const Tile& reducer, const Loc& loc) { builder(loc).finalize(reducer.buffer(), loc); }

Expr atomic_add(const Element& target, const Expr& value, const Loc& loc) {
  return atomic(Intrinsic::AtomicAdd, target, value, loc);
}

Expr atomic_max(const Element& target, const Expr& value, const Loc& loc) {
  return atomic(Intrinsic::AtomicMax, target, value, loc);
}

Expr atomic_min(const Element& target, const Expr& value, const Loc& loc) {
  return atomic(Intrinsic::AtomicMin, target, value, loc);
}

void atomic_add_tile(const Part& target, const Part& values, const Loc& loc) {
  builder(loc).atomic_tile(Intrinsic::AtomicAdd, target.operand(), values.operand(),
                           MemoryOrder::Relaxed, loc);
}

// Thread-level code

Expr thread_index(const Loc& loc) { return builder(loc).linear_thread_index(loc); }
void sync_threads(const Loc& loc) { builder(loc).sync_threads(loc); }
void sync_threads(const Expr& id, int threads, const Loc& loc) {
  builder(loc).sync_threads(id, threads, loc);
}
void sync_warp(const Loc& loc) { builder(loc).sync_warp(-1, loc); }
void sync_grid(const Loc& loc) { builder(loc).sync_grid(loc); }
void exit_thread(const Loc& loc) { builder(loc).exit_thread(loc); }

Expr shuffle(const Expr& value, const Expr& lane, const Loc& loc) {
  return shuffle_by(Intrinsic::ShuffleIndex, value, lane, loc);
}

Expr shuffle_xor(const Expr& value, const Expr& mask, const Loc& loc) {
  return shuffle_by(Intrinsic::ShuffleXor, value, mask, loc);
}

Expr shuffle_up(const Expr& value, const Expr& distance, const Loc& loc) {
  return shuffle_by(Intrinsic::ShuffleUp, value, distance, loc);
}

Expr shuffle_down(const Expr& value, const Expr& distance, const Loc& loc) {
  return shuffle_by(Intrinsic::ShuffleDown, value, distance, loc);
}

Expr warp_sum(const Expr& value, const Loc& loc) { return warp_reduce(Reduction::Sum, value, loc); }
Expr warp_max(const Expr& value, const Loc& loc) { return warp_reduce(Reduction::Max, value, loc); }
Expr warp_min(const Expr& value, const Loc& loc) { return warp_reduce(Reduction::Min, value, loc); }

void assume(const Expr& condition, const Loc& loc) {
  builder(loc).assume(checked(condition, loc), loc);
}

void require(const Expr& condition, std::string message, const Loc& loc) {
  builder(loc).require(checked(condition, loc), std::move(message), loc);
}

void print(std::string message, std::vector<Expr> values, const Loc& loc) {
  builder(loc).print(std::move(message), checked(std::move(values), loc), loc);
}

}  // namespace language
}  // namespace tilewright
