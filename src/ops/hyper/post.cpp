// The step after a layer: it mixes the streams, and adds a share of the layer's result to each.
#include "ops/hyper/streams.h"
#include "ops/parameters.h"

namespace tilewright::ops {
namespace {

/// The parameters with which the kernels of both passes start.
struct Sources {
  Sources(KernelBuilder& kernel, const Streams& streams)
      : tokens(kernel.dynamic("tokens")),
        f(declare_rows(kernel, "f", streams.type, tokens, streams.width)),
        x(streams.declare(kernel, "x", tokens)),
        post(kernel.input("post", f32, {tokens, streams.count})),
        comb(kernel.input("comb", f32, {tokens, streams.count * streams.count})) {}

  /// A piece of each stream, and then of `f`.
  std::vector<Tile> pieces(const Expr& token, const Expr& left) const {
    std::vector<Tile> all = load_pieces("x_piece", x, token, left);
    all.push_back(fragment("f_piece", f.type(), {kPieceColumns}));
    copy(f.at(token, left), all.back());
    return all;
  }
  /// For each of those, its share in each stream of the result.
  std::vector<std::vector<Expr>> shares(const Expr& token) const {
    const std::vector<Expr> of_f = load_factors("post", post, token);
    const std::vector<Expr> of_x = load_factors("comb", comb, token);
    std::vector<std::vector<Expr>> all;
    for (auto row = of_x.begin(); row != of_x.end(); row += std::ssize(of_f))
      all.emplace_back(row, row + std::ssize(of_f));
    all.push_back(of_f);
    return all;
  }

  Expr tokens;
  Tensor f, x, post, comb;
};

struct PostRecipe {
  Streams streams;

  Kernel build() const {
    KernelBuilder kernel("mhc_post");
    const Sources in(kernel, streams);
    const Tensor out = streams.declare(kernel, "out", in.tokens);
    launch_pieces(in.tokens, streams.width, [&](const Expr& token, const Expr& left) {
      const std::vector<Tile> pieces = in.pieces(token, left);
      const auto shares = in.shares(token);
      for (int j = 0; j < streams.count; ++j) {
        std::vector<Expr> factors;
        for (const std::vector<Expr>& of_source : shares) factors.push_back(of_source[j]);
        store_mix(pieces, factors, out.at(token, j, left));
      }
    });
    return kernel.finish();
  }
  bool operator==(const PostRecipe&) const = default;
};

/// A block has a whole token, since the coefficients' gradients are sums over its columns.
struct PostBackwardRecipe {
  Streams streams;

  Kernel build() const {
    const int count = streams.count;
    KernelBuilder kernel("mhc_post_backward");
    const Sources in(kernel, streams);
    const Tensor d_out = streams.declare(kernel, "d_out", in.tokens);
    const Tensor df = kernel.input("df", streams.type, {in.tokens, streams.width});
    const Tensor dx = streams.declare(kernel, "dx", in.tokens);
    const Tensor d_post = kernel.input("d_post", f32, in.post.shape());
    const Tensor d_comb = kernel.input("d_comb", f32, in.comb.shape());
    launch_dependent(in.tokens, kPieceThreads, [&](const Expr& token) {
      const auto shares = in.shares(token);
      const Tile dots = reducer("dots", f32, {(count + 1) * count});
      clear(dots);
      for (const Expr& left : serial(0, streams.width, kPieceColumns)) {
        const std::vector<Tile> sources = in.pieces(token, left);
        const std::vector<Tile> gradients = load_pieces("d_piece", d_out, token, left);
        for (const Expr& c : parallel(kPieceColumns)) {
          for (int n = 0; n < (count + 1) * count; ++n)
            dots(n) += cast(f32, sources[n / count](c)) * cast(f32, gradients[n % count](c));
        }
        for (int i = 0; i < count; ++i) store_mix(gradients, shares[i], dx.at(token, i, left));
        store_mix(gradients, shares[count], df.at(token, left));
      }
      finalize(dots);
      for (const Expr& n : parallel(count * count)) d_comb(token, n) = dots(n);
      for (const Expr& j : parallel(count)) d_post(token, j) = dots(count * count + j);
    });
    return kernel.finish();
  }
  bool operator==(const PostBackwardRecipe&) const = default;
};

/// For `Sources`.
std::vector<Operand> read_sources(const Tokens& tokens, const Streams& s, const TensorView& f,
                                  const TensorView& x, const TensorView& post,
                                  const TensorView& comb) {
  return {tokens.rows("f", f, s.type, {s.width}),
          by_stream(tokens.rows("x", x, s.type, {s.count, s.width}), s),
          tokens.floats("post", post, {s.count}), tokens.floats("comb", comb, {s.count, s.count})};
}

}  // namespace

Array mhc_post(const TensorView& f, const TensorView& x, const TensorView& post,
               const TensorView& comb, const LaunchOptions& launch, const Loc& loc) {
  Call call("mhc_post", x, launch, loc);
  const Streams s = streams_of(call, "x", x);
  const Tokens tokens(call, "x", x, 2);
  std::vector<Operand> operands = read_sources(tokens, s, f, x, post, comb);
  Array out = call.output(s.type, tokens.shape({s.count, s.width}));
  operands.emplace_back(by_stream(tokens.rows(out), s));
  if (tokens.count() > 0) call.launch(PostRecipe{s}, operands);
  return out;
}

MhcPostGradients mhc_post_backward(const TensorView& d_out, const TensorView& f,
                                   const TensorView& x, const TensorView& post,
                                   const TensorView& comb, const LaunchOptions& launch,
                                   const Loc& loc) {
  Call call("mhc_post_backward", x, launch, loc);
  const Streams s = streams_of(call, "x", x);
  const Tokens tokens(call, "x", x, 2);
  std::vector<Operand> operands = read_sources(tokens, s, f, x, post, comb);
  const Strided gradient = tokens.rows("d_out", d_out, s.type, {s.count, s.width});
  MhcPostGradients d{call.output(s.type, tokens.shape({s.width})),
                     call.output(s.type, tokens.shape({s.count, s.width})),
                     call.output(f32, tokens.shape({s.count})),
                     call.output(f32, tokens.shape({s.count, s.count}))};
  operands.insert(operands.end(),
                  {by_stream(gradient, s), tokens.rows(d.f), by_stream(tokens.rows(d.x), s),
                   tokens.rows(d.post), tokens.rows(d.comb)});
  if (tokens.count() > 0) call.launch(PostBackwardRecipe{s}, operands);
  return d;
}

}  // namespace tilewright::ops
