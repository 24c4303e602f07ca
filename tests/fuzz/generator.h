// Builds random programs whose results do not depend on how they are compiled.
//
// Every value is an integer. Most tiles are *small*: they hold -3 to 3, which every signed type
// represents exactly. Sums of their products are then the same in any order, fused or not, so
// results can be compared exactly. A *wide* tile holds such sums, and is folded back before it is
// used again. A tile of an unsigned type or of booleans is loaded, and then only read.
#pragma once

#include <functional>

#include "lang/builder.h"
#include "random.h"
#include "sample.h"

namespace tilewright::fuzz {

inline constexpr Type u4{Type::UInt, 4};

class Generator {
 public:
  Generator(uint64_t seed, const std::set<uint64_t>& left_out);
  Sample finish();

 private:
  using Shape = std::vector<int64_t>;

  static bool is_signed(Type type) { return type.is_float() || type.is_signed_integer(); }

  struct Tile {
    Buffer buffer;
    bool wide = false;
    bool writable = is_signed(buffer->type);
    bool placed = false;  ///< By a given layout, so a role of fewer threads does not hold it.
  };

  /// A value that is the same in all threads of a block, from 0 to `count - 1`.
  struct Coordinate {
    Expr value = 0;
    int64_t count = 1;
  };

  // Structure, in generator.cpp.
  void kernel();
  void on_grid(int64_t columns, int64_t rows, FunctionRef<void()> body);
  /// Gives how many scopes it has opened.
  int open_grid(int64_t columns, int64_t rows);
  void steps(int count);
  void step();
  void plain_step();
  /// Stores the tiles that `body` makes, and then forgets them.
  void scope(FunctionRef<void()> body);
  /// A pipeline gets a few stages, unless it is given their number.
  void loop(LoopKind kind, FunctionRef<void(const Expr& trip)> body, int stages = 0);
  /// Opens a loop that is written as a `while`, and gives the trip.
  Expr open_while(const Expr& trips);
  /// Opens a loop that may start anywhere and go either way, and gives the trip.
  Expr open_counted(const Expr& trips, LoopKind kind, int stages);
  void branch();
  void roles();
  Expr uniform_condition();
  Coordinate coordinate();
  /// The same value, by a way that the compiler may be unable to follow or to foresee.
  Expr disguise(const Expr& value);
  Expr scalar(int64_t value);

  // Tensors and tiles, in storage.cpp.
  /// Its elements are random, from `low` to `high`.
  Buffer tensor(Type type, Shape shape, int low = -3, int high = 3);
  /// A region of a new tensor, which may overhang it. Each dimension moves `along` a coordinate.
  Region input(Type type, const Shape& shape, std::vector<Coordinate> along = {});
  /// The same, and other steps may read the tensor too.
  Region read_only(Type type, const Shape& shape);
  /// As an input, and no other block or trip has a part of it.
  Region output(Type type, const Shape& shape);
  /// Uninitialised. It is a fragment anyway if shared memory is running out.
  Buffer allocate(Type type, const Shape& shape, Scope scope);
  int64_t extent();
  Shape shape();
  /// One that holds every small value.
  Type type();
  /// Sometimes unsigned, or boolean.
  Type any_type();
  Scope home() { return random_.pick({Scope::Shared, Scope::Fragment}); }
  std::optional<Tile> find(FunctionRef<bool(const Tile&)> suits);
  Tile any_tile();

  // Collective operations, in tile_steps.cpp.
  Tile load(Type type, const Shape& shape, Scope scope);
  Tile gather(Type type, const Shape& shape, Scope scope);
  Tile compute(Type type, const Shape& shape, Scope scope);
  /// A small tile: an old one if there is one that suits, as it is or converted.
  Tile obtain(Type type, const Shape& shape, Scope scope);
  void store(const Tile& tile);
  void update();
  void scatter();
  void convert_numbers();
  void update_several();
  void reload();
  void copy_part();
  void copy_some_rows();
  void visit_some();
  void pass_through_global();
  void view_as_bytes();
  void reshape();
  void transpose();
  void reduce();
  void reduce_part();
  void atomic_tile();
  void atomic_tickets();
  void store_twice();

  // Gemms, in gemm_steps.cpp.
  void gemm();
  void gemm_into_part();
  void pipelined_gemm();
  void attention();
  void matmul(int64_t m, int64_t n);
  Type operand_type();
  int64_t depth(Type operands);
  Type accumulator_type(Type operands);
  /// Prepares the operands, and gives the gemm itself.
  std::function<void()> product(const Region& c, Type operands, int64_t k, const Expr& clear,
                                bool fresh_operands, bool async = false);

  // What only some programs use, in expert_steps.cpp.
  void expert_step();
  void scan();
  void use_reducer();
  std::shared_ptr<const ThreadMap> thread_map(const Shape& shape, int replicas);
  void place_fragment();
  void place_loop();
  void load_between(const CopyFlags& flags, FunctionRef<void()> wait);
  void load_in_group();
  void load_by_barrier();
  void store_in_group();
  void start_gemm();

  // The Ascend dialect, in npu_steps.cpp.
  void npu_kernel();
  void take_turns(const Expr& vid, FunctionRef<void()> work);
  void fill_shared_memory();
  void npu_step();
  /// A small tile of two dimensions, old or new.
  Buffer matrix(std::optional<Shape> wanted = {}, std::optional<Type> element = {});
  Expr size_within(int64_t whole);
  void make_small(const Buffer& tile);
  void apply_function();
  void choose_by_mask();
  void round_halves();
  void copy_by_size();
  void reduce_dimensions();
  void multiply_by_size();
  void act_on_scalars();

  // The bodies of parallel loops, in elements.cpp.
  /// A small value for iteration `at` of a loop over `shape`. It reads `written` only at `at`.
  Expr element(const std::vector<Expr>& at, const Shape& shape, const Buffer& written);
  Expr operand(const std::vector<Expr>& at, const Shape& shape, const Buffer& written);
  Expr index(const std::vector<Expr>& at, const Shape& shape, int64_t limit);
  /// From 0 to `limit - 1`, and different for each `var` in that range.
  Expr permuted(const Expr& var, int64_t limit);
  Expr integer_puzzle(const Expr& a, const Expr& b);
  static Expr fold_back(const Expr& value);

  // What single threads do, in thread_steps.cpp.
  void thread_code();
  Expr exchange(const Expr& value);
  Expr shuffle(const Expr& value);
  Expr use_local_array(const Expr& value);
  Expr diverge(const Expr& value);
  Expr count_atomically(const Expr& value);
  Expr exchange_among_some(const Expr& value);
  Expr copy_vectors(const Expr& value);
  void poke_tile();
  Expr rank() const { return builder_.linear_thread_index({}) - first_thread_; }

  const std::set<uint64_t>& left_out_;
  Random random_;
  Builder builder_;
  Sample sample_;
  bool tidy_;   ///< Sizes and alignments that suit the fast forms.
  bool large_;  ///< Most programs are small, since the time goes into running them.
  bool for_npu_;
  int first_thread_ = 0;  ///< These two are the current role's.
  int threads_ = 0;
  Coordinate x_, y_;  ///< The block's.
  Coordinate visit_;  ///< Numbers the trips of all enclosing loops together.
  std::vector<Tile> tiles_;
  std::vector<Buffer> read_only_;
  int64_t shared_bytes_ = 0;
  int names_ = 0;
  int depth_ = 0;
  int stages_ = 1;
  bool in_role_ = false;
};

}  // namespace tilewright::fuzz
