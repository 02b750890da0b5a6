// The product quadrature of the Laplacian in adaptive_path.h. See "Error control" in
// docs/kernels.md.
#pragma once

#include "kernels/adaptive_round.h"

namespace otflow::OTFLOW_TARGET {

// Sets `laplacians[stage]` from the factors at the evaluator's points and S at the start of the
// panel, without Q's term, and stores the factors. A `stage` of `pair_stage_count` is the probe.
template <class T>
OTFLOW_NOINLINE void estimate_laplacian(const AdaptiveRound<T> &round, int stage) {
  const Sizes<T> &sizes = round.evaluator.weights.sizes;
  for (int layer = 0; layer < sizes.layer_count; ++layer) {
    const int offset = sizes.get_factor_offset(layer);
    round.reduce_rows(
        sizes.hidden_width,
        [get_factor = round.make_factor_reader(layer), layer, stage, offset,
         is_stored = layer && stage < pair_stage_count, grids = round.tiles.grids,
         factors = round.tiles.factors,
         squared_norms = layer
                             ? round.scratch.differences[0].slice(0, offset)
                             : round.evaluator.tiles.input_squared_norms](int r, int slot, int c) {
          const Vector<T> factor = get_factor(r, c);
          if (is_stored)
            factors[last_stage * grids[slot].step_count + stage](slot, offset + c) = factor;
          return factor * squared_norms(layer ? slot : r, c);
        },
        [=, controls = round.scratch.controls](int slot, T sum) {
          T &laplacian = controls[slot].laplacians[stage];
          laplacian = layer ? laplacian + sum : sum;
        });
  }
}

// Sets divided difference `node` from the squared norms that the evaluator has just computed.
template <class T>
OTFLOW_NOINLINE void update_differences(const AdaptiveRound<T> &round, int node) {
  const Sizes<T> &sizes = round.evaluator.weights.sizes;
  for (int layer = 1; layer < sizes.layer_count; ++layer)
    round.for_each_vector(
        sizes.hidden_width, [node, offset = sizes.get_factor_offset(layer),
                             squared_norms = round.scratch.jacobian.squared_norms[layer - 1],
                             reciprocals = round.tiles.node_reciprocals,
                             differences = round.scratch.differences](int r, int slot, int c) {
          Vector<T> value = squared_norms(r, c);
          for (int i = 0; i < node; ++i)
            value = (value - differences[i](slot, offset + c)) * (reciprocals[i] / 4);
          differences[node](slot, offset + c) = value;
        });
}

// Provides the moments of term `node` + 1 at index `node % moment_group_size`. Each term multiplies
// the stages' weights by a factor of the Newton basis, whose 4 keeps the basis near 1 in magnitude.
template <class T> OTFLOW_NOINLINE void advance_moments(const AdaptiveRound<T> &round, int node) {
  if (node % moment_group_size)
    return;
  round.for_each_vector(
      max_panel_evaluations - 1,
      [node, roots = round.tableau.nodes, stage_weights = round.tiles.stage_weights,
       moment_weights = round.scratch.moment_weights,
       fractions = round.tiles.stage_fractions](int, int slot, int c) {
        Vector<T> weight = stage_weights(slot, c);
        OTFLOW_UNROLL for (int i = 0; i < moment_group_size; ++i) {
          weight = weight * (fractions(slot, c) - roots[min(node + i, max_panel_nodes - 1)]) * T(4);
          moment_weights[i](slot, c) = weight;
        }
        stage_weights(slot, c) = weight;
      });
  round.template compute_moments<moment_group_size>(round.scratch.moments,
                                                    round.scratch.moment_weights);
}

// Applies the null rules to each unit's factor in each step, times S at the end of the panel.
template <class T> OTFLOW_NOINLINE void check_laplacian_error(const AdaptiveRound<T> &round) {
  const Tableau<T> &tableau = round.tableau;
  round.reduce_rows(
      round.evaluator.weights.sizes.get_factor_width(),
      [&, differences = round.scratch.differences, factors = round.tiles.factors,
       grids = round.tiles.grids](int, int slot, int c) {
        Vector<T> end_value{}, total{};
        for (int node = end_node; node >= 0; --node)
          end_value = end_value * (4 * (1 - tableau.nodes[node])) + differences[node](slot, c);
        for (int step = 0; step < grids[slot].step_count; ++step) {
          OTFLOW_UNROLL for (int rule = 0; rule < null_rule_count; ++rule) {
            Vector<T> sum = factors[last_stage * step](slot, c) * tableau.null_rules[rule][0];
            OTFLOW_UNROLL for (int j = 2; j < pair_stage_count; ++j) sum +=
                factors[last_stage * step + j](slot, c) * tableau.null_rules[rule][j];
            total +=
                square(sum * (tableau.laplacian_rule_weights[rule] * grids[slot].step_sizes[step]));
          }
        }
        return total * square(end_value);
      },
      [&](int slot, T sum) {
        round.scratch.controls[slot].check_laplacian_error(round.settings, sum);
      });
}

// Adds the panel's term norm to each row's, with the larger of S at nodes 0 and 1, and ends the
// rows for which float16 traces are too imprecise.
template <class T> OTFLOW_NOINLINE void check_trace_rounding(const AdaptiveRound<T> &round) {
  const Sizes<T> &sizes = round.evaluator.weights.sizes;
  round.reduce_rows(
      sizes.get_factor_width(),
      [&tableau = round.tableau, differences = round.scratch.differences,
       factors = round.tiles.factors, grids = round.tiles.grids](int, int slot, int c) {
        Vector<T> moment{};
        for (int step = 0; step < grids[slot].step_count; ++step)
          for (int j = 0; j < last_stage; j += j ? 1 : 2) // Stage 1 has no weight.
            moment += abs(factors[last_stage * step + j](slot, c) *
                          (grids[slot].step_sizes[step] * tableau.get_weight(j)));
        const Vector<T> change = differences[1](slot, c) * (4 * tableau.nodes[1]);
        return square(moment * (differences[0](slot, c) + (change + abs(change)) / T(2)));
      },
      [&](int slot, T sum) {
        RowControl<T> &control = round.scratch.controls[slot];
        if ((control.term_norm += sqrt(double(sum))) > sizes.max_half_term_norm)
          control.status = RowStatus::needs_split_traces;
      });
}

// Adds nodes until the interpolation of S converges, and corrects `logdet` by each node's term.
template <class T> OTFLOW_NOINLINE void integrate_laplacian(const AdaptiveRound<T> &round) {
  RowControl<T> *controls = round.scratch.controls;
  PanelGrid<T> *grids = round.tiles.grids;
  const int width = round.evaluator.weights.sizes.get_factor_width();
  // A pass that has failed continues only to measure its error.
  const auto needs_node = [=](int slot) {
    return controls[slot].status == RowStatus::integrating && !controls[slot].has_pass_failed() &&
           !grids[slot].node_count;
  };
  for (int node = 1; round.select_rows(needs_node); ++node) {
    if (node == 1) {
      round.set_stage_weights();
      advance_moments(round, 0);
    }
    round.load_context();
    round.evaluate_node(node);
    round.evaluator.propagate_jacobian(round.scratch.jacobian, {});
    update_differences(round, node);
    if constexpr (has_tensor_cores)
      if (node == 1 && !round.evaluator.weights.sizes.has_split_traces)
        check_trace_rounding(round);
    const Tile<T> last = round.scratch.differences[node],
                  previous = round.scratch.differences[node - 1];
    const Tile<T> moments = round.scratch.moments[(node - 1) % moment_group_size],
                  next_moments = round.scratch.moments[node % moment_group_size];
    const auto get_term = [=](int, int slot, int c) { return last(slot, c) * moments(slot, c); };
    const auto get_next_term = [=](int, int slot, int c) {
      return last(slot, c) * next_moments(slot, c);
    };
    const auto get_skipped_term = [=](int, int slot, int c) {
      return previous(slot, c) * next_moments(slot, c);
    };
    round.reduce_rows(width, get_term,
                      [=](int slot, T sum) { controls[slot].logdet -= controls[slot].term = sum; });
    if (node == end_node)
      check_laplacian_error(round);
    if (node + 1 < RowControl<T>::min_node_count) {
      advance_moments(round, node);
      continue;
    }
    round.measure_sum(width, &Measurements<T>::term_squared_norm,
                      [=](int r, int slot, int c) { return square(get_term(r, slot, c)); });
    // The next term has these moments, and a divided difference like the last two.
    advance_moments(round, node);
    round.measure_sum(width, &Measurements<T>::next_term, get_next_term);
    round.measure_sum(width, &Measurements<T>::skipped_term, get_skipped_term);
    round.reduce_rows(
        width,
        [=](int r, int slot, int c) {
          return square(get_next_term(r, slot, c)) +
                 square(get_skipped_term(r, slot, c) * T(RowControl<T>::previous_term_weight));
        },
        [&](int slot, T sum) {
          if (controls[slot].check_quadrature(round.settings, grids[slot].ticks[0], node + 1, sum))
            grids[slot].node_count = node + 1;
        });
  }
}

} // namespace otflow::OTFLOW_TARGET
