"""Tables of file names and labels."""

import json

import numpy as np
import pytest
from PIL import Image

from ordpool_keras.experiments import load_dataset

LABELS = {f"img/{n:03}.png": ("NA", "dog")[n % 2] for n in range(12)}
SPLITS = ["train"] * 6 + ["dev"] * 2 + ["Test"] * 4


@pytest.fixture
def write_table(tmp_path):
    """Writes a table with a row for each image, whose brightness is its row index."""
    (tmp_path / "img").mkdir()
    for n, name in enumerate(LABELS):
        Image.new("L", (4, 4), n).save(tmp_path / name)

    def write(row, header="", footer="", encoding="utf-8", name="labels.csv", **columns):
        columns = {
            "file": list(LABELS),
            "windows_file": [file.replace("/", "\\") for file in LABELS],
            "label": list(LABELS.values()),
            "n": range(12),
            "split": SPLITS,
        } | columns
        rows = (row.format(**{k: v[n % len(v)] for k, v in columns.items()}) for n in range(12))
        (tmp_path / name).write_bytes((header + "".join(rows) + footer).encode(encoding))
        return tmp_path / name

    return write


def get_labels(dataset):
    """Returns the class name or the multi-label row of each image, in the table's order."""
    labels = {}
    for split in dataset.splits.values():
        for image, label in zip(split.images, split.labels.tolist(), strict=True):
            labels[image[0, 0, 0]] = label if dataset.multi_label else dataset.class_names[label]
    return [labels[n] for n in range(12)]


@pytest.mark.parametrize(
    "form",
    [
        ("{file},{label}\n", "file,label\n"),
        ("{file},{label}\n", "\nfile,label\n"),
        ("{file}\t{label}\n",),
        ("{file}|{label}\r",),
        ("{file}  {label}      mono\n",),
        ("{windows_file};{label};\r\n;;\r\n", "\ufeffFile name;Kind;\r\n", ";;\r\n\r\n"),
        ('"{label}", "{file}"\n', '"y", "x"\n'),
        ("{n},{file},0.5,{label} \n", ",path,score,Class\n"),
        ("img/{n:03},{label}\n", "id,label\n"),
        ("img/{n:03},{label}\n",),
    ],
)
def test_table_dialects(write_table, form):
    dataset = load_dataset(write_table(*form))
    assert get_labels(dataset) == list(LABELS.values())
    assert len(dataset.test) == 4
    assert [int(file[4:7]) for file in dataset.test.files] == list(dataset.test.images[:, 0, 0, 0])


@pytest.mark.parametrize(
    ("name", "delimiter", "expected"),
    [
        ("labels.txt", " ", ("2", "10")),
        ("labels.txt", " ", ("0.3333333333333333", "1.0")),
        ("labels.txt", " ", ("007", "08")),
        ("labels.csv", ";", ("O'Neil", "it's a pug")),
        ("labels.tsv", "\t", ("elm, wych", "oak, red")),
        ("labels.csv", ",", ("plain", "salt 'n' pepper")),
        ("labels.csv", ",", ("great dane", "toy poodle")),
    ],
)
def test_class_names_are_kept_as_written(write_table, name, delimiter, expected):
    path = write_table("{file}" + delimiter + "{label}\n", name=name, label=expected)
    assert load_dataset(path).class_names == expected


def test_heading_may_equal_the_stem_of_an_image(write_table, tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "image.png")
    dataset = load_dataset(write_table("{file},{label}\n", "image,label\n"))
    assert get_labels(dataset) == list(LABELS.values())


def test_decimal_commas(write_table, tmp_path):
    path = write_table("{n:03}.png;{label}\n", label=["0,5", "1,5"])
    assert load_dataset(path, image_folder=tmp_path / "img").class_names == ("0,5", "1,5")


def test_options_resolve_ambiguous_columns(write_table, tmp_path):
    path = write_table("{file},img/000.png,{n},{label}\n", "photo,mask,age,kind\n")
    with pytest.raises(ValueError, match=r"1 \('photo'\), 2 \('mask'\).*--file-column"):
        load_dataset(path)
    with pytest.raises(ValueError, match=r"3 \('age'\), 4 \('kind'\).*--label-column"):
        load_dataset(path, file_column="photo")
    moved = path.rename(tmp_path / "img/labels.csv")
    with pytest.raises(ValueError, match=r"line 2.*--image-folder.*img/000\.png"):
        load_dataset(moved, file_column=1, label_column="Kind")
    dataset = load_dataset(moved, file_column=1, label_column=4, image_folder=tmp_path)
    assert get_labels(dataset) == list(LABELS.values())


def test_roles_and_unused_columns_and_files_are_reported(write_table, tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "img/extra.png")
    path = write_table("{file},{label},{split},{n}\n", "file,label,split,age_group\n")
    assert load_dataset(path).notes == (
        "Columns: file 1 ('file'); label 2 ('label'); split 3 ('split')",
        "Not used, columns (1): 4 ('age_group')",
        "Not used, files that no row names (1): img/extra.png",
    )


@pytest.mark.parametrize(
    ("heading", "selector"), [("patient", "patient"), ("Group", None), ("group_id", None)]
)
def test_groups_stay_together(write_table, heading, selector):
    path = write_table("{file},p{n},{label}\n", f"file,{heading},label\n", n=np.arange(12) // 2)
    dataset = load_dataset(path, group_column=selector)
    train, test = (set(split.images[:, 0, 0, 0] // 2) for split in (dataset.train, dataset.test))
    assert (len(train), len(test), len(set(dataset.train.groups))) == (4, 2, 4)


@pytest.mark.parametrize(
    ("header", "selector"), [("", None), ("file,split,y\n", None), ("file,use,kind\n", "use")]
)
def test_split_column_is_followed(write_table, header, selector):
    dataset = load_dataset(write_table("{file},{split},{label}\n", header), split_column=selector)
    assert get_labels(dataset) == list(LABELS.values())
    assert dataset.validation.files.tolist() == ["img/006.png", "img/007.png"]
    assert len(dataset.test) == 4


def test_stored_arguments_reload_the_data_set(write_table, tmp_path, monkeypatch):
    write_table("{file},{n},{label}\n")
    monkeypatch.chdir(tmp_path)
    dataset = load_dataset("labels.csv", (np.int64(2), 3), label_column=3, image_folder=".")
    arguments = json.loads(json.dumps(dataset.describe()))["load_arguments"]
    monkeypatch.chdir("img")
    assert load_dataset(**arguments).fingerprint == dataset.fingerprint


def test_one_hot_columns(write_table):
    path = write_table("{file},{label}\n", "file,oak,elm\n", label=["1,0", "0,1"])
    assert get_labels(load_dataset(path, label_column=["oak", "elm"])) == ["oak", "elm"] * 6


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("dent,rust", ["0,1", "1,0", "1,1", "0,0"], {"multi_label": True}),
        ("labels", ["rust", "dent", "rust | dent", ""], {"label_separator": "|"}),
    ],
)
def test_multi_label(write_table, header, cells, options):
    dataset = load_dataset(write_table("{file},{y}\n", f"file,{header}\n", y=cells), **options)
    assert dataset.class_names == ("dent", "rust")
    assert get_labels(dataset) == [[0, 1], [1, 0], [1, 1], [0, 0]] * 3


def test_joined_labels_require_a_separator(write_table):
    path = write_table("{file},{label}\n", "file,label\n", label=["rust", "dent", "rust dent"])
    with pytest.raises(ValueError, match=r"'rust dent'.*--label-separator"):
        load_dataset(path)
    assert len(load_dataset(path, label_separator="").class_names) == 3


def test_several_inputs_with_absent_modalities(write_table, tmp_path):
    for n in range(12):
        np.save(tmp_path / f"{n}.npy", np.full((n + 1, 5), n, "float32"))
    sounds = ["", *(f"{n}.npy" for n in range(1, 12))]
    files = [file if n != 1 else "" for n, file in enumerate(LABELS)]
    header = "image,sound,label,split\n"
    path = write_table("{file},{sound},{label},{split}\n", header, file=files, sound=sounds)
    dataset = load_dataset(path, file_column=["image", "sound"])
    assert (dataset.input_shape, dataset.deep_bits) == ([(4, 4, 1), (None, 5)], [16, None])
    (images, sounds), (_, mask), present, _ = dataset.train.get_batch([0, 1, 2])
    assert present.tolist() == [[True, False], [False, True], [True, True]]
    assert images[:, 0, 0, 0].tolist() == [0, 0, 2]
    assert sounds[..., 0].tolist() == [[0, 0, 0], [1, 1, 0], [2, 2, 2]]
    assert mask.sum(1).tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(3, 9), (7, 9)], (None, 9)),
        ([(7, 9)], (7, 9)),
        ([(3,), (7,)], (None, 1)),
        ([(6, 7, 8)], (6, 7, 8, 1)),
    ],
)
def test_one_array_for_each_sample(write_table, tmp_path, shapes, expected):
    for n in range(12):
        np.save(tmp_path / f"{n}.npy", np.full(shapes[n % len(shapes)], n, "float32"))
    path = write_table("{n}.npy,{label}\n")
    assert load_dataset(path).input_shape == expected
    np.save(tmp_path / "5.npy", np.full(shapes[0], np.nan))
    with pytest.raises(ValueError, match=r"5\.npy contains NaN"):
        load_dataset(path)
    np.save(tmp_path / "5.npy", np.ones((7, 2)))
    with pytest.raises(ValueError, match=r"shape=\(7, 2\) in .*5\.npy"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ("{label}", {"footer": "img/001.png,dog\n"}, "lines 2 and 13 both list 'img/001.png'"),
        ("{label}", {"footer": "img/001.png,\n"}, "line 13, column 2 .* expected a label"),
        ("{label}", {"footer": "img/001.png,Dog\n"}, "'dog' and 'Dog' would be two labels"),
        ("{label}", {"label": ["1", "2", "1.0"]}, "'1' and '1.0' would be two labels"),
        ("{label}", {"footer": "img/001.png,a,b\n"}, "line 13 has"),
        ("{label}", {"header": "My cats\nfile,label\n"}, "line 1 .* Delete any title"),
        ("{label}", {"header": "My cats,\nfile,label\n"}, "Delete any title"),
        ("{label}", {"header": "Datei,Größe\n", "encoding": "cp1252"}, "save it as 'CSV UTF-8'"),
        ("{label}", {"header": "img/001.png,dog,big\n"}, "line 2 has"),
        (",cam{n}", {"header": "file,label,camera\n"}, "line 2, column 2 .* expected a label"),
        (",cam{n}", {}, "line 1, column 2 .* expected a label"),
        ("{label}", {"label": ["0", "1", "#N/A"]}, "line 3.* expected a number.*'#N/A'"),
        ("{label}", {"header": 'file,label\nimg/001.png,"dog\n'}, "unexpected end of data"),
        ("{label}", {"encoding": "utf-16-le"}, "NULL byte"),
        ("{n},{n},{label}", {"header": "file,x,y,species\n"}, "--label-column"),
        ("{label},{n}", {"header": "file,label,is_valid\n"}, "expected a split name"),
        ("{label},{n}", {"header": "file,label,group\n", "n": ["P3", "p3"]}, "'P3' and 'p3'"),
        ("{label},{split}", {"split": [*SPLITS[:3], "trian", *SPLITS[4:]]}, "line 4.*'trian'"),
        ("{label},{n}", {"header": "a,y,set\n", "n": ["train", "train", "eval"]}, "'eval'"),
        ("{label},{n},{split}", {"header": "a,y,group,b\n", "n": "pq"}, "share groups"),
    ],
)
def test_invalid_table_raises_value_error(write_table, row, changes, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_table("{file}," + row + "\n", **changes))


@pytest.mark.parametrize("text", ["", "file,label\n"])
def test_table_without_samples_raises_value_error(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match="Cannot read the table"):
        load_dataset(tmp_path / "labels.csv")
