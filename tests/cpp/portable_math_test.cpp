// The portable functions, as the simulator runs them, against the C library's doubles.
#include <bit>
#include <cmath>
#include <random>

#include "harness.h"

namespace tilewright {
namespace {

using Unary = Expr (*)(const Expr&);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// `body(x[i], y[i])` for each `i`, in a thread of its own.
std::vector<float> run(std::vector<float> x, std::vector<float> y,
                       FunctionRef<Expr(Builder&, const Expr&, const Expr&)> body) {
  const int64_t size = std::ssize(x);
  std::vector<float> result(size);
  Builder builder("math", {});
  const Expr block = builder.open_kernel({ceil_div(size, 128)}, {128}, {})[0];
  const Expr i = block * 128 + builder.linear_thread_index({});
  std::vector<Expr> elements;
  std::vector<Argument> arguments;
  for (std::vector<float>* data : {&x, &y, &result}) {
    const Buffer tensor = make_tensor("tensor", f32, {size}, {}, {});
    builder.add_tensor(tensor);
    elements.push_back(make_load(tensor, {i}));
    arguments.emplace_back(TensorView{data->data(), f32, {&size, 1}});
  }
  builder.store(elements[2], body(builder, elements[0], elements[1]), {});
  builder.close();
  const ScopedVariable target("TILEWRIGHT_TARGET", "sim");
  compile(builder.finish()).launch(arguments);
  return result;
}

std::vector<float> special_values() {
  std::vector<float> values{NAN};
  // The last is the float that lies nearest to a multiple of pi / 2.
  for (const float x : {0.0F, 1e-45F, 1e-38F, 0.5F, 1.0F, 2.0F, 3.0F, 88.72F, 103.9F, 128.0F,
                        149.5F, 3.14159274F, 1.57079637F, 3e38F, kInfinity, 0x1.F37C8Ap95F}) {
    values.insert(values.end(), {x, -x});
  }
  return values;
}

/// Every binade, and more closely where functions turn.
std::vector<float> arguments(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values = special_values();
  for (int i = 0; i < 20000; ++i) {
    const float unit = static_cast<float>(static_cast<int32_t>(random())) * 0x1p-31F;
    values.insert(values.end(), {std::bit_cast<float>(static_cast<uint32_t>(random())), 2 * unit,
                                 5 * unit, 150 * unit});
  }
  return values;
}

bool within_two_ulp(float actual, double exact) {
  const auto nearest = static_cast<float>(exact);
  if (std::isnan(nearest)) return std::isnan(actual);
  if (std::signbit(actual) != std::signbit(nearest)) return false;
  if (std::isinf(nearest) || exact == 0) return actual == nearest;
  return std::abs(actual - exact) <= 2 * std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

TEST(PortableMath, IsGoodToTwoUlpEverywhere) {
  const std::pair<Unary, double (*)(double)> functions[] = {
      {exp, std::exp},   {exp2, std::exp2}, {log, std::log}, {log2, std::log2}, {log1p, std::log1p},
      {tanh, std::tanh}, {sin, std::sin},   {cos, std::cos}, {erf, std::erf}};
  const std::vector<float> x = arguments(1);
  for (const auto& function : functions) {
    const auto y =
        run(x, x, [&](Builder&, const Expr& a, const Expr&) { return function.first(a); });
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_TRUE(within_two_ulp(y[i], function.second(x[i])))
          << function.first(make_var("x", f32)).str() << " at " << x[i] << " is " << y[i];
    }
  }
}

TEST(PortableMath, PowersFollowC) {
  std::vector<float> x = arguments(2);
  std::vector<float> y = arguments(3);
  for (const float base : special_values()) {
    for (const float exponent : special_values()) {
      x.push_back(base);
      y.push_back(exponent);
    }
  }
  const auto z = run(x, y, [](Builder&, const Expr& a, const Expr& b) { return pow(a, b); });
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_TRUE(within_two_ulp(z[i], std::pow(double{x[i]}, y[i])))
        << x[i] << "^" << y[i] << " is " << z[i];
  }
}

TEST(PortableMath, LeavesGuardedLoadsGuardedAndConditionsFresh) {
  const auto result =
      run({0, 1, 9}, {5, 100, 1}, [](Builder& builder, const Expr& x, const Expr& y) {
        const Buffer two = builder.allocate("two", f32, Scope::Local, {2}, {});
        builder.fill(two, 1, {});
        const Expr count = make_load(two, {0});
        builder.open_while(exp2(count) < y, {});
        builder.store(count, count + 1, {});
        builder.close();
        return select(x < 2, exp2(make_load(two, {cast(i32, x)})), -1.0);
      });
  EXPECT_EQ(result, (std::vector<float>{8, 2, -1}));
}

}  // namespace
}  // namespace tilewright
