"""Finds, compares and erases results. python_worker.rs runs this in a folder of its own, with the CLI's path."""

import hashlib
import json
import os
import subprocess
import sys
import time
import unittest
from pathlib import Path

import kubernetes

import sandpool

kubernetes.config.load_kube_config()
api = kubernetes.client.CustomObjectsApi()


def cli(*arguments):
    done = subprocess.run([sys.argv[1], *arguments], capture_output=True, timeout=80, check=False)
    assert done.returncode == 0, done
    return done.stdout


def sample(name):
    content = os.urandom(100)
    Path(name).write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def analyse(name, **options):
    return sandpool.wait(sandpool.submit(name, **options), timeout=80)


def delete(job):
    place = ("sandpool.dev", "v1alpha1", job.namespace, "analysisjobs")
    api.delete_namespaced_custom_object(*place, job.name)
    deadline = time.monotonic() + 60
    while api.list_namespaced_custom_object(*place, field_selector=f"metadata.name={job.name}")["items"]:
        assert time.monotonic() < deadline, job
        time.sleep(0.1)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Results(unittest.TestCase):
    def test_a_deleted_job_gives_what_the_cli_gives_until_it_is_erased(self):
        sha256 = sample("naïve.exe")
        submitted = sandpool.submit("naïve.exe", profile="echo")
        job = sandpool.wait(submitted, timeout=80)
        self.assertEqual((job.succeeded, job.spec["profile"]), (True, "echo"))
        cli("get", job.name, "--output-dir", "cli")
        sandpool.download(job, "live")
        self.assertEqual(contents("live"), contents("cli"))

        delete(job)
        self.assertTrue(sandpool.wait(submitted, timeout=80).succeeded)
        for key in (sha256[:8], sha256.upper(), job.status["analysisId"], job.name):
            sandpool.download(sandpool.get(key), key)
            self.assertEqual(contents(key), contents("cli"))
        sandpool.download(sandpool.get(sha256), "cli")
        cli("get", sha256, "--output-dir", "live")
        self.assertRaisesRegex(LookupError, "no stage has disks", sandpool.report, job)

        Path("foreign").mkdir()
        Path("foreign/manifest.json").write_text("{}")
        sandpool.download(job, "foreign")
        self.assertEqual(Path("foreign/manifest.json").read_text(), "{}")
        self.assertEqual(Path(f"foreign/{job.name}.manifest.json").read_bytes(), Path("cli/manifest.json").read_bytes())

        self.assertEqual(sandpool.erase(sha256, namespace="default", dry_run=True), sandpool.Traces(1, True, False, None, None))
        traces = sandpool.erase(sha256, namespace="default")
        self.assertEqual((traces.runs, traces.stored, traces.pending, bool(traces.erased_by)), (0, False, False, True))
        self.assertRaisesRegex(LookupError, "was erased by", sandpool.get, sha256)
        self.assertRaises(sandpool.TransferError, sandpool.download, job, "late")
        listed = json.loads(Path("late/manifest.json").read_bytes())["files"]
        self.assertEqual([file["saved"] for file in listed if file["path"] == "run/back"], [False])

    def test_a_job_that_is_deleted_as_it_runs_ends_as_history_says(self):
        sample("cut.exe")
        stage = {"name": "run", "pool": "p", "timed": {"seconds": 600}, "inputs": [{"sample": True}]}
        job = sandpool.submit("cut.exe", spec={"stages": [stage]})
        deadline = time.monotonic() + 60
        while sandpool.get(job.name).status.get("phase") != "Running":
            assert time.monotonic() < deadline, job
            time.sleep(0.1)
        delete(job)
        self.assertEqual(sandpool.wait(job, timeout=80).status["reason"], "LeaseReleased")

    def test_once_is_shared_with_the_cli_and_another_pool_runs_again(self):
        sha256 = sample("twice ü.exe")
        [first] = json.loads(cli("submit", "twice ü.exe", "--profile", "echo", "--once", "--wait", "-o", "json"))
        with self.assertLogs("sandpool", "WARNING") as logged:
            again = analyse("twice ü.exe", profile="echo", once=True)
        self.assertIn(f"has been analysed before: by job {first['job']}", logged.output[0])
        self.assertTrue(again.status["stages"][0].get("replayed"), again)
        other = analyse("twice ü.exe", profile="echo", once=True, pools={"p": "q"})
        self.assertEqual([(stage["pool"], "replayed" in stage) for stage in other.run["stages"]], [("q", False)])

        bare = {"name": "run", "pool": "p", "timed": {"seconds": 0}, "inputs": [{"sample": True}]}
        latest = analyse("twice ü.exe", spec={"stages": [bare]})
        self.assertEqual(sandpool.runs(sha256)[0].name, latest.name)
        self.assertEqual(sandpool.get(sha256).name, other.name)

    def test_a_report_is_read_from_a_job_and_from_history(self):
        Path("report.json").write_text('{"version": 1, "files": []}')
        first = {"name": "a", "pool": "p", "timed": {"seconds": 0}}
        files = {"inputs": [{"sample": True, "name": "r"}], "outputs": [{"name": "report", "path": "/disc/r"}]}
        job = analyse("report.json", spec={"stages": [first, first | files | {"name": "b", "disks": [{"from": "a"}]}]})
        self.assertEqual(sandpool.report(job), {"version": 1, "files": []})
        self.assertEqual(sandpool.report(sandpool.runs(job.name)[0]), {"version": 1, "files": []})

    def test_mistakes_are_refused(self):
        sha256 = sample("unsent.exe")
        stage = {"name": "run", "pool": "p", "detonate": {"seconds": 1}, "gateway": {"pool": "q"}}
        for how, message in [
            ({"profile": "echo", "pools": {"q": "p"}}, 'no stage uses pool "q"; they use p'),
            ({"spec": {"stages": [stage]}, "pools": {"q": "nowhere"}, "once": True}, 'no pool "nowhere"'),
            ({"profile": "echo", "once": True, "analysis_id": "a"}, "once derives the analysisId"),
        ]:
            self.assertRaisesRegex(ValueError, message, sandpool.submit, "unsent.exe", **how)
        self.assertEqual(stage["gateway"], {"pool": "q"})
        self.assertRaisesRegex(LookupError, "has no job", sandpool.get, sha256)
        self.assertRaisesRegex(LookupError, "has nothing of that sample", sandpool.erase, sha256, namespace="default")
        self.assertRaisesRegex(ValueError, "whole SHA-256", sandpool.erase, sha256[:8], namespace="default")
        self.assertRaises(ValueError, sandpool.get, "")
        gone = sandpool.wait(sandpool.Job("default", "gone", {}), timeout=80)
        self.assertEqual(gone.status, {"phase": "Failed", "message": "the job was deleted"})


unittest.main(argv=sys.argv[:1])
