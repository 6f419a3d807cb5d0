"""The command line of sandpool-gateway."""

import argparse
import sys

from . import folder, limits, pcap
from .daemon import CannotStart
from .stop import stop
from .text import shorten


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.command == "start" and options.bytes < len(pcap.HEADER):
        parser.error(f"--bytes must be at least {len(pcap.HEADER)}")
    try:
        if options.command == "start":
            # To load OpenSSL is slow under emulation, and `stop` has no use for it.
            from .start import start

            start(options.bytes)
        elif incomplete := stop():
            sys.exit(shorten("; ".join(incomplete), limits.VERDICT_LENGTH))
    except (CannotStart, OSError) as error:
        sys.exit(f"the gateway cannot {options.command}: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sandpool-gateway",
        description="Plays the internet to the other guest on this VM's network, and records what it asks for.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("start", help="start to capture and to answer, in the background").add_argument(
        "--bytes",
        type=int,
        default=limits.CAPTURE_BYTES,
        metavar="N",
        help=f"the largest size of {folder.CAPTURE} (default: {limits.CAPTURE_BYTES})",
    )
    commands.add_parser(
        "stop", help=f"finish {folder.CAPTURE}, write {folder.NETWORK}, and fail if either is incomplete"
    )
    return parser
