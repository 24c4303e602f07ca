// The generator's gemms.
#include <algorithm>

#include "generator.h"

namespace tilewright::fuzz {

Type Generator::operand_type() {
  if (random_.percent(8)) return random_.pick({f64, i4, tf32, u8, e2m1});
  return random_.pick({f16, f16, f16, bf16, bf16, bf16, f32, e4m3, e4m3, e5m2, i8});
}

int64_t Generator::depth(Type operands) {
  const int64_t k = std::min<int64_t>(extent(), operands.bits > 16 ? 40 : 72);
  return tidy_ && random_.percent(90) ? std::max<int64_t>(k, 256 / operands.bits) : k;
}

Type Generator::accumulator_type(Type operands) {
  if (operands.is_integer()) return i32;
  if (operands == f64) return f64;
  return operands == f16 && random_.percent(20) ? f16 : f32;
}

std::function<void()> Generator::product(const Region& c, Type operands, int64_t k,
                                         const Expr& clear, bool fresh_operands, bool async) {
  sample_.features.insert("a gemm");
  const GemmFlags flags{
      random_.percent(20), random_.percent(50), clear,
      random_.pick({WarpPolicy::Square, WarpPolicy::FullRow, WarpPolicy::FullCol}), async};
  const auto matrix = [&](int64_t across, bool k_first, int percent_shared) -> Region {
    const Scope scope = random_.percent(percent_shared) ? Scope::Shared : Scope::Fragment;
    Type type = operands == e4m3 && random_.percent(20) ? e5m2 : operands;
    if (operands.is_float() && random_.percent(3)) type = any_type();
    if (across > 1 && k > 1 && across * k <= 4096 && random_.percent(6)) {
      const Shape stack = k_first ? Shape{2, k, across} : Shape{2, across, k};
      const Buffer tile = obtain(type, stack, scope).buffer;
      return {make_address(tile, {coordinate().value % 2, 0, 0}), {1, stack[1], stack[2]}};
    }
    const int halves = k <= 64 && random_.percent(12) ? 2 : 1;
    const auto ordered = [&](auto x, auto along) {
      return k_first ? std::vector{along, x} : std::vector{x, along};
    };
    const Shape shape = ordered(across, halves * k);
    const Tile tile = fresh_operands && random_.percent(85) ? load(type, shape, scope)
                                                            : obtain(type, shape, scope);
    const Expr half = halves == 1 ? 0 : random_.percent(70) ? Expr(1) : coordinate().value % 2;
    return {make_address(tile.buffer, ordered(Expr(0), half * k)), to_exprs(ordered(across, k))};
  };
  const Region a =
      matrix(constant(c.extents[c.axes(2)[0]]), flags.transpose_a, fresh_operands ? 85 : 55);
  const Region b = matrix(constant(c.extents[c.axes(2)[1]]), !flags.transpose_b, 90);
  return [this, a, b, c, flags] { builder_.gemm(a, b, c, flags, {}); };
}

/// Often chained: an earlier result gives the shape of A, or is the accumulator again.
void Generator::gemm() {
  const Type operands = operand_type();
  const Type sum = accumulator_type(operands);
  const auto earlier = find([](const Tile& tile) {
    return tile.buffer->rank() == 2 && tile.buffer->elements() <= 8192 &&
           std::ranges::max(tile.buffer->extents()) <= 130;
  });
  Shape mnk{tidy_ ? random_.pick({16, 32, 64, 64, 64, large_ ? 128 : 64}) : extent(), extent(),
            depth(operands)};
  if (earlier && random_.percent(60)) {
    const Buffer& buffer = earlier->buffer;
    if (earlier->wide && earlier->writable && buffer->type == sum &&
        buffer->scope == Scope::Fragment && random_.percent(50)) {
      return product(whole(buffer), operands, mnk[2],
                     random_.percent(20) ? uniform_condition() : false, false)();
    }
    mnk = {buffer->extents()[0], std::min<int64_t>(mnk[1], 72), buffer->extents()[1]};
  }
  const Tile c{allocate(sum, {mnk[0], mnk[1]}, Scope::Fragment), true};
  const int start = random_.between(0, 3);
  if (start == 0) builder_.copy(input(sum, {mnk[0], mnk[1]}), c.buffer, true, {});
  if (start == 1) builder_.fill(c.buffer, 0, {});
  product(whole(c.buffer), operands, mnk[2], start > 1, false)();
  tiles_.push_back(c);
}

void Generator::gemm_into_part() {
  const Type operands = operand_type();
  const Shape part{std::min<int64_t>(extent(), 64), std::min<int64_t>(extent(), 64)};
  const int axis = random_.between(0, 1);
  Shape shape = part;
  shape[axis] *= 2;
  const Type sum = operands.is_float() && random_.percent(30) ? f16 : accumulator_type(operands);
  const Buffer c = load(sum, shape, Scope::Fragment).buffer;
  tiles_.pop_back();
  std::vector<Expr> corner{0, 0};
  corner[axis] = (random_.percent(70) ? Expr(1) : coordinate().value % 2) * part[axis];
  product({make_address(c, corner), to_exprs(part)}, operands, 32, random_.percent(30), false)();
  tiles_.push_back({c, true});
}

void Generator::pipelined_gemm() {
  const Type operands = operand_type();
  Shape shape{tidy_ ? random_.pick({32, 64, 64, large_ ? 128 : 64}) : extent(), extent()};
  if (large_ && threads_ >= 256 && operands.bits <= 16 && random_.percent(15)) {
    shape = random_.pick<Shape>({{128, 256}, {256, 64}, {192, 96}, {128, 176}});
  }
  const int64_t k = depth(operands);
  std::vector<Buffer> sums;
  for (int count = shape[0] * shape[1] <= 8192 && random_.percent(20) ? 2 : 1; count > 0; --count) {
    sums.push_back(allocate(accumulator_type(operands), shape, Scope::Fragment));
    builder_.fill(sums.back(), 0, {});
    tiles_.push_back({sums.back(), true});
  }
  const auto body = [&](const Expr& trip) {
    const size_t outer = tiles_.size();
    std::vector<std::function<void()>> gemms;
    for (const Buffer& sum : sums) {
      const Expr clear = random_.pick<Expr>({false, false, false, trip == 0, trip % 2 == 1, true});
      gemms.push_back(
          product(whole(sum), operands, k, clear, gemms.empty() || random_.percent(50)));
    }
    if (random_.percent(20)) gemms.push_back(product(whole(sums[0]), operands, k, false, false));
    for (const auto& gemm : gemms) gemm();
    if (random_.percent(70)) return tiles_.resize(outer);
    steps(random_.between(1, 2));
  };
  const int64_t stage_bytes = (shape[0] + shape[1]) * k * operands.bytes();
  const bool overflows = stage_bytes >= 1024 && random_.percent(20);
  loop(LoopKind::Pipelined, body, overflows ? static_cast<int>(250'000 / stage_bytes) : 0);
}

/// As people write it.
void Generator::matmul(int64_t m, int64_t n) {
  sample_.features.insert("a gemm");
  const Type type = operand_type();
  const int64_t k = 256 / type.bits;
  const Buffer sum = allocate(accumulator_type(type), {m, n}, Scope::Fragment);
  builder_.fill(sum, 0, {});
  tiles_.push_back({sum, true});
  loop(LoopKind::Pipelined, [&](const Expr&) {
    const Buffer a = allocate(type, {m, k}, Scope::Shared);
    const Buffer b = allocate(type, {n, k}, Scope::Shared);
    builder_.copy(input(type, {m, k}, {y_, visit_}), a, true, {});
    builder_.copy(input(type, {n, k}, {x_, visit_}), b, true, {});
    builder_.gemm(a, b, sum, {.transpose_b = true}, {});
  });
}

/// Two gemms in a pipeline, the second fed by the first, with a running row statistic between them.
void Generator::attention() {
  sample_.features.insert({"a gemm", "a reduction"});
  const Type type = random_.pick({f16, f16, bf16, bf16, bf16, e4m3, f32});
  const int64_t rows = tidy_ ? std::clamp(threads_ / 2, 64, 192) : std::min<int64_t>(extent(), 72);
  const int64_t keys = depth(type);
  const int64_t width = large_ ? 64 : random_.pick({16, 32, 32});
  const Buffer q =
      load(type, {rows, width}, random_.percent(80) ? Scope::Shared : Scope::Fragment).buffer;
  const Buffer scores = allocate(f32, {rows, keys}, Scope::Fragment);
  const Buffer weights = allocate(type, {rows, keys}, Scope::Fragment);
  const Buffer peak = allocate(f32, {rows}, Scope::Fragment);
  const Buffer out = allocate(f32, {rows, width}, Scope::Fragment);
  builder_.fill(peak, 0, {});
  builder_.fill(out, 0, {});
  tiles_.insert(tiles_.end(), {{peak, true}, {out, true}});

  loop(LoopKind::Pipelined, [&](const Expr& trip) {
    const size_t outer = tiles_.size();
    const bool transposes_v = type.bits != 16 || random_.percent(20);
    const int when_v_loads = random_.between(0, 2);
    Buffer v;
    const auto load_v = [&](int moment) {
      if (moment != when_v_loads) return;
      v = load(type, transposes_v ? Shape{width, keys} : Shape{keys, width}, Scope::Shared).buffer;
    };
    load_v(0);
    const Buffer k = load(type, {keys, width}, Scope::Shared).buffer;
    load_v(1);
    const bool masks = random_.percent(50);
    if (masks) {
      const std::vector<Expr> at = builder_.open_parallel(scores->shape, {});
      builder_.store(make_load(scores, at), select(at[0] >= trip * keys + at[1], 0, -9), {});
      builder_.close();
    }
    builder_.gemm(q, k, scores, {.transpose_b = true, .clear = !masks}, {});
    builder_.reduce(Reduction::Max, scores, peak, {.clear = false}, {});
    if (random_.percent(15)) steps(1);

    for (const Buffer& target : {weights, out}) {
      const std::vector<Expr> at = builder_.open_parallel(target->shape, {});
      const Expr row = make_load(peak, {at[0]});
      const Expr value = target == out ? make_load(out, at) * (cast(i32, row) % 2 * 2 - 1)
                                       : fold_back(make_load(scores, at) - row);
      builder_.store(make_load(target, at), value, {});
      builder_.close();
    }
    load_v(2);
    builder_.gemm(weights, v, out, {.transpose_b = transposes_v}, {});
    if (random_.percent(85)) tiles_.resize(outer);
  });
}

}  // namespace tilewright::fuzz
