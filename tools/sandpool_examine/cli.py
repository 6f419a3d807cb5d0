"""The command line of sandpool-examine."""

import argparse
import os
import sys

from . import saving
from .examine import examine
from .limits import Limits
from .network import add_network
from .report import Report
from .request import Request, read_request, request_for_images
from .times import parse_time
from .worker import explain

REQUEST, REPORT = "sandpool.json", "report.json"


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    request = _request(parser, options)
    report = Report(request)
    os.makedirs(saving.FOLDER, exist_ok=True)
    try:
        add_network(report, request.sample)
        examine(request, Limits(options.seconds, options.file_bytes, options.saved_bytes), report)
    except Exception as error:  # noqa: BLE001 - What was found before a fault is still evidence.
        sys.excepthook(type(error), error, error.__traceback__)
        report.note("the rest", f"the examiner failed: {explain(error)}")
    report.write(REPORT)
    print(", ".join(f"{count} {verb}" for verb, count in report.counts().items()))


def _request(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Request:
    if bool(options.images) != bool(options.since):
        parser.error("give both --since and an image, or neither")
    try:
        if options.images:
            return request_for_images(options.images, parse_time(options.since))
    except ValueError as error:
        parser.error(f"--since: {error}")
    if not all("=" in pair for pair in options.disk):
        parser.error("--disk takes SERIAL=IMAGE")
    try:
        return read_request(REQUEST, dict(pair.split("=", 1) for pair in options.disk))
    except FileNotFoundError:
        parser.error(f"there is no {REQUEST} here; give the stage `disks`, or name an image")
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"cannot read {REQUEST}: {error!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sandpool-examine",
        description=f"Lists what changed on the disks that {REQUEST} names, or in images. It runs the YARA rules of "
        f"the current folder, and writes {REPORT} and {saving.FOLDER}/ there.",
    )
    parser.add_argument("images", nargs="*", metavar="IMAGE", help="a raw image or a device, of a disk or a partition")
    parser.add_argument("--since", metavar="TIME", help="list the changes to IMAGE from this RFC 3339 time on")
    parser.add_argument(
        "--disk", action="append", default=[], metavar="SERIAL=IMAGE", help=f"use an image for a disk of {REQUEST}"
    )
    defaults = Limits()
    for option, default, purpose in [
        ("--seconds", defaults.seconds, "the time for the whole examination"),
        ("--file-bytes", defaults.file_bytes, "the size of the largest file to save"),
        ("--saved-bytes", defaults.saved_bytes, "the size of all saved files together"),
    ]:
        parser.add_argument(option, type=int, default=default, metavar="N", help=f"{purpose} (default: {default})")
    return parser
