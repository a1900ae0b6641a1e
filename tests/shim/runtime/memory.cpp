// Shared memory, and the checks on every load and store. g++'s sanitiser hooks bring those here.
#include <sys/mman.h>

#include "machine.h"

constexpr long SHARED_WINDOW = 1 << 20;  // on each side of a block's memory, so that a stray access is named

char *map_shared(u32 slot) {
  static std::vector<char *> windows;
  while (windows.size() <= slot)
    windows.push_back((char *)mmap(nullptr, 2 * SHARED_WINDOW, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return (char *)memset(windows[slot] + SHARED_WINDOW, POISON, launch.shared_bytes);
}

char *shim_shared_memory() { return self->block->shared; }

unsigned shared_address(const void *pointer) { return (const char *)pointer - self->block->shared + SHARED_START; }

char *shared_at(Block &block, u32 address, u32 bytes, u32 alignment, const char *what) {
  const long offset = (int)(address - SHARED_START);
  if (offset < 0 || offset + bytes > (long)launch.shared_bytes)
    fail("%s of %u bytes at offset %ld is outside the %llu bytes of shared memory", what, bytes, offset, launch.shared_bytes);
  if (address % alignment) fail("%s at shared offset %ld is not aligned to %u bytes", what, offset, alignment);
  return block.shared + offset;
}

static Block &partner(u32 rank) {
  if (rank >= launch.cluster) fail("a cluster of %llu has no rank %u", launch.cluster, rank);
  if (!self->has_met_cluster) fail("a thread reaches into a block of its cluster that may not have started");
  Block &block = self->block->cluster->blocks[rank];
  if (!block.live) fail("a thread reaches into block %u, which has ended", block.index);
  return block;
}

void *shim_in_block(const void *at, unsigned rank) { return shared_at(partner(rank), shared_address(at), 1, 1, "a store"); }

void shim_send(unsigned to, unsigned long long word, int bytes, unsigned event, unsigned rank) {
  memcpy(shared_at(partner(rank), to, bytes, bytes, "an asynchronous store"), &word, bytes);
  complete_bytes(partner(rank), event, bytes);
}

void touch(u32 offset) {
  Stamp &stamp = self->block->stamps[offset / 16];
  stamp.unfenced += self->unfenced.insert(offset / 16).second, stamp.touched_at = ++logical_time;
}

void stamp(Block &block, u32 offset) {
  block.stamps[offset / 16].time = ++logical_time, block.stamps[offset / 16].thread = self;
  if (&block == self->block) touch(offset);
}

void fence_proxy_async_shared() {
  self->fenced_at = ++logical_time;
  for (const u32 piece : self->unfenced) self->block->stamps[piece].unfenced--;
  self->unfenced.clear();
}

void fence_proxy_async() { fence_proxy_async_shared(); }

// 16 bytes, as a bulk copy or an MMA reads them. The fence may be the writer's or the reader's.
const char *read_async(Block &block, u32 address, const char *what) {
  const char *at = shared_at(block, address, 16, 16, what);
  const Stamp &last = block.stamps[(at - block.shared) / 16];
  if (last.thread && last.time > std::max(last.thread->fenced_at, self->fenced_at))
    fail("%s at shared offset %ld follows a store by thread %u with no proxy fence", what, at - block.shared, last.thread->index);
  return at;
}

void check_global(u64 address, u64 bytes, const char *what) {
  long nearest = 0, distance = INT64_MAX;
  for (u64 i = 0; i < launch.ranges; i++) {
    const Range &range = launch.memory[i];
    if (range.low <= address && address + bytes <= range.high) return;
    const long gap = std::min(labs(address - range.low), labs(address - range.high));
    if (gap < distance) distance = gap, nearest = i;
  }
  if (!launch.ranges) fail("%s at %#llx is outside every tensor", what, address);
  const Range &range = launch.memory[nearest];
  fail("%s of %llu bytes is outside every tensor: it is at byte %lld of tensor %ld, which spans %llu", what, bytes,
       address - range.low, nearest, range.high - range.low);
}

static void check_beyond_stack(u64 address, u64 bytes, bool store) {
  const char *what = store ? "a store" : "a load";
  for (Block &block : self->block->cluster->blocks) {
    const long offset = address - (u64)block.shared;
    if (labs(offset) >= SHARED_WINDOW) continue;
    shared_at(block, offset + SHARED_START, bytes, 1, what);
    if (store) stamp(block, offset);
    else if (&block == self->block) touch(offset);
    return;
  }
  const bool constant = address - (u64)launch.arguments < launch.argument_bytes || (kernel_image.low <= address && address < kernel_image.high);
  if (store || !constant) check_global(address, bytes, what);
}

static inline void check(u64 address, u64 bytes, bool store) {
  if (address - (u64)self->stack >= STACK_BYTES) check_beyond_stack(address, bytes, store);
}

// A volatile load is how a thread waits for another block, so it lets the others run.
#define HOOKS(bytes) \
  EXPORT void __tsan_read##bytes(u64 address) { check(address, bytes, false); } \
  EXPORT void __tsan_write##bytes(u64 address) { check(address, bytes, true); } \
  EXPORT void __tsan_volatile_read##bytes(u64 address) { check(address, bytes, false), poll("a volatile word"); } \
  EXPORT void __tsan_volatile_write##bytes(u64 address) { check(address, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
EXPORT void __tsan_read_range(u64 address, u64 bytes) { check(address, bytes, false); }
EXPORT void __tsan_write_range(u64 address, u64 bytes) { check(address, bytes, true); }
EXPORT void __tsan_init() {}

struct TypeMismatch { const char *file; u32 line, column; const void *type; u8 log_alignment; };

EXPORT void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch *access, u64 address) {
  const int alignment = 1 << access->log_alignment;
  fail("a misaligned access: it needs a multiple of %d bytes, and is %llu past one", alignment, address % alignment);
}

EXPORT void __ubsan_handle_out_of_bounds_abort(const void *, long index) { fail("index %ld is outside an array of registers", index); }
