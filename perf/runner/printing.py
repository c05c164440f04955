"""Figures and comparisons as plain lines, which suit a log as well as a terminal."""


def _amount(number, unit):
    if unit == "perplexity":
        return f"{number:,.2f}"
    if unit == "bytes":
        return f"{number / 2**20:,.2f} MB"
    return f"{number:,.2f} us" if number < 1000 else f"{number:,.0f} us"


def _value(figure):
    return "" if figure.value is None else f"{figure.value:.2f}"


def figure_line(name, figure, is_missed):
    sign = ">=" if figure.better == "higher" else "<="
    target = "" if figure.target is None else f"{sign} {figure.target}"
    amounts = [_amount(n, figure.unit) for n in (figure.actop, figure.peer) if n is not None]
    notes = [" against ".join(amounts), figure.peer and f"({figure.against})", figure.note]
    line = f"{name:<58}{_value(figure):>9} {target:8}{'MISSED' * is_missed:7}"
    return (line + " ".join(filter(None, notes))).rstrip()


def comparison_lines(key, verdict):
    commits = [(side and side.commit) or "" for side in (verdict.old, verdict.new)]
    yield f"\n{'== ' + key:<58}{'old ' + commits[0]:>18}{'new ' + commits[1]:>18}  slowdown"
    for name, pair in verdict.pairs.items():
        has_own = all(each.actop is not None for each in pair if each)
        old, new = (
            "missing" if not each else _amount(each.actop, each.unit) if has_own else _value(each)
            for each in pair
        )
        slowdown = f"{verdict.slowdowns[name]:.2f}" if name in verdict.slowdowns else ""
        mark = "REGRESSED" if verdict.has_regressed and name in verdict.regressed_figures else ""
        yield f"{name:<58}{old:>18}{new:>18}{slowdown:>10}  {mark}".rstrip()


def verdict_line(key, verdict):
    words = []
    if verdict.judged:
        worst = max(verdict.judged, key=verdict.judged.get)
        words.append(f"mean {verdict.mean:.2f} (limit {verdict.mean_limit:.2f})")
        words.append(f"worst {verdict.judged[worst]:.2f} ({worst})")
    lone = sum(not all(pair) for pair in verdict.pairs.values())
    if lone and verdict.old and verdict.new:
        words.append(f"{lone} of {len(verdict.pairs)} figures on one side only")
    if verdict.problem:
        status, words = "NOT COMPARED", [verdict.problem, *words]
    else:
        status = "quick" if verdict.old.quick or verdict.new.quick else "ok"
    return f"{key:<24}{'REGRESSED' if verdict.has_regressed else status:<14}{'; '.join(words)}"
