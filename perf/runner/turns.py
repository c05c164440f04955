"""Measures two checkouts in turns, and measures again what seems to have regressed."""

from perf.runner.verdict import Verdict, best


def take_turns(checkouts, keys, *, rounds, retries, tolerance, **options):
    """After each pair of turns, yields (round, key, the verdict on the best figures so far).

    `checkouts` is the old one and the new one, and `options` are those of their `measure`.
    """
    verdicts = dict.fromkeys(keys, Verdict(None, None))
    for number in range(rounds + retries):
        for key, so_far in verdicts.items():
            if (number and so_far.problem) or (number >= rounds and not so_far.has_regressed):
                continue
            entries = [so_far.old, so_far.new]
            for side in (1, 0) if number % 2 else (0, 1):  # so that a drift favours neither
                entries[side] = best(entries[side], checkouts[side].measure(key, **options))
            verdicts[key] = Verdict(*entries, tolerance)
            yield number + 1, key, verdicts[key]
        # A process can be slow for as long as it lives, by where its memory or threads lie.
        for checkout in checkouts:
            checkout.stop()
