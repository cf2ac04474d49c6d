"""How long each micro-batch takes on a healthy group.

A cell's time is its group's level times a shape, which is fitted to tokens and the sum of squared
lengths where the job reports them. The first and last stages have shapes of their own, because the
embedding and the head do not attend.
"""

import numpy as np
from msgspec import Struct

from cluster.core.timeline import Floats, Ints
from detection.core import stats
from detection.core.layout import LAST, Layout
from detection.core.regression import LENGTH_PRIOR, RobustFit, spaced
from detection.core.routing import Routing
from detection.core.sample import Sample
from detection.core.stats import Flags

FIT_ROWS = 768
ROWS_A_STEP = 64
VARIED = 0.05  # micro-batches that differ by more than this carry different data
HEALTHY_OFFSET = 0.045
RESTART_TOLERANCE = 1.08
DEFAULT_KIND_SHARES = np.array([1 / 3, 2 / 3, 0.0])
SLOPE_PRIOR = 0.05  # as if a little data had shown every stage to respond alike


class Predictor(Struct, kw_only=True):
    fits: dict[int, RobustFit]  # by role; empty without lengths
    level_s: Floats  # of each group: a typical micro-batch on a typical healthy peer
    own_s: Floats  # the same on this group, were it healthy
    kind_shares: Floats  # of each group: F, B and W
    drift: Floats  # of each group: its recent healthy time over `own_s`, as a log
    response: Floats  # of each cohort: sums that give its slope against its route's weight
    varied: bool = False  # micro-batches differ, and no lengths say by how much
    load: float = 1.0  # the recent mean shape

    def shape(self, layout: Layout, routing: Routing, work: Floats) -> Floats:
        shape = np.ones(len(routing.group))
        if self.fits:
            roles = layout.role[routing.group]
            for role in layout.roles:
                shape[roles == role] = self._fit(role).predict(work[roles == role])
        return shape

    def doubt(self, layout: Layout, routing: Routing, work: Floats) -> Floats:
        """How far the fit may be wrong about each group's work in this step."""
        doubt = np.zeros(len(layout))
        if self.fits:
            mean = np.stack([stats.means(part, routing.group, len(layout)) for part in work.T], 1)
            for role in layout.roles:
                doubt[layout.role == role] = self._fit(role).doubt(mean[layout.role == role])
        return np.fmax(doubt, 0.0)

    def slopes(self) -> tuple[Floats, Floats]:
        """How much each cohort slows when a micro-batch is heavier, and the doubt in that."""
        joint, weight = self.response
        slopes = ((joint + SLOPE_PRIOR) / (weight + SLOPE_PRIOR)).clip(0.3, 2.0)
        return slopes, 0.03 + 0.4 * SLOPE_PRIOR / (weight + SLOPE_PRIOR)

    def learn_response(self, layout: Layout, routing: Routing, time_s: Floats) -> None:
        """A stage with a head responds less to long sequences. `time_s` has only healthy cells."""
        if self.fits or layout.stages == 1:
            return
        own = time_s / self.level_s[routing.group] - 1
        shared = stats.means(own, routing.batch, 0)[routing.batch]
        stages_seen = stats.sums(np.isfinite(own) * 1.0, routing.batch, 0)[routing.batch]
        shared[stages_seen < layout.stages] = np.nan
        # About each group's own mean, so that a change in a group's speed teaches nothing.
        own[np.isnan(shared)] = np.nan
        centre = (
            routing.group if routing.counts.max(initial=0) > 1 else layout.cohort[routing.group]
        )
        own, shared = (part - stats.means(part, centre, 0)[centre] for part in (own, shared))
        cohort, size = layout.cohort[routing.group], self.response.shape[1]
        gained = [stats.sums(part * shared, cohort, size) for part in (own, shared)]
        self.response = 0.99 * self.response + np.stack(gained)

    def learn_shape(
        self, layout: Layout, routing: Routing, work: Floats, time_s: Floats, doubt: Floats
    ) -> None:
        """`time_s` holds only healthy cells."""
        for role, fit in self.fits.items():
            most = stats.largest(doubt[layout.role == role])
            if not fit.wants(most):
                continue
            usable = np.isfinite(time_s + work[:, 0]) & (layout.role[routing.group] == role)
            rows = np.flatnonzero(usable)
            rows = rows[spaced(len(rows), ROWS_A_STEP)]
            if len(rows):
                fit.learn(work[rows], time_s[rows] / self.own_s[routing.group[rows]], most)

    def carried(self, old: Layout, new: Layout) -> "Predictor":
        """A first estimate for another layout: time goes with layers, and against the TP degree."""
        whole_s = self.own_s * old.degree
        has_head = (old.role & LAST) > 0
        layer_s = stats.median((whole_s / old.layers)[~has_head | has_head.all()])
        head_s = max(stats.median((whole_s - layer_s * old.layers)[has_head], default=0.0), 0.0)
        estimate_s = (layer_s * new.layers + head_s * ((new.role & LAST) > 0)) / new.degree
        before = new.unchanged_from(old)
        own_s = np.where(before >= 0, self.own_s[before], estimate_s)
        return Predictor(
            fits=self.fits,
            level_s=np.where(before >= 0, self.level_s[before], estimate_s),
            own_s=own_s,
            kind_shares=np.where(
                before[:, None] >= 0, self.kind_shares[before], self.kind_shares.mean(axis=0)
            ),
            drift=np.zeros(len(new)),
            response=np.zeros((2, int(new.cohort.max()) + 1)),
            varied=self.varied,
            load=self.load,
        )

    def _fit(self, role: int) -> RobustFit:
        return self.fits.get(role) or self.fits[min(self.fits)]


def calibrate(
    layout: Layout,
    steps: list[tuple[Sample, Routing]],
    fits: dict[int, RobustFit],
    former_s: Floats,
    slowdowns: Floats,
) -> Predictor:
    """Learn from the first steps of a layout.

    `former_s` is the level of each group that should be as fast as it was before, and NaN for the
    others. `slowdowns` are those of open incidents. Both keep a fault from passing as normal.
    """
    kind_s = np.sum([sample.kind_s for sample, _ in steps[1:] or steps], axis=0)
    kind_s = np.stack([stats.sums(part, layout.cohort, 0) for part in kind_s.T], 1)[layout.cohort]
    kind_shares = stats.divide(kind_s, kind_s.sum(axis=1, keepdims=True))
    predictor = Predictor(
        fits=fits if any(sample.has_lengths for sample, _ in steps) else {},
        level_s=former_s,
        own_s=former_s,
        kind_shares=np.where(np.isnan(kind_shares), DEFAULT_KIND_SHARES, kind_shares),
        drift=np.zeros(len(layout)),
        response=np.zeros((2, int(layout.cohort.max()) + 1)),
    )
    group = np.concatenate([routing.group for _, routing in steps])
    time_s = np.concatenate([sample.time_s for sample, _ in steps])
    work = np.concatenate([sample.work for sample, _ in steps])
    measured_s = _measured_s(predictor, layout, steps)
    for _ in range(0 if predictor.fits else 2):
        predictor.fits = _fit_shapes(layout, group, work, time_s / measured_s[group])
        measured_s = _measured_s(predictor, layout, steps)

    scatter = stats.spread(np.log(time_s / measured_s[group]), quantile=0.8)
    predictor.varied = not predictor.fits and scatter > VARIED
    level_s = _levels_s(layout, measured_s / slowdowns, former_s)
    ordinary = (np.abs(np.log(measured_s / level_s)) < HEALTHY_OFFSET) & (not predictor.varied)
    predictor.level_s, predictor.own_s = level_s, np.where(ordinary, measured_s, level_s)
    for sample, routing in steps[1:]:
        outlier = (measured_s > 1.2 * level_s)[routing.group]
        predictor.learn_response(layout, routing, np.where(outlier, np.nan, sample.time_s))
    return predictor


def _measured_s(
    predictor: Predictor, layout: Layout, steps: list[tuple[Sample, Routing]]
) -> Floats:
    rows = []
    for sample, routing in steps:
        shape = predictor.shape(layout, routing, sample.work)
        missing = 0 * (shape + sample.time_s)
        parts = (sample.time_s + missing, shape + missing)
        rows.append(stats.divide(*(stats.sums(part, routing.group, len(layout)) for part in parts)))
    return stats.column_medians(np.stack(rows))


def _fit_shapes(
    layout: Layout, group: Ints, work: Floats, relative: Floats
) -> dict[int, RobustFit]:
    known = np.isfinite(relative + work[:, 0])
    rows = {role: known & (layout.role[group] == role) for role in layout.roles}
    return {
        role: RobustFit.of(work[at], relative[at], LENGTH_PRIOR, FIT_ROWS)
        for role, at in rows.items()
        if at.any()
    }


def _levels_s(layout: Layout, measured_s: Floats, former_s: Floats) -> Floats:
    level_s = stats.lower_medians(measured_s, layout.cohort)
    if not layout.stages_known:
        level_s = np.where(_looks_like_last_stage(measured_s / level_s), measured_s, level_s)
    change = level_s / former_s
    as_before_s = former_s * stats.lower_medians(change, np.zeros_like(layout.cohort))
    level_s = np.where(level_s > RESTART_TOLERANCE * as_before_s, as_before_s, level_s)
    per_layer_s = stats.median(level_s * layout.degree / layout.layers, default=1.0)
    return np.where(np.isnan(level_s), per_layer_s * layout.layers / layout.degree, level_s)


def _looks_like_last_stage(ratio: Floats) -> Flags:
    """With no word on stages, an even block of slower ranks at the end may just hold the head."""
    slower = (np.log(ratio) > HEALTHY_OFFSET) & (ratio < 2)
    size = int(np.argmin(slower[::-1]))
    block = np.arange(len(ratio)) >= len(ratio) - size
    return block & (size > 0 and len(ratio) % size == 0)
