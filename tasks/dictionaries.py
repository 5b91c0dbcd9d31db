"""Dictionaries as pairs of a word and a definition: from a two-column file, from WordNet, or synthetic."""

import csv
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from rnnbench.errors import InputError

from .files import read_lines

Entry = tuple[str, str]
WORD_HEADINGS = {"word", "words", "term", "headword", "lemma"}
GLOSS_HEADINGS = {"definition", "definitions", "gloss", "meaning", "description"}
MAX_TITLE_LINES = 10


def _find_columns(header: list[str]) -> tuple[int, int] | None:
    """Return the word and definition column indices if `header` is a header row, or else None."""
    names = [cell.lower() for cell in header]
    words = [index for index, name in enumerate(names) if name in WORD_HEADINGS]
    glosses = [index for index, name in enumerate(names) if name in GLOSS_HEADINGS]
    if words and glosses:
        return words[0], glosses[0]
    return (1 - glosses[0], glosses[0]) if glosses and len(names) == 2 and " " not in names[1] else None


def _find_delimiter(line: str) -> str | None:
    """Return the first delimiter in `line`, or None. A word contains no delimiter, but a definition may."""
    unquoted = re.sub('"[^"]*"', "", line)
    match = re.search("\t", unquoted) or re.match("[^:]*?([,;])", unquoted)
    return match[0][-1] if match else None


def _count_title_lines(lines: list[tuple[int, str]]) -> int:
    """Return how many of the numbered `lines` precede the table. A header or an empty row must follow a title."""
    for index, (number, line) in enumerate(lines[: MAX_TITLE_LINES + 1]):
        titles = [text for _, text in lines[:index]]
        if not titles or not (delimiter := _find_delimiter(line)) or "".join(titles).count('"') % 2:
            continue
        rows = (next(csv.reader([text[:1000]], delimiter=delimiter)) for text in [*titles, line])
        *title_rows, cells = ([cell.strip() for cell in row if cell.strip()] for row in rows)
        follows_empty_row = not title_rows[-1] or lines[index - 1][0] < number - 1
        names = {cell.lower() for cell in cells}
        if all(len(row) <= 1 for row in title_rows):
            if len(cells) > 1 and (follows_empty_row or _find_columns(cells)):
                return index
        elif follows_empty_row and names & WORD_HEADINGS and names & GLOSS_HEADINGS:
            return index
    return 0


def read_table(path: Path, encoding: str) -> Iterator[Entry]:
    """Yield (word, definition) from the CSV or TSV file `path`: its first two columns, or those its header names."""
    lines = [pair for pair in read_lines(path, encoding) if not re.fullmatch("sep=.?", pair[1])]  # Excel's hint
    lines = lines[_count_title_lines(lines) :]
    if not lines or not (delimiter := _find_delimiter(lines[0][1])):
        location = f"{path}:{lines[0][0]}" if lines else f"{path} is empty"
        raise InputError(f"{location}: expected a word and its definition, separated by a tab, comma or semicolon.")
    (word, gloss_index), width = (0, 1), 2
    # Tab-separated files are often not quoted, so a lone quote in one is text.
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    texts = (re.sub(f'(?<={delimiter}) +"', '"', line.rstrip(delimiter), count=1) + "\n" for _, line in lines)
    rows = csv.reader(texts, delimiter=delimiter, quoting=quoting, strict=True)
    try:
        for index, row in enumerate(rows):
            cells = [cell.strip().strip('"') for cell in row]
            if index == 0 and (columns := _find_columns(cells)):
                (word, gloss_index), width = columns, len(cells)
            elif any(cells):
                if len(row) > width:
                    # A separator with a space after it, in a definition that comes last, is the definition's own.
                    if gloss_index != width - 1 or delimiter == "\t" or not all(c.startswith(" ") for c in row[width:]):
                        raise csv.Error(f"{len(row)} columns; expected {width}, or a 'word' and 'definition' header")
                    cells[gloss_index] = " ".join(cells[gloss_index:])
                if len(cells) <= max(word, gloss_index) or not cells[word] or not re.search(r"\w", cells[gloss_index]):
                    raise csv.Error(f"expected a word and its definition, separated by {delimiter!r}")
                yield cells[word], cells[gloss_index]
    except csv.Error as error:
        raise InputError(f"{path}:{lines[rows.line_num - 1][0]}: {error}.") from None


def read_wordnet(directory: Path, encoding: str) -> Iterator[Entry]:
    """Yield (word, gloss) for each synset member in `directory`. Quoted examples reveal the word, and are dropped."""
    paths = [path for pos in ("noun", "verb", "adj", "adv") if (path := directory / f"data.{pos}").is_file()]
    if not paths:
        raise InputError(f"{directory} has no data.noun. Set task.path to a WordNet directory or a dictionary file.")
    for path in paths:
        for number, line in read_lines(path, encoding):
            if line.startswith(" "):  # the licence
                continue
            fields, _, gloss = line.partition(" | ")
            if not re.match(r"\d+ \d+ \w [0-9a-f]{2} ", fields):
                raise InputError(f"{path}:{number}: the line is not in WordNet's data format.")
            for word in fields.split()[4:][: 2 * int(fields.split()[3], 16) : 2]:
                if re.search(r"\w", definition := gloss.partition('"')[0]):
                    yield re.sub(r"\(\w+\)$", "", word).replace("_", " ").lower(), definition


def generate_synthetic() -> Iterator[Entry]:
    """Yield the synthetic dictionary: paraphrases of agent-verb-patient names, which only word order distinguishes."""
    creatures = ["cat", "dog", "owl", "fox", "hen", "eel"]
    verbs = {"chas": ("chases", "chased"), "fear": ("fears", "feared"), "feed": ("feeds", "fed")}
    for (agent, patient), (stem, (active, passive)) in product(product(creatures, repeat=2), verbs.items()):
        templates = (
            f"a {agent} that {active} a {patient}",
            f"any {agent} which {active} some {patient}",
            f"the {agent} by which a {patient} is {passive}",
            f"a kind of {agent} known because it {active} the {patient}",
            f"if a {patient} is {passive} by a {agent} then that animal",
        )
        yield from ((f"{patient}{stem}ing-{agent}", template) for template in templates)
