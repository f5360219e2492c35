"""Tables, unit files and Kilosort folders: one small session, worked out by hand, in many spellings."""

import bz2
import gzip
import io
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from snn_trainer import InputError, Trials
from snn_trainer.cli import main
from snn_trainer.readers import convert

pytestmark = pytest.mark.once

SPIKES = "unit,time\n10,1.25\n2,1.0\n2,3.05\n10,3.3\n2,1.2999\n10,1.3\n2,5.1\n10,3.0\n2,3.06\n"
TRIALS = "start_time,cue,side,outcome\n1.0,0.1,right,hit\n3.0,0.25,left,hit\n5.0,0.1,left,miss\n7.0,,left,hit\n"
OPTIONS = {"dt": 100, "onset": "start_time+cue", "stop": "onset+200ms", "label": "side", "keep": "outcome=hit"}
COUNTS = [[[1, 0], [0, 0], [1, 1], [0, 0], [0, 0]], [[2, 1], [0, 0], [0, 0], [0, 1], [0, 0]]]
TRAINS = {2: [1.0, 3.05, 1.2999, 5.1, 3.06], 10: [1.25, 3.3, 1.3, 3.0]}


def frame(text):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trials.csv").write_text(TRIALS)


def converted(spikes=SPIKES, trials=TRIALS, **options):
    for name, content in (("spikes.csv", spikes), ("trials.csv", trials)):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return convert("spikes.csv", "trials.csv", **OPTIONS | options)


def assert_is_the_session(trials):
    assert trials.inputs.swapaxes(0, 1).tolist() == COUNTS
    assert (trials.onsets.tolist(), trials.lengths.tolist(), trials.targets.tolist()) == ([1, 2], [3, 5], [1, 0])
    assert [name.lower() for name in trials.classes] == ["left", "right"]


def like_r(text, separator):
    """Quoted words, and a name before each row that the header has no cell for."""
    rows = [
        [f'"{x}"' if x.strip("_").replace("_", "").isalpha() else x or "NA" for x in row.split(",")]
        for row in text.split()
    ]
    return "".join(separator.join([f'"{i}"', *row] if i else row) + "\n" for i, row in enumerate(rows))


def with_notes(text, separator, notes, name="notes"):
    header, *rows = text.replace(",", separator).splitlines()
    rows = [f"{row}{separator}{notes[i % len(notes)]}" for i, row in enumerate(rows)]
    return "\n".join([header + separator + name, *rows, ""])


SPELLINGS = {
    "plain": lambda text: text,
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: frame(text).to_csv(index=False, decimal=","),
    "tabs": lambda text: text.replace(",", "\t"),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "spaces": lambda text: frame(text).to_csv(index=False, sep=" ", na_rep="NaN"),
    "aligned": lambda text: frame(text).to_string(index=False),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: f"Données\n{text}".encode("cp1252"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "a byte that Windows-1252 lacks": lambda text: b"Donn\xe9es \x81\n" + text.encode(),
    "R's write.table": lambda text: like_r(text, " "),
    "R's write.table with commas": lambda text: like_r(text, ","),
    "R's write.table without quotes": lambda text: like_r(text, "\t").replace('"', ""),
    "ditto marks": lambda text: with_notes(text, "\t", ["tired", '"', "", '"']),
    "a quote that is never closed": lambda text: with_notes(text, ",", ['"big', "", '5" screen']),
    "ditto marks side by side": lambda text: with_notes(text, "\t", ["a\tb", '"\t"', "c\td"], "who\tnotes"),
    "notes of several lines": lambda text: with_notes(text, ",", ['"one\ntwo, three"', '"\n""so"""', '","']),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "title": lambda text: f"Mouse 12, day 3; side, time, cue\n\n{text}",
    "wordy title": lambda text: f"unit id and spike time or side cue outcome\n{text}",
    "title that is a column's name": lambda text: f"Unit,\nSide,\n{text}",
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,\n"),
    "comments": lambda text: "# made by hand\n# " + text + "# the end\n",
    "declared delimiter": lambda text: "sep=;\n" + text.replace(",", ";"),
    "upper case": str.upper,
    "other names": lambda text: text.replace("start_time", "Start Time (s)").replace("unit,time", "ClusterID,t [s]"),
    "column order": lambda text: frame(text).iloc[:, ::-1].to_csv(index=False),
    "index column": lambda text: frame(text).to_csv(),
    "a row of units": lambda text: text.replace("\n", "\n,[s]\n", 1),
    "padding": lambda text: text.replace(",", " , "),
    "repeated header": lambda text: text + text.partition("\n")[0],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_table_give_the_same_trials(spelling, capsys):
    assert_is_the_session(converted(SPELLINGS[spelling](SPIKES), SPELLINGS[spelling](TRIALS)))
    assert re.search("(?s)kept 2 of 4.*kept 7 of 9", capsys.readouterr().out)


def test_packed_tables():
    Path("spikes.csv.gz").write_bytes(gzip.compress(SPIKES.encode()))
    Path("trials.tsv.bz2").write_bytes(bz2.compress(TRIALS.replace(",", "\t").encode("utf-16")))
    frame(TRIALS).to_csv("trials.csv.zip")
    for trials in ("trials.tsv.bz2", "trials.csv.zip"):
        assert_is_the_session(convert("spikes.csv.gz", trials, **OPTIONS))
    Path("spikes.csv.gz").write_bytes(gzip.compress(SPIKES.encode())[:-12])
    with pytest.raises(InputError, match="unpacked"):
        convert("spikes.csv.gz", "trials.csv", **OPTIONS)


WIDE = pd.DataFrame({unit: pd.Series(sorted(times)) for unit, times in TRAINS.items()})
LINES_OF_UNITS = {
    "named columns": WIDE.add_prefix("unit").to_csv(index=False),
    "unsorted columns": pd.DataFrame({f"Neuron {u}": pd.Series(x) for u, x in TRAINS.items()}).to_csv(index=False),
    "numbered columns and an index": WIDE.to_csv(),
    "numbered columns": WIDE.to_csv(index=False, sep=";", decimal=","),
    "bare columns, filled with zeros": WIDE.to_csv(index=False, header=False, na_rep="0", sep="\t"),
    "columns under a title": "Mouse 12\n" + WIDE.add_prefix("sig00").to_csv(index=False, na_rep="NaN"),
    "rows under a title": "Spikes,\n\nMouse 12,\n" + WIDE.add_prefix("unit").T.to_csv(header=False) + "The end\n",
    "rows from pandas": WIDE.add_prefix("u").T.to_csv(),
    "bare rows": "".join(" ".join(map(str, sorted(x))) + "\n" for x in TRAINS.values()),
    "named rows": "".join(f"unit{u},{','.join(map(str, x))}\n" for u, x in TRAINS.items()),
    "numbered rows": "unit,times\n" + "".join(f"{u},{','.join(map(str, sorted(x)))}\n" for u, x in TRAINS.items()),
    "lists in a cell": pd.DataFrame({"unit": list(TRAINS), "spike_times": TRAINS.values()}).to_csv(index=False),
}


@pytest.mark.parametrize("layout", LINES_OF_UNITS)
def test_a_column_or_a_row_of_times_for_each_unit(layout):
    assert_is_the_session(converted(LINES_OF_UNITS[layout]))


def test_lines_of_units_in_memory_and_where_the_values_do_not_tell():
    for spikes in (WIDE, {f"unit{u}": x for u, x in TRAINS.items()}, {"unit": [2, 10], "times": [*TRAINS.values()]}):
        assert_is_the_session(convert(spikes, "trials.csv", **OPTIONS))
    unsorted = "".join(",".join(map(str, times)) + "\n" for times in TRAINS.values())
    with pytest.raises(InputError, match="--units-in columns or rows"):
        converted(unsorted)
    assert_is_the_session(converted(unsorted, units_in="rows"))


def test_trials_and_units_keep_their_columns(capsys):
    spikes = frame(SPIKES).assign(area=lambda x: np.where(x["unit"] == 2, "ALM", "M1"), amplitude=range(9))
    table = frame(TRIALS).assign(gain=["1,234", "", "", ""]).set_axis([7, 8, 9, 12])
    converted(spikes.to_csv(), table.to_csv(), out="x.npz")
    trials = Trials.load("x.npz")
    assert {name: x.tolist() for name, x in trials.channel_info.items()} == {"id": [2, 10], "area": ["ALM", "M1"]}
    assert {name: x.tolist() for name, x in trials.info.items()} == {
        "start_time": [1, 3], "cue": [0.1, 0.25], "side": ["right", "left"], "outcome": ["hit", "hit"],
        "gain": ["1,234", ""], "id": [7, 8],
    }  # fmt: skip
    assert converted(keep="outcome=miss").info["id"].tolist() == [2]
    assert converted(spikes.to_csv(), pool=2).channel_info["area"].tolist() == ["ALM+M1"]
    assert main(["inspect", "x.npz"]) == 0
    assert re.search(r"(?s)side: left, right.*id: 7, 8.*area: ALM, M1", capsys.readouterr().out)


def test_text_stays_text(capsys):
    def labelled(first, second, **options):
        return converted(trials=TRIALS.replace("right", first).replace("left", second), **options)

    for names in [
        ("01", "1"),
        ("null", "stim"),
        ("ba", "na"),
        ("9", "010"),
        ("90071992547409920", "90071992547409921"),
    ]:
        trials = labelled(*names)
        assert (trials.classes, trials.targets.tolist(), trials.info["side"].tolist()) == (names, [0, 1], [*names])
    assert "--keep 'side!=null'" in capsys.readouterr().out
    assert labelled("null", "stim", keep="side!=null").classes == ("stim",)
    assert labelled("01", "1", keep="side=01").classes == ("01",)
    assert labelled("1", "1.0").classes == ("1",)
    assert labelled("NA", "DA").classes == ("DA",)
    assert "(NA: 1; if that is a label, list --classes)" in capsys.readouterr().out
    assert labelled("NA", "DA", classes=["DA", "NA"]).targets.tolist() == [1, 0]
    assert_is_the_session(converted(SPIKES.replace("10,", "1,").replace("\n2,", "\n01,")))


def test_a_mistyped_stop_time_is_named(capsys):
    table = pd.DataFrame({"start_time": [1, 2, 3, 4, 5], "stop_time": [1.5, 2.5, 35000, 4.5, 5.5]})
    with pytest.raises(InputError, match=r"trial 2 \(trials.csv, line 4\) runs from 3 to 35,000 s") as error:
        converted(trials=table.to_csv(), onset=None, stop=None, label=None, keep=())
    advice = re.search("--keep '(.*)'", str(error.value))[1]
    assert convert("spikes.csv", table, dt=100, keep=advice).lengths.tolist() == [5] * 4
    convert("spikes.csv", table.replace(35000, 35), dt=100)
    assert "note: trial 2 (trials, row 2) runs from 3 to 35 s" in capsys.readouterr().out


def test_alf_folders():
    spikes = frame(SPIKES)
    arrays = {
        "spikes.times": spikes["time"], "spikes.clusters": spikes["unit"], "spikes.amps": np.full(9, 1.1),
        "clusters.acronym": np.array(list("abcdefghijk")), "_ibl_trials.cue": [0.1, 0.25],
        "_ibl_trials.intervals": [[1.0, 2.0], [3.0, 4.0]], "_ibl_trials.side": np.array(["right", "left"]),
    }  # fmt: skip
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    assert_is_the_session(convert(".", "trials.csv", **OPTIONS))
    trials = convert(".", ".", **OPTIONS | {"keep": ()})
    assert_is_the_session(trials)
    assert trials.channel_info["area"].tolist() == ["c", "k"]
    with pytest.raises(InputError, match="Give its folder"):
        convert(sorted(Path().glob("spikes.*.npy")), "trials.csv", **OPTIONS)


@pytest.mark.parametrize("other", [np.arange(50) % 7, np.random.default_rng(0).uniform(1, 4, 50)])
def test_files_of_other_data_are_not_taken_for_units(other):
    np.save("times.npy", np.linspace(1, 4, 50))
    np.save("other.npy", other)
    with pytest.raises(InputError, match="other.npy do not look like one unit's spike times"):
        convert(".", "trials.csv", **OPTIONS)


def test_a_spike_table_needs_no_header_where_its_values_tell():
    assert_is_the_session(converted(frame(SPIKES).iloc[:, ::-1].to_csv(index=False, header=False)))


def test_dataframes_and_workbooks():
    assert_is_the_session(convert(frame(SPIKES), frame(TRIALS), **OPTIONS))
    with pd.ExcelWriter("book.xlsx") as book:
        frame(TRIALS).to_excel(book, sheet_name="behaviour", startrow=2, startcol=1, index=False)
        frame(SPIKES.replace("1.25", "1.251")).to_excel(book, sheet_name="sorted")
    assert_is_the_session(convert("book.xlsx", "book.xlsx", **OPTIONS))


@pytest.mark.parametrize(
    "write",
    [
        lambda name, times: np.save(f"{name}.npy", times),
        lambda name, times: np.savetxt(f"{name}.txt", times, header="rig 3\nsorted: yes"),
        lambda name, times: np.savetxt(f"{name}.csv", [times], delimiter=","),
        lambda name, times: Path(f"{name}.txt").write_text("\n".join(map(str, times)).replace(".", ",")),
        lambda name, times: pd.DataFrame({"amplitude": 3, "time": times}).to_csv(f"{name}.csv"),
    ],
)
def test_one_file_a_unit(write):
    for unit, times in TRAINS.items():
        write(f"unit{unit}", times)
    assert_is_the_session(convert(".", "trials.csv", **OPTIONS))
    assert_is_the_session(convert(sorted(Path().glob("unit*")), "trials.csv", **OPTIONS))


def test_kilosort_folders(capsys):
    spikes = frame(SPIKES + "7,1.1\n")
    np.save("spike_times.npy", np.rint(spikes[["time"]].to_numpy() * 30000).astype(np.uint64))
    np.save("spike_clusters.npy", spikes["unit"].to_numpy(np.int32))
    Path("cluster_group.tsv").write_text("cluster_id\tgroup\n2\tgood\n7\tnoise\n10\tmua\n")
    with pytest.raises(InputError, match="samples.*--spike-time-unit"):
        convert(".", "trials.csv", **OPTIONS)
    Path("params.py").write_text("raise SystemExit\nsample_rate = 30000.\n")
    assert_is_the_session(convert(".", "trials.csv", keep_units="group=good|mua", **OPTIONS))
    assert_is_the_session(convert(".", "trials.csv", keep_units="id<100", **OPTIONS))
    assert "dropped 1 labelled noise (--keep-unit 'group=good|mua|noise'" in capsys.readouterr().out
    for condition in ("group=good|mua|noise", "id=2|7|10"):
        assert convert(".", "trials.csv", keep_units=condition, **OPTIONS).channels == 3
    Path("cluster_group.tsv").write_text("cluster_id\tgroup\n2\tgood\n7\tnoise\n")
    trials = convert(".", "trials.csv", keep_units="group!=noise", **OPTIONS)
    assert_is_the_session(trials)
    assert trials.channel_info["group"].tolist() == ["good", "unsorted"]
    Path("cluster_group.tsv").write_text("cluster_id\tKSLabel\n2\tgood\n7\tmua\n10\tgood\n")
    assert_is_the_session(convert(".", "trials.csv", keep_units="group=good", **OPTIONS))
    capsys.readouterr()
    assert main(["inspect", "."]) == 0
    assert {"units: 3, with 10 spikes at 30000 Hz", "  group: good, mua"} <= set(capsys.readouterr().out.splitlines())


def test_a_table_drops_its_noise_too():
    spikes = frame(SPIKES + "7,1.1\n")
    spikes["quality"] = np.where(spikes["unit"] == 7, "Noise", "fine")
    assert_is_the_session(convert(spikes, "trials.csv", **OPTIONS))


def test_the_newest_revision_of_an_alf_folder_and_its_table_of_trials(capsys):
    spikes = frame(SPIKES)
    for name in ("#2023-01-01#", "#2024-01-01#"):
        Path(name).mkdir()
    np.save("spikes.times.npy", spikes["time"])
    np.save("spikes.clusters.npy", np.zeros(9, int))
    np.save("clusters.acronym.npy", np.array(list("abcdefghijk")))
    np.save("#2023-01-01#/spikes.clusters.npy", np.arange(9))
    np.save("#2024-01-01#/spikes.clusters.npy", spikes["unit"])
    table = frame(TRIALS).rename(columns={"start_time": "intervals_0"})
    table.assign(cue=0.0).to_parquet("_ibl_trials.table.pqt")
    table.to_parquet("#2024-01-01#/_ibl_trials.table.pqt")
    for source, start in ((".", "start_time"), ("#2024-01-01#/_ibl_trials.table.pqt", "intervals_0")):
        trials = convert(".", source, **OPTIONS | {"onset": f"{start}+cue"})
        assert_is_the_session(trials)
        assert "area" not in trials.channel_info  # The areas are those of the first sorting's clusters.
    assert convert("#2023-01-01#", "trials.csv", **OPTIONS).channels == 9
    assert main(["inspect", "."]) == 0
    assert "trials: 4 rows" in capsys.readouterr().out
    spikes.to_parquet("spikes.parquet")
    assert_is_the_session(convert("spikes.parquet", "trials.csv", **OPTIONS))


@pytest.mark.parametrize("time_unit", [None, "ms"])
def test_timedeltas_are_times_in_their_own_unit(time_unit):
    spikes, table = frame(SPIKES), frame(TRIALS)
    spikes["time"] = pd.to_timedelta(np.rint(spikes["time"] * 1e6), "us")
    table["start_time"] = pd.to_timedelta(table["start_time"], "s")
    table["cue"] = table["cue"] * 1000 if time_unit else pd.to_timedelta(table["cue"] * 1000, "ms")
    lists = {"unit": [2, 10], "times": [spikes["time"][spikes["unit"] == unit].to_numpy() for unit in (2, 10)]}
    for source in (spikes, lists):
        assert_is_the_session(convert(source, table, time_unit=time_unit, **OPTIONS))
    assert_is_the_session(converted(spikes.to_csv(index=False), table.to_csv(index=False), time_unit=time_unit))


def test_the_command_reports_what_it_dropped_and_why(capsys):
    Path("spikes.csv").write_text(SPIKES + "2,\n")
    line = "convert spikes.csv --trials trials.csv --out x.h5 --dt 100 --onset start_time+cue --stop onset+0.2s"
    assert main(shlex.split(f"{line} --label side --keep outcome=hit --event late=onset+1e-1s")) == 0
    assert_is_the_session(Trials.load("x.h5"))
    assert Trials.load("x.h5").events["late"].tolist() == [2, 3]
    report = capsys.readouterr().out
    for part in (
        "trials: kept 2 of 4", "1 that fail outcome=hit (miss: 1)", "1 whose onset (start_time+cue) is empty",
        "spikes: kept 7 of 10", "1 that have no finite time", "2 that lie outside",
    ):  # fmt: skip
        assert part in report


def test_labels():
    assert converted(label=None).targets is None
    assert converted(classes=["up", "RIGHT", "left"]).targets.tolist() == [1, 2]
    np.testing.assert_allclose(converted(label="cue").targets, [0.1, 0.25])
    angles = TRIALS.replace("right", "135").replace("left", "-45")
    assert converted(trials=angles).classes == ("-45", "135")
    assert converted(trials=angles, regression=True).targets.tolist() == [135, -45]
    assert converted(trials=TRIALS.replace("right", "+").replace("left", "-")).classes == ("+", "-")


def test_units_numbered_on_each_electrode_stay_apart():
    spikes = frame(SPIKES).rename(columns={"unit": "electrode"}).assign(unit=1).to_csv(index=False)
    with pytest.raises(InputError, match=r"electrode\+unit"):
        converted(spikes)
    assert_is_the_session(converted(spikes, unit_column="electrode+unit"))
    assert_is_the_session(converted(SPIKES.replace("10,", "3.10,").replace("\n2,", "\n3.1,")))


def test_pooling_adds_channels():
    assert converted(pool=2).inputs[..., 0].T.tolist() == np.sum(COUNTS, axis=2).tolist()


def scaled(text, factor):
    table = frame(text)
    return table.assign(**{c: table[c] * factor for c in ("time", "start_time", "cue") if c in table}).to_csv()


def test_other_units_of_time():
    assert_is_the_session(converted(scaled(SPIKES, 1e3), scaled(TRIALS, 1e3), time_unit="ms"))
    assert_is_the_session(converted(scaled(SPIKES, 15e3), spike_time_unit="15kHz"))
    mixed = frame(TRIALS).assign(cue=[100, 250, 100, None]).to_csv()
    assert_is_the_session(converted(trials=mixed, onset="start_time+cue:ms"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "choice"}, "no column 'choice'. Its columns are: start_time, cue, side, outcome"),
        ({"keep": "outcome=correct"}, "It holds: hit, miss"),
        ({"keep": "outcome"}, "not a condition"),
        ({"keep": "cue>9"}, "No trials are left: 4 that fail"),
        ({"stop": "onset+200"}, "needs a unit"),
        ({"stop": "onset+"}, "not a sum"),
        ({"stop": None}, "--stop is needed"),
        ({"onset": "stop-1s"}, "defined by each other"),
        ({"onset": "cue", "stop": "start_time+1s"}, r"start_time\+COLUMN"),
        ({"dt": 0.01}, "for 0.01 s give 10"),
        ({"dt": 0.1, "stop": "onset+20s"}, "limit is 100,000"),
        ({"classes": ["left"]}, "'right' is not among"),
        ({"label": None, "regression": True}, "does not apply"),
        ({"spikes": scaled(SPIKES, 1e3)}, "spike times look to be in ms"),
        ({"spikes": scaled(SPIKES, 1e6)}, "spike times look to be in us"),
        ({"trials": scaled(TRIALS, 1e3)}, "trials' times look to be in ms"),
        ({"spikes": scaled(SPIKES, 1e3), "trials": scaled(TRIALS, 1e3)}, "times look to be in ms"),
        ({"spikes": scaled(SPIKES, 3e4), "time_unit": "30kHz"}, "trials' times look to be in s:"),
        ({"trials": TRIALS.replace("0.1,", "100,").replace("0.25", "250")}, "COLUMN:ms"),
        ({"spikes": "time\nabout 1.1\n1.2\n1.3\n3.1\n3.2\n"}, "line 2: 'about 1.1'"),
        ({"spikes": WIDE.add_prefix("unit").to_csv().replace("3.05", "3.O5")}, "line 4: '3.O5'"),
        ({"spikes": SPIKES.replace("\n", "\n,ms\n", 1)}, "looks to be in ms"),
        ({"spikes": "1.1x\n1.2\n"}, "line 1: '1.1x'"),
        ({"spikes": SPIKES.replace("time", "time_ms")}, "looks to be in ms"),
        ({"spikes": "unit,time\n1,2.5\n"}, "on one clock"),
        ({"spikes": SPIKES.replace(".", ",")}, "line 2 has more cells"),
        ({"spikes": SPIKES + '2,"3,1"\n'}, "line 11.*one decimal mark"),
        ({"spikes": 'unit,time\n2,"1,100"\n'}, "line 2.*decimals or thousands"),
        ({"spikes": SPIKES + "2,soon\n"}, "line 11: 'soon'"),
        ({"spikes": SPIKES + "Total,9\n"}, "line 11: 'Total'"),
        ({"spikes": SPIKES + ",1.1\n"}, "line 11: this spike has no unit"),
        ({"spikes": "1,2\n3,4\n"}, "no header"),
        ({"spikes": "unit,cluster,time\n1,2,1.1\n"}, "--unit-column"),
        ({"spikes": "unit,time,time\n1,2,1.1\n"}, "twice"),
        ({"spikes": "trial,unit,time\n0,1,0.1\n", "start": "0", "onset": "cue"}, "from_spike_times"),
        ({"spikes": b"\x89HDF\r\n\x1a\n\0\0"}, "binary"),
        ({"spikes": ""}, "no spikes"),
        ({"trials": TRIALS.partition("\n")[0]}, "no trials"),
        ({"trials": TRIALS.replace(",", " ")}, "line 5 has fewer"),
        ({"trials": TRIALS.replace("right", "Left")}, "spelled almost alike"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(arguments, message):
    with pytest.raises(InputError, match=message):
        converted(**arguments, out="x.npz")
    assert sorted(path.name for path in Path().iterdir()) == ["spikes.csv", "trials.csv"]


@pytest.mark.parametrize(
    ("broken", "advice"),
    [
        ({"spikes": scaled(SPIKES, 1e3).replace("time", "time_ms"), "trials": scaled(TRIALS, 1e3)}, "--time-unit ms"),
        ({"spikes": SPIKES.replace("unit,", "nid,")}, "--unit-column"),
        ({"spikes": frame(SPIKES).assign(time=lambda x: x["time"] * 1e4).astype(int).to_csv(index=False, header=False),
          "spike_time_unit": "10kHz"}, "--unit-column 1 --time-column 2"),
        ({"spikes": frame(SPIKES.replace("1.2999", "1.29")).to_csv(decimal=",", float_format="%.3f")}, "--decimal ,"),
        ({"trials": TRIALS.replace("5.0,0.1,left,miss", "5.0,0.1,Left,hit")}, "--classes"),
    ],
)  # fmt: skip
def test_the_advice_in_a_refusal_can_be_followed(broken, advice):
    with pytest.raises(InputError, match=advice):
        converted(**broken)
    words = shlex.split({"--unit-column": "--unit-column nid", "--classes": "--classes left,right"}.get(advice, advice))
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    options |= {"classes": options["classes"].split(",")} if "classes" in options else {}
    assert_is_the_session(converted(**broken, **options)[:2])


def test_pickles_and_broken_workbooks_are_refused():
    np.save("unit.npy", np.array([{}], object))
    Path("book.xlsx").write_bytes(b"PK\x03\x04")
    for name, message in {"unit.npy": "pickled", "book.xlsx": "truncated", "absent.csv": "no such file"}.items():
        with pytest.raises(InputError, match=message):
            convert(name, "trials.csv", **OPTIONS)


def test_the_command_in_the_manual_runs(tmp_path, capsys):
    root = Path(__file__).parents[2]
    command, printed = (root / "docs/convert.md").read_text().split("```")[1:4:2]
    (tmp_path / "data").symlink_to(root / "data")
    assert main(shlex.split(command.replace("\\\n", ""))[2:]) == 0
    assert capsys.readouterr().out.strip() == printed.strip()


def test_real_tables(real_data):
    folder = real_data / "spike_files"
    with pytest.raises(InputError, match="in us"):
        convert(folder / "grasshopper_spike_times1.txt", dt=1, start="0", stop="10s")
    trials = convert(folder / "grasshopper_spike_times1.txt", dt=1, start="0", stop="10s", time_unit="us")
    expected = np.loadtxt(folder / "grasshopper_spike_times1.txt").astype(int) // 1000
    np.testing.assert_array_equal(trials.inputs.ravel(), np.bincount(expected, minlength=10000))

    table = pd.read_csv(folder / "trials_df_test.csv")
    trials = convert(
        {"time": table["stimOn_times"]}, folder / "trials_df_test.csv", dt=10, start="stimOn_times-100ms",
        stop="stimOn_times+100ms", label="choice", keep="contrastLeft>0",
    )  # fmt: skip
    kept = table[(table["contrastLeft"] > 0) & table["stimOn_times"].notna()]
    assert [int(trials.classes[label]) for label in trials.targets] == kept["choice"].tolist()
    assert trials.inputs[10].all()
