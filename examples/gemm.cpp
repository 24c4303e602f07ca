// A GEMM with its bias and activation fused into the epilogue, in the C++ tile language. It runs on
// the GPU if there is one, and otherwise on the simulator.
#include <tilewright/compile.h>
#include <tilewright/language.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <random>

using namespace tilewright;

namespace {

struct Tiles {
  int m = 128, n = 128, k = 64;
  int stages = 2;
};

/// out = relu(a * transpose(b) + bias), for any number of rows.
Kernel linear_relu(int n, int k, const Tiles& t) {
  KernelBuilder kernel("linear_relu");
  const Expr m = kernel.dynamic("m");
  const Tensor a = kernel.input("a", bf16, {m, k});
  const Tensor b = kernel.input("b", bf16, {n, k});
  const Tensor bias = kernel.input("bias", bf16, {n});
  const Tensor out = kernel.output("out", f32, {m, n});

  for (auto [bx, by] : grid({ceil_div(n, t.n), ceil_div(m, t.m)}, {.threads = 256})) {
    const Tile a_tile = shared("a_tile", bf16, {t.m, t.k});
    const Tile b_tile = shared("b_tile", bf16, {t.n, t.k});
    const Tile acc = fragment("acc", f32, {t.m, t.n});

    clear(acc);
    for (Expr step : pipelined(ceil_div(k, t.k), {.stages = t.stages})) {
      copy(a.at(by * t.m, step * t.k), a_tile);
      copy(b.at(bx * t.n, step * t.k), b_tile);
      gemm(a_tile, b_tile, acc, {.transpose_b = true});
    }
    for (auto [i, j] : parallel(t.m, t.n)) acc(i, j) = max(acc(i, j) + bias(bx * t.n + j), 0.0f);
    copy(acc, out.at(by * t.m, bx * t.n));
  }
  return kernel.finish();
}

/// Small whole numbers, which bfloat16 holds and float32 sums exactly, and their copy on a device.
struct Input {
  std::vector<float> values;
  Handle memory;

  Input(Device& device, int count, std::mt19937& random) : memory(device.allocate(count * 2UL)) {
    std::vector<uint16_t> halves;
    for (int i = 0; i < count; ++i) {
      values.push_back(static_cast<float>(random() % 9) - 4);
      halves.push_back(std::bit_cast<uint32_t>(values.back()) >> 16);
    }
    device.copy(memory.get(), halves.data(), count * 2UL, nullptr);
    device.synchronize(nullptr);
  }
};

}  // namespace

int main() try {
  constexpr int kM = 200, kN = 256, kK = 320;
  const CompiledKernel kernel = compile(linear_relu(kN, kK, {}));
  Device& device = Device::get({kernel.device_kind()});

  std::mt19937 random;
  const Input a(device, kM * kK, random), b(device, kN * kK, random), bias(device, kN, random);
  std::vector<float> out(size_t{kM} * kN);
  const Handle out_memory = device.allocate(out.size() * sizeof(float));
  const auto view = [&](const Handle& memory, Type type, std::initializer_list<int64_t> shape) {
    return TensorView{.data = memory.get(), .type = type, .shape = shape, .device = device.id()};
  };
  kernel.launch({view(a.memory, bf16, {kM, kK}), view(b.memory, bf16, {kN, kK}),
                 view(bias.memory, bf16, {kN}), view(out_memory, f32, {kM, kN})});
  device.copy(out.data(), out_memory.get(), out.size() * sizeof(float), nullptr);
  device.synchronize(nullptr);

  int wrong = 0;
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN; ++j) {
      float sum = bias.values[j];
      for (int k = 0; k < kK; ++k) sum += a.values[i * kK + k] * b.values[j * kK + k];
      wrong += out[i * kN + j] != std::max(sum, 0.0f);
    }
  }
  std::printf("on %s, %d of %zu outputs differ from the reference\n",
              kernel.report().target.c_str(), wrong, out.size());
  return wrong == 0 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
