// The state of the modelled GPU. Everything runs on one host thread, with a fiber for each GPU thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <unordered_set>
#include <vector>

#include "interface.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef unsigned long long u64;

constexpr u32 SHARED_START = 1024;  // the hardware keeps the first KiB for itself
constexpr int POISON = 0xFF;        // NaN in every float type

struct Range { u64 low, high; };

// Mirrored by `_Launch` in device.py.
struct Launch {
  void (*function)(const void *);
  const char *arguments;
  const Range *memory;
  u64 argument_bytes, ranges, blocks, threads, cluster, shared_bytes, resident_blocks, seed, seconds;
};

// The shim's own encoding of a tensor map, written by `map_encoder` in device.py.
struct Map {
  u32 magic, element;  // as the driver numbers the types
  u64 base, sizes[5], strides[5];
  u16 box[5], rank, itemsize, swizzle;
  short lower[3], upper[3];  // for im2col, along the axes between the first and the last
  unsigned char steps[3], is_im2col;
};

struct Copy {
  Map map;
  int corner[5];
  u32 address;
  std::vector<char> data;  // the box in order, once it has been read
  int offsets[3];
  bool adds;
};

u64 sum_of(ShimType type, u64 a, u64 b);

struct ThreadCopy {
  char *to;
  const void *from;
  int bytes, unread;
  char data[16];
};

struct Barrier { u32 arrived = 0, expected = 0; u64 generation = 0, last_yes[2] = {~0ull, ~0ull}; };
struct Event { int count, pending; long bytes; u64 phase; };
struct Block;

struct Thread {
  void *stack_pointer;
  char *stack;
  Block *block;
  u32 index;
  bool done = false, polling = false, mma_fenced = false;
  const u64 *watched = nullptr;  // it sleeps while this word holds `seen`
  u64 seen = 0, arrived_in = 0;
  bool has_arrived = false, has_met_cluster = false;  // at the cluster's barrier
  const char *waits_for = "";
  u64 fenced_at = 0, mmas_issued = 0, copies_landed = 0;
  std::unordered_set<u32> unfenced;  // the 16-byte pieces of its block's memory that it has touched since then
  std::list<ThreadCopy> copies;  // in flight
  std::vector<u64> mma_groups;
  std::vector<Copy> stores;
  std::vector<size_t> store_groups;  // where each committed group ends
};

typedef u32 Offer[9];  // what a lane brings to an instruction of the whole warp

struct Warp {
  Barrier barrier;
  const char *instruction;
  Offer slots[2][32];  // two sets, as a lane may start the next exchange before the rest have read this one
  float product[16][8];  // of an mma.sync, which the first lane to go on computes for all
  u64 multiplied_at = 0;
};

struct Mma {
  ShimMma shape;
  u64 a, b, issuers = 0;
  bool accumulate;
  void *d[128];
  u32 a_words[128][4], positions[128];
};

struct Warpgroup { std::deque<Mma> in_flight; u64 retired = 0, fully_issued = 0; };

// For 16 bytes of shared memory: the last ordinary store, and how many threads have touched them with no fence since.
struct Stamp { u64 time = 0; const Thread *thread = nullptr; u32 unfenced = 0; u64 touched_at = 0; };

struct Cluster;
struct Block {
  Cluster *cluster;
  u32 index, live;
  char *shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::vector<Stamp> stamps;
  std::map<u32, Event> events;
  Barrier barriers[16];
};

struct Cluster { std::vector<Block> blocks; Barrier barrier; u32 live; };
struct Load { Copy copy; Block *block; u32 event; };
struct LateArrival { Thread *thread; u64 copies; u32 event; };  // due once that many of its copies have landed

inline Launch launch;
inline Thread *self;
inline bool progress;  // whether this round of the scheduler did anything but poll
inline u64 logical_time;
inline std::deque<Load> loads;
inline std::vector<LateArrival> late_arrivals;

// failures.cpp
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail_stuck(const char *reason, const std::vector<const Thread *> &threads);
void guarded(void (*body)());
inline volatile bool overdue;
inline Range kernel_image;

// scheduler.cpp
constexpr size_t STACK_BYTES = 1 << 20;
u32 random_below(u32 limit);
void sleep_until_changed(const u64 &word, const char *what);
void poll_atomic();
void poll(const char *what);

// memory.cpp
char *map_shared(u32 slot);
char *shared_at(Block &block, u32 address, u32 bytes, u32 alignment, const char *what);
const char *read_async(Block &block, u32 address, const char *what);
void stamp(Block &block, u32 offset);
void touch(u32 offset);
void check_global(u64 address, u64 bytes, const char *what);
inline u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 7 & (span / 16 - 1)) << 4 : address; }

// barriers.cpp, events.cpp, copies.cpp, thread_copies.cpp
const Offer *exchange(const char *instruction, std::initializer_list<u32> words);
void leave_barriers(Thread &thread);
void arrive(Block &block, u32 event, u32 count);
u64 phase_of(Block &block, u32 event);
void complete_bytes(Block &block, u32 event, u32 bytes);
bool land_a_load();
void finish_copies(Block &block);
bool land_thread_copies();
void finish_thread_copies(Block &block);

// mma.cpp
int itemsize_of(ShimType type);
bool is_integer(ShimType type);
int sparse_depth(ShimType type, const u32 *lanes, int selector, int row, int kept);
bool can_multiply(ShimType a, ShimType b);
float element(ShimType type, const void *elements, int i);

// numbers.cpp
float widen(ShimType type, u32 bits);

template <class To, class From> To bits_as(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}
