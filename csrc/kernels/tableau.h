// The coefficients of error control: a Runge-Kutta pair and the nodes of the product quadrature.
// docs/kernels.md explains them, and `_ops/tableau.py` holds the same values.
#pragma once

#include "common/platform.h"

namespace otflow::OTFLOW_TARGET {

// Stage 7 of a step is stage 0 of the next, so evaluation 7 n + j is stage j of step n.
constexpr int pair_stage_count = 8, last_stage = pair_stage_count - 1;
constexpr int max_panel_evaluations = last_stage * max_panel_steps + 1;
constexpr int null_rule_count = 4;
constexpr int direction_rule = 2; // the null rule that gives the direction of the local error
constexpr int end_node = 2;       // the node at the end of a panel

// The fifth-order method of Bogacki and Shampine (1996). Jobs hold it as a member, because device
// code cannot index a constant of the host.
template <class T> struct Tableau {
  // Row j weights the velocities in the point of stage j. The last row is the method's weights.
  T coupling[pair_stage_count][pair_stage_count] = {
      {},
      {T(1. / 6)},
      {T(2. / 27), T(4. / 27)},
      {T(183. / 1372), T(-162. / 343), T(1053. / 1372)},
      {T(68. / 297), T(-4. / 11), T(42. / 143), T(1960. / 3861)},
      {T(597. / 22528), T(81. / 352), T(63099. / 585728), T(58653. / 366080), T(4617. / 20480)},
      {T(174197. / 959244), T(-30942. / 79937), T(8152137. / 19744439), T(666106. / 1039181),
       T(-29421. / 29068), T(482048. / 414219)},
      {T(587. / 8064), 0, T(4440339. / 15491840), T(24353. / 124800), T(387. / 44800),
       T(2152. / 5985), T(7267. / 94080)}};
  T offsets[pair_stage_count] = {0, T(1. / 6), T(2. / 9), T(3. / 7), T(2. / 3), T(3. / 4), 1, 1};
  // Orthonormal combinations of the stages. The first two vanish up to order 3, the others up to 4.
  T null_rules[null_rule_count][pair_stage_count] = {
      {T(-0.3373752420864193), 0, T(0.4592064695722598), T(0.3942599696095232),
       T(-0.2838630976435289), T(-0.6018228960650831), T(0.2511194437359971),
       T(0.1184753528772511)},
      {T(-0.2048419020923218), 0, T(0.5617273427737104), T(-0.3577289713419324),
       T(-0.4049589211109319), T(0.4293828792091171), T(-0.2997943522011668),
       T(0.2762139247635252)},
      {T(0.0864006753590294), 0, T(-0.3394410284001735), T(0.4282437529801493),
       T(-0.1482867190615488), T(-0.07069118495258266), T(-0.5551646092739059),
       T(0.5989391133490325)},
      {T(0.04690055136228484), 0, T(-0.2286991986669955), T(0.4178653553495262),
       T(-0.6496770148687837), T(0.4350216202235144), T(0.2715462730794131),
       T(-0.2929575864789595)}};
  // The weight of each rule in the local error of the position, and of the Laplacian's integral.
  T position_rule_weights[null_rule_count] = {T(0.02), T(0.02), T(0.28), T(0.14)};
  T laplacian_rule_weights[null_rule_count] = {T(0.05), T(0.05), T(0.3), T(0.6)};
  // The term that raises cubic Hermite interpolation within a step to order 4.
  T quartic_weights[pair_stage_count] = {T(-1.397445436507941),  0,
                                         T(2.341322593055458),   T(0.4931846509971322),
                                         T(-0.1295758928571371), T(-2.648844333054858),
                                         T(-1.158641581632648),  T(2.5)};
  // Fractions of a panel: a Leja sequence, so that every prefix interpolates stably.
  T nodes[max_panel_nodes] = {0,        T(0.8),   1,        T(0.294), T(0.537), T(0.1),
                              T(0.929), T(0.189), T(0.676), T(0.032), T(0.975), T(0.419),
                              T(0.866), T(0.061), T(0.608), T(0.353), T(0.991)};

  OTFLOW_INLINE T get_weight(int stage) const { return coupling[last_stage][stage]; }
};

} // namespace otflow::OTFLOW_TARGET
