// The generator's programs for an NPU. Each flag is set in the text before it is awaited, so the
// order of the text is one in which the units may run.
#include "generator.h"
#include "lang/ascend/operations.h"

namespace tilewright::fuzz {
namespace {

using ascend::Transfer;

Operand corner_of(const Region& region) { return Operand(region.corner); }

}  // namespace

void Generator::npu_kernel() {
  sample_.features.insert("a launch for an NPU");
  threads_ = 128;
  const int blocks = random_.between(1, 3);
  const auto indices =
      builder_.open_npu_kernel({random_.percent(25) ? scalar(blocks) : blocks}, {});
  x_ = {indices[0], blocks};
  const auto work = [&] {
    if (random_.percent(15)) fill_shared_memory();
    steps(random_.between(1, 3));
  };
  if (random_.percent(50)) {
    scope(work);
  } else if (random_.percent(70)) {
    take_turns(indices[1], work);
  } else {
    loop(LoopKind::Serial, [&](const Expr&) { take_turns(indices[1], work); });
  }
  builder_.close();
}

/// The units pass a tile on from one to the next.
void Generator::take_turns(const Expr& vid, FunctionRef<void()> work) {
  sample_.features.insert("units and flags");
  Buffer passed;
  Shape shape;
  Expr flag;
  bool is_cube = random_.percent(50);
  for (int turns = random_.between(1, 3); turns > 0; --turns, is_cube = !is_cube) {
    builder_.open_scope(is_cube ? kCubeUnit : kVectorUnits, {});
    y_ = is_cube ? Coordinate{} : Coordinate{vid, 2};
    const Expr place = x_.value * visit_.count + visit_.value;
    scope([&] {
      if (passed) {
        builder_.use_flag(Intrinsic::WaitFlag, flag, {});
        const Tile& tile = tiles_.emplace_back(Tile{allocate(f32, shape, Scope::Shared)});
        ascend::copy(builder_, Operand(make_load(passed, {place, is_cube ? 1 : 0, 0, 0})),
                     tile.buffer, {}, Transfer::Store, {});
      }
      work();
      if (turns == 1) return;
      const Buffer tile = matrix();
      shape = tile->extents();
      passed = tensor(f32, {x_.count * visit_.count, 2, shape[0], shape[1]});
      ascend::copy(builder_, tile, Operand(make_load(passed, {place, y_.value, 0, 0})), {},
                   Transfer::Store, {});
      flag = random_.percent(50) ? Expr(turns) : visit_.value % 2 + 4 * turns;
      builder_.use_flag(Intrinsic::SetFlag, flag, {});
    });
    builder_.close();
  }
  y_ = {};
}

/// The program's own buffers come first, so the generator's go to global memory.
void Generator::fill_shared_memory() {
  const Buffer ballast =
      builder_.allocate_in(NpuMemory::L1, i32, {random_.pick({39000, 55000})}, {});
  const Expr element = make_load(ballast, {x_.value});
  builder_.store(element, x_.value, {});
  builder_.store(output(i32, {1}).corner, element, {});
}

void Generator::npu_step() {
  using G = Generator;
  if (depth_ < 2 && random_.percent(22)) {
    if (random_.percent(30)) return branch();
    return loop(random_.pick({LoopKind::Serial, LoopKind::Pipelined}),
                [&](const Expr&) { steps(random_.between(1, 2)); });
  }
  (this->*random_.pick({&G::apply_function, &G::apply_function, &G::apply_function,
                        &G::choose_by_mask, &G::round_halves, &G::copy_by_size,
                        &G::reduce_dimensions, &G::multiply_by_size, &G::multiply_by_size,
                        &G::act_on_scalars}))();
}

Buffer Generator::matrix(std::optional<Shape> wanted, std::optional<Type> element) {
  const auto old = find([&](const Tile& tile) {
    return !tile.wide && tile.buffer->rank() == 2 &&
           (!wanted || tile.buffer->extents() == *wanted) &&
           (!element || tile.buffer->type == *element);
  });
  if (old && random_.percent(75)) return old->buffer;
  const Type type = element ? *element : random_.pick({f32, f32, f16, bf16, i32, i16});
  const Shape shape = wanted ? *wanted : Shape{extent(), extent()};
  const Region from = input(type, shape);
  const Buffer tile = tiles_.emplace_back(Tile{allocate(type, shape, Scope::Shared)}).buffer;
  ascend::copy(builder_, from, tile, {}, Transfer::Store, {});
  return tile;
}

/// At most `whole`, and perhaps less than nothing.
Expr Generator::size_within(int64_t whole) {
  const int part = random_.between(-1, static_cast<int>(whole));
  switch (random_.between(0, 5)) {
    case 0: return std::max(part, 1);
    case 1: return scalar(random_.percent(50) ? part : whole);
    case 2: return min(whole, whole + part - x_.value * whole);
    default: return whole;
  }
}

void Generator::make_small(const Buffer& tile) {
  ascend::apply(builder_, "vclamp", {tile, Expr(-3), Expr(3)}, tile, {});
}

void Generator::apply_function() {
  const Buffer out = matrix();
  const int64_t rows = out->extents()[0];
  const int64_t columns = out->extents()[1];
  const auto input = [&]() -> ascend::Input {
    switch (random_.between(0, 6)) {
      case 0: return Expr(random_.between(-3, 3));
      case 1: return make_load(out, {rows / 2, x_.value % columns});
      case 2: return Region{make_address(out, {coordinate().value % rows, 0}), {1, columns}};
      case 3: return matrix(Shape{rows, 1});
      case 4: return out;
      default: return matrix(out->extents());
    }
  };
  const auto [name, count] = random_.pick<std::pair<const char*, int>>({{"vadd", 2},
                                                                        {"vsub", 2},
                                                                        {"vmul", 2},
                                                                        {"vmax", 2},
                                                                        {"vmin", 2},
                                                                        {"vabs", 1},
                                                                        {"vrelu", 1},
                                                                        {"vbrc", 1},
                                                                        {"vclamp", 3}});
  std::vector<ascend::Input> inputs;
  while (std::ssize(inputs) < count) inputs.push_back(input());
  const Expr live = size_within(rows);
  ascend::apply(builder_, name, inputs,
                live.as_int() ? Operand(out) : Region{whole(out).corner, {live, columns}}, {});
  make_small(out);
}

void Generator::choose_by_mask() {
  const Buffer out = matrix();
  const Buffer mask = allocate(boolean, out->extents(), Scope::Shared);
  const Buffer other = allocate(boolean, out->extents(), Scope::Shared);
  const Buffer places = allocate(i32, out->extents(), Scope::Shared);
  const int stride = random_.between(-2, 2);
  ascend::arange(builder_, places, {stride, 1}, coordinate().value, {});
  ascend::apply(builder_, "vcmp lt", {places, Expr(random_.between(0, 20))}, mask, {});
  const char* test = random_.pick({"vcmp eq", "vcmp ne", "vcmp le", "vcmp gt", "vcmp ge"});
  ascend::apply(builder_, test, {out, matrix(out->extents())}, other, {});
  ascend::apply(builder_, "vnot", {other}, other, {});
  ascend::apply(builder_, random_.pick({"vand", "vor", "vxor"}), {mask, other}, mask, {});
  ascend::apply(builder_, "vselect", {mask, matrix(out->extents()), out}, out, {});
}

void Generator::round_halves() {
  const Buffer out = matrix();
  const Buffer parts = allocate(f32, out->extents(), Scope::Shared);
  const Buffer rounded =
      allocate(random_.pick({f32, f16, bf16, i8, i32}), out->extents(), Scope::Shared);
  ascend::apply(builder_, "vmul", {out, Expr(random_.pick({0.5, 0.75, 0.3}))}, parts, {});
  ascend::cast(builder_, parts, rounded, {}, static_cast<ascend::Rounding>(random_.between(0, 5)),
               {});
  store({rounded});
}

void Generator::copy_by_size() {
  const Buffer tile = matrix();
  const Shape shape = tile->extents();
  const Expr rows = size_within(shape[0]);
  const ascend::Size size{rows, size_within(shape[1])};
  const Region own = whole(tile);
  switch (random_.between(0, 4)) {
    case 0: {
      const Buffer from = tensor(tile->type, {shape[0] + 1, shape[1]});
      return ascend::copy(builder_, Operand(make_load(from, {x_.value, 0})), tile, size,
                          Transfer::Store, {});
    }
    case 1:
      return ascend::copy(builder_, Operand(make_load(tile, {0, shape[1] / 3})), tile, size,
                          Transfer::Store, {});
    case 2:
      return ascend::copy(builder_, tile, corner_of(output(f32, shape)), size,
                          Transfer::StoreAfterRelu, {});
    case 3:
      return ascend::copy(builder_, corner_of(own), tensor(random_.pick({f32, i32}), shape), size,
                          Transfer::AddAtomically, {});
    default: return ascend::reshape(builder_, tile, matrix(Shape{shape[1], shape[0]}), {});
  }
}

void Generator::reduce_dimensions() {
  const Buffer source = matrix();
  const auto dimensions = random_.pick<std::vector<int>>({{0}, {1}, {-1}, {0, 1}});
  Shape kept = source->extents();
  for (const int dimension : dimensions) kept[(dimension + 2) % 2] = 1;
  const Buffer result = matrix(kept, random_.pick({f32, i32}));
  ascend::Size size;
  for (const int64_t extent : random_.percent(40) ? source->extents() : Shape{})
    size.push_back(size_within(extent));
  const Reduction kind = random_.pick({Reduction::Sum, Reduction::Sum, Reduction::Max,
                                       Reduction::Min, Reduction::AbsSum, Reduction::AbsMax});
  ascend::reduce(builder_, kind, source, result, dimensions, size, random_.percent(60), {});
  store({result, true});
  make_small(result);
}

void Generator::multiply_by_size() {
  sample_.features.insert("a gemm");
  const Type operands = random_.pick({f16, f16, bf16, i8, f32});
  const Buffer c = matrix({}, operands == i8 ? i32 : f32);
  const int64_t m = c->extents()[0];
  const int64_t n = c->extents()[1];
  const int64_t k = extent();
  GemmFlags flags;
  flags.transpose_a = random_.percent(25);
  flags.transpose_b = random_.percent(50);
  flags.clear = random_.percent(50) ? uniform_condition() : random_.percent(50);
  const Buffer a = matrix(flags.transpose_a ? Shape{k, m} : Shape{m, k}, operands);
  const Buffer b = matrix(flags.transpose_b ? Shape{n, k} : Shape{k, n}, operands);
  ascend::Size size;
  for (const int64_t extent : random_.percent(50) ? Shape{m, k, n} : Shape{})
    size.push_back(size_within(extent));
  ascend::gemm(builder_, a, b, c, size, flags, {});
  store({c, true});
  make_small(c);
}

/// Each statement runs once, and sees what the one before has stored.
void Generator::act_on_scalars() {
  const Buffer tile = matrix();
  const Shape shape = tile->extents();
  const Expr total = make_load(allocate(i32, {1}, Scope::Local), {0});
  const Expr out = load_of(output(i32, {1}).corner);
  builder_.store(total, 0, {});
  const Expr step = builder_.open_loop(0, random_.between(1, 4), 1, LoopKind::Serial, 0, {});
  const Expr element = make_load(tile, {step % shape[0], (step + x_.value) % shape[1]});
  builder_.store(element, -element, {});
  if (random_.percent(60)) builder_.store(total, total + cast(i32, element), {});
  builder_.store(out, out + total + 1, {});
  builder_.close();
}

}  // namespace tilewright::fuzz
