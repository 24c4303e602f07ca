// What the generator computes in one iteration of a parallel loop.
#include <algorithm>

#include "generator.h"

namespace tilewright::fuzz {

Expr Generator::fold_back(const Expr& value) { return cast(i32, value) % 7 - 3; }

Expr Generator::element(const std::vector<Expr>& at, const Shape& shape, const Buffer& written) {
  const Type type = random_.pick({f32, f32, f32, i32, i32, f16, bf16, i8, i64});
  std::vector<Expr> x;
  for (int count = random_.pick({1, 1, 2, 2, 3}); count > 0; --count) {
    const Expr value = cast(type, operand(at, shape, written));
    x.push_back(random_.percent(20) ? builder_.bind("x", value, {}) : value);
  }
  if (x.size() == 1) return random_.pick({x[0], x[0], -x[0], abs(x[0])});
  if (x.size() == 3)
    return random_.pick({fold_back(x[0] * x[1] + x[2]), select(x[0] < 0, x[1], x[2])});
  return random_.pick({max(x[0], x[1]), fold_back(x[0] - x[1]), fold_back(x[0] * x[1]),
                       clamp(x[0] + x[1], -3, 3), select(at[0] % 3 == 0, x[0], x[1])});
}

Expr Generator::operand(const std::vector<Expr>& at, const Shape& shape, const Buffer& written) {
  const bool wants_alike = random_.percent(50);
  auto tile = find([&](const Tile& t) { return !wants_alike || t.buffer->extents() == shape; });
  if (tile && storage(tile->buffer) == storage(written)) tile.reset();
  if (!tile && random_.percent(25)) return fold_back(index(at, shape, 1000) + coordinate().value);
  const Shape extents = tile                  ? tile->buffer->extents()
                        : random_.percent(60) ? shape
                                              : Shape{random_.pick(shape)};
  if (!tile) tile = {tensor(type(), extents)};

  std::vector<Expr> where = at;
  if (extents != shape || random_.percent(15)) {
    where.clear();
    for (const int64_t limit : extents) where.push_back(index(at, shape, limit));
  }
  const Expr value = make_load(tile->buffer, where);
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
  switch (random_.between(0, 9)) {
    case 0: return small % limit;
    case 1: return (coordinate().value + small) % limit;
    case 2: return limit - 1 - var % limit;
    case 3: return (var * small + other) % limit;
    case 4: return (var ^ small) % limit;
    case 5: return min(var + small, limit - 1);
    case 6: return make_load(tensor(i32, {shape[first]}, 0, static_cast<int>(limit) - 1), {var});
    case 7: return var % limit;
    default: return var / ((shape[first] + limit - 1) / limit);
  }
}

}  // namespace tilewright::fuzz
