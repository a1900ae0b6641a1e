#include <sched.h>
#include <time.h>

enum { BUSY_ROUNDS = 64, YIELDING_ROUNDS = 4096, STUCK_ROUNDS = 5000 };

// A loop that waits on an atomic: its rounds in a row that changed nothing, and those in which no thread worked.
typedef struct { i64 idle, stuck, wakings; } Spin;

INLINE void stop_spinning(Spin *spin, Crew *crew) {
  if (spin->idle >= BUSY_ROUNDS) {
    __atomic_add_fetch(&crew->busy, 1, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&crew->wakings, 1, __ATOMIC_SEQ_CST);
  }
  spin->idle = spin->stuck = 0;
}

// False once every thread has waited in vain for a second. It counts naps, since the process may be suspended.
static bool keep_spinning(Spin *spin, Crew *crew) {
  if (++spin->idle < BUSY_ROUNDS) return true;
  if (spin->idle == BUSY_ROUNDS) __atomic_sub_fetch(&crew->busy, 1, __ATOMIC_SEQ_CST);
  if (spin->idle < YIELDING_ROUNDS) return sched_yield(), true;
  nanosleep(&(struct timespec){0, 150000}, NULL);
  const bool is_quiet = !__atomic_load_n(&crew->busy, __ATOMIC_SEQ_CST);
  const i64 wakings = __atomic_load_n(&crew->wakings, __ATOMIC_SEQ_CST);
  spin->stuck = is_quiet && wakings == spin->wakings ? spin->stuck + 1 : 0;
  spin->wakings = wakings;
  return spin->stuck < STUCK_ROUNDS;
}
