// What chips other than Hopper use in place of, or besides, the helpers of ptx.cuh.

DEVICE bool mbarrier_test(u32 event, u32 parity) {
  u32 over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(over) : "r"(event), "r"(parity) : "memory");
  return over;
}

DEVICE void mbarrier_wait(u32 event, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" :: "r"(event), "r"(parity) : "memory");
}

// Arrivals that are not the last of their phase. Only those can be counted in one step.
DEVICE void mbarrier_arrive_early(u32 event, u32 count) { asm volatile("{.reg .b64 s; mbarrier.arrive.noComplete.shared.b64 s, [%0], %1;}" :: "r"(event), "r"(count) : "memory"); }

DEVICE void mbarrier_arrive(u32 event, u32 count) {
  if (count > 1) mbarrier_arrive_early(event, count - 1);
  asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" :: "r"(event) : "memory");
}

// Starts a copy of BYTES into shared memory. Only the first `present` are read; the rest become zeros.
template <int BYTES> DEVICE void cp_async(u32 to, const void *from, int present) {
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(present) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(to), "l"(from), "n"(BYTES), "r"(present) : "memory");
}

// One arrival, made when all of this thread's copies so far have landed.
DEVICE void mbarrier_arrive_after_copies(u32 event) { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(event) : "memory"); }
