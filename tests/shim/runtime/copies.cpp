// Bulk tensor copies. A load poisons its destination at once, and lands only when nothing else can run.
// A store reads at its wait, and writes at the wait for that or else when its block ends.
#include <map>

#include "machine.h"

constexpr u64 MAP_MAGIC = 0x70616D;

static const Map &decode(const TensorMap *map) {
  if ((u64)map - (u64)launch.arguments >= launch.argument_bytes) fail("a tensor map must be used in place, in the kernel's arguments");
  if ((u64)map % 64 || (u32)map->opaque[0] != MAP_MAGIC) fail("this is no tensor map");
  return *(const Map *)map;
}

void prefetch_tensor_map(const TensorMap *map) { decode(map); }

static u32 box_bytes(const Map &map) {
  u32 bytes = map.itemsize;
  for (int axis = 0; axis < map.rank; axis++) bytes *= map.box[axis];
  return bytes;
}

static Copy describe(const TensorMap *map, u32 address, int rank, const int *corner, const int *offsets = nullptr) {
  Copy copy = {decode(map), {}, address, {}, {}, false};
  if (copy.map.is_im2col != !!offsets) fail("a bulk copy and its tensor map disagree about im2col");
  for (int i = 0; offsets && i < rank - 2; i++) {
    const Map &map = copy.map;
    if (corner[i + 1] < map.lower[i] || corner[i + 1] >= (long)map.sizes[i + 1] + map.upper[i]) fail("an im2col copy starts outside its corners");
    if ((copy.offsets[i] = offsets[i]) >> (rank == 3 ? 16 : rank == 4 ? 8 : 5)) fail("an im2col offset of %d is too large", offsets[i]);
  }
  if (rank != copy.map.rank) fail("a %dd bulk copy uses a tensor map of rank %d", rank, copy.map.rank);
  if ((long)corner[0] * copy.map.itemsize % 16) fail("a bulk copy starts at element %d of a row, which is not a multiple of 16 bytes", corner[0]);
  std::copy(corner, corner + rank, copy.corner);
  shared_at(*self->block, address, box_bytes(copy.map), 128, "a bulk copy");
  return copy;
}

// Where a row of the box lies. For im2col, rows sweep between the corners, and carry into the next axis.
static void place_row(const Copy &copy, u32 row, long *at) {
  const Map &map = copy.map;
  std::copy(copy.corner, copy.corner + map.rank, at);
  for (u32 axis = 1; axis < map.rank; axis++)
    if (map.is_im2col && axis + 1 < map.rank) {
      const long i = axis - 1, places = ((long)map.sizes[axis] - 1 + map.upper[i] - map.lower[i]) / map.steps[i] + 1;
      row += (at[axis] - map.lower[i]) / map.steps[i];
      at[axis] = map.lower[i] + row % places * map.steps[i] + copy.offsets[i];
      row /= places;
    } else {
      at[axis] += map.is_im2col ? row : row % map.box[axis];
      row /= map.box[axis];
    }
}

static void add_row(const Map &map, char *to, const char *from, u64 bytes) {
  static const std::map<u32, ShimType> types = {{2, ShimType::u32}, {4, ShimType::u64}, {6, ShimType::f16}, {7, ShimType::f32}, {9, ShimType::bf16}};
  if (!types.count(map.element)) fail("a bulk reduction cannot add elements of type %u", map.element);
  for (u64 at = 0; at < bytes; at += map.itemsize) {
    u64 a = 0, b = 0;
    memcpy(&a, to + at, map.itemsize), memcpy(&b, from + at, map.itemsize);
    a = sum_of(types.at(map.element), a, b);
    memcpy(to + at, &a, map.itemsize);
  }
}

// Moves the part of the box that lies inside the tensor, between there and `copy.data`.
static void transfer(Copy &copy, bool store) {
  const Map &map = copy.map;
  const long start = copy.corner[0], first = std::max(start, 0L), last = std::min<long>(start + map.box[0], map.sizes[0]);
  const u32 row_bytes = map.box[0] * map.itemsize;
  copy.data.resize(box_bytes(map));
  for (u32 row = 0; first < last && row < copy.data.size() / row_bytes; row++) {
    u64 address = map.base + first * map.itemsize;
    bool inside = true;
    long at[5];
    place_row(copy, row, at);
    for (u32 axis = 1; axis < map.rank; axis++) {
      const u64 coordinate = at[axis];
      inside &= coordinate < map.sizes[axis];
      address += coordinate * map.strides[axis];
    }
    if (!inside) continue;
    char *held = &copy.data[row * row_bytes + (first - start) * map.itemsize];
    const u64 bytes = (last - first) * map.itemsize;
    check_global(address, bytes, store ? "a bulk store's row" : "a bulk load's row");
    if (copy.adds) add_row(map, (char *)address, held, bytes);
    else store ? memcpy((void *)address, held, bytes) : memcpy(held, (void *)address, bytes);
  }
}

static void fill(Block &block, const Copy &copy, const char *data) {
  for (u32 at = 0, bytes = box_bytes(copy.map); at < bytes; at += 16) {
    char *to = shared_at(block, swizzled(copy.address + at, copy.map.swizzle), 16, 16, "a bulk load");
    Stamp &stamp = block.stamps[(to - block.shared) / 16];
    if (!data && stamp.unfenced && stamp.touched_at > self->fenced_at)  // the fence may also be the copier's
      fail("a bulk load at shared offset %ld follows a thread's access with no proxy fence", to - block.shared);
    data ? memcpy(to, data + at, 16) : memset(to, POISON, 16);
    stamp.thread = nullptr;
  }
}

// `ranks` is negative without multicast.
void shim_tma_load(unsigned to, const TensorMap *map, unsigned event, int rank, const int *corner, int ranks, const int *offsets) {
  Copy copy = describe(map, to, rank, corner, offsets);
  if (ranks < 0) ranks = 1 << self->block->index % launch.cluster;
  if (!ranks || ranks >> launch.cluster) fail("the multicast mask %#x does not fit a cluster of %llu", ranks, launch.cluster);
  // An early read shows a missing wait for an earlier store, and a late one a store that came too soon.
  if (random_below(4)) transfer(copy, false);
  for (Block &block : self->block->cluster->blocks)
    if (ranks >> block.index % launch.cluster & 1) {
      complete_bytes(block, event, 0);
      fill(block, copy, nullptr);
      loads.push_back({copy, &block, event});
    }
}

bool land_a_load() {
  if (loads.empty()) return false;
  const auto load = loads.begin() + random_below(std::min<size_t>(loads.size(), 4));
  if (load->copy.data.empty()) transfer(load->copy, false);
  fill(*load->block, load->copy, load->copy.data.data());
  complete_bytes(*load->block, load->event, load->copy.data.size());
  loads.erase(load);
  return true;
}

void shim_tma_store(const TensorMap *map, unsigned from, int rank, const int *corner, bool adds) {
  if (*std::min_element(corner, corner + rank) < 0) fail("a bulk store cannot start at a negative coordinate");
  Copy copy = describe(map, from, rank, corner);
  copy.adds = adds;
  // Measured on an H100. Loads do clip exactly.
  const long size = copy.map.sizes[0], row_bytes = size * copy.map.itemsize;
  if (row_bytes % 16 && corner[0] < size && size < (long)corner[0] + copy.map.box[0])
    fail("a bulk store writes past the end of rows of %ld bytes: it clips only at a multiple of 16", row_bytes);
  self->stores.push_back(copy);
}

void tma_store_commit() { self->store_groups.push_back(self->stores.size()); }

void shim_tma_store_wait(int pending, bool written) {
  auto &groups = self->store_groups;
  if ((int)groups.size() <= pending) return;
  const size_t count = groups[groups.size() - 1 - pending];
  for (size_t i = 0; i < count; i++) {
    Copy &copy = self->stores[i];
    if (copy.data.empty()) {
      copy.data.resize(box_bytes(copy.map));
      for (u32 at = 0; at < copy.data.size(); at += 16)
        memcpy(&copy.data[at], read_async(*self->block, swizzled(copy.address + at, copy.map.swizzle), "a bulk store's read"), 16);
    }
    if (written) transfer(copy, true);
  }
  if (!written) return;
  self->stores.erase(self->stores.begin(), self->stores.begin() + count);
  groups.erase(groups.begin(), groups.end() - pending);
  for (size_t &end : groups) end -= count;
}

void finish_copies(Block &block) {
  for (const Load &load : loads)
    if (load.block == &block) fail("a block ended with a bulk load in flight to its shared memory");
  for (Thread &thread : block.threads)
    for (Copy &copy : thread.stores) {
      if (copy.data.empty()) fail("a block ended before thread %u waited for a bulk store to read its source", thread.index);
      transfer(copy, true);
    }
}
