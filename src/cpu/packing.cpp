#include "cpu/packing.h"

#include <algorithm>
#include <map>

#include "passes/addresses.h"
#include "support/integers.h"

namespace tilewright::cpu {
namespace {

/// The narrowest elements that hold both operands exactly, and that the processor multiplies.
MatrixForm choose_form(const Gemm& gemm, Cpu cpu) {
  const Type a = gemm.a.buffer()->type;
  const Type b = gemm.b.buffer()->type;
  const Type c = gemm.c.buffer()->type;
  const auto fits_i8 = [](Type t) { return t == i8 || (t.is_integer() && t.bits < 8); };
  const auto is_byte = [](Type t) { return t.is_integer() && t.bits <= 8; };
  const auto fits_bf16 = [](Type t) { return t == bf16 || t == e4m3 || t == e5m2 || t == e2m1; };
  if (is_byte(a) && is_byte(b) && c != f64) {
    if (gemm.k() % 4 == 0 && fits_i8(b)) {
      if (cpu.has(Cpu::Avx512Vnni)) return {a == u8 ? u8 : i8, i8, i32};
      if (cpu.has(Cpu::NeonDot) && fits_i8(a)) return {i8, i8, i32};
    }
    const bool has_pairs = cpu.is_x86() || cpu.variant == Cpu::Wasm;
    return has_pairs && gemm.k() % 2 == 0 ? MatrixForm{i16, i16, i32} : MatrixForm{i32, i32, i32};
  }
  if (cpu.has(Cpu::Avx512Bf16) && fits_bf16(a) && fits_bf16(b) && c != f64 && gemm.k() % 2 == 0)
    return {bf16, bf16, f32};
  Type sum = c.bits == 64 ? i64 : i32;
  if (c.is_float()) sum = c == f64 || a == f64 || b == f64 ? f64 : f32;
  return {sum, sum, sum};
}

/// How one operand is packed. Its *lines* are the rows of A, or the columns of B.
struct Packing {
  bool is_b;
  bool k_is_last;  ///< In the program's tile.
  int64_t lines, depth;
  Type element, sum;
  bool biased;

  Packing(const Gemm& gemm, bool is_b, Cpu cpu)
      : is_b(is_b),
        k_is_last(is_b ? gemm.transpose_b : !gemm.transpose_a),
        lines(is_b ? gemm.n() : gemm.m()),
        depth(gemm.k()) {
    const MatrixForm form = choose_form(gemm, cpu);
    element = is_b ? form.b : form.a;
    sum = form.accumulator;
    biased = !is_b && is_biased(form, cpu);
  }

  int per_word() const { return sum.bits / element.bits; }
  int64_t words() const { return depth / per_word(); }
  Type word() const { return per_word() == 1 ? sum : u32; }
  bool operator==(const Packing&) const = default;
};

/// The element of a tile at a row and a column.
using Source = FunctionRef<Expr(const Expr&, const Expr&)>;

std::vector<Expr> joined(std::vector<Expr> first, std::initializer_list<Expr> rest) {
  first.insert(first.end(), rest);
  return first;
}

/// Packed matrices, with the leading dimensions of the tile that they stand for.
class Packed {
 public:
  Packed(const Packing& packing, const Buffer& tile, std::vector<int64_t> shape, Cpu cpu)
      : packing_(packing), lanes_(lanes_of(packing.sum, cpu)) {
    if (packing.is_b) {
      const int64_t width = panel_width(round_up(packing.lines, lanes_), packing.sum, cpu);
      shape.insert(shape.end(),
                   {pieces(packing.lines, width), round_up(packing.words(), lanes_), width});
    } else {
      shape.insert(shape.end(), {packing.lines, packing.words()});
      if (!packing.k_is_last) std::swap(shape.back(), shape[shape.size() - 2]);
    }
    words_ = make_scratch(tile->name, packing.word(), Scope::Fragment, shape, tile->loc);
  }

  const Packing& packing() const { return packing_; }
  Expr start(std::vector<Expr> leading) const {
    leading.resize(words_->rank(), 0);
    return make_address(words_, std::move(leading));
  }

  Parallel fill(const std::vector<Expr>& leading, Source source, const Loc& loc) const {
    const Expr line = make_var(packing_.is_b ? "n" : "m");
    const Expr k = make_var("k");
    const auto element = [&](const Expr& at_line, const Expr& at_k) {
      const Expr value = cast(packing_.element,
                              packing_.k_is_last ? source(at_line, at_k) : source(at_k, at_line));
      return packing_.biased ? value ^ make_int(i8, -128) : value;
    };
    if (!packing_.k_is_last) {
      const Expr word = join([&](int i) { return element(line, k * packing_.per_word() + i); });
      const Expr target = packing_.is_b ? in_panel(leading, k, line)
                                        : make_address(words_, joined(leading, {k, line}));
      return {{k, line}, {packing_.words(), packing_.lines}, {make_store(target, word, loc)}};
    }
    if (packing_.is_b) return fill_transposed(leading, element, loc);
    const Expr target = make_address(as_elements(words_), joined(leading, {line, k}));
    return {
        {line, k}, {packing_.lines, packing_.depth}, {make_store(target, element(line, k), loc)}};
  }

 private:
  Expr in_panel(const std::vector<Expr>& leading, const Expr& word, const Expr& column) const {
    const Expr& width = words_->shape.back();
    return make_address(words_, joined(leading, {column / width, word, column % width}));
  }

  Buffer as_elements(const Buffer& words) const {
    if (packing_.per_word() == 1) return words;
    std::vector<Expr> shape = words->shape;
    shape.back() = shape.back() * packing_.per_word();
    return make_view(words, words->name, packing_.element, std::move(shape), words->loc);
  }

  Expr join(FunctionRef<Expr(int)> element) const {
    if (packing_.per_word() == 1) return element(0);
    const uint8_t bits = packing_.element.bits;
    Expr word = make_zero(u32);
    for (int i = 0; i < packing_.per_word(); ++i)
      word = word | cast(u32, reinterpret({Type::UInt, bits}, element(i))) << i * bits;
    return word;
  }

  /// Converts a vector's worth of lines into a small tile, and turns that square by square.
  Parallel fill_transposed(const std::vector<Expr>& leading, Source element, const Loc& loc) const {
    const int64_t length = round_up(packing_.words(), lanes_);
    const Buffer lines =
        make_scratch(words_->name + "_lines", words_->type, Scope::Fragment, {lanes_, length}, loc);
    const Expr group = make_var("group");
    const Expr line = make_var("n");
    const Expr k = make_var("k");
    const Expr square = make_var("square");
    const Expr column = group * lanes_ + line;
    const Stmt convert =
        make_store(make_address(as_elements(lines), {line, k}), element(column, k), loc);
    const Stmt one_line(For{k, packing_.depth, {convert}, LoopKind::Unordered}, loc);
    const Stmt turn =
        make_call(Intrinsic::Transpose,
                  {in_panel(leading, square * lanes_, group * lanes_), words_->shape.back(),
                   make_address(lines, {0, square * lanes_}), length},
                  loc);
    return {
        {group},
        {pieces(packing_.lines, lanes_)},
        {{For{line, lanes_, {{If{column < packing_.lines, {one_line}}, loc}}, LoopKind::Unordered},
          loc},
         {If{in_bounds(start(leading)), {{For{square, length / lanes_, {turn}}, loc}}}, loc}}};
  }

  Packing packing_;
  int lanes_;
  Buffer words_;
};

std::vector<Expr> leading_indices(const Expr& access) {
  return {access->args.begin(), access->args.end() - 2};
}

bool is_whole_matrix(const Expr& corner, std::span<const Expr> last_two) {
  const std::vector<Expr>& shape = corner->buffer->shape;
  return shape.size() >= 2 && !corner->buffer->base &&
         std::ranges::equal(last_two, std::span(shape).last(2), same) &&
         is_const(corner->args.back(), 0) && is_const(corner->args[shape.size() - 2], 0);
}

/// The one store of a loop that fills a matrix of a tile, with the loop's bindings written out.
std::optional<Store> filling_store(const Parallel& loop) {
  if (loop.vars.size() != 2 || loop.given || loop.body.empty()) return std::nullopt;
  std::vector<Binding> bindings;
  for (const Stmt& stmt : std::span(loop.body).first(loop.body.size() - 1)) {
    const auto* let = stmt.as<Let>();
    if (let == nullptr) return std::nullopt;
    bindings.push_back({let->var, substitute(let->value, bindings)});
    if (!is_small(bindings.back().value)) return std::nullopt;
  }
  const auto* store = loop.body.back().as<Store>();
  if (store == nullptr || store->target->buffer->rank() < 2) return std::nullopt;
  const Expr target = substitute(store->target, bindings);
  const Expr corner = substitute(target, {{loop.vars[0], 0}, {loop.vars[1], 0}});
  for (int i = 0; i < 2; ++i) {
    const Expr& index = target->args[target->args.size() - 2 + i];
    if (!same(index, loop.vars[i]) && !is_const(loop.extents[i], 1)) return std::nullopt;
  }
  if (!is_whole_matrix(corner, loop.extents) ||
      !std::ranges::equal(leading_indices(corner), leading_indices(target), same)) {
    return std::nullopt;
  }
  return Store{target, substitute(store->value, bindings)};
}

class Packer {
 public:
  Packer(const Block& body, Cpu cpu) : cpu_(cpu) {
    std::set<Buffer> kept;
    survey(body, kept);
    std::erase_if(folded_, [&](const auto& entry) { return kept.contains(entry.first); });
  }

  Replacement operator()(const Stmt& stmt) const {
    if (const auto* gemm = stmt.as<Gemm>()) return multiply(*gemm, stmt.loc());
    const auto* loop = stmt.as<Parallel>();
    const std::optional<Store> store = loop != nullptr ? filling_store(*loop) : std::nullopt;
    if (!store || !folded_.contains(store->target->buffer)) return std::nullopt;
    const auto source = [&](const Expr& row, const Expr& column) {
      return substitute(store->value, {{loop->vars[0], row}, {loop->vars[1], column}});
    };
    Parallel fill =
        folded_.at(store->target->buffer).fill(leading_indices(store->target), source, stmt.loc());
    fill.is_tile_operation = loop->is_tile_operation;
    return Block{{std::move(fill), stmt.loc()}};
  }

 private:
  /// `kept` gets the tiles that something needs in the program's own form.
  void survey(const Block& block, std::set<Buffer>& kept) {
    const auto keep = [&](const Access& access) { kept.insert(storage(access.buffer())); };
    for (const Stmt& stmt : block) {
      const auto* gemm = stmt.as<Gemm>();
      const bool fills = stmt.as<Parallel>() != nullptr && filling_store(*stmt.as<Parallel>());
      if (gemm == nullptr && !fills) {
        for_each_own_access(stmt, keep);
        for_each_block(stmt, [&](const Block& inner) { survey(inner, kept); });
        continue;
      }
      for (const Access& access : accesses({stmt})) {
        if (access.element->op == Op::Load) keep(access);
      }
      if (gemm == nullptr) continue;
      kept.insert(storage(gemm->c.buffer()));
      for (const bool is_b : {false, true}) {
        if (!can_fold(is_b ? gemm->b : gemm->a, Packing(*gemm, is_b, cpu_)))
          kept.insert(storage((is_b ? gemm->b : gemm->a).buffer()));
      }
    }
  }

  bool can_fold(const Region& operand, const Packing& packing) {
    const Buffer& tile = operand.buffer();
    if (tile->scope == Scope::Global || tile->scope == Scope::Local ||
        operand.axes(2)[0] != tile->rank() - 2 ||
        !is_whole_matrix(operand.corner, std::span(operand.extents).last(2))) {
      return false;
    }
    std::vector<int64_t> leading = tile->extents();
    leading.resize(leading.size() - 2);
    return folded_.try_emplace(tile, packing, tile, leading, cpu_).first->second.packing() ==
           packing;
  }

  /// Where the packed operand starts.
  Expr pack(const Gemm& gemm, bool is_b, Block& before, const Loc& loc) const {
    const Region& operand = is_b ? gemm.b : gemm.a;
    if (const auto found = folded_.find(operand.buffer()); found != folded_.end())
      return found->second.start(leading_indices(operand.corner));
    const Packed packed(Packing(gemm, is_b, cpu_), operand.buffer(), {}, cpu_);
    const auto source = [&](const Expr& row, const Expr& column) {
      return load_of(operand.at(operand.axes(2), std::array{row, column}));
    };
    before.push_back(as_tile_operation(packed.fill({}, source, loc), loc));
    return packed.start({});
  }

  static Stmt as_tile_operation(Parallel loop, const Loc& loc) {
    loop.is_tile_operation = true;
    return {std::move(loop), loc};
  }

  Block multiply(const Gemm& gemm, const Loc& loc) const {
    Block block;
    const Expr a = pack(gemm, false, block, loc);
    const Expr b = pack(gemm, true, block, loc);
    const MatrixForm form = choose_form(gemm, cpu_);
    const Packing of_a(gemm, false, cpu_);
    const int64_t columns = round_up(gemm.n(), lanes_of(form.accumulator, cpu_));
    const auto onto = [&](const Expr& c, int row_axis, const Expr& inside, const Expr& clear) {
      Call call{Intrinsic::Multiply,
                {c, a, b, gemm.m(), columns, of_a.words(), c->buffer->strides[row_axis],
                 of_a.k_is_last ? of_a.words() : 1, of_a.k_is_last ? 1 : gemm.m(), clear}};
      call.matrix = form;
      const Stmt guarded(If{inside && in_bounds(a) && in_bounds(b), {{std::move(call), loc}}}, loc);
      block.push_back(as_tile_operation({.body = {guarded}}, loc));
    };

    const Buffer& c = gemm.c.buffer();
    if (c->type == form.accumulator && c->scope == Scope::Fragment && columns == gemm.n() &&
        gemm.c.axes(2)[1] == c->rank() - 1) {
      onto(gemm.c.corner, gemm.c.axes(2)[0],
           in_bounds(gemm.c.corner) && in_bounds(gemm.c_at(gemm.m() - 1, columns - 1)), gemm.clear);
      return block;
    }
    const Buffer sum =
        make_scratch(c->name + "_sum", form.accumulator, Scope::Fragment, {gemm.m(), columns}, loc);
    onto(whole(sum).corner, 0, true, true);
    const std::vector<Expr> at{make_var("m"), make_var("n")};
    const Expr old = load_of(gemm.c_at(at[0], at[1]));
    const Expr term = make_load(sum, at);
    const Expr wide = c->type.is_float() && c->type != f64 ? cast(f32, old) : old;
    const Stmt add = make_store(old, select(gemm.clear, term, wide + term), loc);
    block.push_back(as_tile_operation({at, {gemm.m(), gemm.n()}, {add}}, loc));
    return block;
  }

  Cpu cpu_;
  std::map<Buffer, Packed> folded_;
};

}  // namespace

int lanes_of(Type sum, Cpu cpu) { return std::max(cpu.lanes() * 32 / sum.bits, 1); }

int64_t panel_width(int64_t columns, Type sum, Cpu cpu) {
  const int vectors = cpu.variant == Cpu::Avx2 ? 2 : 4;
  return std::min<int64_t>(columns, int64_t{vectors} * lanes_of(sum, cpu));
}

Block pack_gemms(const Block& body, Cpu cpu) {
  return contains<Gemm>(body) ? rewrite(body, Packer(body, cpu)) : body;
}

}  // namespace tilewright::cpu
