"""The figures of a run, and their JSON file, which has a line for each figure.

The file has `format_version`, `machine`, and under `benchmarks` an `Entry` for each benchmark and
device, such as "sweep:cpu". An entry without a date has only some of its benchmark's figures.
"""

import json
from dataclasses import dataclass, field, fields

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Figure:
    value: float | None  # None if it needs the time of a peer that was left out
    better: str  # "higher" or "lower"
    target: float | None = None
    actop: float | None = None  # actop's own time or memory
    peer: float | None = None  # that of `against`
    unit: str | None = None  # of those two: "us", "bytes" or "perplexity"
    against: str | None = None
    derived: bool = False  # whether it only restates other figures, as a mean does
    note: str | None = None

    @property
    def is_missed(self):
        if self.value is None or self.target is None:
            return False
        return self.value < self.target if self.better == "higher" else self.value > self.target


@dataclass
class Entry:
    """The figures of one benchmark on one device."""

    commit: str | None = None  # of the actop that was measured
    date: str | None = None
    quick: bool = False
    seconds: float | None = None  # that the benchmark took
    error: str | None = None  # why it did not finish
    machine: dict[str, str] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)


def differences(key, first, second):
    """The hardware in which two machines are known to differ, of what this benchmark uses."""
    parts = ["processor", "threads", *["GPU"] * key.endswith(":cuda")]
    return [
        f"{part} {first[part]} against {second[part]}"
        for part in parts
        if part in first and part in second and first[part] != second[part]
    ]


class Results:
    """An `Entry` for each key. On disk, an entry's machine is what differs from the file's."""

    def __init__(self, machine, entries=()):
        self.machine, self.entries = machine, dict(entries)

    @classmethod
    def read(cls, path):
        try:
            document = json.loads(path.read_bytes())
            if (version := document["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format is {version}, not {FORMAT_VERSION}")
            results = cls(document["machine"])
            for key, stored in document["benchmarks"].items():
                entry = results.entries[key] = Entry(**stored)
                entry.machine = results.machine | entry.machine
                entry.figures = {name: Figure(**each) for name, each in entry.figures.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} does not hold results of python -m perf: {error!r}") from None
        return results

    def write(self, path):
        """Replaces the file in one step, so that a killed run leaves it whole."""
        entries = [f"{_json(key)}: {self._text(entry)}" for key, entry in self.entries.items()]
        text = (
            f'{{"format_version": {FORMAT_VERSION},\n"machine": {_json(self.machine)},\n'
            '"benchmarks": {\n' + ",\n".join(entries) + "\n}}\n"
        )
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)

    def _text(self, entry):
        head = {"commit": entry.commit, "quick": entry.quick} | _without_defaults(entry)
        del head["figures"], head["machine"]
        if own := {k: v for k, v in entry.machine.items() if self.machine.get(k) != v}:
            head["machine"] = own
        lines = [f" {_json(n)}: {_json(_without_defaults(f))}" for n, f in entry.figures.items()]
        return _json(head).removesuffix("}") + ', "figures": {\n' + ",\n".join(lines) + "\n}}"


def _without_defaults(record):
    values = ((each, getattr(record, each.name)) for each in fields(record))
    return {each.name: value for each, value in values if value is not each.default}


def _json(value):
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
