/* Runs a GPU kernel's IR on the host, one block after another.

   A block's threads are fibers, which change over only at a barrier or a shuffle. They start in
   falling order in even blocks and in rising order in odd ones, which shows most missing barriers.
   Every access is checked against its alignment and against the allocations. */

#undef _FORTIFY_SOURCE /* Its longjmp refuses to change stacks. */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 64 << 10 };
enum { FINE, MISALIGNED, OUT_OF_BOUNDS, DEADLOCK };
enum { READY, AT_BARRIER, AT_SHUFFLE, DONE };

int32_t emulated_tid_x, emulated_ntid_x, emulated_ctaid_x, emulated_ctaid_y, emulated_ctaid_z,
    emulated_nctaid_x, emulated_nctaid_y, emulated_nctaid_z;

static char *memory, *is_allocated;
static size_t memory_bytes;
static void (*kernel)(void *);
static void *parameters;
static jmp_buf scheduler, failure, fibers[MOST_THREADS];
static int states[MOST_THREADS], started;
static int32_t offered[MOST_THREADS], exchanged[MOST_THREADS];

void emulated_memory(char *start, char *shadow, size_t bytes) {
  memory = start, is_allocated = shadow, memory_bytes = bytes;
}

void emulated_access(char *address, int64_t bytes) {
  size_t first = address - memory;
  if ((uintptr_t)address % bytes) _longjmp(failure, MISALIGNED);
  if ((uintptr_t)address < 4096) _longjmp(failure, OUT_OF_BOUNDS);
  if (first < memory_bytes && !(is_allocated[first] && is_allocated[first + bytes - 1]))
    _longjmp(failure, OUT_OF_BOUNDS);
}

static void wait_as(int state) {
  states[emulated_tid_x] = state;
  if (!_setjmp(fibers[emulated_tid_x])) _longjmp(scheduler, 1);
}

void emulated_barrier(void) { wait_as(AT_BARRIER); }

int32_t emulated_shuffle(int32_t mask, int32_t value, int32_t distance, int32_t last) {
  offered[emulated_tid_x] = value;
  wait_as(AT_SHUFFLE);
  return exchanged[emulated_tid_x ^ distance];
}

static void fiber(void) {
  for (;;) {
    kernel(parameters);
    wait_as(DONE);
  }
}

static void resume(int thread) {
  static char *stacks[MOST_THREADS];
  static int launches[MOST_THREADS];
  emulated_tid_x = thread;
  if (_setjmp(scheduler)) return;
  if (launches[thread] == started) _longjmp(fibers[thread], 1);
  ucontext_t context;
  getcontext(&context);
  stacks[thread] = stacks[thread] ? stacks[thread] : malloc(STACK_BYTES);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES;
  launches[thread] = started;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

static int count(int first, int last, int state) {
  int found = 0;
  for (int thread = first; thread < last; thread++) found += states[thread] == state;
  return found;
}

static void run_warp(int first, int last, int rising) {
  for (;;) {
    for (int i = first; i < last; i++) {
      int thread = rising ? i : first + last - 1 - i;
      if (states[thread] == READY) resume(thread);
    }
    int shuffling = count(first, last, AT_SHUFFLE);
    if (!shuffling) return;
    if (shuffling < WARP) _longjmp(failure, DEADLOCK);
    for (int i = first; i < last; i++) exchanged[i] = offered[i], states[i] = READY;
  }
}

static void run_block(int threads, int rising) {
  for (int warps = (threads + WARP - 1) / WARP;;) {
    for (int i = 0; i < threads; i++) states[i] = READY;
    for (int i = 0; i < warps; i++) {
      int first = WARP * (rising ? i : warps - 1 - i);
      run_warp(first, first + WARP < threads ? first + WARP : threads, rising);
    }
    int waiting = count(0, threads, AT_BARRIER);
    if (!waiting) return;
    if (waiting < threads) _longjmp(failure, DEADLOCK);
  }
}

int emulated_launch(void (*entry)(void *), void *words, int x, int y, int z, int threads,
                    int cooperates) {
  static int was_failure = 1;
  int failed = _setjmp(failure);
  if (failed) return was_failure = 1, failed;
  started += was_failure, was_failure = 0; /* A failure leaves fibers in the middle of a kernel. */
  kernel = entry, parameters = words, emulated_ntid_x = threads;
  emulated_nctaid_x = x, emulated_nctaid_y = y, emulated_nctaid_z = z;
  for (int64_t block = (int64_t)x * y * z - 1; block >= 0; block--) {
    emulated_ctaid_x = block % x, emulated_ctaid_y = block / x % y;
    emulated_ctaid_z = block / x / y;
    if (cooperates) run_block(threads, block % 2);
    else for (emulated_tid_x = threads - 1; emulated_tid_x >= 0; emulated_tid_x--) entry(words);
  }
  return FINE;
}
