import csv
import dataclasses
import json

import filelock
import keras
import numpy as np
import pytest
from helpers import small_arrays
from typer.testing import CliRunner

import mcn_keras as mcn
from mcn_keras.experiments import catalogue, grid, records, running
from mcn_keras.experiments.catalogue import EXPERIMENTS
from mcn_keras.experiments.classifiers import Training
from mcn_keras.report.pages import Section, Table
from mcn_keras.training import Settings
from mcn_keras_cli.commands import app

RAN = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instant(grid.Cell):
    seconds: float = 1

    def settings(self):
        return {"column": self.column}

    def estimate_seconds(self):
        return self.seconds

    def run(self, root, data, verbose):
        RAN.append(self.key)
        if self.key == ("c", "wild", 0):
            raise FloatingPointError
        assert not self.base or (self.base.folder(root) / "metrics.json").exists()
        self.folder(root).mkdir()
        (self.folder(root) / "metrics.json").touch()
        return records.Figures(0.5 + self.seed / 10, 1.0, 2.0, 3, 4.0, "<b>a CPU</b>")


@pytest.fixture
def toy(monkeypatch, tmp_path):
    alone = Instant(row="a", column="alone")
    cells = [
        alone,
        Instant(row="a", column="part", base=alone),
        Instant(row="b", column="alone", seconds=3600),
        wild := Instant(row="c", column="wild"),
        Instant(row="c", column="heir", base=wild),
    ]

    def sections(summaries):
        rows = [[x.test_accuracy.text(".1f", 100)] for x in summaries.values()]
        return [Section("", "", [Table([""], rows)])]

    experiment = grid.Experiment("Toy", "", lambda scale: cells, sections, {("cpu", "a"): 2})
    monkeypatch.setitem(catalogue.EXPERIMENTS, "toy", experiment)
    monkeypatch.chdir(tmp_path)
    RAN.clear()


def test_a_choice_of_cells_runs_their_bases_first_and_nothing_twice(toy):
    mcn.reproduce("toy", cells="part")
    assert RAN == [("a", "alone", 0), ("a", "part", 0), ("a", "alone", 1), ("a", "part", 1)]
    done = mcn.reproduce("toy", cells=["a,b"])
    assert RAN[4:] == [("b", "alone", 0)] and not done.left
    page = (done.folder / "report.html").read_text(encoding="utf-8")
    assert "55.0 ± 7.1" in page and "&lt;b&gt;a CPU" in page


def test_a_budget_skips_what_would_not_end_in_time(toy, capsys):
    assert mcn.reproduce("toy", cells="alone", seeds=1, minutes=5).left == ["b/alone"]
    assert "About 1:00:01 in all" in capsys.readouterr().out
    assert mcn.reproduce("toy", train=False).left and RAN == [("a", "alone", 0)]


def test_a_diverged_cell_stops_no_other_and_is_not_averaged_away(toy):
    for _ in range(2):
        done = mcn.reproduce("toy", cells="c,a/alone", seeds=2)
        assert len(RAN) == 5 and len(done.records) == 6 and not done.left
    assert (done.folder / "report.html").read_text(encoding="utf-8").count("diverged") == 2


def test_a_cell_that_another_process_holds_is_passed_over_and_then_waited_for(
    toy, tmp_path, monkeypatch
):
    folder = mcn.reproduce("toy", train=False).folder
    (folder / "a/alone").mkdir(parents=True)
    lock = filelock.FileLock(folder / "a/alone/.seed0.lock")
    lock.acquire()
    monkeypatch.setattr(running.time, "sleep", lambda seconds: lock.release())
    mcn.reproduce("toy", cells="a,b", seeds=1)
    assert RAN == [("b", "alone", 0), ("a", "alone", 0), ("a", "part", 0)]


def test_machines_merge_and_a_missing_base_is_trained_again(toy, tmp_path):
    mcn.reproduce("toy", out="there", cells="alone")
    # As a spreadsheet saves it.
    text = (tmp_path / "there/results.csv").read_text().replace("\n", "\r\n") + ",,,\r\n"
    (tmp_path / "sent.csv").write_bytes(text.encode("utf-8-sig"))
    merged = mcn.reproduce("toy", out="here", merge=["sent.csv", "there"], train=False)
    assert merged.records == records.read_records(tmp_path / "there")
    RAN.clear()
    done = mcn.reproduce("toy", out="here", cells="a,b", seeds=1)
    assert RAN == [("a", "alone", 0), ("a", "part", 0)] and len(done.records) == 4


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("toy,cpu", "toy,gpu", "holds toy at gpu scale"),
        ('""alone""', '""other""', "this version"),
        ("0.5,", "50,", "row 1: test_accuracy"),
        (",", ";", "comma-separated"),
    ],
)
def test_results_that_do_not_belong_are_refused(toy, tmp_path, old, new, cause):
    path = mcn.reproduce("toy", out="there", cells="a/alone").folder / "results.csv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        mcn.reproduce("toy", out="here", merge=path)
    assert not (tmp_path / "here").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tabel1", "Did you mean 'table1'"),
        ("table1 --cells resnet", "Rows: resnet18, vgg19"),
        ("table1 --data digits", "needs cifar10"),
        ("table1 --minutes 0", "minutes"),
        ("table1 --merge missing.csv", "No such file"),
        ("table1 --out .", "not empty"),
        ("compositional --data digits", "its own data"),
    ],
)
def test_errors_name_their_cause_and_write_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    result = CliRunner().invoke(app, ["reproduce", *arguments.split()])
    assert result.exit_code == 1 and cause in result.stderr
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("scale", grid.SCALES)
def test_the_grids_are_whole_and_valid(scale):
    cells = {name: experiment.cells(scale) for name, experiment in EXPERIMENTS.items()}
    assert [len(cells[name]) for name in ("figure2", "table1", "table2")] == [12 + 6 + 5, 18, 18]
    for found in cells.values():
        assert len({cell.name for cell in found}) == len(found)
        for place, cell in enumerate(found):
            assert cell.base is None or cell.base in found[:place]
            if isinstance(cell, Training):
                assert Settings.parse(cell.settings()).given().items() >= cell.settings().items()


@pytest.mark.slow
def test_a_part_cell_trains_on_the_frozen_backbone_of_its_row(tmp_path):
    np.savez(tmp_path / "data.npz", **small_arrays())
    arguments = [
        "reproduce",
        "table1",
        "--scale",
        "smoke",
        "--cells",
        "resnet18/taps-part",
        "--out",
    ]
    result = CliRunner().invoke(
        app, [*arguments, f"{tmp_path}/out", "--data", f"{tmp_path}/data.npz"]
    )
    assert result.exit_code == 0, result.stderr
    folders = [tmp_path / "out/resnet18" / column / "seed0" for column in ("alone", "taps-part")]
    alone, part = (keras.models.load_model(folder / "model.keras") for folder in folders)
    for name in ("stem", "stage4_block2_conv2_bn"):
        np.testing.assert_equal(*(x.get_layer(name).get_weights() for x in (alone, part)))
    with (tmp_path / "out/results.csv").open() as file:
        for row, folder in zip(csv.DictReader(file), folders, strict=True):
            metrics = json.loads((folder / "metrics.json").read_text())
            for key in ("test_accuracy", "test_loss", "parameters"):
                assert float(row[key]) == metrics[key]
    seen = mcn.load_dataset(tmp_path / "data.npz", limit=48).train
    given = part.predict_on_batch(seen.images())[np.arange(len(seen)), seen.labels]
    assert float(row["train_loss"]) == pytest.approx(-np.log(given).mean(), rel=1e-4)
    assert "93.8" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_grown_cell_starts_from_the_shallower_network(tmp_path):
    done = mcn.reproduce("figure2", "smoke", tmp_path, cells="depth7/grown", verbose=False)
    assert [record.key for record in done.records] == [("depth6", "mcn", 0), ("depth7", "grown", 0)]
    before, after = json.loads((tmp_path / "depth7/grown/seed0/metrics.json").read_text())["growth"]
    assert before["parameters"] == done.records[0].figures.parameters < after["parameters"]


@pytest.mark.slow
def test_a_regression_reports_the_trial_that_validated_best(tmp_path):
    (record,) = mcn.reproduce("compositional", "smoke", tmp_path, cells="figure5-250/tree").records
    (cell,) = EXPERIMENTS["compositional"].chosen("smoke", ["figure5-250/tree"], None)
    folder = cell.folder(tmp_path)
    model, (_, validation, test) = keras.models.load_model(folder / "best.keras"), cell.splits()

    def error(x, y):
        return np.square(model.predict_on_batch(x) - y).mean()

    trials = [json.loads(path.read_text())["score"] for path in folder.glob("*/trial_*/trial.json")]
    assert len(set(trials)) == 2 and error(*validation) == pytest.approx(min(trials), rel=1e-4)
    assert record.figures.test_loss == pytest.approx(error(*test), rel=1e-4)
    assert record.figures.parameters == pytest.approx(250, abs=4)
