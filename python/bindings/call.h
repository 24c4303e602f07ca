// One call of a kernel from Python: its arguments on the way in, its outputs on the way out.
#pragma once

#include "bindings.h"
#include "dlpack.h"
#include "ir/program.h"
#include "runtime/host.h"

namespace tilewright::python {

/// Tensors whose class has the DLPack exchange API, as torch's has, run no Python code on their
/// way. All others go through `tilewright.tensors`. The first tensor decides the device, the stream
/// and the class of the outputs.
class Call final : public Interruptible {
 public:
  explicit Call(const std::vector<Parameter>& parameters) : parameters_(parameters) {}

  /// The argument is good while both `object` and this call live.
  Argument import(const Parameter& parameter, nb::handle object);
  TensorView import_tensor(const Parameter& parameter, nb::handle object);

  /// Nothing if no tensor was imported.
  std::optional<DeviceId> device() const { return device_; }
  void set_device(DeviceId device) { device_ = device; }
  Stream stream() const;
  /// What `allocate` made for the parameter at this position.
  nb::object output(int position) const;

  void* allocate(int position, Type type, std::span<const int64_t> shape) override;
  void run_blocking(const std::function<void()>& work) override;
  void poll() override;

 private:
  dlpack::Tensor export_by_python(const Parameter& parameter, nb::handle object);

  struct Owned {
    int position;
    nb::object object;
  };

  const std::vector<Parameter>& parameters_;
  nb::handle first_tensor_;
  const dlpack::ExchangeApi* api_ = nullptr;
  std::optional<DeviceId> device_;
  std::vector<Owned> owned_;
};

}  // namespace tilewright::python
