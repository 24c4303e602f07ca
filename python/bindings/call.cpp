#include "call.h"

#include <sys/syscall.h>

#include <algorithm>

#include "support/check.h"
#include "unlocked.h"

namespace tilewright::python {
namespace {

nb::object helper(const char* name) {
  return nb::module_::import_("tilewright.tensors").attr(name);
}

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

const dlpack::ExchangeApi* find_exchange_api(nb::handle type) {
  constexpr const char* kCapsule = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kCapsule)) return nullptr;
  const auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  while (api != nullptr && api->version.major != 1) api = api->older;
  return api != nullptr && api->export_borrowed != nullptr ? api : nullptr;
}

/// Null if the class has none. The interpreter's lock guards the table.
const dlpack::ExchangeApi* exchange_api(nb::handle type) {
  static std::vector<std::pair<nb::handle, const dlpack::ExchangeApi*>> known;
  for (const auto& [known_type, api] : known) {
    if (known_type.is(type)) return api;
  }
  const dlpack::ExchangeApi* api = find_exchange_api(type);
  known.emplace_back(type.inc_ref(), api);
  return api;
}

dlpack::Device to_dlpack(DeviceId device) {
  return {device.kind == DeviceId::Cuda ? dlpack::kCuda : dlpack::kCpu, device.index};
}

std::optional<DeviceId> from_dlpack(dlpack::Device device) {
  switch (device.type) {
    case dlpack::kCpu:
    case dlpack::kCudaHost: return DeviceId{DeviceId::Host, 0};
    case dlpack::kCuda:
    case dlpack::kCudaManaged: return DeviceId{DeviceId::Cuda, device.index};
    default: return std::nullopt;
  }
}

[[noreturn]] void refuse(const Parameter& parameter, std::string_view reason) {
  throw ArgumentError(parameter.loc, format("`{}` {}", parameter.name, reason));
}

Argument import_scalar(const Parameter& parameter, nb::handle object) {
  if (PyFloat_Check(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (const nb::object integer = nb::steal(PyNumber_Index(object.ptr()))) {
    int64_t value = 0;
    uint64_t large = 0;
    if (nb::try_cast(integer, value)) return value;
    if (parameter.scalar.type() == u64 && nb::try_cast(integer, large)) return int64_t(large);
    refuse(parameter, format("is {}, which does not fit 64 bits", nb::str(integer).c_str()));
  }
  PyErr_Clear();
  const double real = PyFloat_AsDouble(object.ptr());
  if (PyErr_Occurred() == nullptr) return real;
  PyErr_Clear();
  refuse(parameter, format("must be a number, but is a `{}`", class_name(object)));
}

/// Frameworks hold packed elements one by one, and those narrower than a byte two to a byte.
Type to_storage(Type type, std::vector<int64_t>& shape) {
  shape.back() *= type.lanes;
  if (type.bits >= 8) return type.scalar();
  const bool has_rows =
      std::any_of(shape.begin(), shape.end() - 1, [](int64_t n) { return n > 1; });
  if (has_rows && shape.back() % 2 != 0) {
    throw ArgumentError(Loc::unknown(),
                        format("an output's rows of {} {} elements do not fill whole bytes",
                               shape.back(), type.name()));
  }
  shape.back() = (shape.back() + 1) / 2;
  return type.is_float() ? type.with_lanes(2) : Type{type.kind, 8};
}

}  // namespace

Argument Call::import(const Parameter& parameter, nb::handle object) {
  if (parameter.is_pointer && object.is_none()) return int64_t{0};
  if (parameter.is_pointer && nb::hasattr(object, "__dlpack__"))
    return import_tensor(parameter, object);
  if (!parameter.tensor) return import_scalar(parameter, object);
  if (object.is_none()) return Absent{};
  return import_tensor(parameter, object);
}

TensorView Call::import_tensor(const Parameter& parameter, nb::handle object) {
  const dlpack::ExchangeApi* api = exchange_api(object.type());
  dlpack::Tensor tensor;
  if (api == nullptr) {
    tensor = export_by_python(parameter, object);
  } else if (api->export_borrowed(object.ptr(), &tensor) != 0) {
    const std::string reason = nb::str(nb::python_error().value()).c_str();
    refuse(parameter,
           "has no memory that a kernel can use: " + reason.substr(0, reason.find('\n')));
  }

  const std::optional<Type> type = dlpack::to_type(tensor.type);
  const std::optional<DeviceId> device = from_dlpack(tensor.device);
  if (!type) {
    refuse(parameter, format("must be {}, but is {}",
                             parameter.tensor ? parameter.tensor->type.name() : "of a known type",
                             nb::str(nb::getattr(object, "dtype", nb::none())).c_str()));
  }
  if (!device) refuse(parameter, "is on a device that is neither the CPU nor a CUDA GPU");
  if (tensor.rank == 0) {  // The builder, too, makes a shape of no dimensions into (1,).
    static constexpr int64_t kOne = 1;
    tensor.rank = 1, tensor.shape = &kOne, tensor.strides = nullptr;
  }
  if (!first_tensor_) first_tensor_ = object, api_ = api, device_ = device;
  return {static_cast<char*>(tensor.data) + tensor.offset_bytes, *type,
          std::span(tensor.shape, tensor.rank), tensor.strides, *device};
}

dlpack::Tensor Call::export_by_python(const Parameter& parameter, nb::handle object) {
  if (!nb::hasattr(object, "__dlpack__")) {
    refuse(parameter, format("must be a tensor, but is a `{}`", class_name(object)));
  }
  nb::object exported;
  try {
    exported = helper("export")(object);
  } catch (const nb::python_error& error) {
    refuse(parameter, format("cannot be passed to a kernel: {}", nb::str(error.value()).c_str()));
  }
  const auto capsule = nb::cast<nb::capsule>(exported[0]);
  owned_.push_back({kWorkspace, capsule});

  dlpack::Tensor tensor;
  if (capsule.name() == std::string_view("dltensor")) {
    tensor = *static_cast<const dlpack::Tensor*>(capsule.data());
  } else {
    const auto* managed = static_cast<const dlpack::ManagedTensor*>(capsule.data());
    if (parameter.written && (managed->flags & managed->kReadOnly) != 0) {
      refuse(parameter, "is read-only, but the kernel writes to it");
    }
    tensor = managed->tensor;
  }
  if (!exported[1].is_none()) tensor.type = dlpack::from_type(nb::cast<Type>(exported[1]));
  return tensor;
}

Stream Call::stream() const {
  if (device_->kind == DeviceId::Host) return nullptr;
  if (api_ == nullptr) {
    const nb::handle like = first_tensor_ ? first_tensor_ : nb::handle(Py_None);
    return PyLong_AsVoidPtr(helper("current_stream")(like, device_->index).ptr());
  }
  Stream stream = nullptr;
  if (api_->current_stream(dlpack::kCuda, device_->index, &stream) != 0) throw nb::python_error();
  return stream;
}

void* Call::allocate(int position, Type type, std::span<const int64_t> logical_shape) {
  std::vector<int64_t> shape(logical_shape.begin(), logical_shape.end());
  type = to_storage(type, shape);

  if (api_ == nullptr) {
    const nb::handle like = first_tensor_ ? first_tensor_ : nb::handle(Py_None);
    const nb::object made = helper("empty")(like, shape, type, device_->str());
    owned_.push_back({position, made[0]});
    return PyLong_AsVoidPtr(made[1].ptr());
  }

  dlpack::Tensor prototype{nullptr, to_dlpack(*device_), static_cast<int32_t>(shape.size()),
                           dlpack::from_type(type), shape.data()};
  dlpack::ManagedTensor* made = nullptr;
  std::string failure;
  const auto set_error = [](void* text, const char*, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (api_->allocate(&prototype, &made, &failure, set_error) != 0) {
    const bool named = position != kWorkspace;
    throw Error(named ? parameters_[position].loc : Loc::unknown(),
                format("cannot allocate `{}`: {}", named ? parameters_[position].name : "workspace",
                       failure.substr(0, failure.find('\n'))));
  }
  void* data = static_cast<char*>(made->tensor.data) + made->tensor.offset_bytes;
  void* object = nullptr;
  if (api_->wrap(made, &object) != 0) throw nb::python_error();
  owned_.push_back({position, nb::steal(static_cast<PyObject*>(object))});
  return data;
}

nb::object Call::output(int position) const {
  for (const Owned& owned : owned_) {
    if (owned.position == position) return owned.object;
  }
  internal_error("a launch did not allocate its output");
}

void Call::run_blocking(const std::function<void()>& work) {
  const Unlocked unlocked;
  work();
}

void Call::poll() {
  // Python handles signals in its main thread alone, which can always take the lock.
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace tilewright::python
