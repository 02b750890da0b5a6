// The proximal point of a potential: for each y, the x that minimizes |x - y|^2 / 2 + Phi(x, t).
// Each row runs its own L-BFGS. _ops/proximal.py has the reference, and docs/kernels.md the method.
#pragma once

#include "kernels/value.h"

namespace otflow::OTFLOW_TARGET {

constexpr int lbfgs_memory = 3;

// The scalars of one row. `step` is the latest trial minus the best point, and `change` is the
// difference of their gradients.
template <class T> struct ProximalRow {
  T value, trial_value;
  T residual; // the squared norm of the gradient, in units of `scales`
  T max_residual;
  T slope, curvature, squared_change, squared_step; // gradient'step, step'change, and two norms
  T step_scale;                                     // the initial inverse Hessian is this times I
  T radius;                                         // the limit on the length of a step
  T factor;                                         // of the next vector update
  T inverse_curvatures[lbfgs_memory], coefficients[lbfgs_memory];
  bool is_accepted;

  // Accepts or rejects the trial, which is the `pair`-th pair of the history.
  OTFLOW_INLINE void assess_trial(int pair) {
    constexpr T value_noise = sizeof(T) == 4 ? T(1e-4) : T(1e-12), max_step_scale = 100;
    const T increase = trial_value - value;
    // If rounding hides the change of the value, the trapezoid rule estimates it from the slopes.
    is_accepted = increase < 0 ||
                  (increase < value_noise * (1 + max(value, -value)) && 2 * slope + curvature < 0);
    const bool is_convex = curvature > T(1e-6) * T(::sqrt(double(squared_step) * squared_change));
    inverse_curvatures[pair] = is_convex ? 1 / curvature : T(0);
    step_scale = min(is_convex ? curvature / squared_change : 2 * step_scale, max_step_scale);
    const T length = T(::sqrt(double(squared_step)));
    radius = is_accepted ? max(radius, 4 * length) : length / 2;
  }
};

template <class T> struct ProximalJob {
  static constexpr bool accumulates_gradient = false;

  PackedWeights<T> weights;
  LaunchPlan plan;
  ProximalArgs<T> args;

  // The network's tiles are indexed by `r`, the index among the active rows, and the others by
  // `slot`, the index within the tile.
  struct Scratch : ValueTiles<T> {
    Tile<T> center, offset, gradient, step; // y; and at the best point, x - y and the gradient
    Tile<T> inverse_scales;
    TileArray<T> past_steps, past_changes;
    ProximalRow<T> *rows;
    int *slots, *active_count;

    OTFLOW_HOST_DEVICE Scratch(const ProximalJob &job, int, Arena &arena)
        : ValueTiles<T>(job.weights, job.plan, arena) {
      const int row_count = job.plan.rows_per_tile, width = job.weights.sizes.point_width;
      center = arena.allocate_tile<T>(row_count, width);
      offset = arena.allocate_tile<T>(row_count, width);
      gradient = arena.allocate_tile<T>(row_count, width);
      step = arena.allocate_tile<T>(row_count, width);
      inverse_scales = arena.allocate_tile<T>(1, width);
      past_steps = arena.allocate_tiles<T>(lbfgs_memory, row_count, width);
      past_changes = arena.allocate_tiles<T>(lbfgs_memory, row_count, width);
      rows = arena.allocate_array<ProximalRow<T>>(row_count);
      slots = arena.allocate_array<int>(row_count);
      active_count = arena.allocate_array<int>(1);
    }
  };

  OTFLOW_DEVICE void run(ThreadGroup &group, const Scratch &scratch) const {
    const int d = weights.sizes.feature_count;
    fill_tile(group, scratch.inverse_scales, 1, d + 1,
              [=, scales = args.scales](int, int c) { return c < d ? 1 / scales[c] : T(0); });
    for (RowRange range; group.claim_tile(range);) {
      Search search{{group, weights, scratch.network, range.row_count}, scratch};
      search.initialize_rows(args.points + range.first_row * (d + 1), args.tolerance);
      for (int iteration = 0;; ++iteration) {
        search.evaluate_trial(iteration);
        if (iteration == args.max_iterations || !search.remove_converged_rows())
          break;
        search.compute_step(iteration);
      }
      store_tile(group, args.offset + range.first_row * d, d, scratch.offset, range.row_count, d);
      for_each_row_once(group, range.row_count, [&](int slot) {
        const ProximalRow<T> &row = scratch.rows[slot];
        args.value[range.first_row + slot] = row.value;
        args.residual[range.first_row + slot] = row.residual / row.max_residual;
      });
    }
  }

private:
  struct Search {
    using V = Vector<T>;
    using Row = ProximalRow<T>;

    Evaluator<T> evaluator; // Its `row_count` is the number of active rows.
    const Scratch &scratch;

    // Calls body(row, r, slot, c) for each vector of each active row.
    template <class Body> OTFLOW_INLINE void for_each_vector(Body body) const {
      evaluator.group.template for_each_vector<T>(
          evaluator.row_count, evaluator.weights.sizes.point_width,
          [=, slots = scratch.slots, rows = scratch.rows](int r, int c) {
            body(rows[slots[r]], r, slots[r], c);
          });
    }

    // Calls store(row, r, sum of term(slot, c)) for each active row.
    template <class Term, class Store>
    OTFLOW_INLINE void reduce_rows(Term term, Store store) const {
      evaluator.group.template reduce_rows<T>(
          evaluator.row_count, evaluator.weights.sizes.point_width,
          [=, slots = scratch.slots](int r, int c) { return term(slots[r], c); },
          [=, slots = scratch.slots, rows = scratch.rows](int r, T sum) {
            store(rows[slots[r]], r, sum);
          });
    }

    template <class Store>
    OTFLOW_INLINE void compute_dot(Tile<T> left, Tile<T> right, Store store) const {
      reduce_rows([=](int slot, int c) { return left(slot, c) * right(slot, c); }, store);
    }

    OTFLOW_INLINE void compute_dot_into(T Row::*field, Tile<T> left, Tile<T> right) const {
      compute_dot(left, right, [=](Row &row, int, T sum) { row.*field = sum; });
    }

    // Adds `source` times each row's `factor` to `step`.
    OTFLOW_INLINE void add_to_step(Tile<T> source) const {
      for_each_vector([=, step = scratch.step](Row &row, int, int slot, int c) {
        step(slot, c) += source(slot, c) * row.factor;
      });
    }

    OTFLOW_DEVICE void initialize_rows(const T *points, T tolerance) const {
      const Scratch &s = scratch;
      evaluator.load_points(points);
      for_each_row_once(evaluator.group, evaluator.row_count, [&](int r) { s.slots[r] = r; });
      for_each_vector([&s, point = evaluator.get_point()](Row &, int r, int slot, int c) {
        s.center(slot, c) = point(r, c);
        s.offset(slot, c) = s.gradient(slot, c) = s.step(slot, c) = V{};
      });
      reduce_rows(
          [&s](int slot, int c) {
            const V scaled = s.center(slot, c) * s.inverse_scales(0, c);
            return scaled * scaled;
          },
          [=, d = T(evaluator.weights.sizes.feature_count)](Row &row, int, T sum) {
            row.max_residual = tolerance * tolerance * max(d, sum);
            row.step_scale = T(0.5);
          });
    }

    // Evaluates the objective at the best point plus `step`, which is 0 in iteration 0.
    OTFLOW_DEVICE void evaluate_trial(int iteration) const {
      const Scratch &s = scratch;
      const int pair = (iteration + lbfgs_memory - 1) % lbfgs_memory;
      const Tile<T> change = s.past_changes[pair], past_step = s.past_steps[pair];
      for_each_vector([&s, point = evaluator.get_point()](Row &, int r, int slot, int c) {
        point(r, c) = s.center(slot, c) + (s.offset(slot, c) + s.step(slot, c));
      });
      s.compute_values(evaluator);
      for_each_vector(
          [=, &s, mask = evaluator.weights.spatial_mask](Row &, int r, int slot, int c) {
            past_step(slot, c) = s.step(slot, c);
            change(slot, c) = s.network.gradient(r, c) * mask(0, c) +
                              (s.offset(slot, c) + s.step(slot, c)) - s.gradient(slot, c);
          });
      reduce_rows(
          [&s](int slot, int c) {
            const V offset = s.offset(slot, c) + s.step(slot, c);
            return offset * offset;
          },
          [&s](Row &row, int r, T sum) { row.trial_value = s.values[r] + sum / 2; });
      compute_dot_into(&Row::slope, s.gradient, s.step);
      compute_dot_into(&Row::curvature, s.step, change);
      compute_dot_into(&Row::squared_change, change, change);
      compute_dot_into(&Row::squared_step, s.step, s.step);
      reduce_rows(
          [=, &s](int slot, int c) {
            const V scaled = (s.gradient(slot, c) + change(slot, c)) * s.inverse_scales(0, c);
            return scaled * scaled;
          },
          [=](Row &row, int, T residual) {
            if (iteration) {
              row.assess_trial(pair);
            } else {
              row.is_accepted = true;
              row.radius = T(::sqrt(double(row.squared_change)));
            }
            if (row.is_accepted) {
              row.value = row.trial_value;
              row.residual = residual;
            }
          });
      for_each_vector([=, &s](Row &row, int, int slot, int c) {
        if (row.is_accepted) {
          s.offset(slot, c) += s.step(slot, c);
          s.gradient(slot, c) += change(slot, c);
        }
      });
    }

    // Also removes rows that are NaN. Returns false if no row is left.
    OTFLOW_DEVICE bool remove_converged_rows() {
      for_each_row_once(evaluator.group, 1, [&](int) {
        int count = 0;
        for (int r = 0; r < evaluator.row_count; ++r) {
          const int slot = scratch.slots[count] = scratch.slots[r];
          count += scratch.rows[slot].residual > scratch.rows[slot].max_residual;
        }
        *scratch.active_count = count;
      });
      evaluator.row_count = *scratch.active_count;
      return evaluator.row_count && !evaluator.group.is_cancelled();
    }

    // The two-loop recursion over the latest of `pair_count` pairs, then the limit on the length.
    OTFLOW_DEVICE void compute_step(int pair_count) const {
      const Scratch &s = scratch;
      const int first = max(0, pair_count - lbfgs_memory);
      for_each_vector(
          [&s](Row &, int, int slot, int c) { s.step(slot, c) = V{} - s.gradient(slot, c); });
      for (int i = pair_count - 1; i >= first; --i) {
        const int pair = i % lbfgs_memory;
        compute_dot(s.past_steps[pair], s.step, [=](Row &row, int, T sum) {
          row.factor = row.coefficients[pair] = -sum * row.inverse_curvatures[pair];
        });
        add_to_step(s.past_changes[pair]);
      }
      for_each_vector([&s](Row &row, int, int slot, int c) {
        s.step(slot, c) = s.step(slot, c) * row.step_scale;
      });
      for (int i = first; i < pair_count; ++i) {
        const int pair = i % lbfgs_memory;
        compute_dot(s.past_changes[pair], s.step, [=](Row &row, int, T sum) {
          row.factor = -row.coefficients[pair] - sum * row.inverse_curvatures[pair];
        });
        add_to_step(s.past_steps[pair]);
      }
      compute_dot(s.step, s.step, [](Row &row, int, T sum) {
        const T length = T(::sqrt(double(sum)));
        row.factor = length > row.radius ? row.radius / length : T(1);
      });
      for_each_vector(
          [&s](Row &row, int, int slot, int c) { s.step(slot, c) = s.step(slot, c) * row.factor; });
    }
  };
};

} // namespace otflow::OTFLOW_TARGET
