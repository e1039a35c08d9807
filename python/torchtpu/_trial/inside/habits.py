"""What a script does step after step that would cost time on any TPU."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

from torchtpu._trial.inside.watching import Event, Step, Watch

# Fewer than this many sizes may be a last short batch, or a warm-up.
_MIN_SHAPES = 3


@dataclasses.dataclass(frozen=True)
class Sighting:
    location: str
    count: int
    text: str = ""


def _work(step: Step) -> Iterator[Event]:
    return (x for x in step.events if x.kind == "upload" or (x.kind == "op" and x.number))


def fallbacks(watch: Watch) -> list[Sighting]:
    events = (x for step in (watch.setup, *watch.steps) for x in step.of_kind("fallback"))
    counts = collections.Counter((event.location, event.text) for event in events)
    return [Sighting(location, count, name) for (location, name), count in counts.items()]


def reads(watch: Watch) -> list[Sighting]:
    """Those of the steps, but for what a fallback reads. The text is the line, maybe a
    library's."""
    excused = {each.location for each in fallbacks(watch)}
    events = [x for step in watch.steps for x in step.of_kind("read") if x.location not in excused]
    makers = {event.location: event.text for event in events}
    counts = collections.Counter(event.location for event in events)
    return [Sighting(location, count, makers[location]) for location, count in counts.items()]


def constant_reads(watch: Watch) -> list[Sighting]:
    lines = [{event.location for event in step.of_kind("read")} for step in watch.steps[1:]]
    return [x for x in reads(watch) if lines[1:] and all(x.location in each for each in lines)]


def changing_shape(watch: Watch) -> Sighting | None:
    """Where sizes begin to differ from step to step. The text lists some."""
    seen: dict[tuple[str, str, int], dict[str, None]] = collections.defaultdict(dict)
    for step in watch.steps[1:]:
        occurrences: collections.Counter[tuple[str, str]] = collections.Counter()
        for event in _work(step):
            place = event.location, event.name if event.kind == "op" else ""
            occurrences[place] += 1
            shapes = ", ".join(str(list(shape)) for _, shape in event.types if shape)
            seen[*place, occurrences[place]][shapes] = None
    for (location, *_), variants in seen.items():
        if len(variants) >= _MIN_SHAPES:
            return Sighting(location, len(variants), " then ".join(list(variants)[:_MIN_SHAPES]))
    return None


def recompiles(watch: Watch) -> list[Sighting]:
    """The new programs of later steps, each by the first thing that differed from the step
    before."""
    known = {launch.program for step in watch.steps[:2] for launch in step.launches}
    found: dict[str, Sighting] = {}
    for before, step in itertools.pairwise(watch.steps[1:]):
        new = {launch.program for launch in step.launches} - known
        known |= new
        pairs = zip(_work(before), _work(step), strict=False)
        old, now = next((pair for pair in pairs if pair[0].text != pair[1].text), (None, None))
        if new:
            location = now.location if now else watch.call_line
            change = f"{old.text} became {now.text}" if old and now else "other ops or live tensors"
            earlier = found[location].count if location in found else 0
            found[location] = Sighting(location, earlier + len(new), change)
    return list(found.values())
