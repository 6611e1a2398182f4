// The skeleton of a scatter: independent tasks, dealt to threads in ranges.
#pragma once
#include "prelude.h"

// Starts to fetch a stretch of which `used` bytes will be touched, unless they are few and far apart,
// or so many that the hardware sees them coming.
INLINE void fetch_between(const void* first, const void* last, i64 used) {
  const u64 span = (u64)last - (u64)first;
  if (span > 2 * u64(used) || span > 2048) return;
  for (u64 at = 0; at <= span; at += LINE) prefetch((u64)first + at);
}

// Copies part of `total` bytes. When those are too many to stay in the cache, whole lines are written
// past it, and so need not be read first.
INLINE void copy_out(void* to, const void* from, i64 bytes, i64 total) {
#if LANES > 4
  typedef float Piece __attribute__((vector_size(4 * LANES)));
  if (total >= 8 << 20 && ((u64)to | bytes) % LINE == 0) {
    for (i64 at = 0; at < bytes; at += sizeof(Piece)) {
      Piece piece;
      __builtin_memcpy(&piece, (const char*)from + at, sizeof piece);
      asm volatile("vmovntps %1, %0" : "=m"(*(Piece*)((char*)to + at)) : "v"(piece));
    }
    return;
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

struct Job {
  void (*run)(Call&, i64 begin, i64 end);
  i64 tasks, elements;  // `elements` in all the tasks together
};

struct Crew {
  Call& call;
  const Job* jobs;
  i64 count, parts, next;
};

static void work_through(void* data) {
  Crew& crew = *(Crew*)data;
  while (!failed(crew.call)) {
    const i64 turn = __atomic_fetch_add(&crew.next, 1, __ATOMIC_RELAXED);
    if (turn >= crew.count * crew.parts) return;
    const Job& job = crew.jobs[turn / crew.parts];
    const i64 share = ceil_div(job.tasks, crew.parts), begin = turn % crew.parts * share;
    if (begin < job.tasks && job.elements) job.run(crew.call, begin, least(begin + share, job.tasks));
#if LANES > 4
    asm volatile("sfence" ::: "memory");  // for copy_out
#endif
  }
}

__attribute__((noinline)) static void run_jobs(Call& call, const Job* jobs, i64 count) {
  i64 elements = 0;
  for (i64 i = 0; i < count; i++) elements += jobs[i].elements;
  const i64 threads = threads_for(call, 16 * elements);
  // With one part each, threads mostly meet the rows that their caches hold from the step before.
  const i64 parts = threads > 1 && elements > threads << 20 ? 4 * threads : threads;
  Crew crew{call, jobs, count, parts, 0};
  run_on(call, threads, work_through, &crew);
}
