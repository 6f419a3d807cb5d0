"""Runs real evaluations with Inspect's mock model. scripts/check-inspect runs this in a folder of its own."""

import os
import signal
import subprocess
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kubernetes
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalLog
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import Generate, Solver, TaskState, generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, sandbox

POOL = "inspect"
MODEL = "mockllm/model"
kubernetes.config.load_kube_config()


def statuses() -> dict[str, Any]:
    jobs = kubernetes.client.CustomObjectsApi().list_namespaced_custom_object(
        "sandpool.dev", "v1alpha1", "lab", "analysisjobs", _request_timeout=10
    )
    return {job["metadata"]["name"]: job["status"] for job in jobs["items"]}


def until(condition: Callable[[], bool], seconds: int) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, statuses()
        time.sleep(0.2)


def evaluate(samples: list[Sample], steps: list[Solver], model: Any = MODEL, **options: Any) -> list[EvalLog]:
    return eval(Task(samples, solver=steps, sandbox=("sandpool", POOL)), model=model, display="none", **options)


def look_around(messages: list[Any], *_: object) -> ModelOutput:
    if messages[-1].role == "tool":
        output = ModelOutput.from_content(MODEL, messages[-1].text)
    else:
        command = "echo $(cat /proc/sys/kernel/random/boot_id) $(whoami) $(ls)"
        output = ModelOutput.for_tool_call(MODEL, "bash", {"command": command})
    # Without a usage, the mock would download a tokenizer to count one.
    output.usage = ModelUsage()
    return output


@solver
def fail() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        assert (await sandbox().exec(["whoami"], user="0")).stdout == "root\n"
        assert (await sandbox().exec(["no-such-program"])).returncode == 127
        with unittest.TestCase().assertRaises(OutputLimitExceededError):
            await sandbox().exec(["seq", "100000"])
        raise ZeroDivisionError

    return solve


@solver
def linger() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        Path("lingering").touch()
        await sandbox().exec(["sleep", "600"])
        return state

    return solve


class Evaluations(unittest.TestCase):
    def setUp(self) -> None:
        self.earlier = statuses()

    def own(self) -> list[Any]:
        return [status for name, status in statuses().items() if name not in self.earlier]

    def outcomes(self) -> list[str]:
        """The wait is shorter than the stale window, so only a release can have ended the jobs."""
        until(lambda: all(status["phase"] in ("Succeeded", "Failed") for status in self.own()), 30)
        return [status.get("reason", status["phase"]) for status in self.own()]

    def test_each_sample_has_a_vm_of_its_own(self) -> None:
        # Inspect takes the pool's name for a path if there is such a file.
        Path(POOL).touch()
        self.addCleanup(Path(POOL).unlink)
        samples = [Sample("Look around.", id=name, files={name: "text"}) for name in ("first", "second")]
        [log] = evaluate(samples, [use_tools(bash()), generate()], get_model(MODEL, custom_outputs=look_around))
        self.assertEqual(log.status, "success", log.error)
        seen = {sample.id: sample.output.completion.split() for sample in log.samples or []}
        print(f"\nEach sample's boot id, user and files: {seen}")
        self.assertEqual([seen["first"][1:], seen["second"][1:]], [["lab", "first"], ["lab", "second"]])
        self.assertNotEqual(seen["first"][0], seen["second"][0])
        self.assertEqual(self.outcomes(), ["Succeeded"] * 2)

    def test_a_sample_that_fails_releases_its_vm(self) -> None:
        os.environ["INSPECT_SANDBOX_MAX_EXEC_OUTPUT_SIZE"] = "10000"
        self.addCleanup(os.environ.pop, "INSPECT_SANDBOX_MAX_EXEC_OUTPUT_SIZE")
        [log] = evaluate([Sample("Fail.")], [fail()])
        self.assertIn("ZeroDivisionError", log.error.message if log.error else "")
        self.assertEqual(len(self.outcomes()), 1)

    def test_an_interrupt_releases_the_vms_and_the_places_in_the_queue(self) -> None:
        with subprocess.Popen([sys.executable, __file__, "linger"]) as process:
            try:
                until(lambda: Path("lingering").exists() and len(self.own()) == 3, 300)
                self.assertIn("Queued", [status["phase"] for status in self.own()])
                process.send_signal(signal.SIGINT)
                process.wait(60)
            finally:
                process.kill()
        self.assertEqual(len(self.outcomes()), 3)


if sys.argv[1:] == ["linger"]:
    # A shell has its background jobs ignore the signal, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    evaluate([Sample("Wait.") for _ in range(3)], [linger()], max_samples=3)
else:
    unittest.main(verbosity=2)
