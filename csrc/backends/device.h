// Selects the target's `Device`, the host-side object that plans and launches jobs.
//
//   allocate(bytes)                         Returns memory that is valid until the call returns.
//   plan_launch<T>(workload)                Returns the LaunchPlan of a tiled job.
//   launch_tiled(job, item_count)           Calls job.run(group, scratch) for each worker, with a
//                                           `Job::Scratch` constructed from the worker's arena.
//   launch_elementwise(job, element_count)  Calls job.run(grid), for about that many elements.
//   get_max_unpacked_rows<T>(...)           Decides whether a weight matrix is packed.
//   get_cached_chunk_rows(...)              Decides whether a recomputed path is cached.
//   get_max_panel_rows(...)                 Limits the rows of a tile with error control.
//   is_cancelled()                          Returns true after an interrupt.
#pragma once

#ifdef OTFLOW_THREAD_BLOCKS
#include "backends/cuda/device.h"
#else
#include "backends/cpu/device.h"
#endif
