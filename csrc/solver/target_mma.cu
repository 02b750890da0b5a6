// The tensor-core target. Its own file name keeps its cubins apart from those of target.cu.
#define OTFLOW_TENSOR_CORES
#include "solver/target.cpp"
