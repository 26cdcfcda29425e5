"""Cross-entropy through the output head, a few rows at a time, so the full logits never exist.

The gradients are made in the same pass as the loss, while the logits are still at hand.
Second derivatives compute the logits again, also a few rows at a time.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import handle_torch_function, has_torch_function

from .products import times_transpose
from .threads import core_count, map_over_cores

# How many logits exist at a time, on the route that takes whole rows.
CPU_LOGITS = 2**22
GPU_LOGITS = 2**27
# The size of a tile on the CPU, which stays in a core's own cache.
WORDS = 1024
TILE_BYTES = 2**20
ALIGNMENT = 64  # of the vocabulary; an odd size would keep a GPU off its fast kernels
LOG2_E = math.log2(math.e)
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
Gradients = tuple[Tensor, Tensor, Tensor]  # each row's loss, and the sum's gradients


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """cross_entropy(hidden @ weight.T, targets), without the full logits. No row is ignored.

    Its higher derivatives, by `create_graph=True`, are those of that formula too.
    """
    if has_torch_function((hidden, weight)):  # so that a probe of the model can see this call
        arguments = (hidden, weight, targets)
        loss: Tensor = handle_torch_function(head_loss, arguments, *arguments)
        return loss
    return _HeadLoss.apply(hidden, weight, targets)


@torch.no_grad()
def head_scores(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[2, rows]: each row's loss, and whether its likeliest token was the target."""
    dtype = _product_dtype(weight)
    size = _rows_at_a_time(weight)
    hidden = hidden.to(dtype)
    weight = weight.to(dtype)
    scores = []
    for rows, wanted in zip(hidden.split(size), targets[:, None].split(size), strict=True):
        logits = times_transpose(rows, weight).float()  # [rows, vocabulary]
        top = logits.amax(1, keepdim=True)
        chosen = logits.gather(1, wanted)
        is_right = _is_likeliest(logits, wanted, ties_for_top=chosen == top)
        # In place, and in base 2, whose exponential is quicker.
        log_sum = logits.sub_(top).mul_(LOG2_E).exp2_().sum(1, keepdim=True).log_()
        scores.append(torch.cat([log_sum + top - chosen, is_right], dim=1))
    return torch.cat(scores).T


def _is_likeliest(logits: Tensor, wanted: Tensor, ties_for_top: Tensor) -> Tensor:
    """[rows, 1]: whether argmax gives the wanted token, which must at least tie for the top."""
    if not logits.is_cpu:
        return ties_for_top & (logits.argmax(1, keepdim=True) == wanted)
    # On the CPU argmax is slow, so it is asked only of the rows where there may be a tie to break.
    is_right = ties_for_top.clone()
    leading = ties_for_top[:, 0].nonzero()[:, 0]
    if len(leading) > 0:
        likeliest = torch.from_numpy(logits[leading].numpy().argmax(1))
        is_right[leading] = likeliest[:, None] == wanted[leading]
    return is_right


class _HeadLoss(torch.autograd.Function):
    """Cross-entropy of the output head, with its gradients made in the same pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        dtype = _product_dtype(weight)
        with torch.autocast(hidden.device.type, enabled=False):
            arguments = (hidden.detach().to(weight.dtype), weight.detach(), targets, dtype)
            found = None
            if hidden.is_cpu and len(weight) > 2 * WORDS:
                found = _by_tiles(*arguments)
            losses, of_hidden, of_weight = found or _by_rows(*arguments)
        ctx.save_for_backward(hidden, weight, targets, of_hidden, of_weight)
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, targets, of_hidden, of_weight = ctx.saved_tensors
        scale = outer / len(of_hidden)
        if torch.is_grad_enabled():  # by create_graph=True
            of_hidden, of_weight = _HeadGradients.apply(
                hidden, weight, targets, of_hidden, of_weight
            )
        elif not torch._C._autograd._get_current_graph_task_keep_graph():
            return of_hidden.mul_(scale), of_weight.mul_(scale), None  # their last use
        return of_hidden * scale, of_weight * scale, None


class _HeadGradients(torch.autograd.Function):
    """Tells autograd how the gradients of the summed loss depend on `hidden` and `weight`.

    With logits Z = H W^T and errors E = softmax(Z) - targets, the gradients are E W and E^T H.
    A Hessian is symmetric, so the backward pass is their derivative along a direction (dH, dW).
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        of_hidden: Tensor,
        of_weight: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, targets)
        return of_hidden.detach(), of_weight.detach()

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor, d_weight: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        size = _rows_at_a_time(weight)
        parts = zip(
            hidden.to(weight.dtype).split(size),
            d_hidden.split(size),
            targets[:, None].split(size),
            strict=True,
        )
        of_hidden = []
        of_weight = torch.zeros_like(weight)
        with torch.autocast(weight.device.type, enabled=False):
            for rows, d_rows, wanted in parts:
                # Each of these four is [rows, vocabulary].
                shares = (rows @ weight.T).softmax(1)
                errors = shares.scatter(1, wanted, shares.gather(1, wanted) - 1)
                d_logits = d_rows @ weight.T + rows @ d_weight.T
                d_errors = shares * (d_logits - (shares * d_logits).sum(1, keepdim=True))
                of_hidden.append(d_errors @ weight + errors @ d_weight)
                of_weight = of_weight + d_errors.T @ rows + errors.T @ d_rows
        return torch.cat(of_hidden), of_weight, None, None, None


def _product_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def _rows_at_a_time(weight: Tensor) -> int:
    rows = max(1, (CPU_LOGITS if weight.is_cpu else GPU_LOGITS) // len(weight))
    return 2 ** int(math.log2(rows))


def _less_targets(
    hidden: Tensor, weight: Tensor, targets: Tensor, of_hidden: Tensor, of_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """From the gradients of the log-sum-exp to those of the loss."""
    return of_hidden - weight[targets], of_weight.index_add_(0, targets, hidden, alpha=-1)


def _by_rows(hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Gradients:
    """The route for any device: the logits of a few whole rows at a time."""
    size = _rows_at_a_time(weight)
    count = len(weight)
    words = pad(weight.to(dtype), (0, 0, 0, -count % ALIGNMENT))
    losses = []
    of_hidden = []
    of_weight = weight.new_zeros(words.shape)
    for rows, wanted in zip(hidden.to(dtype).split(size), targets.split(size), strict=True):
        logits = times_transpose(rows, words)
        logits[:, count:].fill_(-math.inf)  # the padding gets no share
        shares = logits.softmax(1)
        # The target's own share may have underflowed; the largest cannot.
        top, leader = shares.max(1)
        leading, chosen = logits.gather(1, torch.stack([leader, wanted], 1)).to(weight.dtype).T
        losses.append(leading - chosen - top.to(weight.dtype).log())
        of_hidden.append(shares @ words)
        of_weight += shares.T @ rows
    gradients = _less_targets(hidden, weight, targets, torch.cat(of_hidden), of_weight[:count])
    return torch.cat(losses), *gradients


def _by_tiles(
    hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype
) -> Gradients | None:
    """Each core takes a share of the vocabulary. None if an exponential has overflowed.

    Logits are taken relative to the target's, not to the largest. That is known beforehand, so a
    tile is exponentiated as soon as it is made, and the loss is just the log of the sum.
    """
    cores = core_count()
    of_weight = torch.zeros_like(weight)
    size = TILE_BYTES // (WORDS * dtype.itemsize)
    kind = _InPlaceTile if dtype == weight.dtype and not _HAS_AVX512 else _Tile
    pieces = zip(weight.to(dtype).split(WORDS), of_weight.split(WORDS), strict=True)
    tiles = [kind(words, gradient) for words, gradient in pieces]
    shares = [tiles[core::cores] for core in range(min(cores, len(tiles)))]
    shifts = (hidden * weight[targets]).sum(1) * -LOG2_E

    sums = []
    of_hidden = []
    for rows, shift in zip(hidden.split(size), shifts.to(dtype).split(size), strict=True):
        scaled = (rows * LOG2_E).to(dtype)

        def exponentiate(share: Any, scaled: Tensor = scaled, shift: Tensor = shift) -> Any:
            total = weight.new_zeros(len(scaled))
            mixed = weight.new_zeros(scaled.shape[::-1])  # [width, rows]
            for tile in share:
                total += tile.exponentiate(scaled, shift, mixed).sum(0)
            return total, mixed

        totals, mixtures = zip(*map_over_cores(exponentiate, shares), strict=True)
        total = torch.stack(totals).sum(0)
        if not total.max() < 1e30:
            return None
        normalised = (rows / total[:, None]).T.to(dtype).contiguous()

        def accumulate(share: Any, normalised: Tensor = normalised) -> None:
            for tile in share:
                tile.accumulate(normalised)

        map_over_cores(accumulate, shares)
        sums.append(total)
        of_hidden.append((torch.stack(mixtures).sum(0) / total).T)
    # The shift was rounded to `dtype`; this takes the rounding out of the loss again.
    losses = torch.cat(sums).log() + (shifts - shifts.to(dtype)) / LOG2_E
    return losses, *_less_targets(hidden, weight, targets, torch.cat(of_hidden), of_weight)


class _Tile:
    """Some words of the vocabulary, with their gradient and the exponentials of their logits."""

    def __init__(self, words: Tensor, gradient: Tensor) -> None:
        self.words = words
        self.gradient = gradient
        self.powers = words.new_empty(0)

    def exponentiate(self, rows: Tensor, shift: Tensor, mixed: Tensor) -> Tensor:
        """Gives [words, rows], and adds the words that it weights to `mixed`, [width, rows]."""
        self.powers = times_transpose(self.words, rows, shift).exp2_()
        mixed += times_transpose(self._transposed, self.powers.T)
        return self.powers

    def accumulate(self, normalised: Tensor) -> None:
        self.gradient += times_transpose(self.powers, normalised)
        del self.powers

    @functools.cached_property
    def _transposed(self) -> Tensor:
        return self.words.T.contiguous()


class _InPlaceTile(_Tile):
    """The same by BLAS, with no copies. Without AVX-512 that is a quarter faster than oneDNN."""

    def exponentiate(self, rows: Tensor, shift: Tensor, mixed: Tensor) -> Tensor:
        self.powers.resize_(len(self.words), len(rows))
        torch.addmm(shift, self.words, rows.T, out=self.powers).exp2_()
        mixed.addmm_(self.words.T, self.powers)
        return self.powers

    def accumulate(self, normalised: Tensor) -> None:
        self.gradient.addmm_(self.powers, normalised.T)
