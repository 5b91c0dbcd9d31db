"""Run the learning-rate searches of `train.lr: tune` concurrently, and assign each trial its rate."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from rnnbench.formatting import pluralize
from rnnbench.runner.execute import execute_jobs
from rnnbench.runner.lr_selection import INITIAL_RATES, RATES, choose_next_rates
from rnnbench.runner.watch import Watcher
from rnnbench.spec.settings import LR, TUNE, hash_json
from rnnbench.store.files import TUNING
from rnnbench.store.result import Result, TrialPlan
from rnnbench.store.tuning import STOP_REASONS, Candidate, Tuning
from rnnbench.training.candidate import CandidateTrial
from rnnbench.training.trial import Trial

TUNING_SEED = 1_000_000


def choose_tuning_seed(reported_seeds: Collection[int]) -> int:
    return next(seed for seed in count(TUNING_SEED) if seed not in reported_seeds)


def format_lr_setting(tuning_seed: int) -> str:
    """Return `train.lr` for a tuned trial's settings. Trials with different values of `tuning_seed` are not pooled."""
    return TUNE if tuning_seed == TUNING_SEED else f"{TUNE} on seed {tuning_seed}"


def _replace_lr(planned: TrialPlan, lr: float, seed: int, **changes: object) -> TrialPlan:
    spec = planned.spec | {"train": planned.spec["train"] | {"lr": lr}, "seeds": [seed]}
    return planned.model_copy(update={"spec": spec, "seed": seed} | changes)


def _summarize_candidate(lr: float, result: Result) -> Candidate:
    scores = {"score": result.validation, "loss": result.validation_loss, "baseline": result.validation_baseline}
    return Candidate(lr=lr, steps=result.steps, seconds=result.train_seconds, **scores)


@dataclass(frozen=True)
class LearningRateSearch:
    trials: Sequence[Trial]
    """The seeds of one configuration, which cannot start before the search ends."""
    seed: int
    stored: Tuning | None
    """An earlier choice. It is final, so that all seeds have one rate."""

    @property
    def name(self) -> str:
        trial_name = self.trials[0].planned.trial
        return trial_name.rpartition("-seed")[0] or trial_name  # its directory may have been renamed

    def build_candidate(self, lr: float) -> CandidateTrial:
        first = self.trials[0]
        settings, directory = first.planned.settings | {LR: lr}, first.directory.parent / TUNING
        identity = hash_json([settings, self.seed])
        path = next(directory.glob(f"*-{identity}"), directory / f"{self.name}-tuning-lr_{lr:g}-{identity}")
        planned = _replace_lr(first.planned, lr, self.seed, trial=path.name, identity=identity, settings=settings)
        return CandidateTrial(path, planned, first.sources, footprint=first.footprint)

    def read_state(self) -> Tuning | list[CandidateTrial]:
        """Return the final choice, or the candidates to run next (none if every rate diverged)."""
        if self.stored:
            return self.stored
        finished: dict[float, Candidate] = {}
        while isinstance(state := choose_next_rates(finished, self.trials[0].planned.metric, self.seed), list):
            candidates = {lr: self.build_candidate(lr) for lr in state}
            results = {lr: result for lr, trial in candidates.items() if (result := trial.read_final_result())}
            if not results:
                return list(candidates.values())
            finished |= {lr: _summarize_candidate(lr, result) for lr, result in results.items()}
        return state


def build_search(trials: Sequence[Trial], seeds: Collection[int], stored: Iterable[Result]) -> LearningRateSearch:
    """Return the search for the `trials` of one configuration, reusing the rate selected for any `stored` seed."""
    identities, settings = {trial.planned.identity for trial in trials}, trials[0].planned.settings
    tunings = (result.tuning for result in stored if result.identity in identities or result.settings == settings)
    return LearningRateSearch(trials, choose_tuning_seed(seeds), next(filter(None, tunings), None))


def describe_pending_searches(searches: Sequence[LearningRateSearch]) -> list[str]:
    if not (pending := [state for search in searches if isinstance(state := search.read_state(), list)]):
        return []
    return [
        f"Before these, {LR} is tuned for {pluralize(len(pending), 'configuration')}, which trains "
        f"{pluralize(sum(map(len, pending)), 'candidate')} or more, each for as long as a trial. Each search starts at "
        f"{', '.join(f'{lr:g}' for lr in INITIAL_RATES)}, and may extend to {RATES[0]:g} or {RATES[-1]:g}."
    ]


class SearchOutcome(NamedTuple):
    """The trials with a selected learning rate, and the results of those whose search failed, by identity."""

    ready: dict[str, Trial]
    failed: dict[str, Result]
    interrupted: bool = False


def run_searches(
    searches: Sequence[LearningRateSearch], workers: int | None, scheduler: str | None, watcher: Watcher
) -> SearchOutcome:
    """Run `searches` in rounds. A candidate's failure other than divergence (e.g. out of memory) fails its search."""
    outcome, errors = SearchOutcome({}, {}), dict[str, str]()
    while searches:
        candidates: dict[str, CandidateTrial] = {}
        unfinished = []
        for search in searches:
            reason = None
            if isinstance(state := search.read_state(), Tuning):
                for trial in search.trials:
                    planned = _replace_lr(trial.planned, state.lr, trial.planned.seed, tuning=state)
                    outcome.ready[planned.identity] = replace(trial, planned=planned)
                if not search.stored:
                    watcher.show_note(f"{search.name}: {LR}={state.lr:g} ({STOP_REASONS[state.ending]}).")
            elif not state:
                reason = f"training diverged at every rate, down to {RATES[0]:g}."
                watcher.show_note(f"{search.name}: {reason}")
            elif failed := next((trial.planned for trial in state if trial.planned.identity in errors), None):
                reason = f"at {LR}={failed.train.lr:g}, {errors[failed.identity]}"
            else:
                candidates |= {trial.planned.identity: trial for trial in state}
                unfinished.append(search)
            for trial in search.trials if reason else ():
                outcome.failed[trial.planned.identity] = trial.record_failure(f"no learning rate was chosen: {reason}")
        if searches := unfinished:
            counts = f"{pluralize(len(candidates), 'candidate')} for {pluralize(len(searches), 'configuration')}"
            watcher.show_note(f"Tuning {LR}: {counts}.")
            # A single candidate also gets a worker process, so that a crash fails only its search.
            worker_count = 1 if workers is None and len(candidates) == 1 else workers
            results, interrupted = execute_jobs(list(candidates.values()), worker_count, scheduler, watcher)
            if interrupted:
                return outcome._replace(interrupted=True)
            errors |= {r.identity: r.error or "it was not run." for r in results if r.status != "done"}
    return outcome
