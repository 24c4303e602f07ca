// An engine in small: it prepares a weight and multiplies, with nothing but exported files.
// Usage: engine THREADS ROWS < weight and x > result
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "linear.h"
#include "prepare_weight.h"

enum { kMostThreads = 8 };

typedef struct {
  void (*task)(void*, int);
  void* job;
  int index;
} Share;

static void* work(void* given) {
  const Share* share = given;
  share->task(share->job, share->index);
  return NULL;
}

static void parallel_for(void* calls, int tasks, void (*task)(void*, int), void* job) {
  pthread_t threads[kMostThreads];
  Share shares[kMostThreads];
  for (int i = 0; i < tasks; ++i) {
    shares[i] = (Share){task, job, i};
    if (pthread_create(&threads[i], NULL, work, &shares[i]) != 0) abort();
  }
  for (int i = 0; i < tasks; ++i) pthread_join(threads[i], NULL);
  ++*(int*)calls;
}

// Exactly so many bytes, so that a sanitizer sees a step beyond them. None starts as zero.
static void* dirty(int64_t bytes) { return memset(malloc(bytes), 0xFF, bytes); }

static void* input(int64_t bytes) {
  void* memory = dirty(bytes);
  if (fread(memory, 1, bytes, stdin) != (size_t)bytes) abort();
  return memory;
}

int main(int count, char** words) {
  if (count != 3) return 2;
  int calls = 0;
  const tilewright_threads pool = {atoi(words[1]), parallel_for, &calls};
  const tilewright_threads* threads = pool.count > 1 ? &pool : NULL;
  const int64_t m = atoi(words[2]);
  fesetround(FE_UPWARD);

  void* weight = input(prepare_weight_tensor_bytes(0));
  void* parts[3];
  for (int i = 0; i < 3; ++i) parts[i] = dirty(prepare_weight_tensor_bytes(1 + i));
  int64_t bytes = prepare_weight_workspace_bytes(pool.count);
  int code = prepare_weight_run(weight, parts[0], parts[1], parts[2], dirty(bytes), bytes, threads);
  if (code != TILEWRIGHT_OK) return fputs(prepare_weight_error(code), stderr), 1;

  void* x = input(linear_tensor_bytes(0, m));
  void* result = dirty(linear_tensor_bytes(3, m));
  bytes = linear_workspace_bytes(m, pool.count);
  code = linear_run(x, parts[0], parts[1], result, m, dirty(bytes), bytes, threads);
  if (code != TILEWRIGHT_OK) return fputs(linear_error(code), stderr), 1;
  fwrite(result, 1, linear_tensor_bytes(3, m), stdout);
  return fegetround() == FE_UPWARD && (calls > 0) == (pool.count > 1) ? 0 : 3;
}
