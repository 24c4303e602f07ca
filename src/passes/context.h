// What a pass may know about the kernel that it works on, besides the body.
#pragma once

#include <algorithm>
#include <map>

#include "ir/program.h"
#include "ir/walk.h"
#include "layout/layout.h"
#include "target/gpu.h"

namespace tilewright {

struct Context {
  Gpu gpu;
  Options options;
  Place top;                     ///< The start of the body.
  Expr warp;                     ///< `top.thread / 32`
  int threads = 0;               ///< How many the program asked for. A producer's come after them.
  std::set<Buffer> misaligned;   ///< The tensors that may not start on 16 bytes.
  std::set<Buffer> overlapped;   ///< The tensors that a store to another may change.
  std::set<Buffer> written;      ///< The storages that this kernel stores to.
  std::set<Buffer> stored_once;  ///< Tensors of which no block touches an element twice.
  bool audits = false;           ///< See `LowerOptions`.
  /// The kernel counts on its own threads and barriers being the only ones, so it gets no producer.
  bool by_hand = false;
  bool fixed_grid = false;  ///< Each block must do the work that its own index names.
  std::vector<Remark>* remarks = nullptr;
  std::vector<Choice>* choices = nullptr;

  bool is_aligned(const Buffer& buffer) const { return !misaligned.contains(storage(buffer)); }
  /// Whether a load from it gives the same value at any time and in any thread.
  bool is_constant(const Buffer& buffer) const {
    return buffer->scope == Scope::Global && !written.contains(storage(buffer)) &&
           !overlapped.contains(storage(buffer));
  }
  void remark(const Loc& loc, std::string message) const {
    const auto repeats = [&](const Remark& r) {
      return r.loc.line == loc.line && r.message == message;
    };
    if (std::ranges::none_of(*remarks, repeats)) remarks->push_back({loc, std::move(message)});
  }
  void choose(const Loc& loc, Form form) const {
    const auto repeats = [&](const Choice& c) {
      return c.form == form && c.loc.line == loc.line && std::string_view(c.loc.file) == loc.file;
    };
    if (std::ranges::none_of(*choices, repeats)) choices->push_back({loc, form});
  }
};

/// What holds in every call that fails just those of `wishes` that `failed` marks.
Facts facts_of_arguments(const Program& program, const std::vector<Guard>& wishes,
                         const std::vector<bool>& failed);
/// The place at the start of `kernel`.
Place entry_of(const Launch& kernel, const Facts& of_arguments);

/// By storage.
using FragmentLayouts = std::map<Buffer, Layout>;

}  // namespace tilewright
