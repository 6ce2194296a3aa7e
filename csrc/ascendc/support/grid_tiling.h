// Runs on the host: cuts a matrix product into tiles for the cube cores.
#pragma once

#include "grid.h"
#include "tiling.h"

namespace mfusion::tiling {

// `busy` counts vector cores, as `cores` does. There are two for each cube core.
template <int Rank>
void SolveGrid(Grid<Rank>& grid, int32_t rows, int32_t columns, int32_t cores, int32_t& busy) {
  constexpr int32_t kFractal = 16;
  constexpr int64_t kStartUp = 32;  // rows that could be loaded while a tile starts
  grid.cores = cores / 2;
  grid.rows = rows;
  grid.columns = columns;
  auto count = [&](const Grid<Rank>& trial) {
    int64_t tiles = 1;
    for (int axis = 0; axis < Rank; ++axis)
      tiles *= Parts(Larger(trial.extent[axis], 0), trial.block[axis]);
    return tiles;
  };
  for (int32_t& block : grid.block) block = 1;
  // Loading the factors bounds a tile, so its time goes with the sum of its sides.
  Grid<Rank> trial = grid;
  int64_t best = INT64_MAX;
  for (int32_t height = kCubeTile; height > 0; height -= kFractal) {
    for (int32_t width = kCubeTile; width > 0; width -= kFractal) {
      trial.block[rows] = height;
      trial.block[columns] = width;
      trial.tiles = count(trial);
      const int64_t time = Parts(trial.tiles, grid.cores) * (height + width + kStartUp);
      if (time < best) {
        best = time;
        grid = trial;
      }
    }
  }
  busy = Larger(busy, 2 * Smaller(grid.tiles, grid.cores));
}

inline int64_t SlotBytes(int32_t cores) {
  return int64_t{cores} / 2 * kSlots * kCubeTile * kCubeTile * sizeof(float);
}

}  // namespace mfusion::tiling
