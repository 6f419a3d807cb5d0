"""Runs every check of the installed Inspect's `self_check`, in one VM. scripts/check-inspect runs this."""

import inspect
import sys
import time
import traceback

import anyio
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

POOL = "inspect"
DEADLINE_SECONDS = 1200


async def passes(name: str, sandbox: object) -> bool:
    try:
        with anyio.fail_after(DEADLINE_SECONDS):
            await getattr(self_check, name)(sandbox)
    except Exception:  # noqa: BLE001
        # An assertion about a large file can have the whole of it in its message.
        print(traceback.format_exc()[:4000])
        return False
    return True


async def main() -> bool:
    names = self_check.__all__
    assert names and all(inspect.iscoroutinefunction(getattr(self_check, name)) for name in names), names
    # The provider is not imported here, so that this also tests its entry point.
    provider = registry_find_sandboxenv("sandpool")
    environments = await provider.sample_init("conformance", POOL, {})
    passed, seconds = 0, {}
    try:
        for name in names:
            began = time.monotonic()
            ok = await passes(name, environments["default"])
            passed, seconds[name] = passed + ok, time.monotonic() - began
            print(f"{'ok' if ok else 'FAILED':6} {seconds[name]:6.1f} s  {name}", flush=True)
    finally:
        await provider.sample_cleanup("conformance", POOL, environments, passed < len(names))
    slowest = max(names, key=seconds.__getitem__)
    print(f"{passed} of {len(names)} checks passed in {sum(seconds.values()):.0f} s.")
    print(f"The slowest was {slowest}, with {seconds[slowest]:.0f} s.")
    return passed == len(names)


sys.exit(not anyio.run(main))
