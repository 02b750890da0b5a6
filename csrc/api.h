// The interface between the bindings and the kernels: sizes and raw pointers, independent of torch.
// Arrays are contiguous and row-major. A null output is skipped; a null cotangent is zero.
// docs/kernels.md defines the notation (d, m, M, c, ...) and derives the adjoint.
#pragma once

#include <cstddef>
#include <cstdint>

namespace otflow {

using Index = std::int64_t;

constexpr double log_two_pi = 1.8378770664093453;

struct NetworkShape {
  int feature_count;  // d
  int hidden_width;   // m
  int layer_count;    // M + 1
  int context_width;  // c
  int quadratic_rank; // row count of `Network::quadratic`
  bool is_factored;   // true if `Network::quadratic` is A, with Q = A'A; false if it is Q
  bool is_masked;     // true if the context's last d columns are a mask: 0 holds a coordinate
};

// The activation cache stores one entry per network evaluation, so that the adjoint need not
// recompute it. An entry holds sigma'(a_i), z_i, u_i and the input layer's linear units, followed,
// with a trace, by each P_i'. The cache must be aligned to 64 bytes. Entries with a trace cannot be
// combined with `Network::qr_factor`.
constexpr int cache_padding = 16; // each vector of an entry is padded to a multiple of this length
constexpr Index get_cache_vector_size(Index length) {
  return (length + cache_padding - 1) / cache_padding * cache_padding;
}
// Returns the number of values in one entry.
constexpr Index get_cache_entry_size(const NetworkShape &shape, bool has_trace) {
  const Index residual_count = shape.layer_count - 1;
  return get_cache_vector_size(shape.is_factored ? shape.quadratic_rank : shape.feature_count + 1) +
         get_cache_vector_size(shape.hidden_width) *
             (1 + residual_count * (3 + (has_trace ? shape.feature_count : 0)));
}

// `layer_weights` and `layer_biases` are arrays of `layer_count` pointers, in host memory.
template <class T> struct Network {
  NetworkShape shape;
  const T *quadratic;            // (quadratic_rank, d + 1 + c)
  const T *linear;               // (d + 1 + c)
  const T *output;               // (m)
  const T *const *layer_weights; // (m, d + 1 + c), then (m, m) for each residual layer
  const T *const *layer_biases;  // (m) for each layer
  const T *qr_factor;            // optional (min(d, m), m): triangular R with R'R = EE'; no mask
  // On the tensor cores, a row whose term norm exceeds this is solved again with split traces; with
  // 0 all traces are split. See "Precision" in docs/cuda.md.
  T max_half_term_norm;
};

template <class T> struct NetworkGradient {
  T *quadratic;
  T *linear;
  T *output;
  T *const *layer_weights;
  T *const *layer_biases;
  T *qr_factor; // required with `Network::qr_factor`; replaces the Laplacian's gradient for E
};

// Where the Laplacian is evaluated: nowhere, at the RK4 stages, or at quadrature nodes.
enum class TraceMode { none, stages, nodes };

template <class T> struct Scheme {
  int steps;
  double t0, t1;
  TraceMode trace_mode;
  int node_count;              // 0 unless `trace_mode` is `nodes`
  const T *node_fractions;     // ascending, in [0, 1]: (node_count) or (row_count, node_count)
  bool has_per_row_nodes;      // true for the second shape of `node_fractions`
  const T *quadrature_weights; // (node_count), summing to 1
  bool add_base_log_prob;      // adds log N(z; 0, I) to `logdet`, which gives the log-density
};

// The results of a solve or, with a const T, their cotangents.
template <class T> struct SolveOutputs {
  T *z;          // (row_count, d)
  T *logdet;     // (row_count)
  T *transport;  // (row_count); a forward pass needs both `transport` and `hjb`, or neither
  T *hjb;        // (row_count)
  T *positions;  // (row_count, 4 steps + 1, d): every stage, then the end point
  T *gradients;  // (row_count, 4 steps, d + 1)
  T *laplacians; // (row_count, 4 steps), or (row_count, node_count), which has no cotangent
};

template <class T> struct SolveArgs {
  Scheme<T> scheme;
  Index row_count;
  const T *x;       // (row_count, d)
  const T *context; // (row_count, c)
  SolveOutputs<T> outputs;
  T *node_points; // output (row_count, node_count, d + 1): the (x, t) of each quadrature node
  // Optional output: for each row, 4 steps entries for the path (one more with nodes), and
  // `node_count` entries for the nodes.
  T *activation_cache;
};

template <class T> struct SolveAdjointArgs {
  Scheme<T> scheme;
  Index row_count;
  const T *x;
  const T *context;
  const T *positions; // from the forward pass; if null, it and `node_points` are recomputed
  const T *node_points;
  const T *activation_cache; // optional; requires `positions`
  SolveOutputs<const T> cotangents;
  T *x_gradient;
  T *context_gradient;
  // Optional forward results, computed when `positions` is null, so that a loss with known
  // cotangents needs one call. `logdet` is valid only in rows with a non-zero cotangent.
  T *logdet, *transport, *hjb;
};

// The evaluations of a proximal point, for decisions that must be made before the search.
constexpr int typical_proximal_evaluations = 8;

// With error control, time is counted in ticks from t0 to t1, and steps are grouped into panels.
constexpr int tick_count = 1 << 24; // every tick is exact in float32
constexpr int max_panel_steps = 8, max_panel_nodes = 17;
// The work for one row, for decisions that must be made before the solve.
constexpr int typical_adaptive_gradients = 32, typical_adaptive_traces = 8;

// A schedule records the decisions of error control, with one entry for each row and panel: the
// node count, the tick of each knot (the last is repeated in a short panel), and the position at
// the first knot. An unused entry is zero.
constexpr int schedule_ticks_offset = 1,
              schedule_position_offset = schedule_ticks_offset + max_panel_steps + 1;

// The `steps` of a row whose results are NaN, although its inputs are finite: it needs more than
// `max_steps`, or float32's rounding is too large for the tolerance.
constexpr int failed_row_code = -1, imprecise_row_code = -2;
// Between two launches of one call: the row needs split traces.
constexpr int split_row_code = -3;

struct AdaptiveScheme {
  double t0, t1, tolerance;
  int max_steps;
  bool has_trace;         // whether `logdet` is computed and its error controlled
  bool add_base_log_prob; // adds log N(z; 0, I) to `logdet`
};

template <class T> struct AdaptiveArgs {
  AdaptiveScheme scheme;
  Index row_count;
  const T *x;       // (row_count, d)
  const T *context; // (row_count, c)
  T *z;             // (row_count, d)
  T *logdet;        // (row_count); null without a trace
  T *steps;         // (row_count); 0 for a non-finite input, or one of the codes above
  int panel_capacity;
  T *schedule; // (row_count, panel_capacity, schedule_position_offset + d): each row's first panels
};

// Rows whose panels do not all fit in `schedule` get zero gradients.
template <class T> struct AdaptiveAdjointArgs {
  AdaptiveScheme scheme;
  Index row_count;
  const T *context;
  const T *steps;
  int panel_capacity;
  const T *schedule;
  const T *z_cotangent, *logdet_cotangent;
  T *x_gradient, *context_gradient;
};

template <class T> struct DerivativesArgs {
  Index row_count;
  const T *points;        // (row_count, d + 1)
  const T *context;       // (row_count / points_per_context, c)
  int points_per_context; // number of consecutive points that use one row of `context`
  T *gradient;            // (row_count, d + 1)
  T *laplacian;           // (row_count)
  T *activation_cache;    // optional: one entry with a trace for each row
};

template <class T> struct DerivativesAdjointArgs {
  Index row_count;
  const T *points;
  const T *context;
  int points_per_context;
  const T *activation_cache;
  const T *gradient_cotangent;  // (row_count, d + 1)
  const T *laplacian_cotangent; // (row_count)
  T *point_gradient;            // (row_count, d + 1)
  T *context_gradient;          // (row_count, c)
  T *laplacian;                 // optional (row_count); valid where its cotangent is non-zero
};

// These three are for a network without context.
template <class T> struct ValueArgs {
  Index row_count;
  const T *points; // (row_count, d + 1)
  T *value;        // (row_count): Phi without its constant term
  T *gradient;     // (row_count, d + 1)
};

template <class T> struct ValueAdjointArgs {
  Index row_count;
  const T *points;
  const T *value_cotangent, *gradient_cotangent;
  T *point_gradient; // (row_count, d + 1)
};

// For each row (y, t) of `points`, minimizes |x - y|^2 / 2 + Phi(x, t) over x, starting from y.
template <class T> struct ProximalArgs {
  Index row_count;
  const T *points; // (row_count, d + 1)
  const T *scales; // (d): the unit of each coordinate in the convergence test
  T tolerance;
  int max_iterations;
  T *offset;   // (row_count, d): x - y
  T *value;    // (row_count): the minimum
  T *residual; // (row_count): at most 1 if the row has converged
};

// The execution environment that the caller provides for one call.
class Host {
public:
  int thread_count = 1;
  int device_index = 0;
  void *stream = nullptr;

  // Returns device memory, aligned to 64 bytes, that stays valid until the call returns.
  virtual void *allocate(std::size_t byte_count) = 0;
  // Returns true if the call should be cancelled. Invoked only from the calling thread.
  virtual bool is_interrupted() = 0;

protected:
  ~Host() = default;
};

template <class T> struct KernelTable {
  void (*solve)(Host &, const Network<T> &, const SolveArgs<T> &);
  void (*solve_adjoint)(Host &, const Network<T> &, const SolveAdjointArgs<T> &,
                        const NetworkGradient<T> &);
  void (*solve_adaptive)(Host &, const Network<T> &, const AdaptiveArgs<T> &);
  void (*solve_adaptive_adjoint)(Host &, const Network<T> &, const AdaptiveAdjointArgs<T> &,
                                 const NetworkGradient<T> &);
  void (*compute_derivatives)(Host &, const Network<T> &, const DerivativesArgs<T> &);
  void (*compute_derivatives_adjoint)(Host &, const Network<T> &, const DerivativesAdjointArgs<T> &,
                                      const NetworkGradient<T> &);
  void (*compute_value)(Host &, const Network<T> &, const ValueArgs<T> &);
  void (*compute_value_adjoint)(Host &, const Network<T> &, const ValueAdjointArgs<T> &,
                                const NetworkGradient<T> &);
  void (*solve_proximal)(Host &, const Network<T> &, const ProximalArgs<T> &);
};

// The networks that the tensor-core kernels support. The other kernels have no such limits.
constexpr bool fits_tensor_cores(const NetworkShape &shape) {
  return shape.hidden_width <= 512 && shape.layer_count <= 16 && shape.feature_count < 512 &&
         shape.context_width <= 512 && (!shape.is_factored || shape.quadratic_rank <= 512);
}

// A CPU instruction set, CUDA, or the CUDA emulator. Each build of solver/target.cpp defines
// `Target get_target()` in its own namespace, such as `otflow::avx2`.
struct Target {
  KernelTable<float> float32;
  KernelTable<double> float64;
  KernelTable<float> tensor_cores{}; // optional
};

} // namespace otflow
