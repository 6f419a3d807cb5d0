"""The files of a gateway in its work folder. They are on the disk, so that they outlast a restart of the VM."""

CAPTURE = "capture.pcap"
NETWORK = "network.json"
STATE = ".gateway"
# This is written when a start has succeeded, and holds the kernel's name for that boot.
STARTED = f"{STATE}/started"
LOG = f"{STATE}/log"


def pid_of(daemon: str) -> str:
    return f"{STATE}/{daemon}.pid"


def findings_of(daemon: str) -> str:
    return f"{STATE}/{daemon}.json"


def read(path: str) -> str | None:
    try:
        with open(path, encoding="ascii") as file:
            return file.read()
    except FileNotFoundError:
        return None


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="ascii") as file:
        file.write(text)


def this_boot() -> str:
    return read("/proc/sys/kernel/random/boot_id") or ""
