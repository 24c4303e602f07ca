// The part of the DLPack 1.3 ABI that a launch needs, and its element types in our terms.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "tilewright/type.h"

namespace tilewright::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };

struct Device {
  int32_t type;
  int32_t index;
};

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

/// Also how the content of a capsule named `dltensor` starts.
struct Tensor {
  void* data;
  Device device;
  int32_t rank;
  DataType type;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t offset_bytes;
};

struct Version {
  uint32_t major;
  uint32_t minor;
};

/// The content of a capsule named `dltensor_versioned`.
struct ManagedTensor {
  static constexpr uint64_t kReadOnly = 1;

  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

/// What a tensor class offers as `__dlpack_c_exchange_api__`. Each function returns 0 on success.
struct ExchangeApi {
  using SetError = void (*)(void* context, const char* kind, const char* message);

  Version version;
  const ExchangeApi* older;
  int (*allocate)(Tensor* prototype, ManagedTensor** out, void* context, SetError set_error);
  int (*export_owned)(void* object, ManagedTensor** out);
  int (*wrap)(ManagedTensor* tensor, void** object);  ///< Takes ownership.
  int (*export_borrowed)(void* object, Tensor* out);  ///< May be null.
  int (*current_stream)(int32_t device_type, int32_t index, void** out);
};

struct TypeCode {
  Type::Kind kind;
  uint8_t code;
};

/// `TFloat` comes after `Float`, so that it is stored as one but never recognised.
inline constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {Type::BFloat, 4},
    {Type::Float, 2},
    {Type::Int, 0},
    {Type::UInt, 1},
    {Type::Bool, 6},
    {Type::E4M3, 10},
    {Type::E5M2, 12},
    {Type::E8M0, 14},
    {Type::E2M1, 17},
    {Type::TFloat, 2},
});

inline std::optional<Type> to_type(DataType type) {
  for (const auto [kind, code] : kTypeCodes) {
    if (code == type.code) return Type{kind, type.bits, static_cast<uint8_t>(type.lanes)};
  }
  return std::nullopt;
}

inline DataType from_type(Type type) {
  for (const auto [kind, code] : kTypeCodes) {
    if (kind == type.kind) return {code, type.bits, type.lanes};
  }
  return {};
}

}  // namespace tilewright::dlpack
