"""Runs the YARA rules of the work folder on the sample and on the saved files."""

import hashlib
import os

from . import saving
from .limits import Deadline
from .report import Report
from .request import Json
from .worker import Unreadable, Worker


def run_rules(report: Report, sample: Json | None, deadline: Deadline) -> None:
    files = sorted(name for name in os.listdir() if os.path.isfile(name))
    rule_files = [name for name in files if name.endswith((".yar", ".yara"))]
    if not rule_files:
        return

    # The paths to report, by the file that has their content.
    targets: dict[str, list[str]] = {}
    if sample_file := _find_sample(sample, files):
        targets[sample_file] = [sample_file]
        # A sample can have any name, and must not get to supply rules.
        rule_files = [name for name in rule_files if name != sample_file]
    elif sample:
        report.note("the sample, by YARA", "it is not among this stage's inputs")
    for change in report.listed():
        if change.saved:
            targets.setdefault(f"{saving.FOLDER}/{change.sha256}", []).append(change.path)
    _scan(report, rule_files, targets, deadline)


def _scan(report: Report, rule_files: list[str], targets: dict[str, list[str]], deadline: Deadline) -> None:
    # Loading YARA takes time that an examination with no rules need not spend.
    from .scanner import Scanner

    worker = Worker(lambda: Scanner(rule_files))
    try:
        for file, error in worker.call(deadline, Scanner.errors).items():
            report.note(f"the rules in {file}", f"they do not compile: {error}")
    except Unreadable as error:
        report.note("all YARA rules", str(error))
        targets = {}
    for file, paths in targets.items():
        try:
            for rule in worker.call(deadline, Scanner.matching_rules, file):
                for path in paths:
                    report.add_match(rule, path)
        except Unreadable as error:
            report.note(f"{paths[0]}, by YARA", str(error))
    worker.stop()


def _find_sample(sample: Json | None, files: list[str]) -> str | None:
    """Finds the sample by its hash if that is known, since an input can have a name of its own."""
    if not sample:
        return None
    name, sha256 = sample.get("name"), sample.get("sha256")
    if not sha256:
        return name if name in files else None
    return next((file for file in sorted(files, key=lambda file: file != name) if _hash_of(file) == sha256), None)


def _hash_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
