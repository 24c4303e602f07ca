// Buffers, as Python holds them.
#pragma once

#include "bindings.h"
#include "expr/buffer.h"

namespace tilewright::python {

/// nanobind would take a bare `Buffer`, which is a `shared_ptr`, for its pointee.
struct BufferHandle {
  Buffer buffer;
};

}  // namespace tilewright::python

template <>
struct nanobind::detail::type_caster<tilewright::Buffer> {
  using Handle = tilewright::python::BufferHandle;
  NB_TYPE_CASTER(tilewright::Buffer, const_name<Handle>())

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (!isinstance<Handle>(source)) return false;
    value = inst_ptr<Handle>(source)->buffer;
    return true;
  }
  static handle from_cpp(tilewright::Buffer buffer, rv_policy, cleanup_list* cleanup) noexcept {
    return make_caster<Handle>::from_cpp(Handle{std::move(buffer)}, rv_policy::move, cleanup);
  }
};
