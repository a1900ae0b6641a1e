// A timeline's records; `marks.py` gives their layout. Blank lines separate the helpers.

struct Track { u64 *head; int used, capacity; u64 waited; };

DEVICE void track_record(Track &track, u64 cycles, int code, i64 number) {
  if (track.used < track.capacity) {
    Vector<2, u64> record;
    record.at[0] = cycles, record.at[1] = (u64)number << 24 | code;
    ((Vector<2, u64> *)track.head)[4 + track.used] = record;
  }
  track.used += track.used < 0x7FFFFFFF;
}

// One thread of the role claims a track. The others have no capacity, so they write nothing.
DEVICE Track track_open(const i64 *records, bool is_elected, int code) {
  Track track = {nullptr, 0, 0, 0};
  if (is_elected) {
    const u64 time = nanoseconds(), cycles = sm_cycles();
    const i64 number = atomic_add_u64((void *)records, 1), tracks = records[1], capacity = records[2];
    if (number < tracks) {
      track.head = (u64 *)records + 4 + number * (8 + 2 * capacity), track.capacity = capacity;
      track.head[0] = (u64)blockIdx.x << 16 | sm_index(), track.head[1] = code;
      track.head[2] = time, track.head[3] = cycles;
    }
  }
  return track;
}

DEVICE void track_close(const Track &track) {
  if (track.head) {
    const u64 time = nanoseconds(), cycles = sm_cycles();
    track.head[4] = time, track.head[5] = cycles, track.head[6] = track.used, track.head[7] = track.waited;
  }
}
