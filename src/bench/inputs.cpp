#include "bench/inputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "bench/chores.h"
#include "support/formats.h"
#include "tilewright/math.h"

namespace tilewright::bench {
namespace {

/// The arithmetic of the host, and below that of a kernel. They round alike.
struct OnHost {
  using Word = uint32_t;

  static Word word(uint64_t x) { return static_cast<Word>(x); }
  static Word keep(Word x) { return x; }
  static float as_float(Word bits) { return std::bit_cast<float>(bits); }
  static float centred(Word x, int middle) {
    return static_cast<float>(static_cast<int>(x) - middle);
  }
};

struct InKernel {
  using Word = Expr;

  static Word word(const Expr& x) { return cast(u32, x); }
  static Word keep(const Word& x) { return let("bits", x); }
  static Expr as_float(const Word& bits) { return reinterpret(f32, bits); }
  static Expr centred(const Word& x, int middle) { return cast(f32, cast(i32, x) - middle); }
};

template <class On>
auto mix(typename On::Word x) {
  x = On::keep((x ^ x >> 16) * On::word(int64_t{0x7FEB352D}));
  x = On::keep((x ^ x >> 15) * On::word(int64_t{0x846CA68B}));
  return On::keep(x ^ x >> 16);
}

template <class On, class Index>
auto random_bits(const Index& index, const typename On::Word& seed) {
  return mix<On>(On::keep(On::word(index) ^ mix<On>(On::keep(On::word(index >> 32) + seed))));
}

template <class On, class Index>
auto random_value(Input::Fill fill, const Index& index, const typename On::Word& seed) {
  const auto bits = random_bits<On>(index, seed);
  const auto exponent = ((bits >> 29) + 117) << 23;
  if (fill == Input::Powers) return On::as_float(exponent);
  if (fill == Input::Scales) return On::as_float(exponent | (bits & 0x7FFFFF));
  // Four uniform numbers add up to a bell whose deviation is 65536 / sqrt(3).
  const auto more = mix<On>(bits);
  const auto bell =
      On::centred((bits >> 16) + (bits & 65535) + (more >> 16) + (more & 65535), 131070);
  const auto steps = ((random_bits<On>(index >> 7, ~seed) & 65535) * 5) >> 16;
  constexpr auto kLeastFactor = std::bit_cast<int>(1.7320508F / 65536 / 4);
  return bell * On::as_float((steps << 23) + kLeastFactor);
}

/// The largest magnitude of a row, with its sign.
double peak_of(Input::Fill fill, int64_t row) {
  constexpr int64_t kFiniteMagnitudes = 0x7F80;
  const double sign = row % 2 == 0 ? 1 : -1;
  if (fill == Input::EveryBf16) return sign * decode(bf16, row / 2 % kFiniteMagnitudes);
  return sign * decode(f32, (row / 6 % 255 << 23) + 0x600000 + row / 2 % 3 - 1);
}

/// Distinct experts, if there are enough.
std::vector<int64_t> experts_of_token(const Input& input, int64_t token, uint32_t seed) {
  const int64_t k = input.shape.back();
  const int64_t count = input.number;
  const auto draw = [&](int64_t i) { return random_bits<OnHost>(token * (k + 1) + i, seed); };
  const bool is_uniform = input.fill == Input::Uniform;
  const int64_t first = is_uniform ? draw(0) : 0;
  const int64_t step = is_uniform ? 1 + draw(1) % std::max<int64_t>(count / k, 1) : 1;
  std::vector<int64_t> experts;
  std::set<int64_t> taken;
  for (int64_t slot = 0; slot < k; ++slot) {
    int64_t expert = (first + slot * step) % count;
    if (input.fill == Input::Zipf && slot < count) {
      expert = static_cast<int64_t>(std::pow(count + 1, draw(slot) * 0x1p-32)) - 1;
      while (!taken.insert(expert).second) expert = (expert + 1) % count;
    }
    experts.push_back(expert);
  }
  return experts;
}

/// It keeps the last row, so only one thread may ask.
ops::Entries experts_of(const Input& input, uint32_t seed) {
  const auto last = std::make_shared<std::pair<int64_t, std::vector<int64_t>>>(-1, 0);
  return [=](int64_t token, int64_t slot) {
    if (last->first != token) *last = {token, experts_of_token(input, token, seed)};
    return static_cast<double>(last->second[slot]);
  };
}

bool is_random(Input::Fill fill) {
  using enum Input::Fill;
  return fill == Normal || fill == Powers || fill == Scales || fill == Below;
}

uint32_t spread(uint32_t seed) { return mix<OnHost>(seed + 1); }

struct FillRecipe {
  Type type;
  Input::Fill fill;

  Kernel build() const {
    KernelBuilder kernel("fill");
    const Expr count = kernel.dynamic("count", i64);
    const Tensor x = kernel.input("x", type, {count});
    const Expr seed = kernel.scalar("seed", u32);
    const Expr number = kernel.scalar("number", u32);
    for_each_position(count, [&](const Expr& at) {
      if (fill == Input::Below) return x(at) = random_bits<InKernel>(at, seed) % number;
      x(at) = type.is_integer() ? random_bits<InKernel>(at, seed)
                                : random_value<InKernel>(fill, at, seed);
    });
    return kernel.finish();
  }
  bool operator==(const FillRecipe&) const = default;
};

}  // namespace

ops::Matrix values_of(const Input& input, uint32_t seed) {
  if (input.names_experts()) return {input.type, input.shape, experts_of(input, spread(seed))};
  const auto element = [input, type = input.type, fill = input.fill, columns = input.shape.back(),
                        seed = spread(seed)](int64_t row, int64_t column) -> double {
    const auto index = static_cast<uint64_t>(row * columns + column);
    if (fill == Input::Exactly) return static_cast<double>(input.number);
    if (fill == Input::Counting) return static_cast<double>(index);
    if (fill == Input::Below)
      return random_bits<OnHost>(index, seed) % static_cast<uint32_t>(input.number);
    if (type.is_integer()) {
      const uint32_t top = random_bits<OnHost>(index, seed) << (32 - type.bits);
      return std::ldexp(type.is_signed_integer() ? static_cast<int32_t>(top) : 1.0 * top,
                        type.bits - 32);
    }
    if (is_random(fill)) return nearest_value(type, random_value<OnHost>(fill, index, seed));
    // The others lie up to 2^16 below it, so that some have subnormal codes.
    const uint32_t bits = random_bits<OnHost>(index, seed);
    const double share = std::ldexp(static_cast<int16_t>(bits), -15 - static_cast<int>(bits >> 28));
    return nearest_value(type, peak_of(fill, row) * (column == row % columns ? 1 : share));
  };
  return {input.type, input.shape, element};
}

void fill(const TensorView& tensor, const Input& input, uint32_t seed, Stream stream) {
  if (is_random(input.fill))
    return launch(FillRecipe{input.type, input.fill}, tensor, stream, int64_t{spread(seed)},
                  input.number);
  upload(values_of(input, seed), tensor, stream);
}

}  // namespace tilewright::bench
