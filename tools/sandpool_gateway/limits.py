"""The bounds on a gateway. docs/gateway.md lists them."""

KIB = 1 << 10
MIB = 1 << 20

CAPTURE_BYTES = 32 * MIB
# Frames and DNS queries wait here in a burst. The kernel doubles the figures, to allow for its own records.
WAITING_FRAME_BYTES = 24 * MIB
WAITING_QUERY_BYTES = 2 * MIB

# With these three, network.json stays under the 4 MiB that the examiner accepts.
ENTRIES = 1_000
NAME_LENGTH = 255
PATH_LENGTH = 512

OPEN_CONNECTIONS = 200
WAITING_CONNECTIONS = 1_024
SILENT_SECONDS = 60
# This much of an HTTP request or of a TLS greeting is looked at.
HEAD_BYTES = 16 * KIB

SAVE_SECONDS = 2
# The services have this long to read what had arrived before the stop.
FINISH_SECONDS = 5
STOP_SECONDS = 30
# The controller keeps only the last 300 bytes that `stop` prints.
VERDICT_LENGTH = 280
