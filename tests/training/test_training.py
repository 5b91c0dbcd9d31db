import json
import math
import os
import re
import signal
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.evaluation.scoring import iter_examples
from rnnbench.network import Prediction
from rnnbench.parts import TASKS
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.monitor import Monitor
from rnnbench.training.objective import compute_objective
from rnnbench.training.trainer import EARLY_AUDIT_STEPS
from tests.helpers import (
    TINY_SPEC,
    assert_same_runs,
    list_trials,
    read_metrics_log,
    read_rows,
    read_scores,
    run_cli,
    run_command,
    start_command,
    wait_until,
    write_spec,
)
from tests.training_seeds import parametrize_seed


def read_logged_values(trial, name):
    return [line[name] for line in read_metrics_log(trial) if name in line]


def test_run_writes_the_trial_directory_and_csv_and_a_rerun_is_skipped():
    result = run_cli("run", write_spec())
    assert result.exit_code == 0 and re.search(r"length .* accuracy .* baseline", result.stdout)
    (trial,) = list_trials("results/exp")
    assert {"spec.yaml", "checkpoint.pt", "metrics.jsonl", "result.json"} <= {path.name for path in trial.iterdir()}
    table = read_rows("results/exp/results.csv")
    expected_columns = "trial model task seed length loss accuracy exact baseline parameters steps train_seconds"
    assert set(expected_columns.split()) <= set(table[0])
    assert [(row["length"], row["exposure"], row["steps"]) for row in table] == [
        ("2", "trained", "6"),
        ("5", "unseen", "6"),
    ]
    assert int(table[0]["parameters"]) == 4 * 8 * (3 + 8 + 2) + 2 * (8 + 1)

    before = {path: path.stat().st_mtime_ns for path in trial.rglob("*")}
    assert run_cli("run", "exp.yaml").stdout == result.stdout
    assert run_cli("run", trial / "spec.yaml", "--out", "results/exp").stdout == result.stdout
    assert "1 done" in run_cli("run", "exp.yaml", "--dry-run").stdout
    assert {path: path.stat().st_mtime_ns for path in trial.rglob("*")} == before


def test_eval_options_retest_and_other_options_create_a_trial():
    rnnbench.run(TINY_SPEC, out="out")
    checkpoint = list_trials("out")[0] / "checkpoint.pt"
    before = checkpoint.stat().st_mtime_ns
    assert [row["length"] for row in rnnbench.run(TINY_SPEC, {"eval.lengths": [5, 9]}, out="out").rows] == [5, 9]
    assert checkpoint.stat().st_mtime_ns == before
    assert len(rnnbench.run(TINY_SPEC, {"train.lr": 0.1}, out="out").results) == 1
    assert sorted({row["train.lr"] for row in read_scores("out")}) == ["0.005", "0.1"]


def test_api_prints_nothing_and_restores_torch_settings(capfd):
    torch.set_num_threads(2)
    state = torch.get_rng_state()
    outcome = rnnbench.run(TINY_SPEC)
    assert (torch.get_num_threads(), torch.equal(state, torch.get_rng_state())) == (2, True)
    torch.set_num_threads(1)
    assert capfd.readouterr() == ("", "") and "| length |" in outcome._repr_markdown_()


@parametrize_seed
def test_scores_are_those_of_the_best_checkpoint_on_the_test_stream(seed):
    """Training stops two validations after the best one, so the best weights are not the last."""
    overrides = {"train.steps": 600, "train.lr": 1, "train.validate.patience": 2, "train.validate.hold": 600}
    result = rnnbench.run(TINY_SPEC | {"seeds": [seed]}, overrides, out="out").results[0]
    (trial,) = list_trials("out")
    validations = [line for line in read_metrics_log(trial) if "validate/loss" in line]
    best = max(validations, key=lambda line: (line["validate/accuracy"], -line["validate/loss"]))
    assert result.best_step == best["step"] == result.steps - 6

    network = rnnbench.load(trial)
    (batch,) = iter_examples(network.task, seed, "test", 5, 8)
    logits = network(batch, None).outputs
    is_correct = logits.argmax(-1) == batch.targets
    loss = -logits.log_softmax(-1).gather(2, batch.targets[..., None]).mean()
    expected = {
        "loss": loss.item(),
        "accuracy": is_correct.float().mean().item(),
        "exact": is_correct.all(1).float().mean().item(),
    }
    assert result.scores[1].values == pytest.approx(expected)
    assert not torch.equal(batch.inputs, next(iter_examples(network.task, seed, "validate", 5, 8)).inputs)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ({"train.validate.goal": 0}, 6),
        ({"train.validate.goal": 0, "train.validate.hold": 4}, 12),
        ({"train.validate.goal": 0, "train.early_stop": False}, 30),
        ({"train.validate.patience": 2, "train.lr": 1e-30}, 9),
        ({"train.steps": 0}, 0),
    ],
)
def test_early_stopping(overrides, steps):
    result = rnnbench.run(TINY_SPEC, {"train.steps": 30} | overrides).results[0]
    assert (result.status, result.steps) == ("done", steps)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "SGD"])
def test_training_matches_a_plain_pytorch_loop(name):
    overrides = {"train.optimizer": name, "train.lengths": 3, "train.clip": 0.05, "train.schedule": "cosine"}
    overrides |= {"train.weight_decay": 0.1, "train.momentum": 0.8, "train.smoothing": 0.95, "train.early_stop": False}
    rnnbench.run(TINY_SPEC, overrides, out="out")
    network = plan_run(TINY_SPEC, overrides).trials[0].load_setup().build_network(seed=0)
    options = {"RMSprop": {"momentum": 0.8, "alpha": 0.95}, "SGD": {"momentum": 0.8}}.get(name, {"betas": (0.8, 0.95)})
    groups = [
        {"params": [parameter for key, parameter in network.named_parameters() if key.endswith(".weight")]},
        {
            "params": [parameter for key, parameter in network.named_parameters() if key.endswith(".bias")],
            "weight_decay": 0,
        },
    ]
    optimizer = getattr(torch.optim, name)(groups, lr=5e-3, weight_decay=0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for step in range(1, 7):
        batch = network.task.draw(4, 3, stream(0, "train", step))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(batch, None).outputs.mT, batch.targets).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.05)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(Checkpoint.load(list_trials("out")[0]).weights, dict(network.state_dict()))


def test_warmup_and_curriculum():
    overrides = {"train.steps": 80, "train.warmup": 4, "train.curriculum": 40, "train.lengths": "1..4"}
    rnnbench.run(
        TINY_SPEC, overrides | {"train.lr": 0.04, "train.schedule": "linear", "train.early_stop": False}, out="out"
    )
    lengths, rates = (read_logged_values(list_trials("out")[0], name) for name in ("train/length", "train/lr"))
    assert [set(lengths[:10]), set(lengths[:20]), set(lengths[40:])] == [{1}, {1, 2}, {1, 2, 3, 4}]
    assert [*rates[:5], rates[42]] == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.04, 0.02])


def test_length_beyond_the_curriculum_is_labelled_unseen():
    rows = rnnbench.run(TINY_SPEC, {"train.curriculum": 1000, "train.validate.lengths": 1, "eval.lengths": [1, 3]}).rows
    assert [row["exposure"] for row in rows] == ["trained", "unseen"]


def test_commands_do_not_overwrite_user_files():
    rnnbench.run(TINY_SPEC, out="out")
    for index, name in enumerate(("results.csv", "report.html", "figures/score.pdf")):
        (user_file := Path(f"paper{index}", name)).parent.mkdir(parents=True)
        user_file.write_text("mine")
        for arguments in (("compare", "out"), ("eval", "out"), ("run", write_spec())):
            assert run_cli(*arguments, "--out", f"paper{index}").exit_code == 2 and user_file.read_text() == "mine"


def test_reinforce_gives_the_gradient_of_the_expected_loss():
    """A Bernoulli sample with logit 0.4 selects the correct or the incorrect answer, whose losses differ by 2."""
    logit = torch.tensor(0.4, requires_grad=True)

    class Coin:
        task = TASKS.read_part("reverse").build()

        model = rnnbench.Model(2)

        def __call__(self, batch, generator, *_):
            heads = torch.rand(len(batch.inputs), generator=generator) < logit.sigmoid()
            outputs = 2.0 * torch.nn.functional.one_hot(torch.where(heads[:, None], batch.targets, 1 - batch.targets))
            log_prob = torch.nn.functional.logsigmoid(torch.where(heads, logit, -logit))
            return Prediction(outputs, rnnbench.Output(outputs, log_prob=log_prob))

        def read_out_nodes(self, output, batch):
            return None

    compute_objective(Coin(), Coin.task.draw(50_000, 3, stream(0)), stream(1))[0].backward()
    assert logit.grad.item() == pytest.approx(-2 * 0.5987 * 0.4013, rel=0.02)


def test_init_from_starts_at_the_best_weights_of_the_same_seed():
    first = rnnbench.run(TINY_SPEC, {"seeds": 2}, out="first")
    second = rnnbench.run(TINY_SPEC, {"seeds": 2, "train.init_from": "first", "train.steps": 0}, out="second")
    for actual, expected in zip(second.results, first.results, strict=True):
        untimed = {"scores": {"__all__": {"seconds_per_token"}}}
        assert actual.model_dump(exclude=untimed)["scores"] == expected.model_dump(exclude=untimed)["scores"]
    with pytest.raises(rnnbench.InputError, match="do not fit"):
        rnnbench.run(TINY_SPEC, {"train.init_from": "first", "model.hidden": 9})


def test_eval_tests_other_lengths_and_slots_without_modifying_trials():
    rnnbench.sweep(TINY_SPEC, {"model": ["lstm", "ntm"]}, out="out")
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert rnnbench.evaluate("out").rows == rnnbench.compare("out", out="c").rows
    assert run_cli("eval", "out", "model.slots=2,64", "--lengths", "4", "--out", "more", "--jobs", 1).exit_code == 0
    state_sizes = {
        (row["model"], row["model.slots"], row["length"]): int(row["state_bytes"]) for row in read_scores("more")
    }
    assert set(state_sizes) == {("lstm", "", "4"), ("ntm", "2", "4"), ("ntm", "64", "4")}
    assert state_sizes["ntm", "64", "4"] - state_sizes["ntm", "2", "4"] == 62 * (12 + 2) * 4
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before
    for override, message in (
        ("model.hidden=5", "do not fit"),
        ("train.lr=1", "does not train"),
        ("model.x=1", "unknown"),
    ):
        result = run_cli("eval", "out", override)
        assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("compiles", [False, True])
def test_non_finite_loss_fails_the_trial_and_keeps_the_last_finite_checkpoint(compiles):
    model = {"name": "rnn", "activation": "linear", "hidden": 8}
    train = TINY_SPEC["train"] | {"optimizer": "sgd", "lr": 3, "clip": None, "steps": 200, "validate": {"every": 1}}
    result = run_cli("run", write_spec(model=model, train=train | {"compile": compiles}))
    assert result.exit_code == 1
    step = int(re.search(r"finite at step (\d+)", result.stderr)[1])
    (trial,) = list_trials("results/exp")
    checkpoint = Checkpoint.load(trial)
    audited_steps = [audited for audited in EARLY_AUDIT_STEPS if audited < step]  # only these are saved if compiled
    assert 0 < checkpoint.step == (audited_steps[-1] if compiles else step - 1)
    assert all(weight.isfinite().all() for weight in checkpoint.weights.values())
    assert json.loads((trial / "result.json").read_text())["status"] == "failed"
    assert math.isfinite(rnnbench.evaluate(trial).rows[0]["loss"])


def test_a_missing_device_is_refused():
    absent = "mps" if torch.cuda.is_available() else "cuda"
    result = run_cli("run", write_spec(), f"train.device={absent}")
    assert result.exit_code == 2 and f"no usable {absent} device" in result.stderr


@pytest.mark.parametrize(
    "model",
    [
        "ntm",
        "{name: memory, addressing: hard}",
        "{name: memory, addressing: hard, estimator: reinforce}",
        "{name: recursive, tree: random}",
        "{name: recursive, tree: learned}",
        "{name: recursive, tree: beam}",
    ],
)
def test_resuming_at_every_step_equals_an_uninterrupted_run(model):
    overrides = [f"model={model}", "task=min", "train.schedule=linear"]
    rnnbench.run(TINY_SPEC, overrides, out="uninterrupted")
    (trial,) = plan_run(TINY_SPEC, overrides, out="interrupted").trials
    for step in range(1, 6):
        answers = iter([False, False])  # asked for the lock, and before each update
        result = trial.run(Monitor(stopping=lambda answers=answers: next(answers, True)))
        assert (result.status, result.steps) == ("interrupted", step)
    rnnbench.run(TINY_SPEC, overrides, out="interrupted")
    assert_same_runs("uninterrupted", "interrupted")


SLOW = TINY_SPEC | {
    "train": TINY_SPEC["train"] | {"steps": 900, "early_stop": False, "validate": {"every": 50, "samples": 8}}
}


def get_log_size(directory):
    return sum(path.stat().st_size for path in Path(directory).glob("*/metrics.jsonl"))


@pytest.mark.integration
def test_resuming_after_signals_equals_an_uninterrupted_run():
    rnnbench.run(SLOW, out="uninterrupted")
    arguments = "run", write_spec(SLOW), "--out", "interrupted"
    for signal_number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        process, size = start_command(*arguments), get_log_size("interrupted")
        wait_until(lambda size=size: get_log_size("interrupted") > size + 15_000)
        os.killpg(process.pid, signal_number)
        error = process.communicate()[1]
        if signal_number != signal.SIGKILL:
            assert process.returncode == 130 and "same command" in error and "Traceback" not in error
            assert (
                Checkpoint.load(list_trials("interrupted")[0]).step
                == read_metrics_log(list_trials("interrupted")[0])[-1]["step"]
                < 900
            )
    assert run_cli(*arguments).exit_code == 0
    assert_same_runs("uninterrupted", "interrupted")


@pytest.mark.integration
def test_concurrent_command_waits_for_the_trial_lock():
    rnnbench.run(SLOW, out="uninterrupted")
    first = start_command("run", write_spec(SLOW), "--out", "shared")
    wait_until(lambda: get_log_size("shared"))
    second = run_cli("run", "exp.yaml", "--out", "shared")
    assert "waiting for another command" in second.stderr
    assert (second.exit_code, first.communicate()[0], first.returncode) == (0, second.stdout, 0)
    assert_same_runs("uninterrupted", "shared")


def test_help_and_version_do_not_import_torch():
    for flag in ("--help", "--version"):
        result = run_command(flag, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert result.returncode == 0 and "rnnbench" in result.stdout
        assert "typer" in result.stderr and "torch" not in result.stderr
