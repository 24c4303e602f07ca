// What tests of running kernels share.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "lang/builder.h"
#include "tilewright/compile.h"

namespace tilewright {

/// A row-major tensor on the host.
template <class T>
struct HostTensor {
  Type type;
  std::vector<int64_t> shape;
  std::vector<T> data;

  HostTensor(Type type, std::vector<int64_t> extents, T value = {})
      : type(type), shape(std::move(extents)) {
    data.assign(constant(product(to_exprs(shape))), value);
  }
  TensorView view() { return {data.data(), type, shape}; }
};

/// Sets a variable of the environment, or unsets it if `value` is null, for as long as this lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }

 private:
  void set(const char* value) { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

/// Whether `action` throws a `Kind` whose text has each of the phrases.
template <class Kind>
testing::AssertionResult fails_with(FunctionRef<void()> action,
                                    const std::vector<std::string>& phrases) {
  try {
    action();
  } catch (const Kind& error) {
    for (const std::string& phrase : phrases) {
      if (std::string_view(error.what()).find(phrase) != std::string_view::npos) continue;
      return testing::AssertionFailure() << "no \"" << phrase << "\" in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "there was no error";
}

}  // namespace tilewright
