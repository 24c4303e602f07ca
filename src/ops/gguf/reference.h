// GGUF weights, one element at a time.
#pragma once

#include "ops/product/reference.h"

namespace tilewright::ops {

/// Each gives nothing unless the format is one of GGUF's.
std::optional<Reference> panels_reference(const KnownOperand& weight, std::string_view format);
std::optional<Outcome> decoded_blocks(const KnownOperand& weight);
std::optional<Reference> linear_of_blocks_reference(const Matrix& x, const KnownOperand& weight,
                                                    const Epilogue& epilogue);

}  // namespace tilewright::ops
