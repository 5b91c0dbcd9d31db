"""Run the commands of `docs/tutorial.md`, and replace its figures with their plots."""

import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import typer
from PIL import Image

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
STEP = re.compile(
    r"```console\n\$ rnnbench (?P<sample>.*?)\n(?P<output>.*?)```"
    r".*?```math\n.*?```sh\nrnnbench (?P<command>[^\n]*)\n```"
    r"\s+Open `(?P<plot>.*?)`\.\s+!\[.*?\]\((?P<figure>.*?)\)"
    r".*?\*\*Try\*\* `(?P<exercise>.*?)`",
    re.S,
)


class Step(NamedTuple):
    sample_arguments: list[str]
    sample_output: str
    run_arguments: list[str]
    plot_path: Path
    """The plot that `run_arguments` writes, relative to the working directory."""
    figure_path: Path
    """The copy of that plot that the page displays."""
    exercise_overrides: list[str]


def parse_steps() -> list[Step]:
    """Return the numbered sections of the tutorial, in order."""
    steps = []
    for number, section in enumerate(re.findall(r"^## \d.*?(?=^## )", PAGE.read_text("utf-8"), re.M | re.S), 1):
        if not (match := STEP.search(section)):
            raise ValueError(f"Step {number} of {PAGE} needs an example, equation, command, figure and exercise.")
        sample, command, exercise = (shlex.split(match[name]) for name in ("sample", "command", "exercise"))
        steps.append(
            Step(sample, match["output"], command, Path(match["plot"]), PAGE.parent / match["figure"], exercise)
        )
    return steps


def main(numbers: Annotated[list[int] | None, typer.Argument(help="Step numbers. By default, all.")] = None) -> None:
    steps = dict(enumerate(parse_steps(), 1))
    if unknown_numbers := set(numbers or ()) - steps.keys():
        raise typer.BadParameter(f"there is no step {min(unknown_numbers)}; choose from 1 to {len(steps)}.")
    for number in numbers or steps:
        step, start_time = steps[number], time.monotonic()
        with TemporaryDirectory() as directory:
            subprocess.run([sys.executable, "-m", "rnnbench", *step.run_arguments], cwd=directory, check=True)
            with Image.open(directory / step.plot_path) as image:
                # A 256-colour palette more than halves the file size.
                image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(step.figure_path, optimize=True)
        print(f"Step {number} took {time.monotonic() - start_time:.0f} s, and wrote {step.figure_path}.", flush=True)


if __name__ == "__main__":
    typer.run(main)
