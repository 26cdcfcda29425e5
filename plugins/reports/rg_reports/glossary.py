"""What the terms on a page mean. terms.js shows each meaning wherever its term appears."""

import attrs


@attrs.frozen
class Term:
    """A term, and the other ways in which a page writes it.

    Letter case does not count, and a space, a hyphen and an underscore are alike.
    """

    name: str
    meaning: str
    words: tuple[str, ...] = ()  # other spellings, which count anywhere
    headings: tuple[str, ...] = ()  # everyday words, which count only as a column's whole heading


_SPECTRA = (
    Term(
        "spectrum",
        "A matrix stretches some directions more than others. The amounts are its singular "
        "values, and their squares are its spectrum.",
        words=("spectra", "singular values"),
    ),
    Term("weight-esd", "The spectrum of the weights. ESD stands for empirical spectral density."),
    Term("update-esd", "The spectrum of the change in the weights from one step to a later one."),
    Term("gradient-esd", "The spectrum of the gradient."),
    Term("momentum-esd", "The spectrum of the optimizer's momentum."),
    Term("activation-esd", "The spectrum of a layer's inputs."),
    Term(
        "flow",
        "The map that turns the earlier weights into the later ones. Its spectrum says how far "
        "training stretched or shrank each direction.",
        words=("flows", "log-flow", "relative-flow", "core-flow"),
    ),
    Term(
        "grassmann-angles",
        "The squared angles through which training turned the space of a matrix's rows.",
        words=("largest angle",),
    ),
    Term(
        "Hessian",
        "The second derivatives of the loss. The Gauss-Newton matrix is the part of it that "
        "leaves out the curvature of the model's outputs.",
        words=("gauss-newton",),
    ),
    Term("sharpness", "The top eigenvalue: the loss's curvature along its most curved direction."),
    Term(
        "edge of stability",
        "The sharpness above which the optimizer's steps overshoot and grow. For gradient descent "
        "it is 2 over the learning rate.",
    ),
    Term("least eigenvalue", "If it is negative, the loss curves downwards in some direction."),
    Term(
        "Hessian's trace",
        "The sum of all eigenvalues, estimated from random directions.",
        headings=("trace",),
    ),
    Term("block", "One of a model's repeated layers, counted from 0.", words=("blocks", "depth")),
    Term(
        "layer type",
        "A matrix's name within its block, such as q_proj. It is the same in every block.",
        words=("layer types",),
        headings=("type",),
    ),
)

_TAILS = (
    Term(
        "tail",
        "The largest values of a spectrum. A tail is heavy if they reach far beyond the rest. A "
        "fitted tail is long if it has at least 50 values and spans a factor of ten. A short one "
        "is no evidence of a power law.",
        words=("tails",),
        headings=("short", "short tails"),
    ),
    Term(
        "alpha",
        "The exponent of the power law that fits a tail best: the density falls as x to the power "
        "of minus alpha. Lower is heavier. It also depends on the matrix's shape.",
        words=("alphas", "power law"),
    ),
    Term(
        "tail excess",
        "How much heavier the tail is than that of a copy with random signs. Noise has 0. It is "
        "measured on square submatrices of one size, so layers of any shape can be compared.",
    ),
    Term(
        "Hill exponent",
        "A steadier estimate of alpha, from the largest quarter of the values. Lower is heavier.",
        words=("Hill",),
    ),
    Term("tail size", "How many of the spectrum's values the power law was fitted to."),
    Term("decades", "How many factors of ten the fitted tail spans."),
    Term(
        "KS distance",
        "The largest gap between the tail's cumulative distribution and the fitted law's, after "
        "Kolmogorov and Smirnov. A perfect fit has 0.",
        words=("KS",),
    ),
    Term(
        "at-bound",
        "The best fit lies outside the range of alpha that the fitter allows, so the best fit "
        "within that range is shown. The bound hits count the steps at which this happened.",
        words=("bound hits",),
    ),
    Term(
        "early and late",
        "The median in the first third of the blocks, and in the last third.",
        headings=("early", "late"),
    ),
    Term(
        "ERG gap",
        "Count the largest normalised eigenvalues whose product is about 1, and subtract the tail "
        "size. WeightWatcher's theory expects 0 for an ideally trained layer.",
    ),
    Term(
        "traps",
        "Values that stay above the edge of noise when the matrix's entries are shuffled. They "
        "point to a few unusually large entries.",
    ),
)

_NULLS = (
    Term(
        "null",
        "A copy of the matrix with its structure taken out, which shows what chance alone gives.",
        words=("nulls",),
    ),
    Term("random-signs", "A null in which each entry keeps its size, and gets a random sign."),
    Term("rotated-update", "A flow's null: a step of the same size, in random directions."),
    Term(
        "distance from the null",
        "The mean absolute log ratio of a spectrum's values to its null's, rank by rank. At 0.2, "
        "they are about a factor of 1.22 apart.",
        words=("distance from null", "spectrum effect"),
        headings=("effect",),
    ),
    Term(
        "verdict",
        "The result of a test against the null, either of the tail's exponent or of the whole "
        "spectrum's shape and scale. Most trained matrices differ from their nulls, which is no "
        "fault. The verdict same-as-null means no evidence of a difference, and inconclusive "
        "means that the test was too weak to tell.",
        words=("verdicts", "differs-from-null", "same-as-null", "shape and scale"),
        headings=("exponent", "exponent differs", "shape differs"),
    ),
    Term(
        "q-value",
        "The share of false discoveries to expect among the matrices that differ from their nulls "
        "at least this clearly. A spectrum differs if it is under 0.01.",
        headings=("q", "q, exponent", "q, shape"),
    ),
    Term("scale ratio", "A spectrum's typical value, over its null's.", headings=("scale",)),
    Term("below-precision", "The change is too small to tell from the rounding of the weights."),
    Term("rank-deficient", "The matrix does not have the full rank that this spectrum needs."),
    Term("unconverged", "The search for the largest eigenvalues ran out of steps."),
    Term("non-finite", "It holds a value that is infinite or not a number."),
)

_SIZES = (
    Term("norm", "The root of the sum of a matrix's squared entries: its Frobenius norm."),
    Term("spectral norm", "The largest singular value: the most that a matrix stretches a vector."),
    Term(
        "stable rank",
        "The squared norm over the squared spectral norm: roughly, how many directions a matrix "
        "uses. It is near 1 if a single direction dominates.",
    ),
    Term(
        "effective rank",
        "The exponential of the entropy of the singular values. It is r for r equal ones.",
    ),
    Term(
        "peers",
        "The matrices of one type and shape in this model. A matrix is unusual if its norm, "
        "spectral norm or stable rank is far from their median. The table gives the ratio.",
        headings=("unusual",),
    ),
    Term("gradient norm", "The norm of the gradient.", words=("grad norm",)),
    Term("update ratio", "The norm of a step's change to the weights, over that of the weights."),
    Term(
        "relative update",
        "How far the weights moved: the norm of their change, over that of the earlier weights.",
        words=("norm of the update over that of the weights",),
        headings=("moved",),
    ),
    Term(
        "rank_90",
        "The fewest directions that hold 90% of a change's squared norm. If it is far under the "
        "matrix's size, the change is of low rank.",
        words=("rank that holds 90%", "rank of change", "rank of noise"),
    ),
    Term(
        "intruders",
        "How many of the new matrix's ten strongest directions are unlike every direction of the "
        "old matrix, with all absolute cosines under 0.5.",
        words=("intruder",),
    ),
    Term(
        "overlap",
        "How much of the space of the strongest directions stayed the same. 1 is no change.",
    ),
    Term(
        "attention logit",
        "The score of a query and a key, before the softmax. Very large ones make attention "
        "collapse onto single tokens.",
        words=("attention logits",),
    ),
    Term(
        "attention entropy",
        "How evenly attention is spread over the tokens. It is near 0 if each looks at only one.",
    ),
    Term("dead rows", "The share of a matrix's rows that get no gradient."),
    Term("output RMS", "The root mean square of the values that a block passes on."),
    Term("clip fraction", "The share of steps at which the gradient was clipped."),
    Term("alert", "A warning that rg gave while it watched the job.", words=("alerts",)),
)

_STUDIES = (
    Term("arm", "One setting of a study, which is run once for each seed.", words=("arms",)),
    Term(
        "family",
        "The arms that differ only in tuned settings, such as one optimizer at several rates.",
        words=("families",),
    ),
    Term(
        "interval",
        "The figures in brackets, or the band around a line: the range that holds the true mean "
        "with 95% confidence.",
        words=("intervals",),
        headings=("difference",),
    ),
    Term(
        "p-value",
        "How often chance alone would give a difference at least this large.",
        headings=("p",),
    ),
    Term(
        "Holm's p",
        "A p-value that is raised to allow for the number of comparisons. The column 'reading' "
        "says whether it shows a difference.",
        headings=("reading",),
    ),
    Term("held out", "The loss when each seed is scored at the setting that the others choose."),
    Term(
        "at edge",
        "The best setting is the highest or lowest tried, so the range may be too narrow.",
    ),
    Term("rival", "The runner-up: the setting that the best one is tested against."),
    Term("speed-up", "How many times sooner an arm reaches the target loss than the other arm."),
    Term("drift", "The final validation loss minus the lowest validation loss."),
)

TERMS = sorted(
    [*_SPECTRA, *_TAILS, *_NULLS, *_SIZES, *_STUDIES], key=lambda term: term.name.lower()
)
