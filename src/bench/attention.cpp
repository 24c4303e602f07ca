// Attention over sequences that are all as long as the case says.
#include <cmath>

#include "bench/case_types.h"
#include "support/integers.h"

namespace tilewright::bench {

namespace {

struct Types {
  Type q, cache, out;
  std::string scheme;
};

Types choose_types(const std::string& listed, const std::string& cache, const std::string& out,
                   const std::string& values) {
  // A list may carry the type of a model's weights over to its queries.
  const bool has_four_bits = listed == "int4" || listed.ends_with("fp4");
  const std::string run = has_four_bits ? cache : listed;
  const auto has_16_bits = [](const std::string& name) { return name == "bf16" || name == "fp16"; };
  const auto type_of = [](const std::string& name) {
    return name == "fp8" ? e4m3 : *type_named(name);
  };
  if (!(has_16_bits(run) || run == "fp8") || (cache != run && cache != "fp8") || values != cache ||
      !(has_16_bits(out) || out == "fp32")) {
    throw Refusal{"operand_format_not_implemented",
                  format("the library has no attention of {} on {} and {}, giving {}", listed,
                         cache, values, out)};
  }
  return {type_of(run), type_of(cache), type_of(out),
          format("{}{}; {}", run, has_four_bits ? " for " + listed : "", cache)};
}

}  // namespace

Job attention_job(Fields& args) {
  const int64_t batch = args.positive("batch_size");
  const int64_t queries = args.positive("seq_len_q");
  const int64_t keys = args.positive("seq_len_kv");
  const int64_t heads = args.positive("num_heads");
  const int64_t key_heads = args.positive("num_heads_kv");
  const int64_t dim = args.positive("head_dim");
  const std::string listed = args.flat_dtype("dtype_q", "bf16");
  const std::string cache = args.flat_dtype("dtype_k", "bf16");
  const std::string values = args.flat_dtype("dtype_v", "bf16");
  const std::string out = args.flat_dtype("dtype_o", "bf16");
  const bool causal = args.flag("causal", true);
  const int64_t window = args.has("sliding_window") ? args.positive("sliding_window") : 0;
  const bool is_paged = args.choice("kv_layout", {"contig", "paged"}, "contig") == "paged";
  const int64_t page = args.has("block_size") ? args.positive("block_size") : 16;
  args.finish();
  if (heads % key_heads != 0)
    throw Refusal{"invalid_dimensions",
                  format("{} heads cannot share {} evenly", heads, key_heads)};

  const Types types = choose_types(listed, cache, out, values);
  const int64_t pages = pieces(keys, page);
  const Input rows{types.cache, is_paged ? ops::Shape{batch * pages, page, key_heads, dim}
                                         : ops::Shape{batch, keys, key_heads, dim}};
  Step step("attention", {{"q", Input{types.q, {batch, queries, heads, dim}}},
                          {"k", rows},
                          {"v", rows},
                          {"causal", causal},
                          {"out_dtype", types.out}});
  if (window > 0) step["window"] = window;
  if (is_paged) {
    step["key_lengths"] = Input{i32, {batch}, Input::Exactly, keys};
    step["page_table"] = Input{i32, {batch, pages}, Input::Counting};
  }
  return {{step}, types.scheme};
}

/// As engines do, a few queries meet the latent rows, and many meet keys and values that are
/// already expanded for each head. The projections and the rotation are no part of it.
Job latent_attention_job(Fields& args) {
  constexpr int64_t kMostDecoded = 64;
  constexpr int64_t kPage = 64;
  const int64_t batch = args.positive("batch_size");
  const int64_t queries = args.positive("seq_len_q");
  const int64_t keys = args.positive("seq_len_kv");
  const int64_t heads = args.positive("num_heads");
  const int64_t plain = args.positive("head_dim_qk_nope");
  const int64_t rotary = args.positive("head_dim_qk_rope");
  const int64_t value_dim = args.positive("head_dim_v");
  const int64_t rank = args.positive("kv_lora_rank");
  const std::string listed = args.flat_dtype("dtype_q", "bf16");
  const std::string cache = args.flat_dtype("dtype_kv", "bf16");
  const std::string out = args.flat_dtype("dtype_o", "bf16");
  args.flag("rope", true);
  const bool causal = args.flag("causal", true);
  args.finish();
  const Types types = choose_types(listed, cache, out, cache);

  if (queries > kMostDecoded) {
    return {{Step("attention", {{"q", Input{types.q, {batch, queries, heads, plain + rotary}}},
                                {"k", Input{types.cache, {batch, keys, heads, plain + rotary}}},
                                {"v", Input{types.cache, {batch, keys, heads, value_dim}}},
                                {"causal", causal},
                                {"out_dtype", types.out}})},
            types.scheme + "; expanded"};
  }
  if (types.out != (types.q == f16 ? f16 : bf16))
    throw Refusal{"operand_format_not_implemented",
                  format("latent attention of {} does not give {}", listed, out)};
  const int64_t pages = pieces(keys, kPage);
  return {
      {Step("latent_attention", {{"q", Input{types.q, {batch, queries, heads, rank + rotary}}},
                                 {"kv", Input{types.cache, {batch * pages, kPage, rank + rotary}}},
                                 {"page_table", Input{i32, {batch, pages}, Input::Counting}},
                                 {"key_lengths", Input{i32, {batch}, Input::Exactly, keys}},
                                 {"value_dim", rank},
                                 {"scale", 1 / std::sqrt(static_cast<double>(plain + rotary))},
                                 {"causal", causal}})},
      types.scheme + "; latent"};
}

}  // namespace tilewright::bench
