// What the generator computes in one iteration of a parallel loop.
#include <algorithm>
#include <numeric>

#include "generator.h"

namespace tilewright::fuzz {

Expr Generator::fold_back(const Expr& value) { return cast(i32, value) % 7 - 3; }

Expr Generator::element(const std::vector<Expr>& at, const Shape& shape, const Buffer& written) {
  const Type type = random_.pick({f32, f32, f32, i32, i32, i32, f16, bf16, i8, i64, f64});
  std::vector<Expr> x;
  for (int count = random_.pick({1, 1, 2, 2, 3}); count > 0; --count) {
    const Expr value = cast(type, operand(at, shape, written));
    x.push_back(random_.percent(20) ? builder_.bind("x", value, {}) : value);
  }
  if (random_.percent(12)) return integer_puzzle(x.front(), index(at, shape, 50));
  if (x.size() == 1) return random_.pick({x[0], x[0], -x[0], abs(x[0])});
  if (x.size() == 3)
    return random_.pick({fold_back(x[0] * x[1] + x[2]), select(x[0] < 0, x[1], x[2])});
  return random_.pick({max(x[0], x[1]), fold_back(x[0] - x[1]), fold_back(x[0] * x[1]),
                       clamp(x[0] + x[1], -3, 3), select(at[0] % 3 == 0, x[0], x[1])});
}

/// Signs, widths and wrapping, where C differs from the language.
Expr Generator::integer_puzzle(const Expr& a, const Expr& b) {
  const Type type = random_.pick({i32, i32, i64, i16, i8, u8, u16, u32});
  const Expr x = cast(type, cast(i32, a) * 5 + b - 20);
  const Expr n = make_int(type, random_.pick({2, 3, 4, 7, 8}));
  const Expr y = random_.percent(70) ? n : cast(type, b % 5 + 1);
  const Expr result = random_.pick({x / y, x % y, trunc_div(x, y), trunc_mod(x, y), x * x * y,
                                    (x & y) ^ ~x, x >> (y % 4), min(x, y) | n, cast(type, x < y)});
  return fold_back(result);
}

Expr Generator::permuted(const Expr& var, int64_t limit) {
  int64_t small = random_.between(2, 5);
  switch (random_.between(0, 4)) {
    case 0: return (var + coordinate().value + small) % limit;
    case 1:
      while (std::gcd(small, limit) != 1) ++small;
      return var * small % limit;
    case 2: return var ^ small % (limit & -limit);
    case 3:
      if (limit % small == 0) return var % small * (limit / small) + var / small;
      [[fallthrough]];
    default: return limit - 1 - var;
  }
}

Expr Generator::operand(const std::vector<Expr>& at, const Shape& shape, const Buffer& written) {
  const bool wants_alike = random_.percent(50);
  auto tile = find([&](const Tile& t) { return !wants_alike || t.buffer->extents() == shape; });
  if (tile && storage(tile->buffer) == storage(written)) tile.reset();
  if (!tile && random_.percent(25)) return fold_back(index(at, shape, 1000) + coordinate().value);
  const Shape extents = tile                  ? tile->buffer->extents()
                        : random_.percent(60) ? shape
                                              : Shape{random_.pick(shape)};
  if (!tile) tile = {tensor(any_type(), extents)};

  std::vector<Expr> where = at;
  if (extents != shape || random_.percent(15)) {
    where.clear();
    for (const int64_t limit : extents) where.push_back(index(at, shape, limit));
  }
  // A neighbour. Past the edge, global memory gives zero, and any other needs a guard.
  const int shift = random_.percent(12) ? random_.pick({-2, -1, 1, 4}) : 0;
  where.back() = where.back() + shift;
  Expr value = make_load(tile->buffer, where);
  if (shift != 0 && (tile->buffer->scope != Scope::Global || random_.percent(30))) {
    const Expr inside = shift < 0 ? where.back() >= 0 : where.back() < extents.back();
    value = select(inside, value, cast(value.type(), 1));
  }
  return tile->wide ? fold_back(value) : value;
}

/// From 0 to `limit - 1`. Mostly what people write: a broadcast, a transpose, a group.
Expr Generator::index(const std::vector<Expr>& at, const Shape& shape, int64_t limit) {
  const auto last = static_cast<int>(at.size()) - 1;
  const int first = random_.between(0, last);
  for (int i = 0; i <= last; ++i) {
    const size_t d = (first + i) % at.size();
    if (shape[d] == limit && random_.percent(85)) return at[d];
  }
  const Expr& var = at[first];
  const Expr& other = at[random_.between(0, last)];
  const int small = random_.between(1, 5);
  switch (random_.between(0, 12)) {
    case 0: return small % limit;
    case 1: return (coordinate().value + small) % limit;
    case 2: return limit - 1 - var % limit;
    case 3: return (var * small + other) % limit;
    case 4: return (var ^ small) % limit;
    case 5: return min(var + small, limit - 1);
    case 6: return make_load(tensor(i32, {shape[first]}, 0, static_cast<int>(limit) - 1), {var});
    case 7: return var % limit;
    case 8: return (var - other - small) / 2 % limit;
    case 9: return (var / small * small + other % small) % limit;
    case 10: return permuted(var % limit, limit);
    default: return var / ((shape[first] + limit - 1) / limit);
  }
}

}  // namespace tilewright::fuzz
