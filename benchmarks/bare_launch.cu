// Prints the host microseconds of one bare driver launch whose parameters are three tensor maps.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

__global__ void empty(__grid_constant__ const CUtensorMap, __grid_constant__ const CUtensorMap,
                      __grid_constant__ const CUtensorMap) {}

int main() {
  constexpr int kBatches = 51, kLaunches = 200;
  CUfunction function;
  if (cudaFree(nullptr) || cudaGetFuncBySymbol(&function, reinterpret_cast<void*>(empty))) return 1;

  CUtensorMap map{};
  void* parameters[] = {&map, &map, &map};
  std::vector<double> samples;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kLaunches; ++i) {
      if (cuLaunchKernel(function, 1, 1, 1, 384, 1, 1, 0, nullptr, parameters, nullptr)) return 1;
    }
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    samples.push_back(took.count() / kLaunches);
    if (cuCtxSynchronize()) return 1;
  }
  std::sort(samples.begin(), samples.end());
  std::printf("%f\n", samples[kBatches / 2]);
}
