// Stands in for libcuda.so.1, and prints each call that matters as a line of JSON. The structures
// are read at the offsets that cuda.h gives them, so that a mistake in the launcher's own shows.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AT(type, base, offset) (*(const type*)((const char*)(base) + (offset)))
#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)
typedef unsigned long long u64;

static int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int cuGetErrorName(int result, const char** name) {
  *name = result == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
  return *name == NULL;
}
int cuCtxGetCurrent(void** context) {
  return *context = (void*)(intptr_t)setting("MOCK_CONTEXT", 1), 0;
}
int cuCtxGetId(void* context, u64* id) { return *id = (uintptr_t)context, 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = setting("MOCK_PROCESSORS", 132);
  return attribute != 16 || device != 0;
}

int cuModuleLoadData(void** module, const char* image) {
  if (setting("MOCK_LOAD", 0)) return setting("MOCK_LOAD", 0);
  // An ELF file's two tables are its last parts.
  const u64 sections = AT(u64, image, 40) + AT(uint16_t, image, 58) * AT(uint16_t, image, 60);
  const u64 segments = AT(u64, image, 32) + AT(uint16_t, image, 54) * AT(uint16_t, image, 56);
  u64 sum = 0;
  for (u64 i = 0; i < sections || i < segments; ++i) sum += (uint8_t)image[i] * (i + 1);
  *module = (void*)image;
  return SAY("{\"call\": \"load\", \"sum\": %llu}\n", sum);
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = (void*)name;
  return module == NULL;
}
int cuFuncSetAttribute(const char* function, int attribute, int value) {
  return SAY("{\"call\": \"attribute\", \"of\": \"%s\", \"id\": %d, \"value\": %d}\n", function,
             attribute, value);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void* function, int threads,
                                                size_t shared) {
  *blocks = 1;
  return function == NULL || threads < 1 || shared > 232448;
}

int cuMemsetD8Async(u64 memory, unsigned char value, size_t bytes, u64 stream) {
  return SAY(
      "{\"call\": \"fill\", \"to\": %llu, \"value\": %d, \"bytes\": %zu, \"stream\": %llu}\n",
      memory, value, bytes, stream);
}
int cuMemcpyAsync(u64 to, u64 from, size_t bytes, u64 stream) {
  return SAY(
      "{\"call\": \"copy\", \"to\": %llu, \"from\": %llu, \"bytes\": %zu, \"stream\": %llu}\n", to,
      from, bytes, stream);
}

// It leaves the tensor's address in the map, where a launch shows it.
int cuTensorMapEncodeTiled(u64* map, int type, unsigned rank, u64 base, const u64* extents,
                           const u64* strides, const unsigned* box, const unsigned* steps,
                           int interleave, int swizzle, int promotion, int fill) {
  if ((uintptr_t)map % 64 || base % 16 || rank < 2 || steps[0] != 1 || interleave || fill) return 1;
  *map = base;
  return SAY(
      "{\"call\": \"map\", \"base\": %llu, \"type\": %d, \"extents\": [%llu, %llu], "
      "\"stride\": %llu, \"box\": [%u, %u], \"swizzle\": %d, \"promotion\": %d}\n",
      base, type, extents[0], extents[1], strides[0], box[0], box[1], swizzle, promotion);
}

int cuLaunchKernelEx(const void* config, const char* function, void** arguments, void** extra) {
  const unsigned* sizes = config;
  printf(
      "{\"call\": \"launch\", \"of\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
      "\"shared\": %u, \"stream\": %llu, \"first\": %llu, \"attributes\": {",
      function, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6],
      AT(u64, config, 32), AT(u64, arguments[0], 0));
  for (unsigned i = 0; i < AT(unsigned, config, 48); ++i) {
    const unsigned* attribute = (const unsigned*)(AT(char*, config, 40) + 72 * i);
    printf("%s\"%u\": [%u, %u, %u]", i ? ", " : "", attribute[0], attribute[2], attribute[3],
           attribute[4]);
  }
  return SAY("}}\n") + (extra != NULL);
}
