// Barriers, and the instructions at which a warp's lanes meet.
#include "machine.h"

static void release_if_complete(Barrier &barrier, u32 expected) {
  if (barrier.arrived && barrier.arrived >= expected) barrier.arrived = 0, barrier.generation++, progress = true;
}

static void meet(Barrier &barrier, u32 expected, const char *what) {
  barrier.arrived++;
  release_if_complete(barrier, expected);
  if (barrier.arrived) sleep_until_changed(barrier.generation, what);
}

// The block's and the cluster's barriers do not wait for threads that have ended.
void leave_barriers(Thread &thread) {
  Block &block = *thread.block;
  if (!block.barriers[0].expected) release_if_complete(block.barriers[0], block.live);
  release_if_complete(block.cluster->barrier, block.cluster->live);
}

// `threads` is 0 for the whole block.
static Barrier &named(int number, u32 threads) {
  Barrier &barrier = self->block->barriers[number];
  if (barrier.arrived && barrier.expected != threads)
    fail("barrier %d is used for %u threads and for %u at once (0 is the block)", number, barrier.expected, threads);
  barrier.expected = threads;
  return barrier;
}

void sync_block() { meet(named(0, 0), self->block->live, "the block's barrier"); }

static Barrier &checked(int barrier, int threads) {
  if (barrier < 0 || barrier > 15 || threads <= 0 || threads % 32) fail("there is no barrier %d for %d threads", barrier, threads);
  return named(barrier, threads);
}

void named_barrier_sync(int barrier, int threads) { meet(checked(barrier, threads), threads, "a named barrier"); }

bool in_any_thread(bool x, int number, int threads) {
  Barrier &barrier = checked(number, threads);
  const u64 round = barrier.generation;
  if (x) barrier.last_yes[round % 2] = round;
  meet(barrier, threads, "a named barrier's vote");
  return barrier.last_yes[round % 2] == round;
}

void named_barrier_arrive(int number, int threads) {
  Barrier &barrier = checked(number, threads);
  barrier.arrived++;
  release_if_complete(barrier, threads);
}

void cluster_arrive() {
  Cluster &cluster = *self->block->cluster;
  if (self->has_arrived) fail("a thread arrives at the cluster's barrier twice without waiting");
  self->has_arrived = true, self->arrived_in = cluster.barrier.generation, cluster.barrier.arrived++;
  release_if_complete(cluster.barrier, cluster.live);
}

void cluster_wait() {
  const Barrier &barrier = self->block->cluster->barrier;
  if (!self->has_arrived) fail("a thread waits at the cluster's barrier without having arrived");
  if (barrier.generation == self->arrived_in) sleep_until_changed(barrier.generation, "the cluster's barrier");
  self->has_arrived = false, self->has_met_cluster = true;
}

void sync_cluster() { cluster_arrive(), cluster_wait(); }

// Each lane offers a few words, and gets those of all the lanes.
const Offer *exchange(const char *instruction, std::initializer_list<u32> words) {
  Warp &warp = self->block->warps[self->index / 32];
  if (warp.barrier.arrived && strcmp(warp.instruction, instruction))
    fail("a warp has diverged: some lanes are at %s, and this one is at %s", warp.instruction, instruction);
  warp.instruction = instruction;
  auto slots = warp.slots[warp.barrier.generation % 2];
  std::copy(words.begin(), words.end(), slots[self->index % 32]);
  meet(warp.barrier, 32, instruction);
  return slots;
}

void sync_warp() { exchange("the warp's barrier", {}); }

bool in_any_lane(bool x) {
  const Offer *lanes = exchange("a vote", {x});
  return std::any_of(lanes, lanes + 32, [](const Offer &lane) { return lane[0]; });
}

int warp_index() { return exchange("a broadcast", {self->index / 32})[0][0]; }

unsigned shuffle_word(unsigned word, int lane_mask) { return exchange("a shuffle", {word})[(self->index ^ lane_mask) % 32][0]; }

unsigned word_from(unsigned word, int lane) { return exchange("a shuffle", {word})[lane & 31][0]; }

void shim_set_registers(int count) {
  if (count < 24 || count > 256 || count % 8) fail("setmaxnreg takes a multiple of 8 from 24 to 256, not %d", count);
  if (self->index / 128 * 128 + 128 > launch.threads) fail("setmaxnreg needs a whole warpgroup");
  exchange("setmaxnreg", {});
}

// Of each matrix, lane l holds row l / 4, columns 2 * (l % 4) and the next; or the transpose of that.
void shim_ldmatrix(unsigned *to, unsigned row, bool transposed) {
  shared_at(*self->block, row, 16, 16, "a row of ldmatrix");
  touch(row - SHARED_START);
  const auto lanes = exchange("ldmatrix", {row});
  const int lane = self->index % 32;
  for (int matrix = 0; matrix < 4; matrix++) {
    u16 halves[2];
    for (int half = 0; half < 2; half++) {
      int r = lane / 4, c = lane % 4 * 2 + half;
      if (transposed) std::swap(r, c);
      halves[half] = ((u16 *)(self->block->shared + lanes[8 * matrix + r][0] - SHARED_START))[c];
    }
    to[matrix] = halves[0] | (u32)halves[1] << 16;
  }
  exchange("ldmatrix", {});  // it is one instruction: no lane goes on to store before all have loaded
}

void shim_stmatrix(unsigned row, unsigned a, unsigned b, unsigned c, unsigned d, bool transposed) {
  u16 *to = (u16 *)shared_at(*self->block, row, 16, 16, "a row of stmatrix");
  const auto lanes = exchange("stmatrix", {a, b, c, d});
  const int lane = self->index % 32;
  for (int column = 0; column < 8; column++) {
    int i = lane % 8, j = column;
    if (transposed) std::swap(i, j);
    to[column] = lanes[4 * i + j / 2][lane / 8] >> j % 2 * 16;
  }
  stamp(*self->block, row - SHARED_START);
  exchange("stmatrix", {});
}
