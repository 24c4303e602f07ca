// A process that does what may crash or hang.
#pragma once

#include <functional>

#include "bench/fields.h"

namespace tilewright::bench {

/// From now on, SIGINT, SIGTERM and SIGHUP only set a flag, and a failed write raises no signal.
void catch_signals();
/// The one that came, or 0.
int caught_signal();

/// A child by `fork`, so it knows all that its parent did, and the parent must have one thread and
/// leave CUDA alone. It ends with this object, and with its parent.
class Worker {
 public:
  using Service = std::function<Json(const Json& request)>;

  /// `start` runs in the child, at the first request.
  explicit Worker(const std::function<Service()>& start);
  Worker(const Worker&) = delete;
  ~Worker();

  /// Throws a `Refusal` whose reason is `failed`, `crashed`, `timeout` or `interrupted`, after
  /// which the worker is of no more use.
  Json ask(const Json& request, double timeout_seconds);

 private:
  /// Gives its wait status.
  int stop();

  int socket_ = -1;
  int process_ = 0;
};

}  // namespace tilewright::bench
