#include "ops/gguf/product.h"

#include <bit>

#include "ops/product/multiply.h"
#include "ops/tensors.h"
#include "support/integers.h"
#include "tilewright/math.h"

namespace tilewright::ops {
namespace {

/// The tokens that share each decoding of the weights.
constexpr int kMostTokensOnCpu = 64, kMostTokensOnGpu = 8;
/// VNNI adds each product to the last, so it takes several tokens to keep its units busy.
constexpr int kAbreast = 4;

/// The quantised activations are tiles x runs x tokens x a *record*: a run's codes, its scale, and
/// the *term* that takes the format's zero or minimum off its products.
struct Records {
  const BlockFormat* format;
  bool is_padded;  ///< To whole vectors of 16 bytes.

  int scale() const { return format->run / 4; }
  int term() const { return scale() + 1; }
  int words() const { return scale() + (is_padded ? 4 : 2); }
  bool has_minimum() const { return format->zero == 0; }

  Tensor declare(KernelBuilder& kernel, const Expr& runs, const Expr& tokens) const {
    return kernel.input("records", u32, {kernel.dynamic("tiles"), runs, tokens, words()});
  }
  bool operator==(const Records&) const = default;
};

struct RecordRecipe {
  Records records;
  Type floats;

  Kernel build() const {
    const int group = records.format->group();
    const int groups = 512 / group;
    KernelBuilder kernel("quantize_runs");
    const int run = records.format->run;
    const int runs = groups * group / run;
    const Expr k = kernel.dynamic("k");
    const Tensor x = declare_rows(kernel, "x", floats, kernel.dynamic("m"), k);
    const Tensor to = records.declare(kernel, kernel.dynamic("runs"), kernel.dynamic("tokens"));
    const Expr& tokens = to.shape()[2];
    const Expr across = ceil_div(to.shape()[1], runs);
    const Request request = activation_request(*records.format);
    const Scheme& scheme = request.scheme;

    launch_dependent(to.shape()[0] * tokens * across, 128, [&](const Expr& block) {
      const Expr row = let("row", trunc_div(block, across));
      const Expr first = let("first", (block - row * across) * runs);
      const Expr tile = let("tile", trunc_div(row, tokens));
      const auto word = [&](const Expr& r, const Expr& w) {
        return to(tile, first + r, row - tile * tokens, w);
      };
      const Tile values = fragment("values", f32, {groups, group});
      const Tile sizes = fragment("sizes", i32, {groups, group});
      const Tile largest = fragment("largest", i32, {groups});
      const Tile scales = shared("scales", f32, {groups});
      const Tile codes = shared("codes", i8, {groups, group});
      for (auto [g, j] : parallel(groups, group)) {
        values(g, j) = x(row, first * run + g * group + j);
        sizes(g, j) = Scheme::magnitude(values(g, j));
      }
      reduce_max(sizes, largest);
      for (const Expr& g : parallel(groups))
        scales(g) = scheme.scale_for(largest(g), request.least_amax);
      for (auto [g, j] : parallel(groups, group))
        codes(g, j) =
            scheme.encode(values(g, j), scheme.inverse_for(largest(g), request.least_amax));

      const Tile words = codes.view(u32, {runs, run / 4});
      for (const Expr& r : parallel(runs)) {
        Expr sum = 0;
        for (int w = 0; w < run / 4; ++w) {
          word(r, w) = words(r, w);
          sum = dot_bytes(0x01010101, words(r, w), sum);
        }
        const Expr scale = let("scale", scales(r * run / group));
        word(r, records.scale()) = reinterpret(u32, scale);
        word(r, records.term()) = reinterpret(
            u32, records.has_minimum() ? cast(f32, -sum) * scale : sum * -records.format->zero);
        for (int w = records.term() + 1; w < records.words(); ++w) word(r, w) = 0;
      }
    });
    return kernel.finish();
  }
  bool operator==(const RecordRecipe&) const = default;
};

struct BlockProductRecipe {
  Records records;
  Product product;
  int lanes;    ///< Of a CPU's vectors. A GPU has none.
  int tokens;   ///< In a tile. With none, the call says.
  int abreast;  ///< The tokens whose sums advance in turn. It divides those of a tile.

  Kernel build() const;
  bool operator==(const BlockProductRecipe&) const = default;
};

class BlockProduct {
 public:
  BlockProduct(KernelBuilder& kernel, const BlockProductRecipe& recipe)
      : r_(recipe),
        format_(*recipe.records.format),
        runs_(format_.values / format_.run),
        w_(kernel, format_),
        tokens_(r_.tokens > 0 ? Expr(r_.tokens) : kernel.dynamic("tokens")),
        records_(r_.records.declare(kernel, w_.blocks * runs_, tokens_)),
        out_(kernel.input("out", r_.product.out, {kernel.dynamic("m"), kernel.dynamic("n")})),
        bias_(declare_bias(kernel, r_.product, out_.shape()[0], out_.shape()[1])) {}

  /// A vector's lanes are rows of a panel. Many tokens share the decoding of one vector, and one
  /// token is shared by all the vectors.
  void on_cpu() const {
    const int at_once = r_.tokens == 1 ? r_.lanes : kPanelRows;
    for (const std::array<Expr, 2>& index : grid({w_.panels, records_.shape()[0]})) {
      const Expr& panel = index[0];
      const Expr& tile = index[1];
      assume(tokens_ <= kMostTokensOnCpu);
      const Tile total = shared("total", f32, {kMostTokensOnCpu, kPanelRows});
      clear(total.at(Slice{0, tokens_}, all));
      for (const Expr& block : serial(w_.blocks)) {
        for (const Expr& lane : parallel(at_once)) {
          std::vector<Expr> rows;
          for (int first = 0; first < kPanelRows; first += at_once) rows.push_back(first + lane);
          for_each_run(panel, block, rows, [&](const Run& run) {
            for (const Expr& first : serial(0, tokens_, r_.abreast)) {
              assume(first + r_.abreast <= tokens_);
              std::vector<Record> group;
              for (int t = 0; t < r_.abreast; ++t)
                group.emplace_back(
                    [&, t](int w) { return records_(tile, run.number, first + t, w); });
              const std::vector<Expr> sums = dots(run, group);
              for (int t = 0; t < r_.abreast; ++t)
                total(first + t, run.row) = add(total(first + t, run.row), run, group[t], sums[t]);
            }
          });
        }
      }
      for (auto [t, j] : parallel(tokens_, kPanelRows)) finish(tile, t, panel, j, total(t, j));
    }
  }

  /// A block's threads are a panel's rows by the blocks of K that they take in turn.
  void on_gpu() const {
    constexpr int kSlices = 16;
    constexpr int kEarlyColumns = 1024;  // Fetched while the activations are quantised.
    const Expr& tiles = records_.shape()[0];
    for (const Expr& index : grid({w_.panels * tiles}, {.threads = kSlices * kPanelRows})) {
      const Expr panel = let("panel", trunc_div(index, tiles));
      const Expr tile = let("tile", index - panel * tiles);
      assume(panel >= 0 && panel < w_.panels && tile >= 0 && tile < tiles);
      const Expr slice = thread_index() / kPanelRows;
      const Expr j = thread_index() % kPanelRows;
      const Tile own = local("own", f32, {r_.tokens});
      const Tile parts = shared("parts", f32, {kSlices, r_.tokens, kPanelRows});
      allow_next_launch();
      prefetch(w_.words.at(panel, Slice{0, kEarlyColumns / format_.values}, all, all));
      wait_for_previous_launch();
      clear(own);
      for (const Expr& block : serial(slice, w_.blocks, kSlices)) {
        for_each_run(panel, block, {j}, [&](const Run& run) {
          for (int t = 0; t < r_.tokens; ++t) {
            const Tile record = local("record", u32, {r_.records.words()});
            for (const Expr& w : vectorized(r_.records.words()))
              record(w) = records_(tile, run.number, t, w);
            const Record words = [&](int word) { return record(word); };
            own(t) = add(own(t), run, words, dots(run, {words})[0]);
          }
        });
      }
      for (int t = 0; t < r_.tokens; ++t) parts(slice, t, j) = own(t);
      for (auto [t, row] : parallel(r_.tokens, kPanelRows)) {
        Expr sum = parts(0, t, row);
        for (int other = 1; other < kSlices; ++other) sum = sum + parts(other, t, row);
        finish(tile, t, panel, row, sum);
      }
    }
  }

 private:
  struct Run {
    Expr number, row;
    std::vector<std::pair<Expr, int>> codes;  ///< Each with its lift.
    Expr scale, minimum;
  };

  /// Gives the words of one token's record.
  using Record = std::function<Expr(int word)>;

  void for_each_run(const Expr& panel, const Expr& block, const std::vector<Expr>& rows,
                    const std::function<void(const Run&)>& action) const {
    std::vector<BlockBytes> of_rows;
    for (const Expr& j : rows) of_rows.push_back(w_.block(panel, block, j));
    for (int first = 0; first < format_.values; first += format_.run) {
      for (size_t r = 0; r < rows.size(); ++r) {
        const Decoded start = format_.decode(of_rows[r], first);
        Run run{block * runs_ + first / format_.run, rows[r], {}, let("scale", start.scale)};
        if (start.minimum.defined()) run.minimum = let("minimum", start.minimum);
        for (int i = first; i < first + format_.run; i += 4) {
          const Decoded four = format_.decode(of_rows[r], i);
          run.codes.emplace_back(let("codes", four.codes), four.lift);
        }
        action(run);
      }
    }
  }

  /// A run's integer product with each token. Each is one long chain, so their steps are mingled.
  std::vector<Expr> dots(const Run& run, const std::vector<Record>& tokens) const {
    std::vector<std::map<int, Expr>> by_lift;
    for (const Record& record : tokens)
      by_lift.push_back(
          {{0, run.minimum.defined() ? 0 : reinterpret(i32, record(r_.records.term()))}});
    for (int w = 0; const auto& [codes, lift] : run.codes) {
      for (size_t t = 0; t < tokens.size(); ++t) {
        Expr& sum = by_lift[t].try_emplace(lift, 0).first->second;
        sum = dot_bytes(codes, tokens[t](w), sum);
        if (tokens.size() > 1) sum = let("sum", sum);
      }
      ++w;
    }
    std::vector<Expr> sums(tokens.size(), 0);
    for (size_t t = 0; t < tokens.size(); ++t) {
      for (const auto& [lift, sum] : by_lift[t]) sums[t] = sums[t] + (sum >> lift);
    }
    return sums;
  }

  Expr add(const Expr& total, const Run& run, const Record& record, const Expr& dot) const {
    const Expr term = record(r_.records.term());
    const Expr scaled = cast(f32, dot) * reinterpret(f32, record(r_.records.scale()));
    return fma(scaled, run.scale,
               run.minimum.defined() ? fma(run.minimum, reinterpret(f32, term), total) : total);
  }

  void finish(const Expr& tile, const Expr& t, const Expr& panel, const Expr& j,
              const Expr& sum) const {
    const Expr row = tile * tokens_ + t;
    const Expr column = panel * kPanelRows + j;
    out_(row, column) = with_bias_and_activation(
        r_.product, bias_, format_.has_outer_scale() ? sum * w_.outer(0) : sum, row, column);
  }

  const BlockProductRecipe& r_;
  const BlockFormat& format_;
  int runs_;  ///< In a block.
  PanelOperands w_;
  Expr tokens_;
  Tensor records_, out_, bias_;
};

Kernel BlockProductRecipe::build() const {
  KernelBuilder kernel("linear_of_blocks");
  const BlockProduct work(kernel, *this);
  lanes > 0 ? work.on_cpu() : work.on_gpu();
  return kernel.finish();
}

}  // namespace

Request activation_request(const BlockFormat& format) {
  const Scheme scheme{.code = i8, .power_of_two = false, .group = format.group()};
  return {scheme, scheme.least_amax(0)};
}

Array linear_of_blocks(Call& call, const Activations& x, const Panels& weight,
                       const LinearOptions& options, Type type) {
  if (x.scales || x.extra || !options.x_format.empty() || options.amax_floor)
    call.refuse("a GGUF weight takes floats, with no `x_format` or `amax_floor`");
  const Strided floats = call.rows("x", x.values, kFloats);
  call.expect_shape("x", x.values, with_columns(x.values, weight.columns),
                    "to match the weight's K");
  Multiplication work{.product = {f32}, .b = {.rows = weight.rows}};
  Array out = work.add_result(call, x.values, options.bias, options.activation, type);
  if (as_matrix(out).is_empty()) return out;

  const bool is_cpu = call.machine().target.kind == Target::Host;
  const int lanes = is_cpu ? std::max(call.machine().target.cpu.lanes(), 4) : 0;
  const bool has_long_chains = is_cpu && call.machine().target.cpu.has(Cpu::Avx512Vnni);
  const Records records{weight.format, !is_cpu};
  const auto launch = [&](int64_t rows) {
    const int64_t most = is_cpu ? kMostTokensOnCpu : kMostTokensOnGpu;
    const int64_t even = pieces(rows, pieces(rows, most));
    const int abreast = has_long_chains && rows > 1 ? kAbreast : 1;
    const auto tokens =
        static_cast<int>(is_cpu ? round_up(even, abreast) : std::bit_ceil<uint64_t>(even));
    const Shape shape{pieces(floats.rows(), tokens), weight.columns / weight.format->run, tokens,
                      records.words()};
    if (shape[0] * std::max(weight.words.shape[0], tokens * shape[1]) > kLongestSide)
      call.refuse("the call has too many tiles");
    const Strided quantised =
        shaped(call.workspace(u32, shape[0] * shape[1], shape[2] * shape[3]), shape);
    if (weight.columns > 0) call.launch(RecordRecipe{records, floats.type}, {floats, quantised});
    call.launch(BlockProductRecipe{records, work.product, lanes, is_cpu && tokens > 1 ? 0 : tokens,
                                   abreast},
                {weight.words, weight.spares, weight.outer, quantised, as_matrix(out), work.bias});
  };
  if (!call.is_rehearsal()) {
    launch(floats.rows());
    return out;
  }
  for (int64_t rows = 1; rows <= kMostTokensOnGpu; rows *= 2) launch(rows);
  return out;
}

}  // namespace tilewright::ops
