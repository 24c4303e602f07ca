#include "cuda/module.h"

#include <bit>
#include <mutex>

#include "cuda/device.h"

namespace tilewright::cuda {
namespace {

/// `CUtensorMapDataType`. Copies move bits, so only the size of an element matters.
int data_type(Type type) {
  TILE_CHECK(type.kind == Type::UInt);
  return type.bits == 64 ? 4 : type.bits / 16;
}

EncodedTensorMap encode(const Driver& driver, const TensorMapSpec& spec) {
  constexpr int kPromoteTo256Bytes = 3;
  constexpr std::array<uint32_t, TensorMapSpec::kMaxRank> kSteps = {1, 1, 1, 1, 1};
  EncodedTensorMap map{};
  driver.check(driver.encode_tensor_map(
                   &map, data_type(spec.type), spec.rank, spec.base,
                   reinterpret_cast<const uint64_t*>(spec.extents.data()),
                   reinterpret_cast<const uint64_t*>(&spec.stride_bytes[1]),
                   reinterpret_cast<const uint32_t*>(spec.box.data()), kSteps.data(), 0,
                   std::countr_zero(spec.swizzle_bytes / 16U), kPromoteTo256Bytes, spec.nan_fill),
               "encode a tensor map");
  return map;
}

/// A map depends only on its description, so each thread keeps the ones that it used last.
const EncodedTensorMap& encode_cached(const Driver& driver, const TensorMapSpec& spec) {
  constexpr int kSlotBits = 7;
  struct Entry {
    EncodedTensorMap map;
    TensorMapSpec spec;
  };
  thread_local std::vector<Entry> entries(1 << kSlotBits);
  const uint64_t key = reinterpret_cast<uintptr_t>(spec.base) + spec.extents[1] + spec.box[1];
  Entry& entry = entries[key * 0x9E3779B97F4A7C15 >> (64 - kSlotBits)];
  if (entry.spec != spec) entry = {encode(driver, spec), spec};
  return entry.map;
}

/// The code is never unloaded: a graph may replay a kernel long after its owner has gone.
class CudaModule final : public Module {
 public:
  CudaModule(const Plan& plan, std::function<std::string(int)> cubin_for)
      : launches_(plan.launches), cubin_for_(std::move(cubin_for)) {}

  int resident_blocks(size_t kernel, DeviceId device, Caller* caller) override {
    return functions(device, caller)[kernel].resident_blocks;
  }

  void launch(const Dispatch& dispatch, DeviceId device, const LaunchOptions& options) override {
    void* function = functions(device, options.caller)[dispatch.kernel].handle;
    const Plan::Launch& plan = launches_[dispatch.kernel];
    const Plan::Geometry& geometry = plan.geometry;
    const Driver& driver = Driver::get();
    const CudaDevice::Current current(CudaDevice::get(device.index));

    // The driver copies the arguments, maps included, before it returns.
    Arena arena;
    std::pmr::vector<EncodedTensorMap> maps(&arena);
    std::pmr::vector<void*> arguments(&arena);
    maps.reserve(dispatch.maps.size());
    arguments.reserve(dispatch.maps.size() + dispatch.tensors.size() + dispatch.scalars.size());
    for (const TensorMapSpec& spec : dispatch.maps) {
      arguments.push_back(&maps.emplace_back(encode_cached(driver, spec)));
    }
    for (void*& tensor : dispatch.tensors) arguments.push_back(&tensor);
    for (int64_t& scalar : dispatch.scalars) arguments.push_back(&scalar);

    const auto narrow = [](int64_t value) { return static_cast<unsigned>(value); };
    std::array<LaunchAttribute, 3> attributes;
    unsigned count = 0;
    if (geometry.cooperative) attributes[count++] = {kLaunchCooperative, {1}};
    if (geometry.dependent) attributes[count++] = {kLaunchProgrammaticSerialization, {1}};
    if (const auto [x, y, z] = geometry.cluster; x * y * z > 1) {
      attributes[count++] = {kLaunchClusterDimension, {narrow(x), narrow(y), narrow(z)}};
    }
    const auto [x, y, z] = dispatch.grid;
    const LaunchConfig config = {{narrow(x), narrow(y), narrow(z)},
                                 {narrow(geometry.threads), 1, 1},
                                 narrow(geometry.shared_bytes),
                                 options.stream,
                                 attributes.data(),
                                 count};
    const int result = driver.launch(&config, function, arguments.data(), nullptr);
    if (result != 0) driver.fail(result, format("launch `{}`", plan.name));
  }

 private:
  struct Function {
    void* handle = nullptr;
    int resident_blocks = 0;
  };
  struct Loaded {
    std::atomic<bool> ready = false;
    std::vector<Function> functions;
  };

  const std::vector<Function>& functions(DeviceId device, Caller* caller) {
    CudaDevice& gpu = CudaDevice::get(device.index);
    Loaded& loaded = loaded_[device.index];
    if (!loaded.ready) {
      run_blocking(caller, [&] {
        const std::lock_guard lock(mutex_);
        if (!loaded.ready) loaded.functions = load(gpu);
        loaded.ready = true;
      });
    }
    return loaded.functions;
  }

  std::vector<Function> load(CudaDevice& gpu) const {
    const DeviceProperties properties = gpu.properties();
    const std::string cubin = cubin_for_(properties.compute_capability);
    const Driver& driver = Driver::get();
    const CudaDevice::Current current(gpu);
    void* module = nullptr;
    driver.check(driver.load_module(&module, cubin.data()), "load a cubin on " + properties.name);

    std::vector<Function> functions;
    for (const Plan::Launch& launch : launches_) {
      const Plan::Geometry& geometry = launch.geometry;
      const std::string action =
          format("prepare `{}`, with {} threads and {} bytes of shared memory", launch.name,
                 geometry.threads, geometry.shared_bytes);
      void* handle = nullptr;
      int blocks = 0;
      driver.check(driver.module_function(&handle, module, launch.name.c_str()), action);
      driver.check(driver.set_function_attribute(handle, kFunctionMaxDynamicSharedBytes,
                                                 geometry.shared_bytes),
                   action);
      if (const auto [x, y, z] = geometry.cluster; x * y * z > kLargestPortableCluster)
        driver.check(driver.set_function_attribute(handle, kFunctionAllowsLargeClusters, 1),
                     action);
      driver.check(driver.blocks_per_multiprocessor(&blocks, handle, geometry.threads,
                                                    geometry.shared_bytes),
                   action);
      // With none, a persistent grid would be empty and the launch would not get to fail.
      functions.push_back({handle, std::max(blocks, 1) * properties.processors});
    }
    return functions;
  }

  std::vector<Plan::Launch> launches_;
  std::function<std::string(int)> cubin_for_;
  std::mutex mutex_;
  std::array<Loaded, CudaDevice::kMaxCount> loaded_;
};

}  // namespace

std::unique_ptr<Module> make_module(const Plan& plan, std::function<std::string(int)> cubin_for) {
  return std::make_unique<CudaModule>(plan, std::move(cubin_for));
}

}  // namespace tilewright::cuda
