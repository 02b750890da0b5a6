"""A quadratic term whose coefficients are polynomials in time.

A `Potential`'s own quadratic term is constant, so each direction in which the density expands at a
varying rate would need a hidden unit. Under diffusion or congestion, that is every direction.
"""

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor, nn

from otflow_ext._utils.torch_compat import multiply_matrices

DEGREE = 5


class TimeQuadratic(nn.Module):
    """q(y, τ) = Σₖ Pₖ(2τ / duration) (½ yᵀMₖy + bₖᵀy + cₖ), over k from 1 to `DEGREE`.

    Pₖ is Legendre's polynomial. `matrices` stacks the Mₖ, so that SOAP preconditions them jointly.
    The cₖ, in `offsets`, do not affect the gradient in y, and are fitted after training.
    Positions have shape (..., d), and the shape of `tau` broadcasts to (...).
    """

    def __init__(self, features: int, duration: float) -> None:
        super().__init__()
        self.features, self.duration = features, duration
        self.matrices = nn.Parameter(torch.zeros(DEGREE * features, features))
        self.vectors = nn.Parameter(torch.zeros(DEGREE, features))
        self.offsets: Tensor = nn.Buffer(torch.zeros(DEGREE))
        # Row j has the coefficient of the jth power in each Pₖ. float32 holds them exactly.
        polynomials = [legendre.leg2poly(row) for row in np.eye(DEGREE + 1)[1:]]
        table = np.stack([np.pad(p, (0, DEGREE + 1 - len(p))) for p in polynomials], 1)
        self.monomials: Tensor = nn.Buffer(torch.from_numpy(table).float(), persistent=False)

    def evaluate_basis(self, tau: Tensor, differentiate: bool = False) -> Tensor:
        """Return each Pₖ at `tau`, or its derivative in τ, of shape (..., DEGREE)."""
        exponents = torch.arange(DEGREE + 1, dtype=tau.dtype, device=tau.device)
        powers = (tau[..., None] * (2 / self.duration)) ** exponents
        if not differentiate:
            return multiply_matrices(powers, self.monomials)
        slopes = powers[..., :-1] * exponents[1:] * (2 / self.duration)
        return multiply_matrices(slopes, self.monomials[1:])

    def get_symmetric_matrices(self) -> Tensor:
        """Return the Mₖ, of shape (DEGREE, d, d)."""
        matrices = self.matrices.unflatten(0, (DEGREE, -1))
        return (matrices + matrices.mT) / 2

    def forward(self, y: Tensor, tau: Tensor, differentiate: bool = False) -> Tensor:
        """Return q, or its derivative in τ."""
        basis = self.evaluate_basis(tau, differentiate)
        slope = self._apply_matrices(y, basis) / 2 + multiply_matrices(basis, self.vectors)
        return (slope * y).sum(-1) + multiply_matrices(basis, self.offsets)

    def compute_derivatives(self, y: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of q in y, and its Laplacian, which has the shape of `tau`."""
        basis = self.evaluate_basis(tau)
        traces = self.matrices.unflatten(0, (DEGREE, -1)).diagonal(0, 1, 2).sum(1)
        gradient = self._apply_matrices(y, basis) + multiply_matrices(basis, self.vectors)
        return gradient, multiply_matrices(basis, traces)

    @torch.no_grad()
    def fit_offsets(self, tau: Tensor, values: Tensor, differentiate: bool = False) -> Tensor:
        """Add the polynomial that fits `values` at `tau`, or whose derivative in τ does.

        Returns its constant term, which q cannot hold. With `differentiate`, that term makes the
        polynomial zero at the final time.
        """
        basis = self.evaluate_basis(tau, differentiate)
        if not differentiate:
            basis = torch.cat([basis, torch.ones_like(basis[:, :1])], 1)
        coefficients = (torch.linalg.pinv(basis.double()) @ values.double()).to(basis)
        self.offsets += coefficients[:DEGREE]
        return -coefficients.sum() if differentiate else coefficients[DEGREE]  # Pₖ(1) = 1

    def _apply_matrices(self, y: Tensor, basis: Tensor) -> Tensor:
        """Return Σₖ basisₖ Mₖ y."""
        matrices = self.get_symmetric_matrices()
        if basis.ndim == 1:
            return multiply_matrices(y, multiply_matrices(matrices.permute(1, 2, 0), basis))
        products = (basis[..., None] * y[..., None, :]).flatten(-2)
        return multiply_matrices(products, matrices.flatten(0, 1))
