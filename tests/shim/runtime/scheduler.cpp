// Fibers, and the order in which they run: warps in a seeded order, each for as long as it can.
#include <sys/mman.h>

#include "machine.h"

// Saves the callee-saved registers and the stack pointer, and resumes another stack. rbp ends on top.
extern "C" void switch_stacks(void **save, void *resume);
asm(R"(.text
switch_stacks:
  push %r15; push %r14; push %r13; push %r12; push %rbx; push %rbp
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %rbp; pop %rbx; pop %r12; pop %r13; pop %r14; pop %r15
  ret)");

constexpr int MAX_IDLE_ROUNDS = 100000;
constexpr u64 IDLE_NANOSECONDS = 100000000, POLLING_NANOSECONDS = 1000000;

static void *scheduler_stack;
static bool has_polled;  // an atomic, in this round
static u64 random_state, clock_nanoseconds;
static std::vector<std::unique_ptr<Cluster>> resident;

u32 random_below(u32 limit) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * limit >> 32;
}

static void suspend() { switch_stacks(&self->stack_pointer, scheduler_stack); }

void sleep_until_changed(const u64 &word, const char *what) {
  self->watched = &word, self->seen = word, self->waits_for = what;
  suspend();
}

void poll(const char *what) {
  self->polling = true, self->waits_for = what;
  suspend();
}

void poll_atomic() {
  has_polled = true;
  poll("an atomic to see a change");
}

unsigned shim_thread_index() { return self->index; }
unsigned shim_block_index() { return self->block->index; }
unsigned shim_block_count() { return launch.blocks; }

// Time passes only while nothing can happen, so a time-out never depends on the host's speed.
u64 nanoseconds() { return clock_nanoseconds; }

// Each reading takes one cycle, which keeps the order of events and nothing else.
u64 sm_cycles() { static u64 readings; return ++readings; }
unsigned sm_index() { return self->block->index % launch.resident_blocks; }

static void thread_main() {
  launch.function(launch.arguments);
  Block &block = *self->block;
  if (self->mmas_issued > block.warpgroups[self->index / 128].retired) fail("a thread ended with an MMA in flight");
  self->done = progress = true;
  block.live--, block.cluster->live--;
  leave_barriers(*self);
  if (!block.live) finish_copies(block), finish_thread_copies(block);
  suspend();
}

static char *stack_of(size_t number) {
  static std::vector<char *> stacks;
  while (stacks.size() <= number) {
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) fail("the host has no memory for another thread's stack");
    mprotect(stack, 4096, PROT_NONE);
    stacks.push_back((char *)stack);
  }
  return stacks[number];
}

static void start_block(Block &block, Cluster *cluster, u32 index, u32 slot) {
  block.cluster = cluster, block.index = index, block.live = launch.threads, block.shared = map_shared(slot);
  block.threads.resize(launch.threads);
  block.warps.resize(launch.threads / 32);
  block.warpgroups.resize((launch.threads + 127) / 128);
  block.stamps.resize((launch.shared_bytes + 15) / 16);
  for (u32 i = 0; i < launch.threads; i++) {
    Thread &thread = block.threads[i];
    thread.block = &block, thread.index = i, thread.stack = stack_of(slot * launch.threads + i);
    // Staggered, or every stack's top would compete for the same cache sets.
    void **top = (void **)(thread.stack + STACK_BYTES - i % 32 * 64) - 8;
    memset(top, 0, 64);
    top[6] = (void *)thread_main;
    thread.stack_pointer = top;
  }
}

static std::unique_ptr<Cluster> start_cluster(u32 first_block, u32 slot) {
  auto cluster = std::make_unique<Cluster>();
  cluster->live = launch.cluster * launch.threads;
  cluster->blocks.resize(launch.cluster);
  for (u32 rank = 0; rank < launch.cluster; rank++)
    start_block(cluster->blocks[rank], cluster.get(), first_block + rank, slot * launch.cluster + rank);
  return cluster;
}

static void run_warp(Thread *lanes) {
  const u32 order = random_below(32);
  for (int lane = 0; lane < 32; lane++) lanes[lane].polling = false;
  for (bool ran = true; ran;) {
    ran = false;
    for (int lane = 0; lane < 32; lane++) {
      Thread &thread = lanes[lane ^ order];
      if (thread.done || thread.polling || (thread.watched && *thread.watched == thread.seen)) continue;
      thread.watched = nullptr;
      self = &thread;
      switch_stacks(&scheduler_stack, thread.stack_pointer);
      self = nullptr;
      ran = true;
      progress |= !thread.polling;
      if (overdue) fail_stuck("the kernel ran past its time limit", {&thread});
    }
  }
}

// Nothing moved. If some thread is polling, time passes; otherwise nothing ever will move.
static void idle(const std::vector<Thread *> &warps, int rounds) {
  clock_nanoseconds += IDLE_NANOSECONDS;
  for (Thread *lanes : warps)
    if (rounds < MAX_IDLE_ROUNDS && std::any_of(lanes, lanes + 32, [](Thread &t) { return t.polling; })) return;
  std::vector<const Thread *> stuck;
  for (auto &cluster : resident)
    if (cluster)
      for (Block &block : cluster->blocks)
        for (Thread &thread : block.threads)
          if (!thread.done) stuck.push_back(&thread);
  fail_stuck("deadlock", stuck);
}

static void run_grid() {
  static std::vector<Thread *> warps;
  resident.resize(std::max<u64>(launch.resident_blocks / launch.cluster, 1));
  for (u64 next_block = 0, idle_rounds = 0;;) {
    warps.clear();
    for (u32 slot = 0; slot < resident.size(); slot++) {
      auto &cluster = resident[slot];
      if (cluster && !cluster->live) cluster.reset();
      if (!cluster && next_block < launch.blocks) cluster = start_cluster(next_block, slot), next_block += launch.cluster;
      if (cluster)
        for (Block &block : cluster->blocks)
          for (u32 i = 0; i < launch.threads; i += 32) warps.push_back(&block.threads[i]);
    }
    if (warps.empty()) return;
    for (u32 i = warps.size(); i > 1; i--) std::swap(warps[i - 1], warps[random_below(i)]);
    has_polled = progress = false;
    for (Thread *lanes : warps) run_warp(lanes);
    // A role that polls passes barriers for ever, which must not keep copies from landing or time from passing.
    if (has_polled && progress && !land_a_load() && !land_thread_copies()) clock_nanoseconds += POLLING_NANOSECONDS;
    if (progress || land_a_load() || land_thread_copies()) idle_rounds = 0;
    else idle(warps, ++idle_rounds);
  }
}

// `shim_failure` tells how it went.
EXPORT void shim_launch(const Launch *what) {
  alignas(64) static char arguments[4096];
  launch = *what;
  launch.arguments = (char *)memcpy(arguments, what->arguments, what->argument_bytes);
  random_state = launch.seed;
  guarded(run_grid);
  self = nullptr;
  loads.clear();
  late_arrivals.clear();
  resident.clear();
}
