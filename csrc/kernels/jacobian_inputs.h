// The part of a network evaluation that determines the Jacobian.
#pragma once

#include "common/tile.h"

namespace otflow::OTFLOW_TARGET {

template <class T> struct JacobianInputs {
  TileArray<T> slopes; // sigma'(a_i), at index i
  Tile<T> mask;        // 1 in the columns of a point that move; 0 in the others, and in t
};

} // namespace otflow::OTFLOW_TARGET
