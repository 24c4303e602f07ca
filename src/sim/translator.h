// From the statements of a lowered kernel to the instructions of a warp.
#pragma once

#include <set>
#include <unordered_map>

#include "ir/program.h"
#include "sim/memory.h"
#include "sim/tensor_core.h"

namespace tilewright::sim {

/// Registers and masks are handed out like a stack, following the nesting of the statements. A
/// variable or a temporary is written in all lanes, since only the active ones can come to read it.
class Translator {
 public:
  static Code translate(const Launch& kernel, const Symbols& symbols, int sm);

 private:
  using Step = std::function<void(Warp&)>;

  Translator(const Launch& kernel, const Symbols& symbols, int sm);

  // Statements, in statements.cpp.
  void run(const Block& block);
  void run(const Let& let);
  void run(const Allocate& allocate);
  void run(const Store& store);
  void run(const If& branch);
  void run(const For& loop);
  void run(const While& loop);
  void run(const Jump& jump);
  void run(const Role& role);
  void run(const Share& share) { run(share.body); }
  /// `taken` gives the lanes of the first side and of the second.
  void branch(std::function<std::pair<Mask, Mask>(Warp&)> taken, FunctionRef<void()> first,
              FunctionRef<void()> second);
  void loop(FunctionRef<Value()> condition, const Block& body, Step advance);
  /// Takes the active lanes out of the saved masks from `first_mask` on, and stops them.
  void suspend(int first_mask);
  /// Emits `body`, in which lanes that all stop go on at its end.
  void region(FunctionRef<void()> body);
  int new_label();
  void place(int label) { code_.labels[label] = code_.instructions.size(); }
  void emit(Step step) { code_.instructions.push_back({std::move(step), loc_, rejoin_}); }

  // Expressions, in expressions.cpp.
  Value evaluate(const Expr& e);
  Value variable(const Expr& var);
  Value literal(Type type, uint64_t bits);
  Value operation(const Expr& e);
  Value operation_on_pairs(Op op, const std::array<Value, 3>& args);
  Value convert(Value value, Type to);
  Value pack(const Expr& e);
  Value choice(const Expr& condition, const Expr& if_true, const Expr& if_false);
  Value read(const Access& from, Type type);
  Value apply(LaneOp op, Type type, Value a, Value b = {}, Value c = {});
  /// Restores the extension of a narrow value whose low bits are right.
  Value extended(Value value);
  Access access(const Expr& e, int bits);
  /// Of an operand that is only pointed at: an mbarrier, or the corner of a TMA tile.
  Access pointer(const Expr& e, int bits);
  int global_number(const Buffer& buffer);
  void add_global(const Buffer& buffer, size_t argument);
  Value temporary(Type type) { return {reserve(Value{0, type}.words()), type}; }
  int reserve(int64_t words);
  /// Evaluates `e` into registers of its own, which last until the enclosing block ends.
  Value keep(const Expr& e);

  // Calls, in intrinsics.cpp.
  void run(const Call& call);
  /// Registers for the call's result, if it names one.
  std::optional<Value> result_of(const Call& call);
  void report(const Call& call);
  void shuffle(const Call& call);
  void vote(const Call& call);
  void reduce(const Call& call);
  void remote(const Call& call);
  void atomic(const Call& call);
  void barrier(const Call& call);
  void mbarrier(const Call& call);
  void semaphore(const Call& call);
  void move_matrices(const Call& call);
  void mma(const Call& call);
  void claim(const Call& call);

  // Asynchronous calls, in async.cpp.
  void copy_async(const Call& call);
  void copy_arrive(const Call& call);
  void tensor_copy(const Call& call);
  void wgmma(const Call& call);
  void close_or_await_group(const Call& call);

  const Launch& kernel_;
  const Symbols& symbols_;
  const TensorCore::Unit mma_unit_;
  const std::set<Buffer> written_;
  std::set<Buffer> wgmma_operands_;
  Code code_;
  Loc loc_;
  int rejoin_ = 0;
  int free_register_ = Code::kFirstFree;
  int kept_registers_ = Code::kFirstFree;  ///< Those below outlive the current statement.
  int free_mask_ = 0;
  int loop_mask_ = 0;  ///< Holds the lanes that are still in the innermost loop.
  std::unordered_map<const ExprNode*, Value> variables_;
  std::unordered_map<const BufferNode*, int> bases_;  ///< As in `Access::base`.
  std::map<std::pair<uint64_t, int>, int> constants_;
};

}  // namespace tilewright::sim
