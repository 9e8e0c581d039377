// Runs a launch, one block at a time. A thread is a fibre, which runs until it meets a barrier or an exchange.
//
// Kernels check no address. They compute it so that a bad one faults (see `kernels/ptx.h`), and the fault is caught here.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "device.h"

// Saves the registers that a call must keep, and goes on with the stack `to`. swapcontext would make a system call.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void **from, void *to);
asm(R"(
    .text
switch_stack:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
)");

namespace {

constexpr size_t STACK = (1 << 20) + 5 * 64;  // not a power of two, or all stacks would share a few lines of the cache
constexpr size_t SHARED = 1 << 18, SHARED_GUARD = 1ull << 37;
enum State { RUNNABLE, AT_BARRIER, AT_EXCHANGE, FINISHED };

struct Fibre {
    Thread thread;
    void *stack;
    State state;
    int site;
    uint64_t value;
};

Fibre fibres[1024], *running;
void *scheduler;
void (*kernel)(Thread *);
Exchange exchanged;
bool own_shared;

char *reserve(size_t usable, size_t guard) {
    char *start = (char *)mmap(nullptr, usable + guard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE)) throw OUT_OF_MEMORY;
    return start;
}

// Faults

sigjmp_buf escape;
thread_local __attribute__((tls_model("initial-exec"))) bool in_kernel;
struct sigaction host_actions[NSIG];
Error fault;
const char *reason;

[[noreturn]] void fail(Error error, const char *why) {
    fault = error, reason = why;
    siglongjmp(escape, 1);
}

void on_signal(int number, siginfo_t *signal, void *) {
    if (!in_kernel) return (void)sigaction(number, &host_actions[number], nullptr);  // it recurs, for the host
    size_t offset = (char *)signal->si_addr - running->thread.shared;
    if (signal->si_code == SI_KERNEL) fail(MISALIGNED_ADDRESS, "a misaligned or wild address in global memory");
    if (offset >= SHARED_GUARD || own_shared) fail(ILLEGAL_ADDRESS, "out of bounds in global memory");
    if (offset >> 32) fail(MISALIGNED_ADDRESS, "a misaligned address in shared memory");
    fail(ILLEGAL_ADDRESS, "out of bounds in shared memory");
}

// The host's traps, rounding and flags are nothing to a GPU.
struct CatchingFaults {
    unsigned host_mode = _mm_getcsr();
    CatchingFaults() {
        struct sigaction action = {};
        action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO;
        for (int number : {SIGSEGV, SIGBUS}) sigaction(number, &action, &host_actions[number]);
        in_kernel = true;
        _mm_setcsr(_MM_MASK_MASK);
    }
    ~CatchingFaults() {
        in_kernel = false;
        _mm_setcsr(host_mode);
        for (int number : {SIGSEGV, SIGBUS}) sigaction(number, &host_actions[number], nullptr);
    }
};

// What a thread calls

void stop(State state, int site) {
    running->state = state, running->site = site;
    switch_stack(&running->stack, scheduler);
}

void begin() {
    kernel(&running->thread);
    stop(FINISHED, -1);
}

void barrier(int site) { stop(AT_BARRIER, site); }

const Exchange *exchange(int site, uint64_t value) {
    running->value = value;
    stop(AT_EXCHANGE, site);
    return &exchanged;
}

void trap() { fail(LAUNCH_FAILED, "a trap"); }

// Scheduling

std::vector<unsigned> ordered(size_t count, const std::string &order, std::minstd_rand &random) {
    std::vector<unsigned> places(count);
    std::iota(places.begin(), places.end(), 0);
    if (order == "backwards") std::reverse(places.begin(), places.end());
    if (order == "shuffled") std::shuffle(places.begin(), places.end(), random);
    return places;
}

// Runs a warp's threads to their next barrier. Lanes that have parted meet again, since the earliest site goes first.
void run_warp(Fibre *warp, unsigned size, const std::vector<unsigned> &lanes) {
    for (;;) {
        int site = INT32_MAX;
        for (unsigned lane : lanes) {
            if (lane >= size) continue;
            running = warp + lane;
            if (running->state == RUNNABLE) switch_stack(&scheduler, running->stack);
            if (running->state == AT_EXCHANGE) site = std::min(site, running->site);
        }
        if (site == INT32_MAX) return;
        exchanged.active = 0;
        for (unsigned lane = 0; lane < size; lane++) {
            bool active = warp[lane].state == AT_EXCHANGE && warp[lane].site == site;
            exchanged.values[lane] = active ? warp[lane].value : ~0ull;
            if (active) exchanged.active |= 1ull << lane, warp[lane].state = RUNNABLE;
        }
    }
}

void run_together(unsigned threads, const std::vector<unsigned> &warps, const std::vector<unsigned> &lanes) {
    static char *stacks = reserve(1024 * STACK, 0);
    for (unsigned i = 0; i < threads; i++) {
        void **top = (void **)(stacks + (i + 1) * STACK);
        top[-1] = nullptr, top[-2] = (void *)begin;
        fibres[i].stack = top - 8, fibres[i].state = RUNNABLE;
    }
    unsigned width = lanes.size();
    do {
        for (unsigned warp : warps) run_warp(fibres + warp * width, std::min(width, threads - warp * width), lanes);
        for (running = fibres; running < fibres + threads; running++) {
            if (running->site != fibres[0].site) fail(LAUNCH_FAILED, "not at the same barrier as thread 0");
            running->state = RUNNABLE;
        }
    } while (fibres[0].site != -1);
}

void run_apart(unsigned threads, const std::vector<unsigned> &warps, const std::vector<unsigned> &lanes) {
    for (unsigned warp : warps)
        for (unsigned lane : lanes)
            if (unsigned i = warp * lanes.size() + lane; i < threads) kernel(&(running = fibres + i)->thread);
}

void locate(uint32_t place[3], uint64_t index, const uint32_t extent[3]) {
    for (int axis = 0; axis < 3; index /= extent[axis++]) place[axis] = index % extent[axis];
}

}  // namespace

void run(Device &device, const Launch &launch) {
    static char *shared_end = reserve(SHARED, SHARED_GUARD) + SHARED;
    static unsigned launches;
    const Function &function = *launch.function;
    const char *name = function.name.c_str(), *orders[] = {"forwards", "backwards", "shuffled"};
    unsigned threads = launch.block[0] * launch.block[1] * launch.block[2];
    const Signature &signature = *function.signature;
    size_t shared = signature.shared + launch.shared, margin = signature.own_shared ? 4096 : 0;
    char *shared_start = signature.own_shared ?: shared_end - shared;

    // By default each launch draws its order. Taking them in turn would give one kernel of three the same every step.
    std::minstd_rand random(std::mt19937(launches++)());
    std::string order = setting("STAND_IN_ORDER", orders[random() % 3]);
    auto blocks = ordered(size_t(launch.grid[0]) * launch.grid[1] * launch.grid[2], order, random);
    auto warps = ordered((threads + device.warp - 1) / device.warp, order, random);
    auto lanes = ordered(device.warp, order, random);

    kernel = function.run, own_shared = signature.own_shared;
    for (unsigned i = 0; i < threads; i++) {
        Thread &thread = fibres[i].thread = {{}, {}, {}, {}, i % device.warp, launch.parameters.data(),
                                             shared_start, ~device.tag, 0, 0, 0, barrier, exchange, trap};
        locate(thread.tid, i, launch.block);
        std::copy_n(launch.block, 3, thread.ntid), std::copy_n(launch.grid, 3, thread.nctaid);
    }

    CatchingFaults catching;
    if (sigsetjmp(escape, 1))
        refuse(fault, "%s, block %u, thread %ld, in %s order: %s", name, running->thread.ctaid[0], running - fibres,
               order.c_str(), reason);
    uint64_t serial = 0, instructions = 0, read = 0, written = 0;
    for (unsigned block : blocks) {
        uint32_t place[3];
        locate(place, block, launch.grid);
        for (unsigned i = 0; i < threads; i++) std::copy_n(place, 3, fibres[i].thread.ctaid);
        memset(shared_start, -1, shared + margin);
        (signature.cooperates ? run_together : run_apart)(threads, warps, lanes);
        if (margin && memcmp(shared_start + shared, shared_start + shared + 1, margin - 1))
            refuse(ILLEGAL_ADDRESS, "%s, block %u wrote out of bounds in shared memory", name, place[0]);
        for (unsigned i = 0; i < threads; i++) {
            const Thread &thread = fibres[i].thread;
            serial = std::max(serial, thread.instructions);
            instructions += thread.instructions, read += thread.read, written += thread.written;
        }
    }
    record("launch %s %zu %u %zu %lu %lu %lu %lu", name, blocks.size(), threads, shared, serial, instructions, read,
           written);
}
