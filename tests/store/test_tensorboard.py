import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from rnnbench.api.experiments import plan_run
from rnnbench.training.monitor import Monitor
from tests.helpers import TINY_SPEC, read_metrics_log, run_without_report, wait_until

SPEC = TINY_SPEC | {
    "train": TINY_SPEC["train"] | {"steps": 40, "early_stop": False},
    "sweep": {"model": ["rnn", "ntm"]},
}


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """The first trial of a finished sweep. It was rolled back from step 25 to step 12, as after a kill."""
    trial = plan_run(SPEC, out=tmp_path_factory.mktemp("sweep")).trials[0]
    for steps in (12, 13):
        stop_flags = iter([False] * (1 + steps))
        trial.run(Monitor(stopping=lambda stop_flags=stop_flags: next(stop_flags, True)))
        if steps == 12:
            checkpoint_bytes = (trial.directory / "checkpoint.pt").read_bytes()
    (trial.directory / "checkpoint.pt").write_bytes(checkpoint_bytes)
    run_without_report(SPEC, out=trial.directory.parent)
    return trial


@pytest.mark.parametrize("load_fast", ["auto", "false"])
@pytest.mark.integration
def test_tensorboard_serves_curves_and_hparams_after_a_resume(trial, load_fast):
    log = Path("server.log")
    arguments = ["--logdir", trial.directory.parent, "--host", "127.0.0.1", "--port", "0", "--load_fast", load_fast]
    with log.open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *arguments], stdout=file, stderr=file)
    try:
        url = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()))[0]

        def fetch_json(route, body=None, **query):
            query |= {"request": json.dumps(body)} if body else {}
            return json.load(build_opener(ProxyHandler({})).open(f"{url}/data/{route}?{urlencode(query)}"))

        def get_tags_if_loaded():
            tags = fetch_json("plugin/scalars/tags")
            runs = [run for run in tags if "train/loss" in tags[run]]
            last_steps = [
                fetch_json("plugin/scalars/scalars", run=run, tag="validate/loss")[-1][1]
                for run in runs
                if "validate/loss" in tags[run]
            ]
            return len(tags) == 7 and last_steps == [40, 40] and tags

        run = trial.directory.name
        expected_names = {"loss", "accuracy", "gradient_norm", "lr", "steps_per_second"}
        assert {f"train/{name}" for name in expected_names} | {"validate/accuracy"} <= set(
            wait_until(get_tags_if_loaded)[run]
        )
        curve = fetch_json("plugin/scalars/scalars", run=run, tag="train/loss")
        losses = {
            line["step"]: line["train/loss"] for line in read_metrics_log(trial.directory) if "train/loss" in line
        }
        assert [point[1:] for point in curve] == [[step, pytest.approx(losses[step])] for step in (1, 10, 20, 30, 40)]
        by_length = fetch_json("plugin/scalars/scalars", run="tensorboard/mean/rnn", tag="by_length/reverse/accuracy")
        assert [point[1] for point in by_length] == [2, 5]
        assert "spec/text_summary" in fetch_json("plugin/text/tags")[run]

        experiment = fetch_json("plugin/hparams/experiment", {"experimentName": ""})
        columns = [{"hparam": info["name"]} for info in experiment["hparamInfos"]]
        columns += [{"metric": info["name"]} for info in experiment["metricInfos"]]
        assert {"hparam": "model"} in columns and {"metric": {"group": "", "tag": "summary/longest_solved"}} in columns
        for column in columns:
            request = {"allowedStatuses": ["STATUS_UNKNOWN"], "colParams": [column | {"order": "ORDER_DESC"}]}
            groups = fetch_json("plugin/hparams/session_groups", request | {"sliceSize": 9})["sessionGroups"]
            assert sorted(group["hparams"]["model"] for group in groups if group["metricValues"]) == ["ntm", "rnn"]
    finally:
        server.terminate()
        server.wait()
