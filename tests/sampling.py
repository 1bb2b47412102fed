"""Which slow tests, and which cases of parametrised ones, an ordinary run leaves out."""

from collections import Counter, defaultdict


def left_out(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            tests[item.function].append(item)
    skipped = {item for item in items if item.get_closest_marker("slow")}
    for cases in tests.values():
        stride = cases[0].get_closest_marker("sampled").kwargs.get("every", 1)
        skipped |= set(cases) - set(_covering(cases)[::stride])
    return skipped


def _covering(cases):
    """Return a few of the cases, among which each parameter has each of its values."""
    values = {
        case: [
            (name, value if isinstance(value, str | int) else id(value)) for name, value in case.callspec.params.items()
        ]
        for case in cases
    }
    chosen, used = [], Counter()
    while left := [case for case in cases if not all(used[value] for value in values[case])]:
        chosen.append(min(left, key=lambda case: sum(used[value] for value in values[case])))
        used.update(values[chosen[-1]])
    return chosen
