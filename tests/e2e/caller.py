"""Works in a leased VM, with no set-up but a kubeconfig. python_worker.rs runs this against the pool `p`."""

import io
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from unittest import mock

import kubernetes
from urllib3.exceptions import ProtocolError

import sandpool
from sandpool import Lease, access, calls


def losing_replies(count, after_bytes):
    """Has that many answers break off, once the call has been carried out."""
    request, left = access.request, [count]

    def lossy(*arguments, **options):
        response = request(*arguments, **options)
        if left[0] > 0:
            left[0] -= 1
            start = b"".join(response.stream())[:after_bytes]

            def stream(_):
                yield start
                raise ProtocolError("the test has cut the answer")

            response.stream = stream
        return response

    return mock.patch.object(access, "request", lossy)


class Calls(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.vm = cls.enterClassContext(Lease("p"))

    def test_a_command_gets_its_words_input_folder_and_environment(self):
        text = "Grüße 'a' \"b\" $HOME\n"
        script = 'cat; printf %s "$TEXT$0"; pwd >&2; exit 7'
        done = self.vm.exec(["sh", "-c", script, text], input=b"\xff\0", env={"TEXT": text}, cwd="/etc", timeout=60)
        self.assertEqual((done.returncode, done.stdout, done.stderr), (7, b"\xff\0" + 2 * text.encode(), b"/etc\n"))
        self.assertRaises(subprocess.CalledProcessError, self.vm.exec, ["false"], check=True)
        cut = self.vm.exec(["echo", "abcdef"], max_bytes=3)
        self.assertEqual((done.truncated, cut.truncated, cut.stdout), (False, True, b"abc"))

    def test_threads_share_a_lease(self):
        with ThreadPoolExecutor() as threads:
            printed = list(threads.map(lambda word: self.vm.exec(["printf", word]).stdout, "abc"))
        self.assertEqual(printed, [b"a", b"b", b"c"])

    def test_files_go_both_ways(self):
        content, path = os.urandom(1_200_000), PurePosixPath("new/folder/a ü.bin")
        with tempfile.TemporaryFile() as file:
            file.write(b"skipped" + content)
            file.seek(len(b"skipped"))
            self.vm.write(path, file)
        with self.vm.open(path) as file:
            self.assertEqual(file.read(5) + file.read(), content)
        for data, expected in [("é", "é".encode()), (b"", b""), (io.BytesIO(), b"")]:
            self.vm.write(path, data)
            self.assertEqual(self.vm.read(path), expected)

    def test_failures_are_those_of_python(self):
        with self.assertRaises(FileNotFoundError) as raised:
            self.vm.read("none")
        self.assertEqual(raised.exception.filename, "none")
        for error, method, arguments, options in [
            (FileNotFoundError, "exec", [["no-such-program"]], {}),
            (PermissionError, "exec", [["/etc/passwd"]], {}),
            (IsADirectoryError, "read", ["."], {}),
            (IsADirectoryError, "write", [".", b"a"], {}),
            (sandpool.NoSuchUser, "exec", [["true"]], {"user": "no-such-user"}),
            (sandpool.TooLarge, "read", ["/etc/passwd"], {"max_bytes": 3}),
            (ValueError, "exec", [[]], {}),
            (ValueError, "exec", [["true"]], {"env": {"a b": ""}}),
            (ValueError, "exec", [["true"]], {"timeout": 0}),
            (ValueError, "exec", [["echo", "a" * calls.LONGEST_CALL]], {}),
            (TypeError, "exec", ["uname -a"], {}),
            (TypeError, "write", ["a", io.StringIO("a")], {}),
        ]:
            with self.subTest(error=error, method=method, options=options), self.assertRaises(error):
                getattr(self.vm, method)(*arguments, **options)

    def test_a_file_over_the_limit_is_refused_at_once(self):
        with tempfile.TemporaryFile() as file, self.assertNoLogs("sandpool"), self.assertRaises(sandpool.TooLarge):
            file.truncate(2 << 30)
            self.vm.write("huge", file)

    def test_a_timeout_has_what_was_printed(self):
        with self.assertRaises(TimeoutError) as raised:
            self.vm.exec(["sh", "-c", "echo begun; sleep 600"], timeout=1.5)
        self.assertEqual(raised.exception.stdout, b"begun\n")

    def test_a_call_whose_replies_are_lost_runs_once(self):
        source = subprocess.Popen(["echo", "once"], stdout=subprocess.PIPE)
        with source, losing_replies(2, after_bytes=30), self.assertLogs("sandpool", "WARNING"):
            done = self.vm.exec(["tee", "-a", "count"], input=source.stdout)
        self.assertEqual(done.stdout, b"once\n")
        with losing_replies(1, after_bytes=30), self.assertLogs("sandpool", "WARNING"):
            self.assertEqual(self.vm.read("count"), b"once\n")
        with (
            losing_replies(2, after_bytes=0),
            mock.patch.object(calls, "MAX_RETRIES", 1),
            self.assertLogs("sandpool", "WARNING"),
            self.assertRaises(sandpool.Unavailable),
        ):
            self.vm.exec(["true"])


class Endings(unittest.TestCase):
    def test_a_call_ends_with_its_lease(self):
        vm = Lease("p")
        self.assertRaises(RuntimeError, vm.exec, ["true"])
        with ThreadPoolExecutor() as threads, self.assertRaises(sandpool.LeaseLost), vm:
            waiting = threads.submit(vm.exec, ["sh", "-c", "touch begun; sleep 20"])
            vm.exec(["sh", "-c", "until [ -e begun ]; do sleep 0.1; done"], timeout=60)
            api = kubernetes.client.CustomObjectsApi(kubernetes.config.new_client_from_config())
            ending = {"metadata": {"annotations": {"finish.sandpool.dev/p": "released"}}}
            api.patch_namespaced_custom_object("sandpool.dev", "v1alpha1", vm.namespace, "analysisjobs", vm.name, ending)
            self.assertIsInstance(waiting.exception(60), sandpool.LeaseLost)
        self.assertRaises(sandpool.LeaseLost, vm.read, "begun")

    def test_a_wait_for_a_vm_can_be_cancelled(self):
        vm = Lease("nowhere")
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(vm.__enter__)
            self.assertRaises(TimeoutError, waiting.result, 0.5)
            vm.cancel()
            self.assertEqual(waiting.exception(60).reason, "Cancelled")
        self.assertFalse(sandpool.wait(sandpool.get(vm.name), timeout=60).succeeded)


unittest.main(argv=sys.argv[:1])
