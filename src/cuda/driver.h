// The part of the CUDA driver's interface that we use, as cuda.h declares it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/library.h"

namespace tilewright::cuda {

// Values from the enumerations of cuda.h.
inline constexpr int kDeviceClockKilohertz = 13;
inline constexpr int kDeviceMultiprocessorCount = 16;
inline constexpr int kDeviceMemoryKilohertz = 36;
inline constexpr int kDeviceMemoryBusBits = 37;
inline constexpr int kDeviceL2Bytes = 38;
inline constexpr int kDeviceCapabilityMajor = 75;
inline constexpr int kDeviceCapabilityMinor = 76;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr int kFunctionAllowsLargeClusters = 14;
inline constexpr int kLargestPortableCluster = 8;
inline constexpr int kLaunchCooperative = 2;
inline constexpr int kLaunchClusterDimension = 4;
inline constexpr int kLaunchProgrammaticSerialization = 6;
inline constexpr int kCaptureThreadLocal = 1;
inline constexpr unsigned kStreamNonBlocking = 1;

/// `CUlaunchAttribute`
struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

/// `CUlaunchConfig`
struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// Every handle and device address is a `void*` here. Each function returns 0 on success.
struct Driver {
  Library library{"libcuda.so.1"};

  int (*init)(unsigned flags) = library["cuInit"];
  int (*error_name)(int result, const char**) = library["cuGetErrorName"];
  int (*error_text)(int result, const char**) = library["cuGetErrorString"];
  int (*version)(int*) = library["cuDriverGetVersion"];

  int (*device_count)(int*) = library["cuDeviceGetCount"];
  int (*device)(int*, int ordinal) = library["cuDeviceGet"];
  int (*device_name)(char*, int size, int device) = library["cuDeviceGetName"];
  int (*device_attribute)(int*, int attribute, int device) = library["cuDeviceGetAttribute"];
  int (*device_memory)(size_t*, int device) = library["cuDeviceTotalMem_v2"];
  int (*device_uuid)(void* sixteen_bytes, int device) = library["cuDeviceGetUuid_v2"];

  int (*retain_primary_context)(void**, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*current_context)(void**) = library["cuCtxGetCurrent"];
  int (*push_context)(void*) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(void**) = library["cuCtxPopCurrent_v2"];

  int (*free_memory)(size_t* free, size_t* total) = library["cuMemGetInfo_v2"];
  int (*allocate)(void**, size_t) = library["cuMemAlloc_v2"];
  int (*free)(void*) = library["cuMemFree_v2"];
  int (*allocate_async)(void**, size_t, void* stream) = library["cuMemAllocAsync"];
  int (*free_async)(void*, void* stream) = library["cuMemFreeAsync"];
  int (*copy)(void* to, const void* from, size_t, void* stream) = library["cuMemcpyAsync"];
  int (*fill)(void*, unsigned char, size_t, void* stream) = library["cuMemsetD8Async"];

  int (*create_stream)(void**, unsigned flags) = library["cuStreamCreate"];
  int (*destroy_stream)(void*) = library["cuStreamDestroy_v2"];
  int (*synchronize_stream)(void*) = library["cuStreamSynchronize"];

  int (*create_event)(void**, unsigned flags) = library["cuEventCreate"];
  int (*destroy_event)(void*) = library["cuEventDestroy_v2"];
  int (*record_event)(void*, void* stream) = library["cuEventRecord"];
  int (*synchronize_event)(void*) = library["cuEventSynchronize"];
  int (*elapsed_time)(float*, void* start, void* end) = library["cuEventElapsedTime"];

  int (*begin_capture)(void* stream, int mode) = library["cuStreamBeginCapture_v2"];
  int (*end_capture)(void* stream, void** graph) = library["cuStreamEndCapture"];
  int (*destroy_graph)(void*) = library["cuGraphDestroy"];
  int (*instantiate_graph)(void**, void* graph,
                           uint64_t flags) = library["cuGraphInstantiateWithFlags"];
  int (*destroy_graph_instance)(void*) = library["cuGraphExecDestroy"];
  int (*launch_graph)(void*, void* stream) = library["cuGraphLaunch"];

  int (*load_module)(void**, const void* image) = library["cuModuleLoadData"];
  int (*module_function)(void**, void* module, const char* name) = library["cuModuleGetFunction"];
  int (*set_function_attribute)(void*, int attribute, int value) = library["cuFuncSetAttribute"];
  int (*blocks_per_multiprocessor)(int*, void* function, int threads, size_t shared_bytes) =
      library["cuOccupancyMaxActiveBlocksPerMultiprocessor"];
  int (*launch)(const LaunchConfig*, void* function, void** parameters,
                void** extra) = library["cuLaunchKernelEx"];
  int (*encode_tensor_map)(void* map, int type, uint32_t rank, void* base, const uint64_t* extents,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                           int interleave, int swizzle, int l2_promotion,
                           int fill) = library["cuTensorMapEncodeTiled"];

  /// Loads and starts the driver on first use. Throws an `Error` if it cannot.
  static const Driver& get();

  /// Throws an `Error` that says what could not be done, unless `result` is success.
  void check(int result, std::string_view action) const {
    if (result != 0) fail(result, action);
  }
  [[noreturn]] void fail(int result, std::string_view action) const;
};

}  // namespace tilewright::cuda
