#!/usr/bin/env python3
"""Times every op and optimizer through every interface, beside its peer, on drawn sizes.

A time is the median wall time at the caller, from an idle device to an idle device. numd and its
peers take turns, and the ratio is numd's time to that of the quickest peer. The worst ratios are
listed first. Exits with 1 if a call fails, or if numd's result is not its peer's.

  compare.py --interfaces numpy libnumd --sizes large --seconds 60
  compare.py linear_4bit/few --sizes huge --set rows=64 n=8192 k=28672
  compare.py --targets
"""

import argparse
import random
import sys

from harness import daemon_process, make_parser
from suite import gaps, targets
from suite.cases import CASES, subject
from suite.draws import SIZES, Draw
from suite.interfaces import INTERFACES, Daemon, connect


def extent(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if int(value) < 1:
        raise ValueError(text)
    return name, int(value)


def parse(words: list[str]) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add(
        "cases", nargs="*", help=f"all by default; ops and algorithms, or any of {', '.join(CASES)}"
    )
    add("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--sizes", nargs="+", choices=SIZES["cpu"], default=["small", "medium", "large"])
    add("--set", nargs="+", type=extent, default=[], metavar="NAME=N", help="fixes drawn extents")
    add("--seed", type=int, default=random.randrange(10**6), help="a new one by default")
    add("--seconds", type=float, default=600, help="the time that all the trials share")
    add("--worst", type=int, help="lists only this many rows for each interface")
    add("--targets", action="store_true", help="holds Cholesky from Python against its targets")
    add("--batches", type=int, default=12, help="how many each table of --targets draws")
    options = parser.parse_args(words)
    if unknown := set(options.cases) - {*CASES, *map(subject, CASES)}:
        parser.error(f"there is no case {min(unknown)}; --help lists them")
    wanted = set(options.cases or CASES)
    options.cases = [case for case in CASES if wanted & {case, subject(case)}]
    return options


def list_gaps(daemon: Daemon, options: argparse.Namespace) -> bool:
    """Returns whether every trial that ran succeeded."""

    def draw_for(trial: gaps.Trial) -> Draw:
        key = f"{options.seed} {trial.case} {trial.size}"
        return Draw(key, SIZES[daemon.device][trial.size], daemon.device, dict(options.set))

    trials = gaps.trials_of(options.cases, options.sizes, options.interfaces)
    # If the time runs out, the trials that ran are then a fair sample.
    random.Random(options.seed).shuffle(trials)
    outcomes = list(gaps.measure_all(daemon, trials, draw_for, options.seconds))
    rows = [outcome for outcome in outcomes if isinstance(outcome, gaps.Row)]
    rows.sort(key=lambda row: -row.ratio)
    print(*gaps.summary(rows, options.sizes), sep="\n")
    # The interfaces come in the order of their worst rows.
    for interface in dict.fromkeys(row.trial.interface for row in rows):
        own = [row for row in rows if row.trial.interface == interface]
        print("", gaps.HEADING, *own[: options.worst], sep="\n")
    if len(outcomes) < len(trials):
        print(f"The time ran out after {len(outcomes)} of {len(trials)} trials.")
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    for failure in failures:
        print(f"FAILED: {failure}")
    return not failures


def print_targets(daemon: Daemon, options: argparse.Namespace) -> None:
    def draw_between(key: str, powers: tuple[float, float]) -> Draw:
        return Draw(f"{options.seed} {key}", powers, daemon.device, dict(options.set))

    for table in (targets.on_device, targets.on_host):
        for line in table(daemon, draw_between, options.batches, options.seconds / 2):
            print(line, flush=True)


def main() -> None:
    options = parse(sys.argv[1:])
    with daemon_process(options) as (_, url), connect(url, options.numd.parent) as daemon:
        print(f"seed {options.seed}", flush=True)
        if options.targets:
            print_targets(daemon, options)
        elif not list_gaps(daemon, options):
            sys.exit(1)


if __name__ == "__main__":
    main()
