#include "ops/table.h"

#include "ops/entries.h"

namespace tilewright::ops {

const std::vector<Operator>& operators() {
  using namespace entries;
  static const std::vector<Operator> table = [] {
    std::vector<Operator> all;
    for (const auto& family :
         {quantisers(), norms(), products(), experts(), attentions(), latent_attentions(),
          selections(), hyper_connections(), engrams(), of_tokens()})
      all.insert(all.end(), family.begin(), family.end());
    return all;
  }();
  return table;
}

}  // namespace tilewright::ops
