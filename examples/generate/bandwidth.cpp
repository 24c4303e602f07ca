#include "bandwidth.h"

#include <tilewright/compile.h>
#include <tilewright/language.h>

#include <algorithm>

#include "weights.h"

namespace generate {
namespace {

using namespace tilewright;

constexpr int kRun = 1024, kRuns = 64;  // Words, and runs of them for each block.

Kernel sum_blocks() {
  KernelBuilder kernel("sum_blocks");
  const Expr blocks = kernel.dynamic("blocks");
  const Tensor words = kernel.input("words", i32, {blocks, kRuns, kRun});
  const Tensor sums = kernel.input("sums", i32, {blocks});
  for (const Expr& block : grid({blocks}, {.threads = 256})) {
    const Tile parts = fragment("parts", i32, {kRun});
    const Tile sum = fragment("sum", i32, {1});
    clear(parts);
    for (const Expr& run : serial(kRuns)) {
      for (const Expr& i : parallel(kRun)) parts(i) += words(block, run, i);
    }
    reduce_sum(parts, sum);
    copy(sum, sums.at(block));
  }
  return kernel.finish();
}

}  // namespace

double seconds_to_read(Device& device, int64_t bytes) {
  constexpr int64_t kOfBlock = int64_t{4} * kRun * kRuns, kMost = 1 << 30;
  const int64_t blocks = std::min(bytes, kMost) / kOfBlock + 1;
  const ops::Array words = make_array(device, i32, {blocks, kRuns, kRun});
  const ops::Array sums = make_array(device, i32, {blocks});
  const CompiledKernel read =
      compile(sum_blocks(), {device.id().kind == DeviceId::Cuda ? "cuda" : "cpu"});
  double least = 1e30;
  for (int trial = 0; trial < 5; ++trial) {
    const Handle start = device.record_event(nullptr);
    read.launch({TensorView(words), TensorView(sums)});
    least = std::min(least, device.milliseconds_between(start, device.record_event(nullptr)));
  }
  return least / 1e3 * static_cast<double>(bytes) / static_cast<double>(blocks * kOfBlock);
}

}  // namespace generate
