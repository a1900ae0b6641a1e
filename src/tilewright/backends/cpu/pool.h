// The threads that run jobs. The caller works too, and never waits for a worker that has not yet woken.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum { DONE, CHECK_FAILED, NO_MEMORY };
enum { SPIN_NANOSECONDS = 300000, KEPT_SCRATCH = 64 << 20, PAGE = 4096 };

typedef struct { const Job *job; i64 shares; Crew crew; _Alignas(64) i64 next; } Run;
typedef struct { char *memory; i64 size; } Scratch;

static struct Pool {
  pthread_mutex_t lock;
  pthread_cond_t posted, finished;
  Run *run;  // set while one caller has the pool
  i64 workers, seats, working, generation;
} pool;
static pthread_key_t scratch_key;

static void release(void *scratch) {
  free(((Scratch *)scratch)->memory);
  free(scratch);
}

// Only the forking thread lives on in a child, so the child starts without workers.
static void reset(void) {
  pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void start(void) {
  reset();
  pthread_key_create(&scratch_key, release);
  pthread_atfork(NULL, NULL, reset);
}

// Tiles live on the heap, in memory that each thread keeps between jobs.
static Scratch *scratch_of(i64 size) {
  Scratch *scratch = pthread_getspecific(scratch_key);
  if (!scratch) {
    if (!(scratch = calloc(1, sizeof *scratch))) return NULL;
    pthread_setspecific(scratch_key, scratch);
  }
  if (scratch->size < size) {
    free(scratch->memory);
    *scratch = (Scratch){0};
    if (posix_memalign((void **)&scratch->memory, PAGE, size)) return NULL;
    scratch->size = size;
  }
  return scratch;
}

static bool take_part(Run *run) {
  const Job *job = run->job;
  Scratch *scratch = scratch_of(job->scratch_bytes);
  if (!scratch) return false;
  __atomic_add_fetch(&run->crew.busy, 1, __ATOMIC_SEQ_CST);
  while (!__atomic_load_n(&run->crew.stopped, __ATOMIC_RELAXED)) {
    // A share of what is left: long runs keep a thread's prefetches its own, and short ones even out the end.
    const i64 untaken = job->iterations - __atomic_load_n(&run->next, __ATOMIC_RELAXED);
    const i64 chunk = untaken > 0 ? (untaken - 1) / run->shares + 1 : 1;
    const i64 first = __atomic_fetch_add(&run->next, chunk, __ATOMIC_RELAXED), left = job->iterations - first;
    if (left <= 0) break;
    if (job->body(job, first, first + (left < chunk ? left : chunk), scratch->memory, &run->crew))
      __atomic_store_n(&run->crew.stopped, CHECK_FAILED, __ATOMIC_RELAXED);
  }
  __atomic_sub_fetch(&run->crew.busy, 1, __ATOMIC_SEQ_CST);
  if (scratch->size > KEPT_SCRATCH) {
    free(scratch->memory);
    *scratch = (Scratch){0};
  }
  return true;
}

static i64 nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Waits, with the lock held before and after, until a counter moves. Sleeping costs more than a short job.
static void await_change(const i64 *counter, pthread_cond_t *signal) {
  const i64 seen = *counter, deadline = nanoseconds() + SPIN_NANOSECONDS;
  pthread_mutex_unlock(&pool.lock);
  while (__atomic_load_n(counter, __ATOMIC_RELAXED) == seen && nanoseconds() < deadline) sched_yield();
  pthread_mutex_lock(&pool.lock);
  while (*counter == seen) pthread_cond_wait(signal, &pool.lock);
}

static void *work(void *unused) {
  pthread_mutex_lock(&pool.lock);
  for (;;) {
    const i64 generation = pool.generation;
    if (pool.seats > 0) {
      Run *run = pool.run;
      pool.seats--;
      __atomic_add_fetch(&pool.working, 1, __ATOMIC_RELAXED);
      pthread_mutex_unlock(&pool.lock);
      take_part(run);
      pthread_mutex_lock(&pool.lock);
      __atomic_sub_fetch(&pool.working, 1, __ATOMIC_RELAXED);
      pthread_cond_signal(&pool.finished);
    }
    if (generation == pool.generation) await_change(&pool.generation, &pool.posted);
  }
  return unused;
}

// Workers block every signal, so that Python's handlers run where they are expected.
static void hire(i64 count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < count && !pthread_create(&thread, NULL, work, NULL); pool.workers++)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// False if another caller has the pool.
static bool post(Run *run, i64 seats) {
  pthread_mutex_lock(&pool.lock);
  const bool is_free = !pool.run;
  if (is_free) {
    if (pool.workers < seats) hire(seats);
    pool.run = run, pool.seats = seats;
    __atomic_add_fetch(&pool.generation, 1, __ATOMIC_RELAXED);
  }
  pthread_mutex_unlock(&pool.lock);
  if (is_free) pthread_cond_broadcast(&pool.posted);
  return is_free;
}

int tw_run(const Job *job) {
  const i64 threads = job->threads < job->iterations ? job->threads : job->iterations;
  // An iteration that waits for the one before it must not wait for a whole share.
  Run run = {job, threads <= 1 ? 1 : job->waits ? job->iterations : 2 * threads};
  const bool is_shared = threads > 1 && post(&run, threads - 1), had_memory = take_part(&run);
  if (is_shared) {
    pthread_mutex_lock(&pool.lock);
    pool.seats = 0;
    while (pool.working) await_change(&pool.working, &pool.finished);
    pool.run = NULL;
    pthread_mutex_unlock(&pool.lock);
  }
  return had_memory ? run.crew.stopped : NO_MEMORY;
}
