// From the type and the arguments of a case to its job.
#pragma once

#include "bench/fields.h"
#include "bench/weights.h"

namespace tilewright::bench {

/// Leaves `args` in their usual spelling as far as they could be read. Throws a `Refusal`.
Job job_for(const std::string& type, Json& args);

/// Flat, or with descriptors.
Job gemm_job(Fields& args);
Job moe_job(Fields& args);
Job attention_job(Fields& args);
Job latent_attention_job(Fields& args);

}  // namespace tilewright::bench
