#include "bench/chores.h"

#include <cstring>

#include "runtime/signature.h"
#include "support/formats.h"

namespace tilewright::bench {
namespace {

struct PoisonRecipe {
  Kernel build() const {
    KernelBuilder kernel("poison");
    const Expr count = kernel.dynamic("count", i64);
    const Tensor bytes = kernel.input("bytes", u8, {count});
    for_each_position(count, [&](const Expr& at) { bytes(at) = 255; });
    return kernel.finish();
  }
  bool operator==(const PoisonRecipe&) const = default;
};

struct FiniteRecipe {
  Type type;

  Kernel build() const {
    constexpr int kExponent = 0x7F800000;
    KernelBuilder kernel("find_infinite");
    const Expr count = kernel.dynamic("count", i64);
    const Tensor x = kernel.input("x", type, {count});
    const Tensor found = kernel.input("found", i32, {1});
    for_each_position(count, [&](const Expr& at) {
      for (Taken _ : when((reinterpret(i32, cast(f32, x(at))) & kExponent) == kExponent))
        atomic_max(found(0), 1);
    });
    return kernel.finish();
  }
  bool operator==(const FiniteRecipe&) const = default;
};

struct SpinRecipe {
  Kernel build() const {
    KernelBuilder kernel("spin");
    const Tensor sink = kernel.input("sink", u32, {1});
    const Expr trips = kernel.scalar("trips", i32);
    for (const Expr& block : grid({1}, {.threads = 32})) {
      const Element state = var("state", u32, cast(u32, trips + block));
      for (const Expr& trip : serial(trips)) state = state * state + cast(u32, trip);
      for (Taken _ : when(thread_index() == 0)) sink(0) = state;
    }
    return kernel.finish();
  }
  bool operator==(const SpinRecipe&) const = default;
};

}  // namespace

void for_each_position(const Expr& count, const std::function<void(const Expr&)>& action) {
  constexpr int kPerBlock = 4096;
  for (const Expr& block : grid({cast(i32, ceil_div(count, kPerBlock))}, {.threads = 256})) {
    for (const Expr& i : parallel(kPerBlock)) action(cast(i64, block) * kPerBlock + i);
  }
}

void upload(const ops::Matrix& values, const TensorView& to, Stream stream) {
  std::string bytes;
  for (int64_t i = 0; i < values.rows(); ++i) {
    for (int64_t j = 0; j < values.columns(); ++j) {
      const double value = values.at(i, j);
      const uint64_t bits = to.type.is_float() ? encode(to.type, value) : std::llround(value);
      bytes.append(reinterpret_cast<const char*>(&bits), to.type.bytes());
    }
  }
  Device::get(to.device).copy(to.data, bytes.data(), bytes.size(), stream);
  Device::get(to.device).synchronize(stream);
}

bool is_finite(const TensorView& tensor, Stream stream) {
  if (!tensor.type.is_float() || tensor.type.kind == Type::E2M1) return true;
  Device& device = Device::get(tensor.device);
  int32_t found = 0;
  const Handle flag = device.allocate(sizeof found);
  device.clear(flag.get(), sizeof found, stream);
  launch(FiniteRecipe{tensor.type}, tensor, stream,
         ops::dense_matrix(flag.get(), i32, tensor.device, 1, 1).flat());
  device.copy(&found, flag.get(), sizeof found, stream);
  device.synchronize(stream);
  return found == 0;
}

void poison(const TensorView& tensor, Stream stream) {
  const std::array bytes{static_cast<int64_t>(bytes_of(tensor.type, tensor.shape))};
  launch(PoisonRecipe(), {tensor.data, u8, bytes, nullptr, tensor.device}, stream);
}

void spin(int trips, const TensorView& sink, Stream stream) {
  launch(SpinRecipe(), sink, stream, int64_t{trips});
}

}  // namespace tilewright::bench
