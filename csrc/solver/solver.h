// The host-side implementation of the entry points in api.h. Each packs the weights, splits
// the rows into chunks, and launches the jobs of kernels/ in order.
#pragma once

#include "backends/device.h"
#include "kernels/adaptive_path.h"
#include "kernels/adaptive_path_adjoint.h"
#include "kernels/derivatives.h"
#include "kernels/pack.h"
#include "kernels/path_adjoint.h"
#include "kernels/proximal.h"
#include "kernels/quadrature.h"
#include "solver/planner.h"

namespace otflow::OTFLOW_TARGET {

// One instance serves one call.
template <class T> class Solver {
public:
  Solver(Host &host, const Network<T> &network, const WorkEstimate &work)
      : device_(host), network_(network), sizes_(network), weights_(pack_weights(work)) {}

  void solve(const SolveArgs<T> &args) {
    const Scheme<T> &scheme = args.scheme;
    const Index node_count = scheme.trace_mode == TraceMode::nodes ? scheme.node_count : 0;
    const Index node_values = node_count * sizes_.point_width;
    const Index chunk_rows = planner_.choose_chunk_rows(
        args.row_count, args.node_points ? node_count : node_values + node_count);
    T *point_buffer = args.node_points ? nullptr : allocate_array(chunk_rows * node_values);
    T *laplacian_buffer =
        args.outputs.laplacians ? nullptr : allocate_array(chunk_rows * node_count);
    T *term_norms = allocate_array(has_half_traces() ? chunk_rows * node_count : 0);
    bool *is_split = allocate_array<bool>(term_norms ? chunk_rows : 0);
    const LaunchPlan path_plan =
        planner_.plan_path(scheme, chunk_rows, scheme.trace_mode == TraceMode::stages, false);
    const auto [path_cache, node_cache] =
        split_cache(args.activation_cache, scheme, args.row_count);

    for (Index first_row = 0; first_row < args.row_count && !device_.is_cancelled();
         first_row += chunk_rows) {
      const Index row_count = min(chunk_rows, args.row_count - first_row),
                  point_count = row_count * node_count;
      const SolveArgs<T> chunk{
          .scheme = slice_scheme(scheme, first_row),
          .row_count = row_count,
          .x = args.x + first_row * sizes_.feature_count,
          .context = offset_pointer(args.context, first_row * sizes_.context_width),
          .outputs = slice_outputs(args.outputs, scheme, first_row),
          .node_points =
              args.node_points ? args.node_points + first_row * node_values : point_buffer,
          .activation_cache = nullptr};
      const TimeGrid<T> times(chunk.scheme);
      launch_path<PathJob>(row_count, get_split_weights(), path_plan, times, chunk,
                           path_cache.slice(first_row));
      if (!node_count)
        continue;
      T *laplacians = chunk.outputs.laplacians ? chunk.outputs.laplacians : laplacian_buffer;
      const DerivativesArgs<T> node_args{.row_count = point_count,
                                         .points = chunk.node_points,
                                         .context = chunk.context,
                                         .points_per_context = int(node_count),
                                         .gradient = nullptr,
                                         .laplacian = laplacians,
                                         .activation_cache =
                                             node_cache.slice(first_row * node_count).data};
      compute_derivatives(node_args, term_norms);
      if constexpr (has_tensor_cores)
        if (term_norms) {
          device_.launch_elementwise(SplitRowSelectionJob<T>{times, row_count, term_norms,
                                                             sizes_.max_half_term_norm, is_split},
                                     row_count);
          compute_derivatives(node_args, nullptr, is_split);
        }
      device_.launch_elementwise(
          QuadratureJob<T>{times, row_count, laplacians, chunk.outputs.logdet}, point_count);
    }
  }

  void solve_adjoint(const SolveAdjointArgs<T> &args, const NetworkGradient<T> &gradient) {
    const Scheme<T> &scheme = args.scheme;
    const SolveOutputs<const T> &bars = args.cotangents;
    const Index node_count = scheme.trace_mode == TraceMode::nodes ? scheme.node_count : 0;
    // The nodes affect only logdet.
    const Index active_node_count = bars.logdet ? node_count : 0;

    // These count values for each row. A recomputed path is cached if enough rows fit in memory.
    const Index position_count = Index(stage_count) * scheme.steps + 1;
    const Index path_values = position_count * sizes_.feature_count;
    const Index recomputed_values =
        args.positions ? 0 : path_values + node_count * sizes_.point_width;
    const Index buffer_values =
        recomputed_values + active_node_count * (sizes_.get_input_width() + 2);
    const Index cache_values = position_count * get_cache_entry_size(sizes_, false);
    const Index cached_rows = recomputed_values
                                  ? device_.get_cached_chunk_rows(
                                        args.row_count, (buffer_values + cache_values) * sizeof(T))
                                  : 0;
    const Index chunk_rows =
        cached_rows ? cached_rows : planner_.choose_chunk_rows(args.row_count, buffer_values);

    const bool has_stage_trace =
        scheme.trace_mode == TraceMode::stages && (bars.logdet || bars.laplacians);
    const auto plan_chunk = [&](Index row_count) {
      return ChunkPlan{planner_.plan_path(scheme, row_count, has_stage_trace, true),
                       active_node_count
                           ? planner_.plan_points(row_count * active_node_count, true, true)
                           : LaunchPlan{}};
    };
    const ChunkPlan full_plan = plan_chunk(chunk_rows),
                    last_plan = plan_chunk((args.row_count - 1) % chunk_rows + 1);
    const GradientBuffer<T> gradients =
        allocate_gradients(max(full_plan.get_worker_count(), last_plan.get_worker_count()));
    const Index chunk_nodes = chunk_rows * active_node_count;
    T *path_buffer = allocate_array(chunk_rows * recomputed_values),
      *cache_buffer = allocate_array(cached_rows * cache_values);
    T *laplacian_bars = allocate_array(chunk_nodes),
      *laplacians = allocate_array(args.logdet ? chunk_nodes : 0);
    T *point_bars = allocate_array(chunk_nodes * sizes_.point_width);
    T *context_bars = allocate_array(chunk_nodes * sizes_.context_width);
    const auto [path_cache, node_cache] =
        split_cache(recomputed_values ? nullptr : args.activation_cache, scheme, args.row_count);

    for (Index first_row = 0; first_row < args.row_count && !device_.is_cancelled();
         first_row += chunk_rows) {
      const Index row_count = min(chunk_rows, args.row_count - first_row),
                  point_count = row_count * node_count;
      const ChunkPlan &plan = row_count == chunk_rows ? full_plan : last_plan;
      SolveAdjointArgs<T> chunk{
          .scheme = slice_scheme(scheme, first_row),
          .row_count = row_count,
          .x = args.x + first_row * sizes_.feature_count,
          .context = offset_pointer(args.context, first_row * sizes_.context_width),
          .positions = offset_pointer(args.positions, first_row * path_values),
          .node_points =
              offset_pointer(args.node_points, first_row * node_count * sizes_.point_width),
          .activation_cache = nullptr,
          .cotangents = slice_outputs(bars, scheme, first_row),
          .x_gradient = args.x_gradient + first_row * sizes_.feature_count,
          .context_gradient =
              offset_pointer(args.context_gradient, first_row * sizes_.context_width),
          .logdet = offset_pointer(args.logdet, first_row),
          .transport = offset_pointer(args.transport, first_row),
          .hjb = offset_pointer(args.hjb, first_row)};
      const TimeGrid<T> times(chunk.scheme);
      if (recomputed_values)
        recompute_path(chunk, path_buffer, path_buffer + chunk_rows * path_values, cache_buffer);
      if (active_node_count) {
        device_.launch_elementwise(
            QuadratureAdjointJob<T>{times, row_count, chunk.cotangents.logdet, laplacian_bars},
            point_count);
        const DerivativesAdjointArgs<T> node_args{.row_count = point_count,
                                                  .points = chunk.node_points,
                                                  .context = chunk.context,
                                                  .points_per_context = int(node_count),
                                                  .activation_cache = nullptr,
                                                  .gradient_cotangent = nullptr,
                                                  .laplacian_cotangent = laplacian_bars,
                                                  .point_gradient = point_bars,
                                                  .context_gradient = context_bars,
                                                  .laplacian = laplacians};
        device_.launch_tiled(DerivativesAdjointJob<T>{weights_, plan.nodes, gradients, node_args,
                                                      node_cache.slice(first_row * node_count)},
                             point_count);
        if (laplacians)
          device_.launch_elementwise(QuadratureJob<T>{times, row_count, laplacians, chunk.logdet},
                                     point_count);
      }
      const ActivationCache<const T> cache =
          cache_buffer ? make_cache<const T>(cache_buffer, false, row_count)
                       : path_cache.slice(first_row);
      launch_path<PathAdjointJob>(row_count, weights_, plan.path, gradients, times, chunk, cache,
                                  point_bars, context_bars);
    }
    store_gradients(gradients, gradient);
  }

  void solve_adaptive(const AdaptiveArgs<T> &args) {
    const LaunchPlan plan =
        planner_.plan_panels(args.row_count, args.scheme.has_trace, false, false);
    device_.launch_tiled(AdaptivePathJob<T>{weights_, plan, args}, args.row_count);
    if (has_half_traces() && args.scheme.has_trace)
      device_.launch_tiled(AdaptivePathJob<T>{get_split_weights(), plan, args, true},
                           args.row_count);
  }

  void solve_adaptive_adjoint(const AdaptiveAdjointArgs<T> &args,
                              const NetworkGradient<T> &gradient) {
    const bool has_trace = args.logdet_cotangent,
               has_cache = device_.get_cached_chunk_rows(args.row_count,
                                                         planner_.get_panel_bytes(has_trace, true));
    const LaunchPlan plan = planner_.plan_panels(args.row_count, has_trace, true, has_cache);
    const GradientBuffer<T> gradients = allocate_gradients(plan.worker_count);
    device_.launch_tiled(AdaptivePathAdjointJob<T>{weights_, plan, gradients, args, has_cache},
                         args.row_count);
    store_gradients(gradients, gradient);
  }

  // `DerivativesJob` describes the last two arguments. Selected rows get split traces.
  void compute_derivatives(const DerivativesArgs<T> &args, T *squared_term_norms = nullptr,
                           const bool *is_selected = nullptr) {
    const LaunchPlan plan = planner_.plan_points(args.row_count, true, false);
    device_.launch_tiled(DerivativesJob<T>{is_selected ? get_split_weights() : weights_, plan, args,
                                           make_cache(args.activation_cache, true),
                                           squared_term_norms, is_selected},
                         args.row_count);
  }

  void compute_derivatives_adjoint(const DerivativesAdjointArgs<T> &args,
                                   const NetworkGradient<T> &gradient) {
    const LaunchPlan plan =
        planner_.plan_points(args.row_count, args.laplacian_cotangent != nullptr, true);
    const GradientBuffer<T> gradients = allocate_gradients(plan.worker_count);
    device_.launch_tiled(DerivativesAdjointJob<T>{weights_, plan, gradients, args,
                                                  make_cache(args.activation_cache, true)},
                         args.row_count);
    store_gradients(gradients, gradient);
  }

  void compute_value(const ValueArgs<T> &args) {
    const LaunchPlan plan = planner_.plan_points(args.row_count, false, false);
    device_.launch_tiled(ValueJob<T>{weights_, plan, args}, args.row_count);
  }

  void compute_value_adjoint(const ValueAdjointArgs<T> &args, const NetworkGradient<T> &gradient) {
    const LaunchPlan plan = planner_.plan_points(args.row_count, false, true);
    const GradientBuffer<T> gradients = allocate_gradients(plan.worker_count);
    device_.launch_tiled(ValueAdjointJob<T>{weights_, plan, gradients, args}, args.row_count);
    store_gradients(gradients, gradient);
  }

  void solve_proximal(const ProximalArgs<T> &args) {
    const LaunchPlan plan =
        planner_.plan_points(args.row_count, false, false, typical_proximal_evaluations);
    device_.launch_tiled(ProximalJob<T>{weights_, plan, args}, args.row_count);
  }

private:
  struct ChunkPlan {
    LaunchPlan path, nodes;

    int get_worker_count() const { return max(path.worker_count, nodes.worker_count); }
  };

  template <class U> struct SolveCaches {
    ActivationCache<U> path, nodes;
  };

  template <class U = T> U *allocate_array(Index count) {
    return count ? static_cast<U *>(device_.allocate(std::size_t(count) * sizeof(U))) : nullptr;
  }

  bool has_half_traces() const { return has_tensor_cores && !sizes_.has_split_traces; }
  PackedWeights<T> get_split_weights() const {
    PackedWeights<T> weights = weights_;
    weights.sizes.has_split_traces = true;
    return weights;
  }

  // Only the tensor cores' traces take so many registers that a job without them is worth
  // compiling.
  template <template <class, bool> class Job, class... Members>
  void launch_path(Index row_count, const PackedWeights<T> &weights, const LaunchPlan &plan,
                   const Members &...members) {
    if (plan.directions_per_pass)
      device_.launch_tiled(Job<T, true>{weights, plan, members...}, row_count);
    else
      device_.launch_tiled(Job<T, !has_tensor_cores>{weights, plan, members...}, row_count);
  }

  // The cache of a path is indexed by evaluation, then by row.
  template <class U>
  ActivationCache<U> make_cache(U *data, bool has_trace, Index row_count = 0) const {
    const Index entry_size = get_cache_entry_size(sizes_, has_trace);
    return {.data = data,
            .row_stride = entry_size,
            .evaluation_stride = row_count * entry_size,
            .has_trace = data && has_trace};
  }

  // The entries of the nodes follow those of the path.
  template <class U>
  SolveCaches<U> split_cache(U *data, const Scheme<T> &scheme, Index row_count) const {
    const ActivationCache<U> path =
        make_cache(data, scheme.trace_mode == TraceMode::stages, row_count);
    return {path, make_cache(path.slice(0, TimeGrid<T>(scheme).count_evaluations()).data, true)};
  }

  PackedWeights<T> pack_weights(const WorkEstimate &work) {
    const PackingPlan plan = planner_.plan_packing(work);
    const bool is_single_threaded =
        work.row_count <= Device::single_thread_rows && !work.laplacians_per_row;
    Arena sizing_arena;
    [[maybe_unused]] const PackedWeights<T> layout(network_, plan, sizing_arena);
    const std::size_t bytes = sizing_arena.get_global_bytes();
    Arena arena(device_.allocate(bytes));
    const PackedWeights<T> weights(network_, plan, arena);
    for (int phase = 0; phase < GemmOperand<T>::packing_phase_count; ++phase)
      for (int layer = 0; layer < sizes_.layer_count; layer += LayerBatch<T>::capacity)
        device_.launch_elementwise(
            PackJob<T>{.weights = weights,
                       .layers = {network_.layer_weights, network_.layer_biases, layer,
                                  sizes_.layer_count},
                       .linear = network_.linear,
                       .output = network_.output,
                       .qr_factor = network_.qr_factor,
                       .phase = phase},
            is_single_threaded ? 1 : Index(bytes / sizeof(T) / 2));
    return weights;
  }

  static Scheme<T> slice_scheme(Scheme<T> scheme, Index first_row) {
    if (scheme.has_per_row_nodes)
      scheme.node_fractions += first_row * scheme.node_count;
    return scheme;
  }

  template <class U>
  SolveOutputs<U> slice_outputs(const SolveOutputs<U> &outputs, const Scheme<T> &scheme,
                                Index first_row) const {
    const Index stages_per_row = Index(stage_count) * scheme.steps, d = sizes_.feature_count;
    return {.z = offset_pointer(outputs.z, first_row * d),
            .logdet = offset_pointer(outputs.logdet, first_row),
            .transport = offset_pointer(outputs.transport, first_row),
            .hjb = offset_pointer(outputs.hjb, first_row),
            .positions = offset_pointer(outputs.positions, first_row * (stages_per_row + 1) * d),
            .gradients =
                offset_pointer(outputs.gradients, first_row * stages_per_row * sizes_.point_width),
            .laplacians = offset_pointer(outputs.laplacians,
                                         first_row * TimeGrid<T>(scheme).count_laplacians())};
  }

  // Integrates the rows of `chunk` without Laplacians into `positions`, `node_points` and the
  // optional `cache`, and points `chunk` at the first two.
  void recompute_path(SolveAdjointArgs<T> &chunk, T *positions, T *node_points, T *cache) {
    SolveArgs<T> args{.scheme = chunk.scheme,
                      .row_count = chunk.row_count,
                      .x = chunk.x,
                      .context = chunk.context,
                      .outputs = {.z = nullptr,
                                  .logdet = chunk.logdet,
                                  .transport = chunk.transport,
                                  .hjb = chunk.hjb,
                                  .positions = positions,
                                  .gradients = nullptr,
                                  .laplacians = nullptr},
                      .node_points = node_points,
                      .activation_cache = nullptr};
    if (args.scheme.trace_mode == TraceMode::stages)
      args.scheme.trace_mode = TraceMode::none;
    const LaunchPlan plan = planner_.plan_path(args.scheme, chunk.row_count, false, false);
    launch_path<PathJob>(chunk.row_count, weights_, plan, TimeGrid<T>(args.scheme), args,
                         make_cache(cache, false, chunk.row_count));
    chunk.positions = positions;
    chunk.node_points = node_points;
  }

  // Returns zeroed gradient sums for `worker_count` workers.
  GradientBuffer<T> allocate_gradients(int worker_count) {
    const Index size = GradientSums<T>::get_size(sizes_);
    const GradientBuffer<T> gradients{allocate_array(size * worker_count), size, worker_count};
    device_.launch_elementwise(ZeroGradientJob<T>{gradients}, size * worker_count / lane_count<T>);
    return gradients;
  }

  // Reduces the workers' sums in `buffer` and writes the result to `gradient`.
  void store_gradients(const GradientBuffer<T> &buffer, const NetworkGradient<T> &gradient) {
    if (buffer.worker_count > 1)
      device_.launch_elementwise(ReduceGradientJob<T>{buffer}, buffer.size_per_worker);
    for (int layer = 0; layer < sizes_.layer_count; layer += LayerBatch<T>::capacity)
      device_.launch_elementwise(
          UnpackGradientJob<T>{
              .sizes = sizes_,
              .sums = GradientSums<T>(sizes_, buffer.data),
              .layers = {gradient.layer_weights, gradient.layer_biases, layer, sizes_.layer_count},
              .quadratic_weight = network_.quadratic,
              .quadratic = gradient.quadratic,
              .linear = gradient.linear,
              .output = gradient.output,
              .qr_factor = gradient.qr_factor},
          Index(sizes_.hidden_width) * (sizes_.hidden_width + sizes_.point_width));
  }

  Device device_;
  const Network<T> &network_;
  Sizes<T> sizes_;
  Planner<T> planner_{device_, sizes_};
  PackedWeights<T> weights_;
};

template <class T> constexpr KernelTable<T> make_kernel_table() {
  return {
      [](Host &host, const Network<T> &network, const SolveArgs<T> &args) {
        const WorkEstimate work = estimate_solve_work(args.scheme, args.row_count, false, false);
        Solver<T>(host, network, work).solve(args);
      },
      [](Host &host, const Network<T> &network, const SolveAdjointArgs<T> &args,
         const NetworkGradient<T> &gradient) {
        const WorkEstimate work =
            estimate_solve_work(args.scheme, args.row_count, true, args.activation_cache);
        Solver<T>(host, network, work).solve_adjoint(args, gradient);
      },
      [](Host &host, const Network<T> &network, const AdaptiveArgs<T> &args) {
        const WorkEstimate work =
            estimate_adaptive_work(args.row_count, args.scheme.has_trace, false);
        Solver<T>(host, network, work).solve_adaptive(args);
      },
      [](Host &host, const Network<T> &network, const AdaptiveAdjointArgs<T> &args,
         const NetworkGradient<T> &gradient) {
        const WorkEstimate work =
            estimate_adaptive_work(args.row_count, args.logdet_cotangent, true);
        Solver<T>(host, network, work).solve_adaptive_adjoint(args, gradient);
      },
      [](Host &host, const Network<T> &network, const DerivativesArgs<T> &args) {
        Solver<T>(host, network, {args.row_count, 0, 1, false, false}).compute_derivatives(args);
      },
      [](Host &host, const Network<T> &network, const DerivativesAdjointArgs<T> &args,
         const NetworkGradient<T> &gradient) {
        Solver<T>(host, network, {args.row_count, 0, 1, true, bool(args.activation_cache)})
            .compute_derivatives_adjoint(args, gradient);
      },
      [](Host &host, const Network<T> &network, const ValueArgs<T> &args) {
        Solver<T>(host, network, {args.row_count, 1, 0, false, false}).compute_value(args);
      },
      [](Host &host, const Network<T> &network, const ValueAdjointArgs<T> &args,
         const NetworkGradient<T> &gradient) {
        Solver<T>(host, network, {args.row_count, 1, 0, true, false})
            .compute_value_adjoint(args, gradient);
      },
      [](Host &host, const Network<T> &network, const ProximalArgs<T> &args) {
        Solver<T>(host, network, {args.row_count, typical_proximal_evaluations, 0, false, false})
            .solve_proximal(args);
      }};
}

} // namespace otflow::OTFLOW_TARGET
