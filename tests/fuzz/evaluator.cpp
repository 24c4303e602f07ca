#include "evaluator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "ir/walk.h"
#include "support/check.h"

namespace tilewright::fuzz {
namespace {

using Threads = std::vector<int>;

/// Integers whose magnitudes add up to no more than this have one sum in every order.
double exact_range(Type type) {
  if (type == e4m3 || type == e5m2) return 0x1p13;  // As the operands of a tensor core.
  if (type == bf16) return 0x1p8;
  return type == f16 ? 0x1p11 : 0x1p24;
}

Op operation(Reduction kind) {
  if (kind == Reduction::Sum || kind == Reduction::AbsSum) return Op::Add;
  return kind == Reduction::Min ? Op::Min : Op::Max;
}

/// Calls `visit` on each index of a shape, in row-major order.
void for_each_index(const std::vector<int64_t>& shape,
                    FunctionRef<void(const std::vector<int64_t>&)> visit) {
  if (std::ranges::min(shape) <= 0) return;
  for (std::vector<int64_t> index(shape.size());;) {
    visit(index);
    size_t d = shape.size();
    while (d > 0 && ++index[d - 1] == shape[d - 1]) index[--d] = 0;
    if (d == 0) return;
  }
}

/// A map that remembers its latest answers, since a loop asks for the same few keys again and
/// again.
template <class Value>
class ByAddress {
 public:
  Value& operator[](const void* key) {
    auto& [known, value] = recent_[reinterpret_cast<uintptr_t>(key) / 16 % recent_.size()];
    if (known != key) std::tie(known, value) = std::pair(key, &all_[key]);
    return *value;
  }

 private:
  std::unordered_map<const void*, Value> all_;
  std::array<std::pair<const void*, Value*>, 256> recent_{};
};

class Evaluator {
 public:
  Evaluator(const Program& program, const std::vector<uint8_t*>& tensors,
            const std::vector<Binding>& sizes) {
    for (size_t i = 0; i < tensors.size(); ++i)
      tensors_[program.parameters[i].tensor.get()] = tensors[i];
    for (const Launch& kernel : program.kernels) threads_ = std::max(threads_, kernel.threads);
    for (const auto& [var, value] : sizes) set_all(var, constant(value));
  }

  void run(const Launch& kernel) {
    is_npu_ = kernel.is_npu;
    Threads all(is_npu_ && !contains<Role>(kernel.body) ? 1 : kernel.threads);
    std::iota(all.begin(), all.end(), 0);
    for (const int thread : all) {
      variable(kernel.thread, thread) = {thread};
      variable(kernel.warp, thread) = {thread / 32};
    }
    for_each_index(integers(kernel.grid, 0), [&](const std::vector<int64_t>& block) {
      for (size_t d = 0; d < block.size(); ++d) set_all(kernel.block[d], block[d]);
      Threads threads = all;
      run(kernel.body, threads);
    });
  }

 private:
  /// An element of an array; or none, for an index outside a global tensor.
  struct Place {
    Type type;
    uint8_t* array = nullptr;
    int64_t position = 0;

    Number get() const { return array == nullptr ? Number{} : read_element(type, array, position); }
    void set(Number value) const {
      if (array != nullptr) write_element(type, array, position, value);
    }
  };

  /// What no statement changes about a buffer.
  struct Geometry {
    std::vector<int64_t> shape, strides;
    uint8_t* start = nullptr;
    int64_t bytes_per_thread = 0;

    uint8_t* start_for(int thread) const { return start + thread * bytes_per_thread; }
  };

  /// The threads that have jumped out of the current trip of a loop.
  struct Loop {
    Threads continuing, leaving;
  };

  Number& variable(const Expr& var, int thread) {
    std::vector<Number>& values = variables_[var.get()];
    if (values.empty()) values.resize(threads_);
    return values[thread];
  }
  void set_all(const Expr& var, int64_t value) { variables_[var.get()].assign(threads_, {value}); }

  Number value(const Expr& e, int thread) {
    if (e->op == Op::Var) return variables_[e.get()].at(thread);
    if (e->op == Op::Load) return place(e, thread).get();
    return evaluate(e, [&](const Expr& leaf) { return value(leaf, thread); });
  }

  std::vector<int64_t> integers(const std::vector<Expr>& exprs, int thread) {
    std::vector<int64_t> values;
    values.reserve(exprs.size());
    for (const Expr& e : exprs) values.push_back(value(e, thread).integer);
    return values;
  }

  const Geometry& geometry(const Buffer& buffer) {
    Geometry& known = geometries_[buffer.get()];
    if (known.start != nullptr) return known;
    known = {integers(buffer->shape, 0), integers(buffer->strides, 0)};
    const Buffer& owner = storage(buffer);
    if (owner->scope == Scope::Global) {
      known.start = tensors_.at(owner.get());
      return known;
    }
    const bool per_thread = owner->scope == Scope::Local || is_npu_;
    std::vector<uint8_t>& bytes = arrays_[owner.get()];
    bytes.resize(owner->bytes() * (per_thread ? threads_ : 1));
    known.start = bytes.data();
    known.bytes_per_thread = per_thread ? owner->bytes() : 0;
    return known;
  }

  Place place(const Expr& access, int thread) {
    const Buffer& buffer = access->buffer;
    const auto& [shape, strides, start, bytes_per_thread] = geometry(buffer);
    int64_t position = 0;
    for (size_t d = 0; d < shape.size(); ++d) {
      const int64_t index = value(access->args[d], thread).integer;
      if (index < 0 || index >= shape[d]) {
        if (buffer->scope == Scope::Global) return {};
        internal_error(format("the generator made `{}`, which is out of bounds", access.str()));
      }
      position += index * strides[d];
    }
    return {buffer->type, start + thread * bytes_per_thread, position};
  }

  /// Threads that jump or exit are taken out of `threads`.
  void run(const Block& block, Threads& threads) {
    for (const Stmt& stmt : block) {
      if (is_npu_ && threads.size() > 1 && is_collective(stmt)) {
        for (const int unit : threads) {
          Threads alone{unit};
          run(Block{stmt}, alone);
        }
      } else if (!threads.empty()) {
        std::visit([&](const auto& kind) { run(kind, threads); }, stmt->kind);
      }
    }
  }

  void run(const Let& let, Threads& threads) {
    for (const int thread : threads) variable(let.var, thread) = value(let.value, thread);
  }

  void run(const Allocate& /*allocate*/, Threads& /*threads*/) {}
  void run(const Share& share, Threads& threads) { run(share.body, threads); }

  /// All read before any writes, so an element of a fragment is updated once.
  void run(const Store& store, Threads& threads) {
    if (threads.size() == 1)
      return place(store.target, threads[0]).set(value(store.value, threads[0]));
    std::vector<std::pair<Place, Number>> writes;
    for (const int thread : threads)
      writes.emplace_back(place(store.target, thread), value(store.value, thread));
    for (const auto& [target, number] : writes) target.set(number);
  }

  /// Moves the threads that pass the test to the result.
  static Threads split(Threads& threads, FunctionRef<bool(int)> test) {
    Threads passed;
    std::erase_if(threads,
                  [&](int thread) { return test(thread) && (passed.push_back(thread), true); });
    return passed;
  }

  static void rejoin(Threads& threads, const Threads& others) {
    threads.insert(threads.end(), others.begin(), others.end());
    std::ranges::sort(threads);
  }

  void run(const If& branch, Threads& threads) {
    Threads taken =
        split(threads, [&](int thread) { return value(branch.condition, thread).integer != 0; });
    run(branch.then_body, taken);
    run(branch.else_body, threads);
    rejoin(threads, taken);
  }

  void run(const Role& role, Threads& threads) {
    Threads taken = split(threads, [&](int thread) { return role.threads.contains({thread, 1}); });
    run(role.body, taken);
    rejoin(threads, taken);
  }

  void repeat(const Block& body, Threads& threads,
              FunctionRef<bool(int64_t trip, int thread)> goes_on) {
    Loop loop;
    Loop* outer = std::exchange(loop_, &loop);
    for (int64_t trip = 0; !threads.empty(); ++trip) {
      rejoin(loop.leaving, split(threads, [&](int thread) { return !goes_on(trip, thread); }));
      run(body, threads);
      rejoin(threads, std::exchange(loop.continuing, {}));
    }
    threads = loop.leaving;
    loop_ = outer;
  }

  void run(const For& loop, Threads& threads) {
    std::unordered_map<int, int64_t> extents;
    for (const int thread : threads) extents[thread] = value(loop.extent, thread).integer;
    repeat(loop.body, threads, [&](int64_t trip, int thread) {
      variable(loop.var, thread) = {trip};
      return trip < extents[thread];
    });
  }

  void run(const While& loop, Threads& threads) {
    repeat(loop.body, threads,
           [&](int64_t, int thread) { return value(loop.condition, thread).integer != 0; });
  }

  void run(const Jump& jump, Threads& threads) {
    rejoin(jump.leaves ? loop_->leaving : loop_->continuing, std::exchange(threads, {}));
  }

  void run(const Call& call, Threads& threads) {
    using enum Intrinsic;
    switch (call.intrinsic) {
      case AtomicAdd: return update(Op::Add, call, threads);
      case AtomicMax: return update(Op::Max, call, threads);
      case AtomicMin: return update(Op::Min, call, threads);
      case ShuffleIndex:
      case ShuffleXor:
      case ShuffleUp:
      case ShuffleDown: return shuffle(call, threads);
      case WarpReduce: return reduce(call, threads);
      case Exit: return threads.clear();
      case Assume:
      case Assert:
      case SetFlag:
      case WaitFlag:
      case BarrierInit:
      case FenceBarrierInit:
      case BarrierArrive:
      case BarrierWait:
      case CopyCommit:
      case CopyWait:
      case TmaWait:
      case GemmWait:
      case SyncThreads:
      case SyncWarp: return;
      default: internal_error(format("the evaluator lacks `{}`", info(call.intrinsic).name));
    }
  }

  void update(Op op, const Call& call, const Threads& threads) {
    const Type type = call.args[1].type();
    for (const int thread : threads) {
      const Place target = place(call.args[0], thread);
      const Number old = target.get();
      if (call.result.defined()) variable(call.result, thread) = old;
      // Half the range, since another order may swing further.
      if (op == Op::Add && std::abs(old.real) > exact_range(type) / 2) throw Unspecified();
      target.set(operate(op, type, old, value(call.args[1], thread)));
    }
  }

  void shuffle(const Call& call, const Threads& threads) {
    for (const int thread : threads) {
      const auto operand = static_cast<int>(value(call.args[1], thread).integer);
      const auto width = static_cast<int>(value(call.args[2], thread).integer);
      int source = thread / width * width + operand % width;
      if (call.intrinsic == Intrinsic::ShuffleXor) source = thread ^ operand;
      if (call.intrinsic == Intrinsic::ShuffleUp) source = thread - operand;
      if (call.intrinsic == Intrinsic::ShuffleDown) source = thread + operand;
      if (source < 0 || source / width != thread / width) source = thread;
      variable(call.result, thread) = value(call.args[0], source);
    }
  }

  void reduce(const Call& call, const Threads& threads) {
    const auto kind = static_cast<Reduction>(constant(call.args[1]));
    const Op op = kind == Reduction::Sum ? Op::Add : Op::Max;
    for (const int thread : threads) {
      Number total = value(call.args[0], thread);
      for (int distance = 1; distance < 32; ++distance)
        total = operate(op, call.result.type(), total, value(call.args[0], thread ^ distance));
      variable(call.result, thread) = total;
    }
  }

  /// Whatever a collective operation takes from outside is the same in all its threads.
  void run(const Parallel& loop, Threads& threads) {
    Threads one;
    Loop jumps;
    Loop* outer = std::exchange(loop_, &jumps);
    for_each_index(integers(loop.extents, threads[0]), [&](const std::vector<int64_t>& index) {
      if (one.empty()) one.push_back(threads[0]);
      for (size_t d = 0; d < index.size(); ++d) variable(loop.vars[d], threads[0]) = {index[d]};
      run(loop.body, one);
      jumps.continuing.clear();
    });
    loop_ = outer;
  }

  /// The elements of a matrix, row by row.
  std::vector<Place> matrix(int64_t rows, int64_t columns, int thread,
                            FunctionRef<Expr(const Expr&, const Expr&)> address) {
    const Expr element = address(x_, y_);
    std::vector<Place> places;
    for_each_index({rows, columns}, [&](const std::vector<int64_t>& index) {
      variable(x_, thread) = {index[0]};
      variable(y_, thread) = {index[1]};
      places.push_back(place(element, thread));
    });
    return places;
  }

  static std::vector<double> reals(const std::vector<Place>& places) {
    std::vector<double> values;
    values.reserve(places.size());
    for (const Place& place : places) values.push_back(convert(place.get(), place.type, f64).real);
    return values;
  }

  void run(const Gemm& gemm, Threads& threads) {
    const int thread = threads[0];
    const int64_t m = gemm.m();
    const int64_t n = gemm.n();
    const int64_t k = gemm.k();
    const auto a = reals(matrix(m, k, thread, [&](auto& i, auto& j) { return gemm.a_at(i, j); }));
    const auto b = reals(matrix(n, k, thread, [&](auto& i, auto& j) { return gemm.b_at(j, i); }));
    const auto c = matrix(m, n, thread, [&](auto& i, auto& j) { return gemm.c_at(i, j); });
    const bool clear = value(gemm.clear, thread).integer != 0;
    const Type type = c[0].type;
    const double range =
        std::min(exact_range(type),
                 exact_range(gemm.a.buffer()->type.bits == 8 ? gemm.a.buffer()->type : f32));
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = clear ? 0 : convert(c[i].get(), type, f64).real;
      double magnitude = std::abs(sum);
      const double* row = &a[i / n * k];
      const double* column = &b[i % n * k];
      for (int64_t step = 0; step < k; ++step) {
        sum += row[step] * column[step];
        magnitude += std::abs(row[step] * column[step]);
      }
      if (magnitude > range) throw Unspecified();
      c[i].set(convert({.real = sum}, f64, type));
    }
  }

  /// Of a reducer: each thread has a partial result for each element.
  void gather(const Reduce& reduce, const Threads& threads) {
    const Type type = reduce.result->type;
    const Op op = operation(reduce.kind);
    const Geometry& partial = geometry(reduce.source);
    for (int64_t i = 0; i < reduce.result->elements(); ++i) {
      const Place result{type, geometry(reduce.result).start, i};
      for (const int thread : threads) {
        const Place part{type, partial.start_for(thread), i};
        result.set(operate(op, type, result.get(), part.get()));
      }
    }
  }

  void run(const Reduce& reduce, Threads& threads) {
    if (reduce.source->scope == Scope::Local) return gather(reduce, threads);
    const std::vector<int64_t> shape = reduce.source->extents();
    const int64_t length = shape[reduce.axis];
    const int64_t inner = std::accumulate(shape.begin() + reduce.axis + 1, shape.end(), int64_t{1},
                                          std::multiplies());
    const Type type = reduce.result->type;
    const Reduction kind = reduce.kind;
    const Op op = operation(kind);
    for (int64_t i = 0; i < reduce.result->elements(); ++i) {
      const Place result{type, geometry(reduce.result).start_for(threads[0]), i};
      std::optional<Number> total;
      if (!reduce.clear) total = result.get();
      double magnitude = total ? std::abs(total->real) : 0;
      for (int64_t step = 0; step < length; ++step) {
        const Place source{reduce.source->type, geometry(reduce.source).start_for(threads[0]),
                           (i / inner * length + step) * inner + i % inner};
        Number term = convert(source.get(), source.type, type);
        if (kind == Reduction::AbsSum || kind == Reduction::AbsMax)
          term = operate(Op::Abs, type, term, {});
        total = total ? operate(op, type, *total, term) : term;
        magnitude += std::abs(term.real);
      }
      if (op == Op::Add && magnitude > exact_range(type)) throw Unspecified();
      result.set(total.value_or(Number{}));
    }
  }

  const Expr x_ = make_var("x");
  const Expr y_ = make_var("y");
  std::unordered_map<const BufferNode*, uint8_t*> tensors_;
  std::unordered_map<const BufferNode*, std::vector<uint8_t>> arrays_;
  ByAddress<Geometry> geometries_;
  ByAddress<std::vector<Number>> variables_;  ///< For each thread.
  int threads_ = 1;                           ///< Of the largest kernel.
  bool is_npu_ = false;
  Loop* loop_ = nullptr;
};

}  // namespace

void evaluate(const Program& program, const std::vector<uint8_t*>& tensors,
              const std::vector<Binding>& sizes) {
  Evaluator evaluator(program, tensors, sizes);
  for (const Launch& kernel : program.kernels) evaluator.run(kernel);
}

}  // namespace tilewright::fuzz
