"""What dipy_cmm_regions does with one subject's labels and maps."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dipy_cmm._support.errors import InputError, choose
from dipy_cmm._support.images import ImageFile
from dipy_cmm.acquisition.table import PGSETable
from dipy_cmm.geometry.grids import load_scalar_map
from dipy_cmm.study.joint import JOINT_COLUMNS, is_data_of, joint_table
from dipy_cmm.study.label_images import LabelImage, image_stem, listed_labels, read_label_names
from dipy_cmm.study.map_sources import MapSource
from dipy_cmm.study.marked import NOT_TISSUE
from dipy_cmm.study.regions import MARK_COLUMNS, SUMMARY_COLUMNS, Regions, RegionTable
from dipy_cmm.workflows.inputs import find_scans

# Of the label images of dipy_cmm_angles, those that a study of the left wall tabulates.
_WALL_LABELS = ("wall.nii.gz", "layers.nii.gz", "segments.nii.gz")
_HEADLINE_KINDS = ("cellularity", "radius", "fraction")


def label_images(path: Path, words: Sequence[str] | None, *, aha: bool) -> list[LabelImage]:
    """The label image at `path`, or those of a folder, with any names that the user gave."""
    if path.is_dir():
        files = [path / name for name in _WALL_LABELS if name in listed_labels(path)]
        if not files:
            raise InputError(
                f"{path} is not a folder from dipy_cmm_angles. Name the label image first, and "
                "then the fits or maps."
            )
        if words:
            raise InputError(f"--names is for one label image, but {path} holds several.")
        return [LabelImage.read(file) for file in files]
    image, names = LabelImage.read(path), dict[int, str]()
    if aha:
        from dipy_cmm.cardiac import AHA_NAMES

        names |= AHA_NAMES
    for word in [words] if isinstance(words, str) else words or ():
        if named := re.fullmatch(r"\s*(-?\d+)\s*=\s*(\S.*?)[\s,]*", word):
            names[int(named[1])] = named[2]
        elif Path(word).is_file():
            names |= read_label_names(word)
        else:
            raise InputError(f'--names takes a table, or words like 1="benign zone", not {word!r}.')
    return [replace(image, names=image.names | names)]


def joint_data(sources: list[MapSource], files: Sequence[str], options: dict[str, Any]) -> NDArray:
    """The measurements of a scan that the fits were made from."""
    fits = [source.fit for source in sources if source.fit is not None]
    if not fits:
        raise InputError("--joint needs a fit's folder among the maps.")
    (scan,) = find_scans(files, **options)
    wanted = set(_weightings(fits[0].model.gtab))
    data = scan.load(np.array([row in wanted for row in _weightings(scan.gtab)]))
    if not all(is_data_of(fit, data) for fit in fits):
        raise InputError(
            f"The fit was not made from {scan.images[0].path}. Give --joint the same files, in "
            "the same order and with the same mask and options, as dipy_fit_cmm."
        )
    return data


def _weightings(gtab: PGSETable) -> list[tuple[float, ...]]:
    """What --shells and --diffusion_times choose measurements by."""
    times = [values for values in (gtab.big_delta, gtab.echo_time) if values is not None]
    return list(map(tuple, np.column_stack([gtab.bvals, *times]).round(6).tolist()))


class Survey:
    """Each label image, laid on the grid of each source of maps."""

    def __init__(
        self, images: list[LabelImage], sources: list[MapSource], say: Callable[[str], None]
    ) -> None:
        self.images, self.sources, self._say = images, sources, say
        self._laid: dict[tuple, tuple[NDArray, Regions]] = {}
        for source in sources:
            if source.further is not None:
                folder = next(iter(source.files.values())).parent
                say(f"Took the {source.which} fit of {folder.name}. For the other: --fit plain.")

    def _lay(self, image: LabelImage, source: MapSource) -> tuple[NDArray, Regions]:
        key = image.path, source.shape, np.asarray(source.affine).round(5).tobytes()
        if key not in self._laid:
            labels = image.on_grid(source.shape, source.affine)
            if labels is not image.labels:
                self._say(f"Carried {image.path} to the maps' grid, by each voxel's main label.")
            self._laid[key] = labels, Regions(labels)
        return self._laid[key]

    def table(self, data: NDArray | None) -> RegionTable:
        """The rows of regions.csv. With the scan's `data`, they gain the joint fit."""
        rows = []
        for (order, image), source in product(enumerate(self.images), self.sources):
            labels, regions = self._lay(image, source)
            joint = {}
            if data is not None and source.fit is not None:
                fit = source.further if source.which == "extended" else source.fit
                for row in joint_table(fit or source.fit, data, labels).rows:
                    joint[row[0], source.names.get(row[2])] = row[-len(JOINT_COLUMNS) :]
            blank = () if data is None else (None,) * len(JOINT_COLUMNS)
            for row in regions.summaries(source.sample(regions.voxels), image.names):
                whole = *row, image_stem(image.path), *joint.get((row[0], row[2]), blank)
                rows.append((order, whole))
        header = *SUMMARY_COLUMNS, *MARK_COLUMNS, "labels", *JOINT_COLUMNS * (data is not None)
        rows.sort(key=lambda entry: (entry[0], entry[1][0]))
        table = RegionTable(header, [row for _, row in rows])
        if any(source.fit for source in self.sources) and not any(
            row["count"] for row in table.records() if row["fit"]
        ):
            raise InputError(f"No region of {self.images[0].path} holds a fitted voxel.")
        return table

    def comparison(self, first: int, second: int) -> RegionTable:
        """The rows of comparison.csv."""
        if len(self.images) > 1:
            raise InputError("--compare is for one label image, such as segments.nii.gz.")
        tables = []
        for source in self.sources:
            _, regions = self._lay(self.images[0], source)
            tables.append(regions.comparison(source.sample(regions.voxels), first, second))
        return RegionTable(tables[0].header, [row for table in tables for row in table.rows])

    def draw(self, anatomy: str, name: str | None, path: Path) -> None:
        """Save a figure of one map and the last label image, over the anatomy."""
        from dipy_cmm.report.figures import save_figure, with_unit
        from dipy_cmm.report.regions import overlay_figure

        owners = {each: source for source in self.sources for each in source.names.values()}
        if name is None:
            kinds = {n: m.kind for s in self.sources for n, m in s.sample(np.arange(1)).items()}
            ranked = [n for kind in _HEADLINE_KINDS for n in kinds if kinds[n] == kind]
            name = [*ranked, *kinds][0]
        name = choose("map", name, owners)
        source, image, labels = owners[name], ImageFile(anatomy), self.images[-1]
        values = np.full(source.shape, np.nan, np.float32)
        voxels = source.fit.maps.region.flat_index if source.fit else np.arange(values.size)
        shown = source.sample(voxels)[name]
        values.flat[voxels] = shown.values
        undetermined = np.zeros(source.shape, np.float32)
        undetermined.flat[voxels] = shown.undetermined
        fit = f", {shown.source} fit" * bool(shown.source)
        figure = overlay_figure(
            (load_scalar_map(anatomy, image.shape, image.affine), image.affine),
            (values, source.affine),
            (labels.labels, labels.affine),
            label=with_unit(shown.title or name, shown.unit) + fit,
            names=labels.names,
            undetermined=undetermined,
        )
        save_figure(figure, path)


def digest(table: RegionTable) -> RegionTable:
    """The rows and columns that are worth printing."""
    records = table.records()
    records = [row for row in records if row["kind"] not in NOT_TISSUE] or records
    for row in records:
        row["marked"] = "" if np.isnan(row["marked"]) else f"{row['marked']:.0%}"
    columns = "region", "name", "map", "unit", "count", "mean", "std", "median", "marked"
    columns += JOINT_COLUMNS[:3] * (JOINT_COLUMNS[0] in table.header)  # type: ignore[assignment]
    return RegionTable(columns, [tuple(row[name] for name in columns) for row in records])


def doubts(table: RegionTable) -> Iterator[str]:
    """Say which of the main quantities are marked in most of a region."""
    rivals = "The fit's report names the rival models, and gives their values."
    if all(row["fit"] != "extended" for row in table.records()):
        rivals += " If it has an extended/, compare what --fit extended gives."
    advice = {
        "undetermined": "Such a summary leans on the bounds. The region's joint data may "
        "determine it: see --joint.",
        "model_dependent": rivals,
    }
    records = [row for row in table.records() if row["kind"] in _HEADLINE_KINDS]
    for mark, remedy in advice.items():
        found: dict[str, list[str]] = {}
        for row in records:
            is_settled = mark == "undetermined" and row.get("joint_marks") == ""
            if row[mark] > 0.5 and not is_settled:
                found.setdefault(row["map"], []).append(row["name"] or f"region {row['region']}")
        parts = [
            f"{name} in {', '.join(places) if len(places) < 4 else f'{len(places)} regions'}"
            for name, places in found.items()
        ]
        if parts:
            yield f"Mostly {mark.replace('_', ' ')}: {'; '.join(parts)}. {remedy}"
