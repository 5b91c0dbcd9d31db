"""The runs that compare a sweep, as TensorBoard's own loader and request handlers read them."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

import rnnbench
from rnnbench.report.dashboard import write_dashboard
from rnnbench.report.mean_curves import compute_mean_curves
from rnnbench.report.pooling import pool_seeds
from tests.helpers import ROOT, TINY_SPEC, list_trials, read_metrics_log, read_rows, run_cli, run_without_report

SPEC = TINY_SPEC | {"seeds": 2, "sweep": {"model.hidden": [4, 8]}}


class HParamsTable:
    def __init__(self, log_directory):
        multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(log_directory)).Reload()
        provider = data_provider.MultiplexerDataProvider(multiplexer, str(log_directory))
        self.context = RequestContext(), backend_context.Context(TBContext(data_provider=provider)), ""
        experiment = get_experiment.Handler(*self.context, api_pb2.GetExperimentRequest()).run()
        self.columns = {info.name: {"hparam": info.name} for info in experiment.hparam_infos}
        self.columns |= {info.name.tag: {"metric": info.name} for info in experiment.metric_infos}

    def list_rows(self, sort_column="model", order=api_pb2.ORDER_ASC):
        parameters = [api_pb2.ColParams(**self.columns[sort_column], order=order)]
        request = api_pb2.ListSessionGroupsRequest(
            allowed_statuses=[api_pb2.STATUS_UNKNOWN], col_params=parameters, slice_size=99
        )
        return [
            {name: value.ListFields()[0][1] for name, value in group.hparams.items()}
            | {metric.name.tag: metric.value for metric in group.metric_values}
            | {"sessions": len(group.sessions)}
            for group in list_session_groups.Handler(*self.context, request).run().session_groups
        ]

    def assert_every_column_sorts(self):
        for column in self.columns:
            for order in (api_pb2.ORDER_ASC, api_pb2.ORDER_DESC):
                values = [row[column] for row in self.list_rows(column, order) if column in row]
                assert values and values == sorted(values, reverse=order == api_pb2.ORDER_DESC)


def read_scalars(run_directory, tag):
    return {event.step: event.value for event in EventAccumulator(str(run_directory)).Reload().Scalars(tag)}


def list_event_files(directory):
    return {str(path.parent.relative_to(directory)): path.name for path in Path(directory).rglob("*tfevents*")}


def write_results(results, directory="out"):
    write_dashboard(Path(directory), [], pool_seeds(results), {})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    run_without_report(SPEC, out=(directory := tmp_path_factory.mktemp("sweep")))
    return directory


def test_a_configuration_has_one_run_of_means_over_its_seeds(sweep):
    run = sweep / "tensorboard/mean/lstm hidden=4"
    rows = [row for row in read_rows(sweep / "results.csv") if row["model.hidden"] == "4"]
    expected = {n: fmean(float(row["accuracy"]) for row in rows if row["length"] == str(n)) for n in (2, 5)}
    assert read_scalars(run, "by_length/reverse/accuracy") == pytest.approx(expected)
    assert list(read_scalars(sweep / "tensorboard/baseline", "by_length/reverse/accuracy")) == [2, 5]
    lines = [line for trial in list_trials(sweep) if "hidden_4" in trial.name for line in read_metrics_log(trial)]
    for tag, steps in (("train/loss", range(1, 7)), ("validate/loss", (3, 6))):
        expected = {step: fmean(line[tag] for line in lines if line["step"] == step and tag in line) for step in steps}
        assert read_scalars(run, f"mean_{tag}") == pytest.approx(expected)


def test_hparams_have_the_varying_keys_and_one_row_for_all_seeds(sweep):
    table = HParamsTable(sweep)
    assert {name for name, column in table.columns.items() if "hparam" in column} == {"model", "model.hidden"}
    expected_rows = [row for row in read_rows(sweep / "summary.csv") if row["length"] == "2"]
    for row, expected in zip(table.list_rows("model.hidden"), expected_rows, strict=True):
        assert row["sessions"] == 2 and row["test/accuracy/length_2"] == pytest.approx(float(expected["mean"]))
        for name in ("parameters", "state_bytes", "longest_solved"):
            assert row[f"summary/{name}"] == int(expected[name])


def test_hparams_omit_the_options_that_only_differ_between_models(make_result):
    configs = [("ntm", 12, 8), ("ntm", 12, 16), ("stack", 8, 8)]
    all_settings = [dict(zip(("model", "model.width", "model.slots"), config, strict=True)) for config in configs]
    write_results([make_result({2: 1}, settings=settings) for settings in all_settings])
    assert {name for name in HParamsTable("out").columns if name.startswith("model.")} == {"model.slots"}


def test_hparams_have_the_selected_rate_and_no_row_for_a_candidate():
    results = [rnnbench.run(TINY_SPEC, {"train.lr": lr}, out="out").results[0] for lr in (1e-6, "tune")]
    assert [row["train.lr"] for row in HParamsTable("out").list_rows("train.lr")] == [1e-6, results[1].tuning.lr]


def test_longest_solved_and_first_failed_length_are_those_of_most_seeds(make_result):
    seeds = [make_result({n: float(n <= limit) for n in (2, 4, 8, 16)}, limit) for limit in (2, 4, 16)]
    unfinished = [make_result({}, seed, status="failed", settings={"train.lr": 1}) for seed in (0, 1)]
    write_results([*seeds, *unfinished, make_result({2: 1, 4: 0}, 2, settings={"train.lr": 1})])
    complete, incomplete = HParamsTable("out").list_rows("train.lr")
    assert (complete["summary/longest_solved"], complete["summary/first_failed_length"]) == (4, 8)
    assert (incomplete["summary/longest_solved"], incomplete["summary/unfinished_seeds"]) == (0, 2)


def test_hparams_sort_by_every_column_across_experiments(make_result):
    experiments = {
        "mixed": {"train.clip": [10, None, 2], "train.lengths": [3, "1..3", [2, 5]], "model.slots": [8, "auto", 16]},
        "numbers": {"train.clip": [1, 0.5, 5], "train.lengths": [3, 4, 5], "train.early_stop": [True, False, 3]},
    }
    for name, values in experiments.items():
        all_settings = [{key: values[key][index] for key in values} for index in range(3)]
        results = [make_result({2: 1, 5 + i: i / 4}, settings=all_settings[i]) for i in range(3)]
        results[0].scores[0].values["accuracy"] = None
        write_results(results, f"results/{name}")
    table = HParamsTable("results")
    table.assert_every_column_sorts()
    assert [row.get("train.clip") for row in table.list_rows("train.clip")] == [0.5, 1, 2, 5, 10, None]


@pytest.mark.parametrize("release", ["format-1", "release-0.2.0", "release-0.3.0"])
def test_trials_of_earlier_releases_have_runs(release):
    shutil.copytree(ROOT / "tests/stored" / release / "results", "results")
    outcome = rnnbench.compare("results")
    rows = HParamsTable("results/tensorboard").list_rows("summary/parameters")
    assert {row["summary/parameters"] for row in rows} == {result.parameters for result in outcome.results}
    assert len(rows) == len({row["label"] for row in outcome.summary})


def test_only_the_runs_that_changed_are_rewritten_after_a_move(sweep):
    shutil.copytree(sweep, moved := Path("elsewhere", sweep.name))
    (notes := moved / "tensorboard/mean/lstm hidden=4/notes.txt").write_text("mine")
    before = list_event_files(moved / "tensorboard")
    rnnbench.compare(moved)
    assert list_event_files(moved / "tensorboard") == before
    shutil.rmtree(next(moved.glob("*hidden_4-seed1-*")))
    rnnbench.compare(moved)
    after = list_event_files(moved / "tensorboard")
    changed = {Path(run).as_posix() for run in before if before[run] != after.get(run) and "hidden" in run}
    assert {"mean/lstm hidden=4", "seeds/lstm hidden=4/seed 1"} <= changed and not any("=8" in run for run in changed)
    assert not (moved / "tensorboard/seeds/lstm hidden=4/seed 1").exists() and notes.read_text() == "mine"


def test_any_name_gives_a_distinct_run_in_the_directory(make_result):
    variants = ["../../up", "a/b", "a:b", "A_B", "..", "語" * 200, "語" * 201]
    write_results([make_result({2: 1}, settings={"train.lr": i + 1}, variant=name) for i, name in enumerate(variants)])
    assert len(list(Path("out/tensorboard/mean").glob("*/events.*"))) == len(variants)
    assert [path.name for path in Path().iterdir()] == ["out"] and len(HParamsTable("out").list_rows()) == len(variants)


def test_a_file_at_the_path_of_the_runs_is_preserved(sweep):
    Path("out").mkdir()
    Path("out/tensorboard").write_text("mine")
    assert "is a file" in run_cli("compare", sweep, "--out", "out").stderr
    assert Path("out/tensorboard").read_text() == "mine"


def test_a_seed_that_stopped_early_keeps_its_last_value_in_the_mean(make_result):
    seeds = []
    for step_count in (1000, 2000):
        lines = [json.dumps({"step": step, "train/loss": step}) for step in range(1, step_count + 1)]
        Path(f"{step_count}.jsonl").write_text("\n".join([*lines, '{"step": 2010, "train/lo']))
        seeds.append((make_result({}, steps=step_count), Path(f"{step_count}.jsonl")))
    expected = {step: (min(step, 1000) + step) / 2 for step in range(10, 2001, 10)}
    assert compute_mean_curves(seeds)["train/loss"] == expected


@pytest.mark.integration
def test_a_sweep_has_the_figures_of_its_report_as_images(sweep):
    shutil.copytree(sweep, "out")
    rnnbench.run(SPEC, out="out")
    accumulator = EventAccumulator("out/tensorboard/report").Reload()
    images = {tag.partition("_")[2]: accumulator.Images(tag)[0] for tag in accumulator.Tags()["images"]}
    assert set(images) == {path.stem for path in Path("out/figures").glob("*.svg")} >= {"score", "cost"}
    assert images["score"].encoded_image_string == Path("out/figures/score.png").read_bytes()
    assert 400 < images["score"].height < images["score"].width < 2000
