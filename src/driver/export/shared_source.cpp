#include "driver/export/text.h"

namespace tilewright::exporting {

std::string_view shared_source() {
  return R"(
#define TW_HELPER static inline __attribute__((unused))
#define TW_WRAPPING(a, op, b) ((int64_t)((uint64_t)(a) op (uint64_t)(b)))

// A call is gone through twice: once to measure its workspace, and once to run.
typedef struct {
  int status;  // The first failure. After it, nothing runs.
  int measures;
  int overlaps;  // Whether a tensor that is written shares memory with another.
  char* room;    // The workspace, from its first multiple of 256.
  int64_t taken;
  int threads;
  const void* queue;  // The caller's threads, or its stream.
  void* state;        // The launcher's own.
} tw_call;

// What TMA needs to know about a tensor, from the innermost dimension.
typedef struct {
  void* base;
  int element_bytes, swizzle_bytes, rank;
  uint32_t box[5];
  int64_t extents[5], stride_bytes[4];
} tw_map;

static __thread int tw_last_status;
static __thread const char* tw_last_cause;

TW_HELPER int tw_fail(tw_call* call, int status, const char* cause) {
  if (!call->status) call->status = tw_last_status = status, tw_last_cause = cause;
  return 0;
}
TW_HELPER int tw_runs(const tw_call* call) { return !call->status && !call->measures; }

TW_HELPER int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }
TW_HELPER int64_t tw_max(int64_t a, int64_t b) { return a < b ? b : a; }
TW_HELPER int64_t tw_shl(int64_t a, int64_t b) { return b < 0 || b > 63 ? 0 : TW_WRAPPING(a, <<, b); }
TW_HELPER int64_t tw_shr(int64_t a, int64_t b) { return a >> (b < 0 || b > 63 ? 63 : b); }
TW_HELPER int64_t tw_truncdiv(tw_call* call, int64_t a, int64_t b) {
  if (b == 0) return tw_fail(call, TILEWRIGHT_ERROR_SIZE, "a size is divided by zero");
  return b == -1 ? TW_WRAPPING(0, -, a) : a / b;
}
TW_HELPER int64_t tw_truncmod(tw_call* call, int64_t a, int64_t b) {
  return TW_WRAPPING(a, -, TW_WRAPPING(tw_truncdiv(call, a, b), *, b));
}
TW_HELPER int64_t tw_floordiv(tw_call* call, int64_t a, int64_t b) {
  return tw_truncdiv(call, a, b) - (tw_truncmod(call, a, b) != 0 && (a < 0) != (b < 0));
}
TW_HELPER int64_t tw_floormod(tw_call* call, int64_t a, int64_t b) {
  return TW_WRAPPING(a, -, TW_WRAPPING(tw_floordiv(call, a, b), *, b));
}
TW_HELPER int64_t tw_wrap(int64_t a, int bits, int has_sign) {
  const uint64_t high = (uint64_t)a << (64 - bits);
  return has_sign ? (int64_t)high >> (64 - bits) : (int64_t)(high >> (64 - bits));
}
TW_HELPER int64_t tw_saturate(double x, int bits) {
  const int64_t most = INT64_MAX >> (64 - bits);
  return x != x ? 0 : x >= (double)most ? most : x <= (double)~most ? ~most : (int64_t)x;
}
TW_HELPER float tw_float(int64_t bits) { return (union { uint32_t u; float f; }){(uint32_t)bits}.f; }
TW_HELPER double tw_double(int64_t bits) { return (union { int64_t i; double f; }){bits}.f; }
TW_HELPER int64_t tw_float_bits(float x) { return (union { float f; uint32_t u; }){x}.u; }
TW_HELPER int64_t tw_double_bits(double x) { return (union { double f; int64_t i; }){x}.i; }

// The bytes from a tensor's first element to its last. Without strides it is dense.
TW_HELPER int64_t tw_span(tw_call* call, const char* cause, int bits, int rank, const int64_t* shape,
                          const int64_t* strides) {
  double elements = 1;
  int is_empty = 0;
  for (int d = 0; d < rank; ++d) {
    if (shape[d] < 0 || (strides && shape[d] > 1 && strides[d] < 0))
      return tw_fail(call, TILEWRIGHT_ERROR_SIZE, cause);
    is_empty |= shape[d] == 0;
    elements += ((double)shape[d] - 1) * (strides ? (double)strides[d] : elements);
  }
  if (is_empty) return 0;
  if (elements >= 0x1p52 || elements * bits / 8 >= (double)SIZE_MAX)
    return tw_fail(call, TILEWRIGHT_ERROR_SIZE, cause);
  return ((int64_t)elements * bits + 7) / 8;
}

TW_HELPER void* tw_take(tw_call* call, int64_t bytes) {
  const int64_t start = call->taken;
  call->taken += (tw_max(bytes, 1) + 255) / 256 * 256;
  return tw_runs(call) ? call->room + start : 0;
}
)";
}

}  // namespace tilewright::exporting
