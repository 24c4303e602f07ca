// The calls that DeepSeek-V3, V4 and Llama make of each operator, from decoding to a long prefill.
#pragma once

#include <string>
#include <vector>

namespace tilewright::ops {

std::vector<std::string> typical_quantize();
std::vector<std::string> typical_rms_norm_quantize();
std::vector<std::string> typical_swiglu_quantize();
std::vector<std::string> typical_rms_norm();
std::vector<std::string> typical_layer_norm();
std::vector<std::string> typical_norm_backward();
std::vector<std::string> typical_matmul();
std::vector<std::string> typical_prepare_weight();
std::vector<std::string> typical_linear();
std::vector<std::string> typical_grouped_linear();
std::vector<std::string> typical_route();
std::vector<std::string> typical_permute();
std::vector<std::string> typical_combine();
std::vector<std::string> typical_moe();
std::vector<std::string> typical_attention();
std::vector<std::string> typical_attention_backward();
std::vector<std::string> typical_latent_attention();
std::vector<std::string> typical_sparse_attention();
std::vector<std::string> typical_sparse_attention_backward();
std::vector<std::string> typical_sparse_decode();

/// The arguments with each usual number of tokens for `{m}`: all of them, or those of training.
std::vector<std::string> for_serving(const std::string& pattern);
std::vector<std::string> for_training(const std::string& pattern);

}  // namespace tilewright::ops
