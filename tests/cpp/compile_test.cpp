// compile() and launch(), on the simulator, the CPU and a GPU if there is one.
#include <algorithm>
#include <numeric>
#include <thread>

#include "harness.h"
#include "scratch_folder.h"
#include "support/files.h"

namespace tilewright {
namespace {

/// `out = in * factor`, by way of a cleared workspace and two launches.
Program scaling(int tile = 256, const Loc& loc = {}) {
  Builder builder("scale", loc);
  const Expr n = dynamic_size("n");
  const Buffer in = make_tensor("in", f32, {n}, {}, loc);
  const Buffer out = make_tensor("out", f32, {n}, {}, loc);
  builder.add_tensor(in);
  builder.add_tensor(out);
  const Expr factor = builder.add_scalar("factor", f32, loc);
  const Buffer sums = builder.add_workspace("sums", f32, {n}, true, loc);
  for (const bool first : {true, false}) {
    const Expr block = builder.open_kernel({ceil_div(n, tile)}, {64}, loc)[0];
    const Expr i = block * tile + builder.open_parallel({tile}, loc)[0];
    const Expr sum = make_load(sums, {i});
    first ? builder.store(sum, sum + make_load(in, {i}), loc)
          : builder.store(make_load(out, {i}), sum * factor, loc);
    builder.close();
    builder.close();
  }
  return builder.finish();
}

struct Isolated : testing::Test {
  ScratchFolder folder;
  const ScopedVariable cache{"TILEWRIGHT_CACHE", folder.path().c_str()};
  const ScopedVariable target{"TILEWRIGHT_TARGET", nullptr};
  const ScopedVariable dump{"TILEWRIGHT_DUMP", nullptr};
};

struct Calling : Isolated, testing::WithParamInterface<const char*> {
  static constexpr int64_t kSize = 1000;

  /// An input that counts up and an output, on the kernel's device.
  struct Tensors {
    Device& device;
    Handle memory = device.allocate(sizeof(float) * 2 * (kSize + 4));
    Handle stream = device.create_stream();
    float* in;
    float* out = static_cast<float*>(memory.get()) + kSize + 4;

    explicit Tensors(const CompiledKernel& kernel, int misalignment = 0)
        : device(Device::get({kernel.device_kind()})),
          in(static_cast<float*>(memory.get()) + misalignment) {
      std::vector<float> values(kSize);
      std::iota(values.begin(), values.end(), 0);
      device.copy(in, values.data(), sizeof(float) * kSize, stream.get());
      device.clear(out, sizeof(float) * kSize, stream.get());
      device.synchronize(stream.get());
    }

    void scale(const CompiledKernel& kernel, double factor, int64_t size = kSize) const {
      const std::span shape(&size, 1);
      kernel.launch({TensorView{in, f32, shape, nullptr, device.id()},
                     TensorView{out, f32, shape, nullptr, device.id()}, factor},
                    {.stream = stream.get()});
    }

    void expect_factor(float factor) const {
      std::vector<float> values(kSize);
      device.copy(values.data(), out, sizeof(float) * kSize, stream.get());
      device.synchronize(stream.get());
      for (int i = 0; i < kSize; ++i) ASSERT_EQ(values[i], factor * i) << i;
    }
  };

  void SetUp() override {
    if (GetParam() == std::string("cuda") && Device::cuda_count() == 0) GTEST_SKIP() << "no GPU";
  }
};

INSTANTIATE_TEST_SUITE_P(, Calling, testing::Values("sim", "cpu", "cuda"),
                         [](auto& test) { return test.param; });

TEST_P(Calling, ClearsItsWorkspaceOnEveryCall) {
  const CompiledKernel kernel = compile(scaling(), {GetParam()});
  const Tensors tensors(kernel);
  for (const float factor : {2, 3}) {
    tensors.scale(kernel, factor);
    tensors.expect_factor(factor);
  }
}

TEST_P(Calling, DoesNothingForAnEmptyGrid) {
  const CompiledKernel kernel = compile(scaling(), {GetParam()});
  const Tensors tensors(kernel);
  tensors.scale(kernel, 2, 0);
  tensors.expect_factor(0);
}

TEST_P(Calling, ServesAlignedAndMisalignedCallsOnSeveralThreads) {
  const CompiledKernel kernel = compile(scaling(), {GetParam()});
  std::vector<std::thread> threads;
  threads.reserve(6);
  for (int i = 0; i < 6; ++i) {
    threads.emplace_back([&, i] {
      const Tensors tensors(kernel, i % 2);
      tensors.scale(kernel, i);
      tensors.expect_factor(i);
      tensors.scale(compile(scaling(64 << i), {GetParam()}), -1);
      tensors.expect_factor(-1);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_P(Calling, CanBeCapturedAndReplayedAfterTheKernelHasGone) {
  std::optional kernel = compile(scaling(), {GetParam()});
  const Tensors tensors(*kernel);
  Device& device = tensors.device;
  const Stream stream = tensors.stream.get();
  const Handle graph = device.capture(stream, [&] { tensors.scale(*kernel, 5); });
  kernel.reset();
  tensors.expect_factor(0);

  const Handle start = device.record_event(stream);
  device.replay(graph, stream);
  device.replay(graph, stream);
  EXPECT_GE(device.milliseconds_between(start, device.record_event(stream)), 0);
  tensors.expect_factor(5);
}

using Compile = Isolated;

TEST_F(Compile, KnowsItsTargets) {
  EXPECT_EQ(compile(scaling(), {"sim"}).report().target, "sim:sm_90a");
  EXPECT_EQ(compile(scaling(), {"sim:sm_80"}).report().target, "sim:sm_80");
  for (const char* name : {"tpu", "sim:sm_75", "cuda:"}) {
    EXPECT_TRUE(fails_with<CompileError>([&] { compile(scaling(), {name}); }, {name, "sm_90a"}));
  }
  const ScopedVariable overridden("TILEWRIGHT_TARGET", "sim:sm_89");
  EXPECT_EQ(compile(scaling(), {"cuda"}).report().target, "sim:sm_89");
}

TEST_F(Compile, DumpsEachStageOnRequest) {
  const ScopedVariable wanted("TILEWRIGHT_DUMP", folder.path().c_str());
  const std::string source = compile(scaling(), {"sim"}).report().source;
  std::vector<std::string> files = folder.files();
  std::ranges::sort(files);
  ASSERT_GE(files.size(), 3U);
  EXPECT_TRUE(files.front().ends_with("00-source.ir"));
  EXPECT_EQ(read_file(files.back()), source);
}

TEST_F(Compile, FindsACubinByContentWhereverTheProgramWasWritten) {
  std::optional<CompileReport> first;
  try {
    first = compile(scaling(256, {"a.py", 1}), {"cuda:sm_90a"}).report();
  } catch (const CompileError& error) {
    if (std::string_view(error.what()).find("needs NVRTC") == std::string_view::npos) throw;
    GTEST_SKIP() << error.what();
  }
  EXPECT_FALSE(first->cached);
  EXPECT_GT(first->registers, 0);
  for (const Loc& loc : {Loc{"a.py", 1}, Loc{"elsewhere/b.py", 2}}) {
    const CompileReport again = compile(scaling(256, loc), {"cuda:sm_90a"}).report();
    EXPECT_TRUE(again.cached);
    EXPECT_EQ(again.binary, first->binary);
    EXPECT_EQ(again.registers, first->registers);
  }
  EXPECT_FALSE(compile(scaling(128), {"cuda:sm_90a"}).report().cached);
  EXPECT_FALSE(compile(scaling(256), {"cuda:sm_80"}).report().cached);
}

}  // namespace
}  // namespace tilewright
