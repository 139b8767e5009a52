"""The positive-pair Markov chain on a finite space, exactly.

Johnson, El Hanchi and Maddison, "Contrastive Learning Can Find an Optimal Basis for Approximately
View-Invariant Functions" (2023). Numbers of definitions and theorems are that paper's.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.spectral.spectrum import NEGLIGIBLE, leading_directions, steady_signs


class FiniteChain:
    """The chain that steps from a view a to a latent z ~ p(z|a), and on to a view a' ~ p(a|z).

    Everything is float64, on the CPU, and computed when first asked for. A view that never occurs
    keeps its index, has zeros in every table, and adds no eigenvalue.

    Args:
        p_z: `[|Z|]` probabilities of the latents.
        p_a_given_z: `[|Z|, |A|]` probabilities of the views. Each row sums to 1.
    """

    def __init__(self, p_z: Any, p_a_given_z: Any) -> None:
        self.p_z = _distributions("p_z", p_z, ndim=1)
        self.p_a_given_z = _distributions("p_a_given_z", p_a_given_z, ndim=2)
        if len(self.p_z) != len(self.p_a_given_z):
            raise InputError(
                f"p_z has {len(self.p_z)} entries and p_a_given_z has {len(self.p_a_given_z)} "
                "rows. Give p_a_given_z as [|Z|, |A|], one row for each latent."
            )
        self.p_a = self.p_z @ self.p_a_given_z
        """`[|A|]`: the marginal of one view."""
        self._occurs = self.p_a > 0
        self._inverse_p_a = torch.where(self._occurs, 1 / self.p_a, 0)

    # Tables

    @cached_property
    def p_positive(self) -> Tensor:
        """`[|A|, |A|]`: p⁺(a₁, a₂) = Σ_z p(z) p(a₁|z) p(a₂|z)."""
        return self.p_a_given_z.T @ (self.p_z[:, None] * self.p_a_given_z)

    @cached_property
    def feature_map(self) -> Tensor:
        """`[|A|, |Z|]`: φ⁺(a)_z = p(a|z) √p(z) / p(a) (Definition 2.1)."""
        return self.p_a_given_z.T * self.p_z.sqrt() * self._inverse_p_a[:, None]

    @cached_property
    def kernel(self) -> Tensor:
        """`[|A|, |A|]`: K⁺(a₁, a₂) = p⁺(a₁, a₂) / (p(a₁) p(a₂)) = φ⁺(a₁) · φ⁺(a₂)."""
        return self.feature_map @ self.feature_map.T

    @cached_property
    def transition_matrix(self) -> Tensor:
        """`[|A|, |A|]`: row a₁ holds p(a₂|a₁)."""
        return self.p_positive * self._inverse_p_a[:, None]

    @cached_property
    def laplacian(self) -> Tensor:
        """`[|A|, |A|]`: L = diag(p(a)) − p⁺, so that g's discrepancy is 2 gᵀLg."""
        return self.p_a.diag() - self.p_positive

    @cached_property
    def communicating_classes(self) -> list[list[int]]:
        """The sets of views that can reach one another. There is one eigenvalue 1 for each."""
        produces = self.p_a_given_z[self.p_z > 0] > 0
        unplaced, classes = self._occurs.clone(), []
        while unplaced.any():
            members = torch.zeros_like(unplaced)
            members[unplaced.nonzero()[0]] = True
            while not (reached := produces[produces[:, members].any(1)].any(0)).equal(members):
                members = reached
            classes.append(members.nonzero()[:, 0].tolist())
            unplaced &= ~members
        return classes

    # The spectrum

    @cached_property
    def eigenvalues(self) -> Tensor:
        """`[components]`, descending from 1: one for each view that occurs."""
        values = torch.zeros(int(self._occurs.sum()), dtype=torch.float64)
        squares = torch.linalg.svdvals(self._without_constant).square()
        values[1 : 1 + len(squares)] = squares.clamp(max=1)  # Only rounding can exceed 1 here.
        values[: len(self.communicating_classes)] = 1
        return values

    @cached_property
    def eigenfunctions(self) -> Tensor:
        """`[|A|, components]`: the f_i, orthonormal under p(a), the constant first."""
        return self.leading_eigenfunctions(len(self.eigenvalues))

    def leading_eigenfunctions(self, d: int) -> Tensor:
        """`[|A|, d]`: the first d of `eigenfunctions`. Up to d = |Z|, it needs no |A|² memory."""
        self._require_dimension(d)
        factor = self._without_constant
        vectors = torch.linalg.svd(factor, full_matrices=d - 1 > min(factor.shape)).Vh[: d - 1].T
        rotated = torch.block_diag(torch.ones(1, 1, dtype=torch.float64), vectors)
        functions = torch.zeros(len(self.p_a), d, dtype=torch.float64)
        functions[self._occurs] = self._reflect(rotated) * self.p_a[self._occurs, None].rsqrt()
        return functions * steady_signs(functions)

    @cached_property
    def _without_constant(self) -> Tensor:
        """B with BᵀB = D^-½ p⁺ D^-½, in a basis of the complement of the constant function.

        Where the eigenvalue 1 repeats, a solver would otherwise return any mix of its functions.
        """
        factor = (self.feature_map * self.p_a.sqrt()[:, None])[self._occurs]
        return self._reflect(factor)[1:].T

    def _reflect(self, columns: Tensor) -> Tensor:
        """Householder's reflection that swaps the first axis with −√p(a)."""
        normal = self.p_a[self._occurs].sqrt()
        normal[0] += 1
        return columns - torch.outer(normal, normal @ columns) * (2 / normal.dot(normal))

    # Functions of views

    def discrepancy(self, functions: Tensor) -> Tensor:
        """E_p⁺[(g(a₁) − g(a₂))²] for a function `[|A|]`, or for each column of `[|A|, n]`."""
        g = torch.as_tensor(functions, dtype=torch.float64)
        return 2 * (self.p_a @ g.square() - self.p_z @ (self.p_a_given_z @ g).square())

    def worst_discrepancy(self, d: int) -> float:
        """2(1 − λ_d): the largest discrepancy of a unit-norm function in span(f₁ … f_d).

        No d-dimensional space has a smaller one (Theorem 4.1, Eq. 5).
        """
        self._require_dimension(d)
        return 2 * (1 - float(self.eigenvalues[d - 1]))

    def minimax_error(self, d: int, epsilon: float) -> float:
        """ε / (2(1 − λ_{d+1})): the largest squared error of span(f₁ … f_d) on a target whose
        discrepancy is at most ε.

        No d-dimensional space has a smaller one (Theorem 4.1, Eq. 6). It is infinite while d is
        under the number of communicating classes, and 0 once the span holds every function.
        """
        require_at_least(0, d=d, epsilon=epsilon)
        if d >= len(self.eigenvalues):
            return 0.0
        gap = self.worst_discrepancy(d + 1)
        return epsilon / gap if gap > 0 else math.inf

    def worst_target(self, d: int, epsilon: float) -> Tensor:
        """`[|A|]`: the multiple of f_{d+1} that has discrepancy ε, and attains `minimax_error`."""
        error = self.minimax_error(d, epsilon)
        if math.isinf(error) or d >= len(self.eigenvalues):
            raise InputError(
                f"There is no worst target for d = {d}: the error is {error}. Choose d from "
                f"{len(self.communicating_classes)} to {len(self.eigenvalues) - 1}."
            )
        return math.sqrt(error) * self.leading_eigenfunctions(d + 1)[:, d]

    def risk_bound(
        self, d: int, epsilon: float, num_samples: int, radius: float, best_norm: float
    ) -> float:
        """Proposition 4.2: 2dR/√n + √d (‖β*‖ − R)₊ + √(ε / (2(1 − λ_{d+1}))).

        It bounds the expected excess absolute loss of a linear predictor on f₁ … f_d.

        Args:
            d: The number of eigenfunctions.
            epsilon: The largest discrepancy that the Bayes predictor may have.
            num_samples: n, the number of labelled examples.
            radius: R, the largest norm that the fitted weights may have.
            best_norm: ‖β*‖, the norm of the Bayes predictor's first d coefficients.
        """
        require_at_least(1, d=d, num_samples=num_samples)
        require_at_least(0, radius=radius, best_norm=best_norm)
        estimation = 2 * d * radius / math.sqrt(num_samples)
        constraint = math.sqrt(d) * max(best_norm - radius, 0)
        return estimation + constraint + math.sqrt(self.minimax_error(d, epsilon))

    # Distribution shift: targets are smooth on this chain's pairs, and errors count under q(a).

    def shifted_error(self, functions: Tensor, q_a: Any, epsilon: float) -> float:
        """(ε/2) ‖(I − Π) D_q^½ L^-½‖²: the largest squared error under q of a span of functions,
        on a target whose discrepancy is at most ε.

        It is infinite unless the span holds the indicator of each communicating class.

        Args:
            functions: `[|A|, d]` values of the functions.
            q_a: `[|A|]` probabilities of the views after the shift.
            epsilon: The largest discrepancy of a target, on this chain's pairs.
        """
        require_at_least(0, epsilon=epsilon)
        root = self._shifted(q_a).sqrt()[:, None]
        functions = torch.as_tensor(functions, dtype=torch.float64)
        if functions.ndim != 2 or len(functions) != len(root):
            raise InputError(f"functions must be [{len(root)}, d], not {list(functions.shape)}.")
        span = torch.nn.functional.normalize(root * functions, dim=0, eps=1e-150)
        residuals = root * self.eigenfunctions
        residuals = residuals - span @ (torch.linalg.pinv(span, rtol=NEGLIGIBLE) @ residuals)
        classes = len(self.communicating_classes)
        if residuals[:, :classes].square().sum() > NEGLIGIBLE:  # These have no discrepancy at all.
            return math.inf
        scaled = residuals[:, classes:] * (1 - self.eigenvalues[classes:]).rsqrt()
        return epsilon / 2 * float(torch.linalg.matrix_norm(scaled, 2)) ** 2

    def shifted_error_bound(self, d: int, q_a: Any, epsilon: float) -> float:
        """max(q/p) · ε / (2(1 − λ_{d+1})): at least the `shifted_error` of f₁ … f_d."""
        largest_ratio = float((self._shifted(q_a) * self._inverse_p_a).max())
        return largest_ratio * self.minimax_error(d, epsilon)

    def minimax_basis(self, d: int, q_a: Any) -> Tensor:
        """`[|A|, d]`: the span with the least `shifted_error`, orthonormal under q.

        It solves L g = μ D_q g for the d smallest μ, the constant first, and its error is
        ε / (2 μ_{d+1}). With q = p, it is the leading eigenfunctions.
        """
        q = self._shifted(q_a)
        if not 1 <= d <= (most := int((q > 0).sum())):
            raise InputError(f"d must be from 1 to {most}, the views that q_a has, but it is {d}.")
        # q may be 0 somewhere, so solve Cov_q g = (L + D_q) g / (1 + μ) for its largest values.
        scale = (self.p_a + q).rsqrt().nan_to_num(posinf=0)[:, None]
        sizes, directions = leading_directions(scale * (self.laplacian + q.diag()) * scale.T)
        white = scale * directions * sizes.rsqrt()
        values, vectors = torch.linalg.eigh(white.T @ (q.diag() - q.outer(q)) @ white)
        varying = white @ (vectors * values.rsqrt()).flip(1)[:, : d - 1]
        functions = torch.cat([self._occurs[:, None].double(), varying], dim=1)
        return functions * steady_signs(functions)

    def _shifted(self, q_a: Any) -> Tensor:
        q = _distributions("q_a", q_a, ndim=1)
        if q.shape != self.p_a.shape or q[~self._occurs].any():
            raise InputError(
                f"q_a must have one probability for each of the {len(self.p_a)} views, and 0 for "
                "a view that never occurs in this chain, since its pairs say nothing of that one."
            )
        return q

    def _require_dimension(self, d: int) -> None:
        if not 1 <= d <= (most := len(self.eigenvalues)):
            raise InputError(f"d must be from 1 to {most}, the number of views, but it is {d}.")


def _distributions(argument: str, values: Any, ndim: int) -> Tensor:
    """`values` in float64, with each row renormalised to remove float32 rounding."""
    try:
        table = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must be an array of numbers ({error}).") from error
    if table.ndim != ndim or table.numel() == 0:
        shape = {"p_z": "[|Z|]", "q_a": "[|A|]"}.get(argument, "[|Z|, |A|]")
        raise InputError(f"{argument} must have shape {shape}, but it has {list(table.shape)}.")
    if not (table.isfinite() & (table >= 0)).all():
        raise InputError(f"{argument} holds a negative, infinite or NaN value. Give probabilities.")
    sums = table.sum(-1, keepdim=True)
    worst = sums.flatten()[(sums - 1).abs().argmax()]
    if abs(worst - 1) > 1e-5:
        what = argument if ndim == 1 else f"Each row of {argument}"
        raise InputError(f"{what} must sum to 1, but a sum is {worst:.6g}. Divide by the sum.")
    return table / sums
