"""Reading the class tables that we ship and that labelling tools export."""

import csv
import re
from collections.abc import Iterable, Sequence
from importlib import resources

from etils import epath

from spnet_jax.data.dataset import Color, default_color
from spnet_jax.data.labels import Code, LabelMap
from spnet_jax.errors import UserError
from spnet_jax.files import read_text


def benchmark_rows(name: str) -> list[dict[str, str]]:
    text = (resources.files(__package__) / "tables" / f"{name}.csv").read_text("utf-8")
    return list(csv.DictReader(text.splitlines()))


def benchmark(name: str, ignore: Sequence[Code], *, unscored: Iterable[int], voc_colors: bool = False) -> LabelMap:
    """Values in `unscored` that are no class are ignored."""
    rows = benchmark_rows(name)
    classes = [(row["name"], int(row["value"])) for row in rows]
    colors = [_color(bytes.fromhex(row["color"])) for row in rows if row["color"]]
    unused = set(unscored) - {value for _, value in classes}
    synonyms = _voc_colors(len(classes)) if voc_colors else None
    return LabelMap(classes, [*unused, *ignore], origin=name, colors=colors, synonyms=synonyms)


def labelme(root: epath.Path, ignore: Sequence[Code]) -> LabelMap:
    path = root / "class_names.txt"
    names = [line for line in _lines(path, "labelme") if line != "__ignore__"]
    classes = [(name, value) for value, name in enumerate(names)]
    unscored = [255] if len(names) <= 255 else []  # labelme's −1, in a byte
    return LabelMap(classes, [*unscored, *ignore], origin=path, synonyms=_voc_colors(len(names)))


def cvat(root: epath.Path, ignore: Sequence[Code]) -> LabelMap:
    path, classes = root / "labelmap.txt", []
    for line in _lines(path, "CVAT (Segmentation mask 1.1)"):
        if line.startswith("#"):
            continue
        match = re.fullmatch(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?", line)
        if not match or max(color := _color(map(int, match.groups()[1:]))) > 255:
            raise UserError(f"{path} has the line {line!r}. Each line must be name:r,g,b:: with values up to 255.")
        classes.append((match[1], color))
    return LabelMap(classes, ignore, origin=path)


def roboflow(root: epath.Path, ignore: Sequence[Code]) -> LabelMap:
    paths = [folder / "_classes.csv" for folder in sorted(root.iterdir()) if folder.is_dir()]
    first, *others = [path for path in paths if path.exists()] or [root / "train" / "_classes.csv"]
    classes = _roboflow_table(first)
    for other in others:
        if _roboflow_table(other) != classes:
            raise UserError(f"{other} and {first} list different classes. Export all the splits together.")
    return LabelMap(classes, ignore, origin=first)


def _roboflow_table(path: epath.Path) -> list[tuple[str, int]]:
    # Spreadsheets save with semicolons or tabs in some locales, and add empty cells.
    lines = [line for line in _lines(path, "Roboflow (semantic masks)") if line.strip(',;\t" ')]
    header = next((i for i, line in enumerate(lines) if re.match(r'"?\s*pixel[ _]*value', line, re.I)), -1)
    separator = re.search(r"[,;\t|]", lines[max(header, 0)] if lines else "")
    classes = []
    for row in csv.reader(lines[header + 1 :], delimiter=separator[0] if separator else ",", skipinitialspace=True):
        value, *name = [cell.strip() for cell in row if cell.strip()] or [""]
        if not (value.isdecimal() and int(value) < 2**16 and name):
            raise UserError(f"{path} has the row {row}. Each row must be a whole pixel value, then a class name.")
        classes.append((", ".join(name), int(value)))  # Roboflow does not quote commas in names
    return sorted(classes, key=lambda entry: entry[1])


def _lines(path: epath.Path, tool: str) -> list[str]:
    if not path.exists():
        raise UserError(f"{path} is missing. Set data.root to the folder of a {tool} export.")
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def _color(values: Iterable[int]) -> Color:
    red, green, blue = values
    return red, green, blue


def _voc_colors(classes: int) -> dict[Code, Code]:
    return {default_color(value): value for value in (*range(classes), 255)}
