// The AMX instructions that the kernels use, for tiles of 16 rows of 64 bytes.
#pragma once

#include <immintrin.h>

#include <cstring>

asm(".macro ldtilecfg layout:vararg\n.endm");

namespace emulated {

inline thread_local __m512 tiles[8][16];

inline void load(int tile, const void* from, long step) {
  for (int row = 0; row < 16; ++row)
    tiles[tile][row] = _mm512_loadu_ps(static_cast<const char*>(from) + row * step);
}

inline void store(int tile, void* to, long step) {
  for (int row = 0; row < 16; ++row)
    _mm512_storeu_ps(static_cast<char*>(to) + row * step, tiles[tile][row]);
}

inline void add_product(int sums, int left, int right) {
  for (int row = 0; row < 16; ++row) {
    __m512 own{};
    for (int k = 0; k < 16; ++k) {
      const __m512 pair = _mm512_set1_ps(tiles[left][row][k]);
      own = _mm512_dpbf16_ps(own, __m512bh(pair), __m512bh(tiles[right][k]));
    }
    tiles[sums][row] += own;
  }
}

}  // namespace emulated

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadd emulated::load
#define _tile_stream_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_zero(tile) std::memset(emulated::tiles[tile], 0, sizeof emulated::tiles[0])
#define _tile_dpbf16ps emulated::add_product
#define _tile_release() std::memset(emulated::tiles, 0xFF, sizeof emulated::tiles)
