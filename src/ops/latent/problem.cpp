#include "ops/latent/problem.h"

#include <fmt/format.h>

#include <numeric>
#include <utility>

#include "ops/attention/problem.h"
#include "support/check.h"
#include "support/integers.h"

namespace tilewright::ops {
namespace {

constexpr int64_t kMostHeads = 1 << 16;

/// The largest power of two, up to 16, that divides its address and its strides in bytes.
int64_t grain_of(const Strided& x) {
  auto grain = std::gcd<int64_t>(16, reinterpret_cast<uintptr_t>(x.data) % 16);
  for (size_t d = 0; d + 1 < x.rank; ++d) {
    if (x.shape.at(d) > 1) grain = std::gcd(grain, x.strides.at(d) * x.type.bytes());
  }
  return grain;
}

/// The bytes from `first` to `end` of each row, as a `Cache` takes them. The last row starts `last`
/// bytes into the memory.
Strided row_at_each_grain(const Strided& memory, int64_t last, Type type, int64_t first,
                          int64_t end, int64_t grain) {
  if (first == end) return {};
  return {static_cast<char*>(memory.data) + first,
          type,
          memory.device,
          2,
          {last / grain + 1, (end - first) / type.bytes()},
          {grain / type.bytes(), 1}};
}

void append(std::vector<Operand>& all, const CacheMemory& m) {
  all.insert(all.end(),
             {m.pages, m.rows, m.floats, m.codes, m.scales, m.by_page, m.by_row, m.by_group});
}

}  // namespace

Teams Teams::of_tiles(int64_t lists, int64_t rows, int height) {
  constexpr int64_t kLargest = 4;
  const int64_t tiles = pieces(rows, height);
  const int64_t members = pieces(tiles, pieces(tiles, kLargest));
  const int64_t bands = pieces(tiles, members);
  return {bands, members, members * height, lists * bands};
}

LatentProblem::LatentProblem(Call& call, const TensorView& q, int64_t value_dim,
                             std::span<const Type> types, std::optional<double> scale,
                             const MaybeTensor& given_sinks, bool is_causal)
    : call_(call), given_type_(q.type), ahead_(is_causal ? 0 : kLongestSequence) {
  expect_rank(call, "q", q, 4, "batch x queries x heads x columns");
  Strided matrix = call.rows("q", q, types);
  const int64_t dim = matrix.columns();
  batch_ = q.shape[0], queries_ = q.shape[1], heads_ = q.shape[2];
  call.expect_within("q.shape[1]", queries_, 0, kLongestSequence);
  call.expect_within("q.shape[2]", heads_, 1, kMostHeads);
  call.expect_within("q.shape[3]", dim, 1, kWidestLatent);
  call.expect_within("value_dim", value_dim, 1, dim);
  form.value_dim = static_cast<int>(value_dim);
  form.cache = {{static_cast<int>(dim)}, q.type == f16 ? f16 : bf16};
  scale_ = checked_scale(call, scale, dim);
  sinks = call.vector("sinks", given_sinks, heads_);
  form.sinks = sinks.maybe_type();

  const int64_t grain = form.grain_of_q();
  if (q.type != form.type() || grain_of(matrix) < grain || matrix.strides[0] > INT32_MAX) {
    const Strided given = std::exchange(matrix, call.workspace(form.type(), matrix.rows(), dim));
    call.gather(given, matrix);
  }
  if (matrix.is_empty()) return;
  const int64_t stride = 2 * matrix.strides[0];
  q_ = {.floats =
            row_at_each_grain(matrix, (matrix.rows() - 1) * stride, form.type(), 0, 2 * dim, grain),
        .by_row = stride / grain};
}

CacheForm LatentProblem::use_memory(Source& source, const std::string& name,
                                    const TensorView& given, std::span<const Type> types,
                                    bool is_paged) const {
  if (given.shape.size() != 4 || given.shape[2] != groups_)
    expect_rank(call_, name, given, 3,
                is_paged ? "pages x rows x columns" : "batch x keys x columns");
  Strided x = as_heads(call_, name, given, types);
  if (given.shape.size() == 3) {
    x.shape = {x.shape[1], x.shape[2], 1, x.shape[3]};
    x.strides = {x.strides[1], x.strides[2], 0, 1};
  }
  const int64_t page = x.shape[1];
  call_.expect_within(name + ".shape[1]", page, is_paged ? 1 : 0, kLongestSequence);
  call_.expect_within(name + ".stride(1)", x.strides[1], 0, INT32_MAX);

  CacheForm found{{form.dim(), x.type == e4m3 ? form.dim() : 0},
                  form.type(),
                  is_paged ? static_cast<int>(page) : 0};
  int64_t least_grain = x.type.bytes();
  if (x.type == u8) {
    const std::optional<RowFormat> format = RowFormat::of_bytes(x.shape[3]);
    if (!format || format->dim != form.dim()) {
      call_.refuse(
          tilewright::format("`{}` must have 656 bytes in a row for 576 columns of `q`, or 584 for "
                             "512, but has {} for {}",
                             name, x.shape[3], form.dim()));
    }
    found.format = *format;
    least_grain = std::max(format->scale.bytes(), 2);
    if (!format->has_scales_inside && page > 1 && x.strides[1] != x.shape[3])
      call_.refuse(tilewright::format("each page of `{}` must be contiguous", name));
  } else {
    call_.expect_shape(name, given, with_columns(given, form.dim()), "with the columns of `q`");
  }

  CacheMemory& m = source.memory;
  m = {x.shape[0], is_paged ? x.shape[0] * page : page};
  // No key is valid then, but a tensor must have a row.
  if (std::ranges::min(x.shape) == 0) x.shape = {1, 1, 1}, x.data = call_.workspace(f32, 1, 4).data;
  if (!found.format.has_scales_inside) x.strides[1] = found.format.row_bytes();
  if (grain_of(x) < least_grain)
    call_.refuse(format("the rows of `{}` must start on multiples of {} bytes", name, least_grain));
  found.grain = static_cast<int>(grain_of(x) == 16 && form.dim() % 8 == 0 ? 16 : least_grain);
  const auto grains = [&](size_t d) {
    return x.shape.at(d) > 1 ? x.strides.at(d) * x.type.bytes() / found.grain : 0;
  };
  m.by_page = grains(0), m.by_row = grains(1), m.by_group = grains(2);

  const RowFormat& f = found.format;
  const int64_t last_page = (x.shape[0] - 1) * m.by_page * found.grain;
  const int64_t last =
      last_page + ((x.shape[1] - 1) * m.by_row + (x.shape[2] - 1) * m.by_group) * found.grain;
  m.floats =
      row_at_each_grain(x, last, form.type(), f.floats_offset_bytes(), f.row_bytes(), found.grain);
  m.codes = row_at_each_grain(x, last, e4m3, 0, f.coded, found.grain);
  const int64_t scales = f.has_scales_inside ? f.coded : page * f.row_bytes();
  m.scales =
      row_at_each_grain(x, f.has_scales_inside ? last : last_page + (page - 1) * f.scale_bytes,
                        f.scale, scales, scales + f.scale_bytes, found.scales_grain());
  return found;
}

void LatentProblem::use_sequences(const TensorView& kv, const LatentOptions& options) {
  lists = batch_, rows = queries_ * heads_;
  const std::vector types =
      given_type_ == e4m3 ? std::vector{e4m3} : std::vector{given_type_, e4m3};
  form.cache = use_memory(source_, "kv", kv, types, options.page_table.has_value());
  form.has_lengths = options.key_lengths.has_value();
  if (options.key_lengths) {
    call_.expect_shape("key_lengths", *options.key_lengths, {batch_}, "one for each sequence");
    source_.lengths = as_indices(call_, "key_lengths", *options.key_lengths).flat();
  }
  if (options.page_table) {
    if (!form.has_lengths) call_.refuse("`page_table` needs `key_lengths`");
    source_.indices = as_page_table(call_, *options.page_table, batch_);
    if (source_.indices.columns() * form.cache.page > kLongestSequence)
      call_.refuse(format("a sequence may have {} rows at most", kLongestSequence));
  } else if (kv.shape[0] != batch_) {
    call_.refuse(format("`kv` has {} sequences, but `q` has {}", kv.shape[0], batch_));
  }
  if (options.q_descale) q_descale_ = as_single(call_, "q_descale", *options.q_descale);
  if (options.kv_descale) kv_descale_ = as_single(call_, "kv_descale", *options.kv_descale);
  form.has_q_descale = options.q_descale.has_value();
  form.has_kv_descale = options.kv_descale.has_value();
}

void LatentProblem::use_lists(Source& source, const std::string& prefix, const TensorView& indices,
                              const MaybeTensor& lengths) {
  form.is_sparse = true;
  lists = batch_ * queries_ * groups_, rows = heads_ / groups_;
  const std::string name = prefix + "indices";
  Shape shape{batch_, queries_, indices.shape.empty() ? 0 : indices.shape.back()};
  if (groups_ > 1 || indices.shape.size() == 4) shape.insert(shape.begin() + 2, groups_);
  call_.expect_shape(name, indices, shape, "a row for each query");
  call_.expect_within(name + ".shape[-1]", shape.back(), 0, kLongestSequence);
  source.indices = as_indices(call_, name, indices);
  if (!lengths) return;
  const bool of_sequences = lengths->shape.size() == 1;
  call_.expect_shape(prefix + "lengths", *lengths,
                     of_sequences ? Shape{batch_} : Shape{batch_, queries_},
                     "one for each sequence or for each query");
  source.lengths = as_indices(call_, prefix + "lengths", *lengths).flat();
  source.lists_per_length = groups_ * (of_sequences ? queries_ : 1);
}

void LatentProblem::use_indices(const TensorView& kv, const TensorView& indices,
                                const MaybeTensor& lengths) {
  if (kv.shape.size() == 4) groups_ = kv.shape[2];
  if (groups_ <= 0 || heads_ % groups_ != 0)
    call_.refuse(
        format("the {} heads of `q` must be a multiple of the {} of `kv`", heads_, groups_));
  form.cache = use_memory(source_, "kv", kv, std::array{given_type_}, false);
  if (kv.shape[0] != batch_ && kv.shape[0] != 1)
    call_.refuse(
        format("`kv` must have 1 sequence or the {} of `q`, but has {}", batch_, kv.shape[0]));
  use_lists(source_, "", indices, lengths);
  form.has_lengths = lengths.has_value();
}

void LatentProblem::use_pools(const TensorView& cache, const TensorView& indices,
                              const SparseDecodeOptions& options) {
  // Frameworks often give such a cache the type of its codes.
  const auto as_bytes = [](TensorView given) {
    if (given.type == e4m3 || given.type == i8) given.type = u8;
    return given;
  };
  if (as_bytes(cache).type == u8) call_.expect_type("q", given_type_, std::array{bf16});
  const std::vector types = given_type_ == bf16 ? std::vector{bf16, u8} : std::vector{given_type_};
  form.cache = use_memory(source_, "cache", as_bytes(cache), types, true);
  use_lists(source_, "", indices, options.lengths);
  form.has_lengths = options.lengths.has_value();
  form.has_extra_lengths = options.extra_lengths.has_value();
  if (options.extra_cache.has_value() != options.extra_indices.has_value() ||
      (options.extra_lengths && !options.extra_cache))
    call_.refuse("`extra_cache` and `extra_indices` go together, and `extra_lengths` needs both");
  if (!options.extra_cache || !options.extra_indices) return;
  form.extra_cache = use_memory(extra_, "extra_cache", as_bytes(*options.extra_cache),
                                std::array{as_bytes(cache).type}, true);
  use_lists(extra_, "extra_", *options.extra_indices, options.extra_lengths);
}

int64_t LatentProblem::steps() const {
  const int64_t entries = source_.indices.columns();
  if (form.is_sparse) return pieces(entries, kStep) + pieces(extra_.indices.columns(), kStep);
  return pieces(form.cache.page > 0 ? entries * form.cache.page : source_.memory.rows, kStep);
}

std::vector<Operand> LatentProblem::operands(const Teams& teams,
                                             const LatentResults& results) const {
  std::vector<Operand> all{results.out, results.lse, results.parts, results.part_sums};
  for (const CacheMemory* memory : {&q_, &source_.memory, &extra_.memory}) append(all, *memory);
  all.insert(all.end(), {heads_,
                         queries_,
                         groups_,
                         scale_,
                         teams.bands,
                         teams.band_rows,
                         ahead_,
                         source_.indices.flat(),
                         source_.indices.columns(),
                         extra_.indices.flat(),
                         extra_.indices.columns(),
                         source_.lengths,
                         extra_.lengths,
                         source_.lists_per_length,
                         extra_.lists_per_length,
                         q_descale_,
                         kv_descale_,
                         sinks,
                         teams.count,
                         teams.members,
                         results.plan});
  return all;
}

}  // namespace tilewright::ops
