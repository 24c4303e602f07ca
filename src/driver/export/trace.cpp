#include "driver/export/trace.h"

#include <algorithm>

#include "driver/export/text.h"
#include "support/check.h"

namespace tilewright::exporting {
namespace {

/// A list has the bytes of each tensor, and then steps: one of these, with its operands. A pointer
/// is a region, counted from 1 so that 0 is null, and an offset.
enum Step : uint8_t { End, Take, Clear, Copy, FirstProgram };
constexpr int64_t kRefused = -1;  ///< In the first place.

constexpr int kRegionBits = 44;
constexpr size_t kMostBytes = size_t{1} << (kRegionBits - 2);

constexpr std::string_view kReplay = R"(
static int64_t tw_number(int* place, int64_t rows) {
  const tw_stretch* found = tw_stretches + tw_places[*place][0];
  for (int count = tw_places[(*place)++][1]; count > 1; count -= count / 2) {
    if (found[count / 2].first <= rows) found += count / 2;
  }
  return found->start + found->step * (((int32_t)rows - found->first) / found->period);
}

static void* tw_pointer(void* const* regions, int* place, int64_t rows) {
  const uintptr_t start = (uintptr_t)regions[tw_number(place, rows)];
  return (void*)(start + (uintptr_t)tw_number(place, rows));
}

static void tw_measure(tw_call* call, const int64_t* v, int64_t* bytes) {
  if (v[0] < 0 || v[0] > TW_MOST_ROWS) {
    tw_fail(call, TILEWRIGHT_ERROR_SIZE, TW_OUT_OF_RANGE);
    return;
  }
  for (int place = 0, i = 0; i < TW_GIVEN; ++i) {
    bytes[i] = tw_number(&place, v[0]);
    if (bytes[i] < 0) tw_fail(call, TILEWRIGHT_ERROR_SIZE, "the operator does not take this `m`");
    if ((double)bytes[i] > (double)SIZE_MAX) tw_fail(call, TILEWRIGHT_ERROR_SIZE, "a tensor is too large");
  }
}

static void tw_perform(tw_call* call, void* const* t, const int64_t* v) {
  void* regions[TW_REGIONS + 2] = {0};  // Null, and one spare for gcc, which cannot see the steps.
  int count = TW_GIVEN + 1, place = TW_GIVEN;
  const int64_t rows = v[0];
  __builtin_memcpy(regions + 1, t, TW_GIVEN * sizeof *t);
  if (call->overlaps) tw_fail(call, TILEWRIGHT_ERROR_OVERLAP, "a tensor that is written overlaps another");
  for (int64_t step; !call->status && (step = tw_number(&place, rows)) != TW_END;) {
    if (step == TW_TAKE) {
      regions[count++] = tw_take(call, tw_number(&place, rows));
    } else if (step == TW_CLEAR || step == TW_COPY) {
      void* to = tw_pointer(regions, &place, rows);
      const void* from = step == TW_COPY ? tw_pointer(regions, &place, rows) : 0;
      const int64_t bytes = tw_number(&place, rows);
      if (tw_runs(call)) step == TW_COPY ? tw_copy(call, to, from, bytes) : tw_clear(call, to, bytes);
    } else {
      const tw_program* program = &tw_programs[step - TW_FIRST_PROGRAM];
      void* tensors[TW_MOST_OPERANDS];
      int64_t symbols[TW_MOST_OPERANDS];
      for (int i = 0; i < program->parameters; ++i) tensors[i] = tw_pointer(regions, &place, rows);
      for (int i = 0; i < program->symbols; ++i) symbols[i] = tw_number(&place, rows);
      program->run(call, tensors, symbols);
    }
  }
}
)";

/// From `first` rows on, a number is `start + step * ((rows - first) / period)`. Steps are what
/// rounding up to tiles makes.
struct Stretch {
  size_t first, period;
  int64_t start, step;
};

std::vector<Stretch> find_stretches(const std::vector<int64_t>& values) {
  // Within these, no step or sum overflows. The bits of a `double` may lie beyond.
  const auto is_small = [](int64_t x) { return x > -(int64_t{1} << 61) && x < int64_t{1} << 61; };
  std::vector<Stretch> all;
  for (size_t first = 0, end = 0; first < values.size(); first = end) {
    const int64_t start = values[first];
    while (end < values.size() && values[end] == start) ++end;
    Stretch& stretch = all.emplace_back(Stretch{first, end - first, start, 0});
    if (end == values.size() || !is_small(start) || !is_small(values[end])) continue;
    const int64_t step = values[end] - start;
    size_t last = end;
    while (last < values.size() && is_small(values[last]) &&
           values[last] == start + step * static_cast<int64_t>((last - first) / stretch.period))
      ++last;
    // A stretch that ended within its second step would leave the next one out of phase.
    if (last > end + stretch.period) stretch.step = step, end = last;
  }
  return all;
}

size_t checked(size_t bytes) {
  if (bytes <= kMostBytes) return bytes;
  throw Error(Loc::unknown(), format("a tensor of {} bytes is too large to export", bytes));
}

}  // namespace

void* Trace::address_of(int tensor) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): nothing reads it
  return reinterpret_cast<void*>((static_cast<uintptr_t>(tensor + 1) << kRegionBits) + kAlignment);
}

void Trace::begin() {
  lists_.emplace_back(tensors_);
  regions_ = tensors_;
}

void Trace::set_bytes(int tensor, size_t bytes) {
  lists_.back().at(tensor) = static_cast<int64_t>(checked(bytes));
}

void Trace::add_pointer(const void* pointer) {
  const auto address = reinterpret_cast<intptr_t>(pointer);
  const auto region =
      static_cast<int>((address + (intptr_t{1} << (kRegionBits - 1))) >> kRegionBits);
  TILE_CHECK(region >= 0 && region <= regions_ && (region > 0 || pointer == nullptr));
  const int64_t offset =
      region == 0 ? 0 : address - reinterpret_cast<intptr_t>(address_of(region - 1));
  lists_.back().insert(lists_.back().end(), {region, offset});
}

void* Trace::take(size_t bytes) {
  lists_.back().insert(lists_.back().end(), {Take, static_cast<int64_t>(checked(bytes))});
  most_regions_ = std::max(most_regions_, regions_ + 1);
  return address_of(regions_++);
}

void Trace::clear(const void* memory, size_t bytes) {
  lists_.back().push_back(Clear);
  add_pointer(memory);
  lists_.back().push_back(static_cast<int64_t>(bytes));
}

void Trace::copy(const void* to, const void* from, size_t bytes) {
  lists_.back().push_back(Copy);
  add_pointer(to);
  add_pointer(from);
  lists_.back().push_back(static_cast<int64_t>(bytes));
}

void Trace::launch(const CompiledKernel& kernel, std::span<const Argument> arguments) {
  const Origin origin = Origin::of(kernel);
  expect_exportable(origin);
  // cppcheck-suppress danglingLifetime ; it refers to what the kernel holds
  toolchain_ = &origin.toolchain;
  const Signature& signature = origin.signature;
  Arena arena;
  const Invocation call = signature.bind(arguments, kernel.device_kind(), {}, arena);
  // An address among the scalars would be taken for a constant.
  TILE_CHECK(std::ranges::none_of(origin.program.parameters, &Parameter::is_pointer));
  if (signature.launches_nothing(call)) return;

  const GuardSet failed = signature.failed_guards(call);
  const auto [known, is_new] = numbers_.try_emplace({&origin.program, failed}, programs_.size());
  if (is_new) programs_.push_back({origin.lower(signature.flags(failed)), &signature.symbols()});
  lists_.back().push_back(static_cast<int64_t>(FirstProgram + known->second));
  for (const void* tensor : call.tensors) add_pointer(tensor);
  for (int slot = 0; slot < static_cast<int>(signature.symbols().size()); ++slot)
    lists_.back().push_back(call.values.has(slot) ? call.values.at(slot) : 0);
}

void Trace::refuse() { lists_.back() = {kRefused}; }

void Trace::fill(Bundle& bundle) && {
  size_t longest = tensors_;
  for (const std::vector<int64_t>& list : lists_) longest = std::max(longest, list.size());

  // Many places hold the same function of the rows, and share its stretches.
  std::map<std::string, size_t> starts;
  std::string stretches;
  std::string places;
  size_t count = 0;
  for (size_t place = 0; place <= longest; ++place) {
    std::vector<int64_t> values;
    values.reserve(lists_.size());
    for (const auto& list : lists_)
      values.push_back(place < list.size() ? list[place] : int64_t{End});
    const std::vector<Stretch> found = find_stretches(values);
    std::string text;
    for (const auto& [first, period, start, step] : found)
      text += format("    {{{}, {}, {}, {}}},\n", first, period, print_integer(start), step);
    const auto [known, is_new] = starts.try_emplace(text, count);
    if (is_new) stretches += text, count += found.size();
    places += format("{}{{{}, {}}},", place % 8 == 0 ? "\n    " : " ", known->second, found.size());
  }

  std::string programs;
  size_t most_operands = 1;
  for (size_t i = 0; const auto& [program, symbols] : programs_) {
    programs +=
        format("    {{tw_program_{}, {}, {}}},\n", i++, program.parameters.size(), symbols->size());
    most_operands = std::max({most_operands, program.parameters.size(), symbols->size()});
  }
  bundle.source =
      format(R"(
enum {{ TW_END = {0}, TW_TAKE = {1}, TW_CLEAR = {2}, TW_COPY = {3}, TW_FIRST_PROGRAM = {4} }};
enum {{ TW_GIVEN = {5}, TW_REGIONS = {6}, TW_MOST_OPERANDS = {7}, TW_MOST_ROWS = {8} }};
#define TW_OUT_OF_RANGE "`m` must be from 0 to {8}"

typedef struct {{
  void (*run)(tw_call*, void* const*, const int64_t*);
  int parameters, symbols;
}} tw_program;
static const tw_program tw_programs[] = {{
{9}    {{0}}}};

// For each number of rows, a list of numbers gives the tensors' bytes and then the steps to take.
// Each place in it has some stretches, which say how its number grows with the rows.
typedef struct {{
  int32_t first, period;
  int64_t start, step;
}} tw_stretch;
static const tw_stretch tw_stretches[] = {{
{10}}};
static const int tw_places[][2] = {{{11}}};
{12})",
             +End, +Take, +Clear, +Copy, +FirstProgram, tensors_, std::max(most_regions_, tensors_),
             most_operands, lists_.size() - 1, programs, stretches, places, kReplay);
  bundle.tensors = tensors_;
  bundle.toolchain = toolchain_;
  bundle.programs = std::move(programs_);
}

}  // namespace tilewright::exporting
