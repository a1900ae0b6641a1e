// cp.async. A copy poisons its destination at once, and lands only when nothing else can run and an
// arrival covers it.
#include "machine.h"

static void read_source(ThreadCopy &copy) {
  if (copy.unread) memcpy(copy.data, copy.from, copy.unread);
  copy.unread = 0;
}

void shim_cp_async(unsigned to, const void *from, int bytes, int present) {
  if (bytes != 4 && bytes != 8 && bytes != 16) fail("cp.async copies 4, 8 or 16 bytes, not %d", bytes);
  if (present < 0 || present > bytes) fail("a cp.async of %d bytes cannot read %d", bytes, present);
  if ((u64)from % bytes) fail("the source of a cp.async is not aligned to %d bytes", bytes);
  if (present) check_global((u64)from, present, "a cp.async");
  ThreadCopy copy = {shared_at(*self->block, to, bytes, bytes, "a cp.async"), from, bytes, present, {}};
  memset(copy.to, POISON, bytes);
  // An early read shows a missing wait for an earlier store, and a late one a store that came too soon.
  if (random_below(4)) read_source(copy);
  self->copies.push_back(copy);
}

void mbarrier_arrive_after_copies(unsigned event) {
  phase_of(*self->block, event);
  late_arrivals.push_back({self, self->copies_landed + self->copies.size(), event});
}

static void land(const LateArrival &arrival) {
  Thread &thread = *arrival.thread;
  for (; thread.copies_landed < arrival.copies; thread.copies_landed++, thread.copies.pop_front()) {
    ThreadCopy &copy = thread.copies.front();
    read_source(copy);
    memcpy(copy.to, copy.data, copy.bytes);
    Stamp &stamp = thread.block->stamps[(copy.to - thread.block->shared) / 16];
    stamp.time = ++logical_time, stamp.thread = &thread;  // to an MMA, it is a thread's store
  }
  arrive(*thread.block, arrival.event, 1);
}

// Lands what one event waits for, up to the end of its phase. Mostly that is the oldest event.
bool land_thread_copies() {
  if (late_arrivals.empty()) return false;
  const LateArrival chosen = late_arrivals[random_below(4) ? 0 : random_below(late_arrivals.size())];
  Block &block = *chosen.thread->block;
  const u64 phase = phase_of(block, chosen.event);
  auto kept = late_arrivals.begin();
  for (const LateArrival &arrival : late_arrivals)
    if (arrival.thread->block == &block && arrival.event == chosen.event && phase_of(block, chosen.event) == phase) land(arrival);
    else *kept++ = arrival;
  late_arrivals.erase(kept, late_arrivals.end());
  return true;
}

void finish_thread_copies(Block &block) {
  for (const Thread &thread : block.threads)
    if (!thread.copies.empty()) fail("a block ended with a cp.async of thread %u in flight", thread.index);
  for (const LateArrival &arrival : late_arrivals)
    if (arrival.thread->block == &block) fail("a block ended with an arrival of thread %u still to come", arrival.thread->index);
}
