// mbarriers. A phase is over when its arrivals are in and its bytes balance.
#include "machine.h"

constexpr u64 EVENT_MARK = 0x7FF8'7FC0'7FFF'7FFF;  // kept in the event's own bytes, to see them overwritten
constexpr long EVENT_LIMIT = 1 << 20;

static Event &event_at(Block &block, u32 address) {
  if (!block.live) fail("an event of block %u is used after that block has ended", block.index);
  const u64 mark = *(u64 *)shared_at(block, address, 8, 8, "an event");
  const auto found = block.events.find(address);
  if (found == block.events.end()) fail("the event at offset %u of block %u is not initialised", address - SHARED_START, block.index);
  if (mark != EVENT_MARK) fail("the event at offset %u of block %u was overwritten", address - SHARED_START, block.index);
  return found->second;
}

static void update(Event &event, int arrivals, long bytes) {
  if (arrivals > event.pending) fail("%d arrivals at an event whose phase has %d of %d to come", arrivals, event.pending, event.count);
  event.pending -= arrivals, event.bytes += bytes, progress = true;
  if (labs(event.bytes) >= EVENT_LIMIT) fail("an event cannot count %ld bytes", event.bytes);
  if (!event.pending && !event.bytes) event.pending = event.count, event.phase++;
}

u64 phase_of(Block &block, u32 event) { return event_at(block, event).phase; }

void arrive(Block &block, u32 event, u32 count) {
  if (!count || count >= EVENT_LIMIT) fail("an arrival cannot count %u", count);
  update(event_at(block, event), count, 0);
}

static bool is_over(const Event &event, u32 parity) {
  if (parity > 1) fail("an event's parity is 0 or 1, not %u", parity);
  return event.phase % 2 != parity;
}

void mbarrier_init(unsigned event, unsigned count) {
  if (!count || count >= EVENT_LIMIT) fail("an event cannot expect %u arrivals", count);
  *(u64 *)shared_at(*self->block, event, 8, 8, "an event") = EVENT_MARK;
  self->block->events[event] = {(int)count, (int)count, 0, 0};
}

void fence_mbarrier_init() {}

bool mbarrier_test(unsigned event, unsigned parity) {
  if (!is_over(event_at(*self->block, event), parity)) poll("an event");
  const bool over = is_over(event_at(*self->block, event), parity);
  progress |= over;
  return over;
}

void mbarrier_wait(unsigned address, unsigned parity) {
  const Event &event = event_at(*self->block, address);
  while (!is_over(event, parity)) sleep_until_changed(event.phase, "an event");
}

void mbarrier_arrive(unsigned event, unsigned count) { arrive(*self->block, event, count); }

void mbarrier_arrive_early(unsigned event, unsigned count) {
  const u64 phase = phase_of(*self->block, event);
  arrive(*self->block, event, count);
  if (phase_of(*self->block, event) != phase) fail("a noComplete arrival of %u completed a phase", count);
}

void mbarrier_arrive_at(unsigned event, unsigned count, unsigned rank) {
  if (rank >= launch.cluster) fail("a cluster of %llu has no rank %u", launch.cluster, rank);
  arrive(self->block->cluster->blocks[rank], event, count);
}

void mbarrier_expect(unsigned event, unsigned bytes) { update(event_at(*self->block, event), 1, bytes); }

void complete_bytes(Block &block, u32 event, u32 bytes) { update(event_at(block, event), 0, -(long)bytes); }
