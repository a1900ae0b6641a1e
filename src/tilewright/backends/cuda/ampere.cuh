// What chips other than Hopper use in place of, or besides, the helpers of ptx.cuh.

DEVICE bool mbarrier_test(u32 event, u32 parity) {
  u32 over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(over) : "r"(event), "r"(parity) : "memory");
  return over;
}

DEVICE void mbarrier_wait(u32 event, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" :: "r"(event), "r"(parity) : "memory");
}

DEVICE void mbarrier_arrive(u32 event, u32 count) {
  if (count > 1) mbarrier_arrive_early(event, count - 1);
  asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" :: "r"(event) : "memory");
}
