// A program: a signature, and the kernels that one call launches.
#pragma once

#include <array>
#include <set>

#include "ir/form.h"
#include "ir/stmt.h"

namespace tilewright {

/// A tensor or a scalar. A variable in a tensor's shape or strides that is not a scalar parameter
/// is a dynamic size: a call binds it from the tensors that it is given.
struct Parameter {
  std::string name;
  Buffer tensor;        ///< Null for a scalar.
  Expr scalar;          ///< A variable.
  bool output = false;  ///< The call allocates and returns it.
  bool read = false;
  bool written = false;     ///< A tensor that is neither read nor written may be absent.
  bool is_pointer = false;  ///< A scalar that is an address, for which a tensor may be given.
  Loc loc = Loc::unknown();
};

/// Global scratch, which each call takes from the caller's allocator.
struct Workspace {
  Buffer buffer;
  bool cleared = false;  ///< It is zero when the first kernel starts.
};

/// A condition on the sizes and scalars without which the call is an error.
struct Requirement {
  Expr condition;
  std::string message;
  Loc loc;
};

/// What the fast form of a program would like to be true of one tensor argument.
struct Guard {
  enum Wish : uint8_t {
    Layout,  ///< Its address is a multiple of `alignment_bytes`, and `condition` holds.
    Apart,   ///< It overlaps no other if either is written. A null tensor stands for all.
  };

  Wish wish;
  Buffer tensor;
  Expr condition = true;  ///< On the sizes.
  int alignment_bytes = 16;
};

/// Dimensions are listed from the innermost.
struct TensorMap {
  Buffer tensor;  ///< Owns its memory. The map starts at its first byte.
  int element_bytes;
  std::vector<Expr> extents;
  std::vector<Expr> strides_bytes;  ///< Of every dimension but the innermost.
  std::vector<int> box;
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128.
};

/// Where a shared buffer lies. The block's shared memory starts at a multiple of 1024 bytes.
struct Placement {
  Buffer buffer;
  int64_t offset_bytes;
};

/// What a program says of where a buffer's elements lie.
struct Annotation {
  static constexpr int kOwnOrder = -1;

  Buffer buffer;
  std::shared_ptr<const ThreadMap> threads;  ///< Of a fragment.
  /// Of a shared buffer: the width of its panels, 0 for row-major order, or `kOwnOrder`. Only
  /// foreign code can tell.
  int swizzle_bytes = 0;
};

/// In a launch for an NPU, each unit of a block is one thread, and a scope is a `Role` of these.
inline constexpr ThreadRange kCubeUnit{0, 1};
inline constexpr ThreadRange kVectorUnits{1, 2};
/// How many flags there are in each direction.
inline constexpr int kFlags = 256;

/// The threads that lowering has given to one unit.
struct NpuUnit {
  std::string name;
  ThreadRange threads;
};

/// One kernel of a program, with its grid.
struct Launch {
  std::string name;
  Loc loc = Loc::unknown();
  std::vector<Expr> grid;   ///< One to three extents. If any is not positive, nothing runs.
  std::vector<Expr> block;  ///< A variable for the block's index in each.
  int threads = 128;        ///< A block is always launched as one row of threads.
  Expr thread;              ///< A variable: the thread's index.
  Expr warp;                ///< A variable: `thread / 32`, in a form known to be warp-uniform.
  Block body;
  int panel = 0;       ///< A hint: visit the grid in bands this wide.
  int min_blocks = 0;  ///< On one multiprocessor, which bounds the registers. 0 leaves it open.
  std::array<int, 3> cluster{1, 1, 1};  ///< Its extents, in blocks.
  bool cooperative = false;             ///< All its blocks must be resident at once.
  bool dependent = false;               ///< It may start before the previous kernel has ended.
  std::vector<Annotation> annotations;
  /// Each unit runs the body by itself, with fragments of its own, and skips the others' scopes.
  /// Without scopes there is one unit.
  bool is_npu = false;

  int cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }
  Expr rank_in_cluster() const;

  // Lowering fills in the rest.

  /// A variable that `grid` and `scalars` may name: how many blocks the device holds at once.
  Expr resident;
  /// The arguments, in this order. Tensors own their memory; scalars are variables.
  std::vector<TensorMap> tensor_maps;
  std::vector<Buffer> tensors;
  std::vector<Expr> scalars;
  std::set<Buffer> unchanging;  ///< The tensors whose memory nothing writes while it runs.
  std::vector<Placement> shared;
  int64_t shared_bytes = 0;
  std::vector<NpuUnit> units;  ///< Empty if there are no scopes.
};

/// Only the first three change what a program means.
struct Options {
  bool fast_math = false;
  bool portable_math = false;
  bool implicit_barriers = true;
  bool warp_specialize = true;
  bool tma = true;
  bool wgmma = true;
};

struct Program {
  std::string name;
  Loc loc = Loc::unknown();
  std::vector<Parameter> parameters;
  std::vector<Workspace> workspaces;
  std::vector<Requirement> requirements;
  std::vector<Launch> kernels;  ///< They run in order.
  Options options;
  std::vector<Remark> remarks;
  std::vector<Choice> choices;  ///< Of lowering. Each form is listed once for a line.
  std::string foreign_source;   ///< CUDA C++ that stands before the kernels.
  /// A contiguous tensor of the right number of elements may have any shape, as on an NPU.
  bool takes_any_shape = false;
};

/// The layout of each tensor parameter that the program touches, and that those it only reads lie
/// apart. The guards that fail at a call select the variant that runs it.
std::vector<Guard> guards(const Program& program);
/// The same for a CPU: that the elements of a row are neighbours, and last, that tensors lie apart.
std::vector<Guard> cpu_guards(const Program& program);

}  // namespace tilewright
