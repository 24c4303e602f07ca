// What the operators around a decoder's layers should give.
#pragma once

#include "ops/formats/reference.h"

namespace tilewright::ops {

Reference embedding_reference(const Matrix& tokens, const KnownOperand& table,
                              std::optional<Type> out);
Reference rope_reference(const Matrix& x, const Matrix& positions, const Matrix& frequencies,
                         bool is_interleaved);
Reference write_cache_reference(const Matrix& cache, const Matrix& slots, const Matrix& x);
Reference sample_reference(const Matrix& logits, const MaybeMatrix& draws,
                           const SampleOptions& options);

}  // namespace tilewright::ops
