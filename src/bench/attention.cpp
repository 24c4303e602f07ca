// Attention over sequences that are all as long as the case says.
#include "bench/case_types.h"
#include "support/integers.h"

namespace tilewright::bench {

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

  const int64_t pages = pieces(keys, page);
  const Input rows{type_of(cache), is_paged ? ops::Shape{batch * pages, page, key_heads, dim}
                                            : ops::Shape{batch, keys, key_heads, dim}};
  Step step("attention", {{"q", Input{type_of(run), {batch, queries, heads, dim}}},
                          {"k", rows},
                          {"v", rows},
                          {"causal", causal},
                          {"out_dtype", type_of(out)}});
  if (window > 0) step["window"] = window;
  if (is_paged) {
    step["key_lengths"] = Input{i32, {batch}, Input::Exactly, keys};
    step["page_table"] = Input{i32, {batch, pages}, Input::Counting};
  }
  return {{step}, format("{}{}; {}", run, has_four_bits ? " for " + listed : "", cache)};
}

}  // namespace tilewright::bench
