#include <algorithm>

#include <cmath>
#include "ir/walk.h"
#include "sim/translator.h"
#include "support/check.h"
#include "support/formats.h"

namespace tilewright::sim {
namespace {

/// 512 KiB for each thread, which is CUDA's limit on local memory too.
constexpr int64_t kMostRegisters = 1 << 17;

bool is_narrow(Type type) { return type.total_bits() < 32; }

/// The first bit of an access to registers, if it is the same in every lane and cannot fail.
std::optional<int64_t> fixed_position(const Expr& e, const Access& access) {
  for (size_t d = 0; d < access.shape.size(); ++d) {
    const int64_t index = e->args[d].as_int().value_or(-1);
    if (index < 0 || index >= access.shape[d]) return std::nullopt;
  }
  const int64_t element = offset(e).as_int().value_or(-1);
  if (element < 0 || element > access.storage_bits) return std::nullopt;
  const int64_t position = element * e->buffer->type.total_bits();
  const bool safe =
      position + access.bits <= access.storage_bits && position % std::min(access.bits, 32) == 0;
  return safe ? std::optional(position) : std::nullopt;
}

}  // namespace

Value Translator::evaluate(const Expr& e) {
  const Type type = e.type();
  switch (e->op) {
    case Op::Const: return literal(type, e.as_int().value_or(constant_bits(e)));
    case Op::Var: return variable(e);
    case Op::Load: return read(access(e, type.total_bits()), type);
    case Op::Address: {
      const Value out = temporary(e->buffer->scope == Scope::Global ? u64 : u32);
      emit([out, of = access(e, 0)](Warp& warp) { compute_address(warp, of, out); });
      return out;
    }
    case Op::Cast: return convert(evaluate(e->args[0]), type);
    case Op::Reinterpret: return extended({evaluate(e->args[0]).index, type});
    case Op::Pack: return pack(e);
    case Op::Select: return choice(e->args[0], e->args[1], e->args[2]);
    case Op::And: return type.is_bool() ? choice(e->args[0], e->args[1], false) : operation(e);
    case Op::Or: return type.is_bool() ? choice(e->args[0], true, e->args[1]) : operation(e);
    default: return operation(e);
  }
}

Value Translator::variable(const Expr& var) {
  if (const auto known = variables_.find(var.get()); known != variables_.end())
    return known->second;
  const int symbol = var.get() == kernel_.resident.get() ? Symbols::kResident : symbols_.slot(var);
  Value place{0, var.type()};
  code_.constants.resize(code_.constants.size() + place.words());
  place.index = -static_cast<int>(code_.constants.size());
  code_.scalars.push_back({place, symbol});
  return variables_[var.get()] = place;
}

Value Translator::literal(Type type, uint64_t bits) {
  const int words = Value{0, type}.words();
  const auto [entry, is_new] = constants_.try_emplace({bits, words});
  for (int word = words - 1; is_new && word >= 0; --word) {
    code_.constants.push_back(broadcast(word < 2 ? bits >> 32 * word : 0));
    entry->second = -static_cast<int>(code_.constants.size());
  }
  return {entry->second, type};
}

Value Translator::operation(const Expr& e) {
  Op op = e->op;
  std::array<Value, 3> args;
  for (size_t i = 0; i < e->args.size(); ++i) args.at(i) = evaluate(e->args[i]);
  const Type type = args[0].type;
  if (type.lanes != 1) return operation_on_pairs(op, args);

  // Most divisions are by a power of two, and processors cannot divide vectors.
  const bool divides = op == Op::FloorDiv || op == Op::FloorMod;
  const int64_t divisor = divides ? e->args[1].as_int().value_or(0) : 0;
  if (divisor > 0 && std::has_single_bit<uint64_t>(divisor)) {
    args[1] = literal(type, op == Op::FloorDiv ? std::countr_zero<uint64_t>(divisor) : divisor - 1);
    op = op == Op::FloorDiv ? Op::Shr : Op::And;
  }
  if (op == Op::Popcount && is_narrow(type)) {
    args[0] = extended({args[0].index, {Type::UInt, type.bits}});
  }

  const LaneOp lanes = arithmetic(op, type);
  if (lanes == nullptr) internal_error(format("lowering left `{}` on {}", e.str(), type.name()));
  if (e.type().is_bool()) return apply(lanes, boolean, args[0], args[1], args[2]);
  return convert(extended(apply(lanes, type, args[0], args[1], args[2])), e.type());
}

Value Translator::operation_on_pairs(Op op, const std::array<Value, 3>& args) {
  const Value out = temporary(args[0].type);
  emit([=, one = out.type.scalar()](Warp& warp) {
    const int count = op == Op::Fma ? 3 : 2;
    Mask undefined = 0;
    for (int i = 0; i < count; ++i) {
      undefined |= warp.undefined(args[i]);
      if (warp.undefined(args[i]) != 0) warp[out].origin = warp[args[i]].origin;
    }
    for_each_lane(warp.active, [&](int lane) {
      uint64_t pair = 0;
      for (const int shift : {0, 16}) {
        const auto x = [&](int i) {
          return decode(one, warp.bits(args[i], lane) >> shift & 0xFFFF);
        };
        const double result = op == Op::Fma   ? std::fma(x(0), x(1), x(2))
                              : op == Op::Min ? std::fmin(x(0), x(1))
                                              : std::fmax(x(0), x(1));
        pair |= encode(one, result) << shift;
      }
      warp.set(out, lane, pair, has(undefined, lane));
    });
  });
  return out;
}

Value Translator::convert(Value value, Type to) {
  const Type from = value.type;
  if (from == to) return value;
  if (from.is_float() && is_narrow(from) && to != f32) return convert(convert(value, f32), to);
  const LaneOp lanes = conversion(from, to);
  if (lanes == nullptr)
    internal_error(format("lowering left a cast from {} to {}", from.name(), to.name()));
  const Value out = apply(lanes, to, value);
  return to.is_integer() ? extended(out) : out;
}

Value Translator::pack(const Expr& e) {
  std::vector<Value> parts;
  parts.reserve(e->args.size());
  for (const Expr& arg : e->args) parts.push_back(convert(evaluate(arg), e.type().scalar()));
  const Value out = temporary(e.type());
  emit([=](Warp& warp) {
    std::fill_n(&warp[out], out.words(), Register{});
    int position = 0;
    for (const Value part : parts) {
      copy_bits(&warp[out], position, &warp[part], 0, part.type.bits, kAllLanes);
      position += part.type.bits;
    }
  });
  return out;
}

/// Only a load can fail, so only then are the sides kept to their own lanes. Where the condition is
/// undefined neither runs, and the result is undefined.
Value Translator::choice(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  const Value holds = evaluate(condition);
  Value yes;
  Value no;
  const auto evaluate_yes = [&] { yes = evaluate(if_true); };
  const auto evaluate_no = [&] { no = evaluate(if_false); };
  if (if_true->has_load || if_false->has_load) {
    const auto taken = [holds](Warp& warp) {
      const Mask lanes =
          warp.active & ~(warp.grid.policy.is_fatal(Check::Undefined) ? warp.undefined(holds) : 0);
      return std::pair(lanes & truth(warp[holds]), lanes & ~truth(warp[holds]));
    };
    branch(taken, evaluate_yes, evaluate_no);
  } else {
    evaluate_yes();
    evaluate_no();
  }
  return apply(choose, yes.type, holds, yes, no);
}

/// The result may be the buffer's own registers, so it does not outlast the statement.
Value Translator::read(const Access& from, Type type) {
  if (from.fixed && !is_narrow(type) && !from.meets_wgmma)
    return {from.base + static_cast<int>(*from.fixed / 32), type};
  const Value out = temporary(type);
  emit([=](Warp& warp) { load(warp, from, &warp[out]); });
  return type.is_signed_integer() || type.is_bool() ? extended(out) : out;
}

Value Translator::apply(LaneOp op, Type type, Value a, Value b, Value c) {
  const Operands operands{temporary(type), a, b, c};
  emit([=](Warp& warp) {
    op(warp.file, operands);
    if (warp[operands.out].any_undefined() != 0) inherit_origin(warp.file, operands);
  });
  return operands.out;
}

Value Translator::extended(Value value) {
  return is_narrow(value.type) ? apply(wrap, value.type, value) : value;
}

Access Translator::access(const Expr& e, int bits) {
  TILE_CHECK(is_access(e) && has_offset(e));
  const Buffer& buffer = e->buffer;
  Access out{buffer, bits};
  if (buffer->scope == Scope::Global) {
    out.base = global_number(buffer);
  } else {
    const auto base = bases_.find(storage(buffer).get());
    if (base == bases_.end()) internal_error(format("`{}` has no storage", buffer->name));
    out.base = base->second;
    out.storage_bits = 8 * storage(buffer)->bytes();
    out.shape = buffer->extents();
    out.meets_wgmma = wgmma_operands_.contains(storage(buffer));
  }
  if (buffer->scope == Scope::Local && bits > 0) out.fixed = fixed_position(e, out);
  if (out.fixed) return out;
  if (bits > 0) {
    for (const Expr& index : indices(e)) out.indices.push_back(evaluate(index));
  }
  out.offset = evaluate(offset(e));
  return out;
}

Access Translator::pointer(const Expr& e, int bits) {
  Access out = access(e, bits);
  out.moves_data = false;
  return out;
}

int Translator::global_number(const Buffer& buffer) {
  const auto [entry, is_new] = bases_.try_emplace(buffer.get(), code_.globals.size());
  if (!is_new) return entry->second;
  const auto argument = std::ranges::find(kernel_.tensors, storage(buffer));
  TILE_CHECK(buffer->is_addressed || argument != kernel_.tensors.end());
  add_global(buffer, argument - kernel_.tensors.begin());
  return entry->second;
}

void Translator::add_global(const Buffer& buffer, size_t argument) {
  const Buffer& owner = storage(buffer);
  code_.globals.push_back(
      {buffer, argument, written_.contains(owner), to_formulas(buffer->shape, symbols_),
       to_formulas(owner->shape, symbols_), to_formulas(owner->strides, symbols_)});
  code_.globals.back().is_workspace = kernel_.is_npu && effects(kernel_.body).reads.contains(owner);
}

int Translator::reserve(int64_t words) {
  if (free_register_ + words > kMostRegisters) {
    throw CompileError(loc_, format("a thread would need more than {} KiB of local memory",
                                    kMostRegisters * 4 / 1024));
  }
  const int first = std::exchange(free_register_, free_register_ + words);
  code_.registers = std::max(code_.registers, free_register_);
  return first;
}

Value Translator::keep(const Expr& e) {
  const Value out = temporary(e.type());
  const int after = free_register_;
  emit([out, value = evaluate(e)](Warp& warp) {
    std::copy_n(&warp[value], out.words(), &warp[out]);
  });
  free_register_ = after;
  return out;
}

}  // namespace tilewright::sim
