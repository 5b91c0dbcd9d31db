"""The plots that `show` saves in a trial's `pictures/` directory, which the report embeds."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from rnnbench.errors import InputError
from rnnbench.formatting import Table
from rnnbench.store.files import (
    PICTURE_INDEX,
    PICTURES,
    is_generated_file,
    read_json_file,
    require_replaceable,
    write_atomically,
)


class PlotIndex(BaseModel):
    table: Table
    titles: dict[str, str] = {}
    """By file name."""
    step: int | None = None
    """The update whose weights were plotted. The plots are stale if `best_step` differs."""

    def save(self, trial_directory: Path) -> None:
        write_atomically(trial_directory / PICTURES / PICTURE_INDEX, self.model_dump_json(indent=1))


def remove_plots(trial_directory: Path) -> None:
    """Remove the plot index of `trial_directory` and the files that it lists, and no others."""
    index_path = trial_directory / PICTURES / PICTURE_INDEX
    require_replaceable(index_path)
    with suppress(FileNotFoundError, InputError):  # without an index, plots are overwritten one by one
        names = read_json_file(PlotIndex, index_path).titles
        for path in list(index_path.parent.iterdir()):
            if path.name in names and is_generated_file(path):
                path.unlink()
    index_path.unlink(missing_ok=True)


def read_plot_indexes(directory: Path) -> dict[str, tuple[PlotIndex, dict[str, bytes]]]:
    """Return, by the name of each trial in `directory`, its plot index and its PNG images by title."""
    indexes = {}
    pattern = f"{PICTURES}/{PICTURE_INDEX}"
    for path in filter(is_generated_file, sorted([*directory.glob(pattern), *directory.glob(f"*/{pattern}")])):
        index, files = read_json_file(PlotIndex, path), {file.name: file for file in path.parent.glob("*.png")}
        images = {title: files[name].read_bytes() for name, title in index.titles.items() if name in files}
        indexes[path.resolve().parent.parent.name] = index, images
    return indexes
