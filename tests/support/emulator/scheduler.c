// Runs a CUDA grid on one CPU thread: blocks one after another, with a fibre for each thread.
//
// A fibre runs until it meets a barrier or ends, and only then does the next one start. That is
// the most lopsided schedule that a card could choose, so a missing barrier changes the result in
// at least one of the two directions.

#include <setjmp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 16 };

typedef struct {
    jmp_buf resume;
    bool created;
    int barrier;  // Which barrier of the source it waits at, or FINISHED.
} Fibre;

enum { FINISHED = -1 };

static Fibre fibres[MOST_THREADS];
static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;
static int thread, block, threads, blocks;

// The special registers, for a launch in one dimension.
#define REGISTER(name, x, others)                      \
    int emulator_##name##_x(void) { return x; }        \
    int emulator_##name##_y(void) { return others; }   \
    int emulator_##name##_z(void) { return others; }
REGISTER(tid, thread, 0)
REGISTER(ctaid, block, 0)
REGISTER(ntid, threads, 1)
REGISTER(nctaid, blocks, 1)

// Fibres switch with _longjmp, since swapcontext makes a system call each time.
void emulator_barrier(int barrier) {
    fibres[thread].barrier = barrier;
    if (!_setjmp(fibres[thread].resume)) _longjmp(scheduler, 1);
}

static void serve_forever(void) {
    for (;;) {
        kernel(arguments);
        emulator_barrier(FINISHED);
    }
}

static void run_until_barrier(void) {
    static ucontext_t start;
    if (_setjmp(scheduler)) return;
    if (fibres[thread].created) _longjmp(fibres[thread].resume, 1);
    fibres[thread].created = true;
    getcontext(&start);
    start.uc_stack.ss_sp = malloc(STACK_BYTES);
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, serve_forever, 0);
    setcontext(&start);
}

static void abandon_waiting_fibres(void) {
    for (int i = 0; i < threads; i++) fibres[i].created &= fibres[i].barrier == FINISHED;
}

static bool run_block(bool backwards) {
    do {
        for (int i = 0; i < threads; i++) {
            thread = backwards ? threads - 1 - i : i;
            run_until_barrier();
        }
        for (int i = 1; i < threads; i++) {
            if (fibres[i].barrier != fibres[0].barrier) {
                abandon_waiting_fibres();
                return false;
            }
        }
    } while (fibres[0].barrier != FINISHED);
    return true;
}

// Returns false if the threads of a block did not all meet at the same barrier.
bool emulator_launch(void (*entry)(void **), void (*poison_shared_memory)(void),
                     void **entry_arguments, int grid_size, int block_size, bool backwards) {
    kernel = entry;
    arguments = entry_arguments;
    blocks = grid_size;
    threads = block_size;
    for (int i = 0; i < blocks; i++) {
        block = backwards ? blocks - 1 - i : i;
        poison_shared_memory();
        if (!run_block(backwards)) return false;
    }
    return true;
}
