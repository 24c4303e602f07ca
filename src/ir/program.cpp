#include "ir/program.h"

#include <numeric>

#include "expr/facts.h"

namespace tilewright {

Expr Launch::rank_in_cluster() const {
  Expr rank = 0;
  for (size_t d = block.size(); d-- > 0;) rank = rank * cluster[d] + block[d] % cluster[d];
  return rank;
}

std::vector<Guard> guards(const Program& program) {
  std::vector<Guard> all;
  for (const Parameter& parameter : program.parameters) {
    if (!parameter.read && !parameter.written) continue;
    const BufferNode& tensor = *parameter.tensor;
    // Rows that start on 16 bytes allow vectors and TMA, and TMA also needs something to point at.
    const int per_vector = 128 / std::gcd(128, tensor.type.total_bits());
    Facts facts;
    Expr condition = true;
    const auto want = [&](const Expr& wish) {
      const Expr open = facts.simplify(wish);
      if (open.as_int()) return;
      condition = condition && open;
      facts.assume(open);
    };
    for (const Expr& extent : tensor.shape) want(extent > 0);
    for (int i = tensor.rank() - 2; i >= 0; --i) {
      if (is_const(tensor.shape[i], 1)) continue;
      want(tensor.strides[i] > 0);
      want(tensor.strides[i] % per_vector == 0);
    }
    if (tensor.rank() > 1) want(tensor.strides.back() == 1);
    all.push_back({Guard::Layout, parameter.tensor, condition});
  }
  for (const Parameter& parameter : program.parameters) {
    if (parameter.read && !parameter.written) all.push_back({Guard::Apart, parameter.tensor});
  }
  return all;
}

std::vector<Guard> cpu_guards(const Program& program) {
  std::vector<Guard> all = guards(program);
  std::erase_if(all, [](const Guard& guard) {
    return guard.wish == Guard::Apart || guard.tensor->strides.back().as_int();
  });
  for (Guard& guard : all)
    guard = {Guard::Layout, guard.tensor, guard.tensor->strides.back() == 1, 1};
  all.push_back({Guard::Apart, nullptr});
  return all;
}

}  // namespace tilewright
