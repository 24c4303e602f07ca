#include "ops/reference.h"

#include "cpu/thread_pool.h"

namespace tilewright::ops {

void on_all_cores(int64_t count, const std::function<void(int64_t)>& work) {
  cpu::share_out(count, cpu::thread_count(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) work(i);
    return true;
  });
}

}  // namespace tilewright::ops
