// A callback that borrows its callable.
#pragma once

#include <type_traits>
#include <utility>

namespace tilewright {

template <class Signature>
class FunctionRef;

/// Like `std::function`, but it never allocates, so it must not outlive the call that takes it.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class F>
  requires(std::is_class_v<F> && !std::is_same_v<F, FunctionRef> &&
           std::is_invocable_r_v<Result, const F&, Args...>) FunctionRef(const F& callable)
      : callable_(&callable), call_([](const void* f, Args... args) -> Result {
          return (*static_cast<const F*>(f))(std::forward<Args>(args)...);
        }) {}

  FunctionRef(Result (*function)(Args...))
      : callable_(reinterpret_cast<const void*>(function)),
        call_([](const void* f, Args... args) -> Result {
          return reinterpret_cast<Result (*)(Args...)>(const_cast<void*>(f))(
              std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace tilewright
